"""What an owner should know of a unit now, for `status`, `top` and the dashboard."""

from typing import Literal

from msgspec import Struct

from supervisor.core.unit import Unit
from supervisor.core.world import World


class Notice(Struct, frozen=True):
    """`text` says what happened and `advice` what to do, each in a sentence with flags and commands in backticks.

    `time` is when it happened, in Unix seconds. `evidence` is the server's own lines.
    """

    code: Literal["failed", "missing_file", "reduced", "crashed", "context_capped"]
    severity: Literal["error", "warning", "info"]
    text: str
    advice: str | None
    time: float | None
    evidence: tuple[str, ...]


def notices(world: World, unit: Unit, now: float) -> list[Notice]:
    """The most severe first."""
    return [Notice("missing_file", "error", problem, None, None, ()) for problem in unit.definition.file_problems]
