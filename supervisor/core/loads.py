"""When a load loses its place: once nobody wants it any more, or once it looks as if it will never get ready."""

import math
from collections.abc import Iterator

from supervisor.core.crash import Cause, Crash
from supervisor.core.decisions import GiveUpLoad
from supervisor.core.lifecycle import State
from supervisor.core.quantities import format_duration
from supervisor.core.unit import Unit
from supervisor.core.world import World

UNWANTED_AFTER = 2.0
"""Seconds after its last client left. An SDK that has timed out asks again within this."""
START_TIMEOUT = 1800.0
SHORTEST_START_TIMEOUT = 3.0


def unwanted_at(unit: Unit) -> float:
    """From then on, whoever needs the room may end the load. The config wants a preload, and a unit its RPC worker."""
    is_wanted = unit.requests.waiting or unit.spec.preload or unit.traits.worker_address
    return math.inf if is_wanted or unit.state is not State.STARTING else unit.requests.last_used + UNWANTED_AFTER


def _start_timeout(world: World, unit: Unit, *, is_in_the_way: bool) -> float:
    """How long a start may go on without loading any data."""
    if unit.spec.start_timeout is not None:
        return unit.spec.start_timeout
    if not is_in_the_way:
        return START_TIMEOUT
    # Half of queue_timeout leaves the unit that waits the time for a load of its own.
    has_ever_run = unit.learned.footprints or unit.learned.served_context
    never_got_ready = unit.previous_process and unit.previous_process.is_given_up and not has_ever_run
    patience = world.server.max_wait if never_got_ready else world.server.queue_timeout / 2
    return min(max(patience, SHORTEST_START_TIMEOUT), START_TIMEOUT)


def give_up_if_overdue(world: World, unit: Unit, now: float, in_the_way_of: str | None = None) -> GiveUpLoad | None:
    if now < _give_up_at(world, unit, is_in_the_way=bool(in_the_way_of)):
        return None
    limit = format_duration(_start_timeout(world, unit, is_in_the_way=bool(in_the_way_of)))
    waiting = f", while {in_the_way_of} waited" if in_the_way_of else ""
    evidence = f"it loaded nothing for {limit} and was not ready{waiting}"
    return GiveUpLoad(unit, Crash(Cause.STALLED, evidence=(evidence,)))


def _give_up_at(world: World, unit: Unit, *, is_in_the_way: bool) -> float:
    if unit.state is not State.STARTING or not unit.process or unit.process.is_given_up:
        return math.inf
    return unit.process.advanced_at + _start_timeout(world, unit, is_in_the_way=is_in_the_way)


def load_deadlines(world: World, unit: Unit) -> Iterator[float]:
    if unit.state is State.STARTING:
        yield unwanted_at(unit)
        yield from (_give_up_at(world, unit, is_in_the_way=each) for each in (False, True))
