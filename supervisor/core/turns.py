"""Which of a unit's requests go to its server next, and which are paused for them. docs/turns.md has this in words."""

import math
from collections.abc import Collection

from supervisor.core import decisions as do
from supervisor.core.claim import Claim, Place, Priority
from supervisor.core.lifecycle import SERVING, State
from supervisor.core.room import conflicting_units
from supervisor.core.step import Decision
from supervisor.core.unit import JobState, Unit
from supervisor.core.world import World

A_SLOT = "a free slot"
ROOM_IN_THE_CACHE = "room in the KV cache that the slots share"
LIGHT_USE_AFTER_WORK = 3.0
"""Seconds for which a draining unit still takes light use, so that a page's last requests do not swap it back in."""


def slots_of(unit: Unit) -> float:
    return unit.spec.parallel or unit.observed.slots or math.inf


def next_turn(unit: Unit) -> Decision | None:
    if unit.state not in SERVING:
        return None
    running, rival = unit.requests.running, _rival(unit)
    if rival and rival.priority is Priority.HIGH and (paused := _pausable(running)):
        return do.Pause(unit, tuple(paused))
    admitted, blocked = _admit(unit)
    if admitted:
        return do.Grant(unit, admitted)
    if not blocked:
        return None
    if blocked.priority is Priority.HIGH and (in_the_way := _to_pause_for(unit, blocked)):
        return do.Pause(unit, in_the_way)
    obstacle = _obstacle(unit, blocked, running) or A_SLOT
    is_news = unit.state is State.READY and obstacle != unit.requests.waiting_for
    return do.ExplainWait(unit, obstacle) if is_news else None


def times_out_at(world: World, unit: Unit, claim: Claim) -> float:
    """Only a wait for the GPU has a limit. Inside the server, a wait for a slot had none either."""
    will_get_its_gpu_back = claim.is_paused and not any(each.spec.pinned for each in conflicting_units(world, unit))
    if will_get_its_gpu_back or (_may_run(unit, claim) and not unit.traits.keeps_failed_options):
        return math.inf
    return max(claim.waiting_since, unit.requests.gpu_wait_began) + world.server.queue_timeout


def _rival(unit: Unit) -> Place | None:
    """None for a unit that is stopped or replaced: what it has taken on cannot wait for its return."""
    return unit.requests.rival if unit.state is State.DRAINING and not unit.target.is_final else None


def _may_run(unit: Unit, claim: Claim) -> bool:
    """Whether it waits only for other requests."""
    if unit.state not in SERVING or (unit.has_released_memory and claim.is_work):
        return False
    if unit.state is State.READY:
        return True
    if not claim.is_work:
        return not _would_prolong_the_drain(unit, claim)
    return not _runs_alone(unit, claim) and _is_served_in_a_drain(unit, claim)


def _would_prolong_the_drain(unit: Unit, claim: Claim) -> bool:
    """During a render it would not, and it may be the request to interrupt that render."""
    is_late = claim.since >= max(unit.status.since, unit.requests.last_used) + LIGHT_USE_AFTER_WORK
    return is_late and not (claim.is_page_load or unit.jobs is JobState.HAS_JOBS)


def _is_served_in_a_drain(unit: Unit, claim: Claim) -> bool:
    came_before_the_drain = claim.since < unit.status.since
    if not ((rival := _rival(unit)) and unit.process):
        return came_before_the_drain
    if claim.priority != rival.priority:
        return claim.priority > rival.priority and (came_before_the_drain or not unit.target.state)
    # All that waited for the load are served, or two long queues would swap for every request.
    return came_before_the_drain and claim.since < max(rival.since, unit.process.ready_at)


def _admit(unit: Unit) -> tuple[tuple[Claim, ...], Claim | None]:
    """The waiting requests that can start now, and the first that cannot."""
    running, admitted, blocked, is_line_held = list(unit.requests.running), list[Claim](), None, False
    for claim in unit.requests.waiting:
        if not claim.is_work:
            admitted += [claim] if _may_run(unit, claim) else []
        elif _may_run(unit, claim) and not (is_line_held and (claim.slots or _runs_alone(unit, blocked or claim))):
            if not _obstacle(unit, claim, running):
                admitted.append(claim)
                running.append(claim)
            else:
                blocked = blocked or claim
                # Later requests must not keep taking the slots of one that needs several. One that names its slot
                # has no use for the others.
                is_line_held |= not _is_its_slot_taken(claim, running)
    return tuple(admitted), blocked


def _obstacle(unit: Unit, claim: Claim, running: Collection[Claim]) -> str | None:
    """What keeps it from running beside those."""
    if running and any(_runs_alone(unit, each) for each in (claim, *running)):
        return f"the work that {unit.name} is finishing"
    if not (claim.slots and (taken := sum(each.slots for each in running))):
        return None
    if taken + claim.slots > slots_of(unit) or _is_its_slot_taken(claim, running):
        return A_SLOT
    tokens = sum(each.known_tokens for each in (claim, *running))
    return ROOM_IN_THE_CACHE if tokens > (unit.observed.shared_cells or math.inf) else None


def _runs_alone(unit: Unit, claim: Claim) -> bool:
    return unit.traits.keeps_failed_options or claim.is_suspect


def _is_its_slot_taken(claim: Claim, running: Collection[Claim]) -> bool:
    return claim.named_slot is not None and any(each.named_slot == claim.named_slot for each in running)


def _pausable(running: Collection[Claim]) -> list[Claim]:
    """Those that a high request may pause, in the order of the queue."""
    lower = (claim for claim in running if claim.priority < Priority.HIGH and claim.can_pause())
    return sorted(lower, key=lambda claim: claim.place)


def _to_pause_for(unit: Unit, claim: Claim) -> tuple[Claim, ...]:
    """As few as it takes, and those last in the queue's order. Empty if pausing all of them would not do."""
    candidates = _pausable(unit.requests.running)
    staying = set(unit.requests.running).difference(candidates)
    if _obstacle(unit, claim, staying):
        return ()
    for each in candidates:
        if not _obstacle(unit, claim, staying | {each}):
            staying.add(each)
    return tuple(each for each in candidates if each not in staying)
