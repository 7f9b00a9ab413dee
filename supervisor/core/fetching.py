"""A unit that lacks its files gets a start that takes no room: a *fetch*. Only then does it compete for a GPU.

A fetch downloads what the unit's command names. If a file cannot be had, it ends as a crash like any other.
"""

import math
from collections.abc import Iterable

from msgspec import UNSET
from msgspec.structs import replace

from supervisor.core import recovery
from supervisor.core.claim import SHUTTING_DOWN
from supervisor.core.crash import Crash
from supervisor.core.decisions import ReadGpus, Terminate
from supervisor.core.lifecycle import DOWN, Move, Reason, State, Why
from supervisor.core.profile import Observed
from supervisor.core.quantities import format_size
from supervisor.core.step import Decision, Refuse, Step
from supervisor.core.unit import Download, JobState, Process, Unit
from supervisor.core.world import World


class Fetch(Decision):
    """The unit keeps its `restart`, which is for the start that follows."""

    unit: Unit

    def apply(self, step: Step) -> None:
        unit = self.unit
        download = Download("" if unit.definition.file_problems else unit.definition.downloads)
        unit.process = Process(
            step.now, None, False, JobState.NO_JOBS, Observed(), advanced_at=step.now, download=download
        )
        unit.requests = replace(unit.requests, waiting_for="")
        step.move(unit, Move.LAUNCH, _why(download))
        step.effects.append(self)


def next_fetch(world: World, units: Iterable[Unit], now: float) -> Decision | None:
    for unit in units:
        is_wanted = unit.requests.waiting or unit.target.restart
        if is_wanted and unit.lacks_files and unit.state in DOWN and now >= unit.crashes.retry_at and not world.closing:
            # The files are looked at again before each reading, and may have come since the last.
            asked_at = unit.requests.waiting[0].since if unit.requests.waiting else -math.inf
            return ReadGpus() if world.reading_began <= asked_at else Fetch(unit)
    return None


def interrupt_fetch(world: World, unit: Unit) -> Decision | None:
    """A download may last for hours, and goes on where it was ended. So no command waits for it."""
    if world.closing and unit.lacks_files and unit.requests.waiting:
        return Refuse(unit, unit.requests.waiting, SHUTTING_DOWN)
    if unit.is_fetching and unit.state is State.STARTING and unit.target.state:
        return Terminate(unit, unit.target.why, unit.target.restart)
    return None


def download_advanced(step: Step, unit: Unit, download: Download) -> None:
    step.update_process(unit, download=download, advanced_at=step.now)
    if unit.state is State.STARTING:
        unit.status = replace(unit.status, why=_why(download))


def fetch_ended(step: Step, unit: Unit, crash: Crash, downloaded: str | None) -> None:
    """`downloaded` is the new `Definition.downloaded`. It is None if a file is missing, and `crash` then says why."""
    for claim in unit.requests.waiting:
        claim.waiting_since = step.now
    if downloaded is not None:
        unit.definition = replace(unit.definition, file_problems=(), downloaded=downloaded)
        unit.learned = replace(unit.learned, downloaded=downloaded, estimate=UNSET)
        if unit.state is State.STARTING:
            step.move(unit, Move.TERMINATE, Why(Reason.FILES, "its files are there"))
    if unit.state is State.STOPPING:
        unit.process = None
        step.apply_target(unit, unit.status.why)
        step.world.reading_ended = -math.inf
    else:
        recovery.process_exited(step, unit, crash)


def _why(download: Download) -> Why:
    if not download.source:
        return Why(Reason.FILES, "looking for its files")
    sizes = " of ".join(format_size(size) for size in (download.done, download.total) if size)
    return Why(Reason.FILES, f"downloading {download.source}" + (f": {sizes}" if download.done else ""))
