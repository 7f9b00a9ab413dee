"""What happens next, as a pure function of the world and the time. sharing.py has the part about GPUs."""

import math
from collections.abc import Iterator

from supervisor.core import decisions as do
from supervisor.core import sentences
from supervisor.core.claim import Refusal
from supervisor.core.fetching import interrupt_fetch, next_fetch
from supervisor.core.footprints import awaits_estimate
from supervisor.core.lifecycle import DAEMON_STOPPING, DOWN, RUNNING, Reason, State, Why
from supervisor.core.loads import give_up_if_overdue, load_deadlines
from supervisor.core.quantities import format_duration
from supervisor.core.sharing import GpuSharing, sharing_deadlines, timed_out
from supervisor.core.step import Decision, Refuse
from supervisor.core.turns import next_turn, times_out_at
from supervisor.core.unit import Unit
from supervisor.core.workers import awaits_worker, units_on_worker
from supervisor.core.world import World

ITS_ESTIMATE = "the estimate of its GPU memory"
READING_IS_FRESH = 0.25
"""Seconds. Nothing is started, evicted or granted on an older reading of the GPUs."""


def decide(world: World, now: float) -> Decision | None:
    """The most pressing decision, or None if there is nothing to do. Apply it and ask again."""
    units = _active_units(world)
    for unit in units:
        if decision := _answer_requests(world, unit, now) or _wind_down(world, unit, now):
            return decision
        if decision := interrupt_fetch(world, unit) or give_up_if_overdue(world, unit, now):
            return decision
    for lease in world.leases.values():
        if lease.expires is not None and now >= lease.expires:
            return do.EndLease(lease, Refusal("lapsed", f"{lease} was not renewed"))
    if world.has_leftovers:
        return None
    if _must_check_releases(world, now):
        return do.ReadGpus()
    sharing = GpuSharing(world, now)
    competing = [unit for unit in units if not (unit.lacks_files or awaits_estimate(world, unit))]
    if decision := next_fetch(world, units, now) or _explain_estimates(world, units) or sharing.decide(competing):
        is_fresh = now - world.reading_ended <= READING_IS_FRESH and not isinstance(decision, do.ReadGpus)
        if is_fresh or isinstance(decision, do.ExplainWait):
            return decision
        return None if world.awaits_reading else do.ReadGpus()
    for unit in units:
        if unit.state is State.DRAINING and not (unit.target.state or unit in sharing.victims):
            return do.StopDraining(unit)
    return None


def next_deadline(world: World, now: float) -> float:
    """The next time at which `decide` may answer differently, although nothing else has changed."""
    return min((deadline for deadline in _deadlines(world) if deadline > now), default=math.inf)


def _deadlines(world: World) -> Iterator[float]:
    timeout = world.server.queue_timeout
    for unit in _active_units(world):
        yield from (times_out_at(world, unit, claim) for claim in unit.requests.waiting)
        yield from (unit.crashes.retry_at, _idle_deadline(unit), *sharing_deadlines(world, unit))
        yield from load_deadlines(world, unit)
    yield from (lease.expires or lease.since + timeout for lease in world.leases.values())
    yield from (release.give_up_at for release in world.pending_releases.values())


def _active_units(world: World) -> list[Unit]:
    units = world.units.values()
    return [unit for unit in units if unit.process or unit.requests.waiting or unit.target.state or unit.target.restart]


def _explain_estimates(world: World, units: list[Unit]) -> Decision | None:
    untold = (unit for unit in units if unit.requests.waiting and unit.requests.waiting_for != ITS_ESTIMATE)
    return next((do.ExplainWait(unit, ITS_ESTIMATE) for unit in untold if awaits_estimate(world, unit)), None)


def _answer_requests(world: World, unit: Unit, now: float) -> Decision | None:
    if (waiting := unit.requests.waiting) and (refusal := _refusal_for_all(world, unit, now)):
        return Refuse(unit, waiting, refusal)
    if decision := next_turn(unit):
        return decision
    timeout = world.server.queue_timeout
    late = tuple(claim for claim in waiting if now >= times_out_at(world, unit, claim))
    if late and unit.state is not State.STARTING and not unit.is_fetching:
        waiting_for = unit.requests.waiting_for or f"the work that {unit.name} is finishing"
        return Refuse(unit, late, timed_out(unit.name, timeout, waiting_for))
    return None


def _refusal_for_all(world: World, unit: Unit, now: float) -> Refusal | None:
    crashes = unit.crashes
    if unit.state is State.STOPPED:
        cure = f"{sentences.command('start', unit.name)} undoes that"
        return Refusal("stopped", f"{unit.name} was stopped by an operator; {cure}", 30)
    if unit.state is not State.FAILED or not crashes.last:
        return None
    # Nothing is evicted for a unit whose RPC worker is known to be away, unless an operator asks.
    is_worth_a_try = any(claim.urgent for claim in unit.requests.waiting) or not awaits_worker(world, unit)
    if now >= crashes.retry_at and is_worth_a_try:
        return None
    message = f"{unit.name} cannot run: {sentences.explained(crashes.last, crashes.remedy)}"
    return Refusal(crashes.last.cause, message, crashes.retry_at - now)


def _wind_down(world: World, unit: Unit, now: float) -> Decision | None:
    """The next step towards the unit's target state, or towards sleep if it is idle."""
    target = unit.target
    if unit.state not in RUNNING:
        return do.ApplyTarget(unit) if target.state and unit.state in DOWN else None
    is_working = unit.is_working or bool(units_on_worker(world, unit))
    is_unused = not (is_working or unit.requests.waiting)
    if target.state:
        if target.force or is_unused or (unit.state is State.DRAINING and not is_working):
            return do.Terminate(unit, target.why, target.restart)
        return do.Drain(unit, target.why) if unit.state is State.READY else None
    if is_unused and world.closing:
        return do.Terminate(unit, DAEMON_STOPPING)
    if is_unused and now >= _idle_deadline(unit):
        idle = f"idle for {format_duration(unit.spec.idle)}"
        return do.Terminate(unit, Why(Reason.IDLE, idle, f"had been {idle}"))
    return None


def _idle_deadline(unit: Unit) -> float:
    if unit.spec.pinned or unit.state is not State.READY:
        return math.inf
    return max(unit.requests.last_used + unit.spec.idle, unit.target.held_until)


def _must_check_releases(world: World, now: float) -> bool:
    releases = () if world.awaits_reading else world.pending_releases.values()
    return any(now >= release.give_up_at or world.reading_ended == -math.inf for release in releases)
