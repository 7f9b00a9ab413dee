"""What an event says about how a unit is doing."""

import math
from enum import IntEnum

from msgspec import Struct

from supervisor.core import room, sentences
from supervisor.core.crash import Crash
from supervisor.core.events import CrashEvent, Event, StateEvent, WarningEvent
from supervisor.core.lifecycle import CRASHES_OF_A_LOOP, SPAN_OF_A_LOOP, State
from supervisor.core.profile import FULL
from supervisor.core.unit import Unit
from supervisor.core.world import World


class Condition(IntEnum):
    """From best to worst. A unit that sleeps or starts keeps the one it had. The numbers are stored."""

    WELL = 0
    REDUCED = 1
    CRASHED = 2
    FAILED = 3


class News(Struct, frozen=True):
    condition: Condition
    event: Event
    words: tuple[str, ...] = ()
    """The words of `on` that ask for it. Whether it is also "recovered" depends on what came before."""
    sentence: str = ""
    detail: str = ""
    """News with the same condition and detail is a repeat."""
    is_passing: bool = False
    """A crash on the way to a reduction or a failure, which will be the real news."""
    is_fatal: bool = False
    """A crash whose failure is the very next news."""


def news_in(event: Event, unit: Unit, world: World) -> News | None:
    """`unit` is as the step that made the event has left it."""
    crash = unit.crashes.last
    match event:
        case CrashEvent() if crash:
            return _crash_news(event, unit, crash)
        case StateEvent(state=State.FAILED) if crash:
            sentence = sentences.failed(unit, crash, room.largest_holders(world, unit))
            return News(Condition.FAILED, event, ("failed",), sentence, "memory" if crash.cause.is_oom else crash.cause)
        case WarningEvent(code="reduced"):
            return News(Condition.REDUCED, event, ("reduced",), sentences.reduced(unit), sentences.changes(unit))
        case StateEvent(state=State.READY, previous=State.STARTING) if not unit.is_reduced:
            return News(Condition.WELL, event)
    return None


def _crash_news(event: CrashEvent, unit: Unit, crash: Crash) -> News:
    if unit.state is State.FAILED:
        return News(Condition.CRASHED, event, ("crash",), sentences.failed(unit, crash), is_fatal=True)
    had_served = bool(unit.previous_process and unit.previous_process.ready_at < math.inf)
    recent = [at for at in unit.crashes.while_serving if at >= unit.status.since - SPAN_OF_A_LOOP]
    is_looping = had_served and len(recent) >= CRASHES_OF_A_LOOP
    is_passing = not had_served or (crash.cause.is_oom and unit.learned.profile != FULL and not is_looping)
    sentence = sentences.crashed(unit.name, crash, had_served=had_served, is_looping=is_looping)
    words = ("crash", "failed") if is_looping else ("crash",)
    return News(Condition.CRASHED, event, words, sentence, is_passing=is_passing)
