"""Gives GPUs up to outside programs that have not asked for them."""

from collections.abc import Mapping, Sequence

from supervisor.core.ledger import Reading
from supervisor.core.step import Step
from supervisor.core.world import Holder


def follow_programs(step: Step, readings: Sequence[Reading], pids: Mapping[Holder, frozenset[int]]) -> None:
    pass
