"""Which of a pool's units gets a request."""

from collections.abc import Sequence
from enum import IntEnum, auto

from supervisor.core import room, yielding
from supervisor.core.fallback import PromptSize
from supervisor.core.lifecycle import DOWN, RUNNING, SHORT_BACKOFF, State
from supervisor.core.unit import Unit
from supervisor.core.world import World

FAILED_IS_SKIPPED_FOR = 300.0
"""Seconds. Only a request tries a failed unit again, and a pool may be all that sends it any."""
HELD_OFF = "held_off"
"""The code of the refusal by which a waiting request is sent back to its pool. No client sees it."""


class Outlook(IntEnum):
    """What a request can expect of a unit, from best to worst."""

    CAN_SERVE = auto()
    HELD_OFF = auto()
    """By a lease, a named program, a hold or a long backoff. It will serve when that is over."""
    BROKEN = auto()


def outlook(world: World, unit: Unit, now: float) -> Outlook:
    has_failed = unit.state is State.FAILED and (unit.spec.kind == "remote" or now < _worth_a_try_at(unit))
    if has_failed or unit.is_stopped or unit.target.removed:
        return Outlook.BROKEN
    if unit.state is State.READY and not unit.has_released_memory:
        return Outlook.CAN_SERVE
    is_backing_off = unit.state in DOWN and now < unit.crashes.retry_at - SHORT_BACKOFF
    is_leaving_for_a_program = unit.state is State.DRAINING and yielding.leases_against(world, unit)
    is_kept_out = (
        unit.state is not State.STARTING and room.plan_eviction(world, room.unit_demand(world, unit), now).obstacle
    )
    return Outlook.HELD_OFF if is_backing_off or is_leaving_for_a_program or is_kept_out else Outlook.CAN_SERVE


def _worth_a_try_at(unit: Unit) -> float:
    return unit.status.since + FAILED_IS_SKIPPED_FOR


def any_can_serve(world: World, names: Sequence[str], now: float) -> bool:
    units = filter(None, map(world.units.get, names))
    return any(outlook(world, unit, now) is Outlook.CAN_SERVE for unit in units)


def large_enough(units: Sequence[Unit], prompt: PromptSize) -> list[Unit]:
    """Leaves out those that cannot take the prompt. If none can, the largest stays, to refuse it itself."""
    fitting = [unit for unit in units if _holds(unit, prompt.fewest_tokens)]
    return fitting or [max(units, key=lambda unit: unit.context or 0)]


def choose(world: World, units: Sequence[Unit], prompt: PromptSize, now: float, *, prefers_loaded: bool) -> Unit:
    """The first of those with the best outlook. Only a server can count the prompt, so it is taken to be typical."""
    likely_tokens = (prompt.fewest_tokens + 2 * prompt.most_tokens) // 3

    def drawbacks(unit: Unit) -> tuple[Outlook, bool, bool, bool]:
        needs_load = prefers_loaded and (unit.state is not State.READY or unit.has_released_memory)
        is_down = needs_load and unit.state not in RUNNING
        return outlook(world, unit, now), not _holds(unit, likely_tokens), needs_load, is_down

    return min(units, key=drawbacks)


def _holds(unit: Unit, tokens: int) -> bool:
    return unit.context is None or tokens < unit.context
