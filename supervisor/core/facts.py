"""What the runtime tells the fleet about requests, processes and GPUs. `process_exited` is in recovery.py."""

import math
from collections.abc import Mapping, Sequence

from msgspec import UNSET
from msgspec.structs import replace

from supervisor.core import commands, sentences
from supervisor.core.claim import ALL_SLOTS, SHUTTING_DOWN, Claim, Priority, Refusal, unit_removed
from supervisor.core.events import WarningEvent
from supervisor.core.ledger import Reading
from supervisor.core.lifecycle import RUNNING, SERVING, Move, Reason, State, Why
from supervisor.core.lingering import gaps_after_arrival
from supervisor.core.profile import Observed
from supervisor.core.sizes import Sizes
from supervisor.core.step import Step
from supervisor.core.unit import Definition, JobState, Learned, RestartPolicy, Unit
from supervisor.core.workers import local_workers
from supervisor.core.world import Holder
from supervisor.core.yielding import follow_programs


def time_passed(step: Step) -> None:
    """Changes nothing, but lets the scheduler act on its deadlines."""


def clearing_leftovers(step: Step, *, under_way: bool) -> None:
    step.world.has_leftovers = under_way
    step.world.reading_ended = -math.inf


def request_arrived(step: Step, claim: Claim) -> None:
    unit = step.world.units.get(claim.unit)
    may_end_a_render = unit and unit.jobs is JobState.HAS_JOBS and not claim.is_work
    if step.world.closing and not may_end_a_render:
        claim.refusal = SHUTTING_DOWN
    elif unit is None or unit.target.removed:
        claim.refusal = unit_removed(claim.unit)
    elif claim.is_work and not claim.urgent and _is_full(unit):
        message = f"{unit.name} already has {unit.spec.max_requests} requests; try again later, or raise `max_requests`"
        claim.refusal = Refusal("queue_full", message)
    else:
        if claim.is_work and not claim.urgent:
            gaps = gaps_after_arrival(step.world, unit, step.now)
            unit.requests = replace(unit.requests, gaps=gaps, last_asked=step.now)
        step.enqueue(unit, (claim,))
        step.world.expects_high_priority |= claim.priority is Priority.HIGH
        for worker in local_workers(step.world, unit):
            if worker.state is State.ASLEEP:
                worker.target = replace(worker.target, restart=RestartPolicy.NOW)


def request_ended(step: Step, claim: Claim, *, failed: bool = False) -> None:
    if not (unit := step.world.units.get(claim.unit)):
        return
    is_use = claim.is_work or (unit.state is State.READY and not claim.is_page_load)
    if claim in unit.requests.running and is_use:
        unit.requests = replace(unit.requests, last_used=step.now, last_priority=claim.priority)
        if unit.traits.elastic and claim.is_work:
            step.update_process(unit, jobs=JobState.HAS_JOBS)  # until its queue is seen to be empty
        if unit.traits.keeps_failed_options and failed:
            commands.restart(step, unit)
    elif claim in unit.requests.waiting and unit.state is State.STARTING:
        unit.requests = replace(unit.requests, last_used=step.now)
    step.remove_claims(unit, (claim,))
    _readmit_neighbours(unit)


def request_overflowed(step: Step, unit: Unit, claim: Claim) -> None:
    """The server dropped it, because it and others filled the KV cache that the slots share. It runs again, alone."""
    claim.slots = ALL_SLOTS
    if claim in unit.requests.running:
        step.enqueue(unit, (claim,))


def client_stalled(step: Step, claim: Claim) -> None:
    """Its client has stopped reading. The server writes on into its own buffer, and frees the slot unseen."""
    claim.slots, claim.named_slot = 0, None


def jobs_counted(step: Step, unit: Unit, count: int) -> None:
    """An elastic server has said how many jobs are in its queue."""
    if had_jobs := unit.jobs is JobState.HAS_JOBS:
        unit.requests = replace(unit.requests, last_used=step.now)
    if unit.state in RUNNING and (count or had_jobs):
        step.update_process(unit, jobs=JobState.HAS_JOBS if count else JobState.NO_JOBS)


def memory_released(step: Step, unit: Unit) -> None:
    """An elastic server has released all the memory that it is going to."""
    if unit.jobs is JobState.RELEASING_MEMORY:
        step.update_process(unit, jobs=JobState.MEMORY_RELEASED)


def process_observed(step: Step, unit: Unit, observed: Observed) -> None:
    step.update_process(unit, observed=observed)


def load_advanced(step: Step, unit: Unit) -> None:
    step.update_process(unit, advanced_at=step.now)


def process_ready(step: Step, unit: Unit) -> None:
    if unit.state is not State.STARTING:
        return
    step.move(unit, Move.BECOME_READY, Why(Reason.LOADED, f"loaded in {step.now - unit.status.since:.1f} s"))
    step.update_process(unit, ready_at=step.now, ready_unix_time=step.unix_time())
    unit.requests = replace(unit.requests, last_used=step.now)
    ended_at = unit.crashes.ended_at if unit.crashes.recovering_since is None else step.now
    unit.crashes = replace(unit.crashes, failed_starts=0, recovering_since=None, ended_at=ended_at)
    unit.learned = _learned_from_load(unit)
    step.ledger.learn_footprint(unit)
    _readmit_neighbours(unit)
    if unit.is_reduced:
        message = f"{sentences.reduction(unit)}; {sentences.command('reset', unit.name)} tries its full size"
        step.effects.append(WarningEvent("reduced", message, unit=unit.name))


def process_restarting(step: Step, unit: Unit) -> None:
    """The server is replacing its own program, in the same process. Its jobs are gone, and its requests wait again."""
    if unit.state in SERVING:
        jobs = JobState.MEMORY_RELEASED if unit.has_released_memory else JobState.NO_JOBS
        step.update_process(unit, jobs=jobs, launched_at=step.now, advanced_at=step.now, ready_at=math.inf)
        step.enqueue(unit, unit.requests.running)
        step.move(unit, Move.START_OVER, Why(Reason.RESTART, "it is restarting itself"))


def peer_returned(step: Step, unit: Unit) -> None:
    """The other machine or RPC worker whose absence made the unit fail answers again."""
    if unit.state is State.FAILED:
        unit.crashes = replace(unit.crashes, retry_at=step.now, in_a_row=0)
        unit.target = replace(unit.target, restart=RestartPolicy.NOW)


def estimated(step: Step, unit: Unit, definition: Definition, outcome: Sizes | str) -> None:
    """The dry run of that definition has ended, with the unit's sizes or with the reason why it gave none."""
    if definition.identity == unit.definition.identity:
        unit.take_estimate(outcome)


def estimates_wanted(step: Step) -> None:
    """Lets the dry runs that failed be tried again."""
    for unit in step.world.units.values():
        unit.failed_estimate = None


def gpus_read(step: Step, readings: Sequence[Reading], pids: Mapping[Holder, frozenset[int]], began: float) -> None:
    """`readings` is empty if the GPUs cannot be read."""
    step.effects += step.ledger.record(readings, pids, began, step.now)
    follow_programs(step, readings, pids)


def _is_full(unit: Unit) -> bool:
    return sum(claim.is_work for claim in unit.requests.claims) >= unit.spec.max_requests


def _readmit_neighbours(unit: Unit) -> None:
    """Once the requests that ran out of memory beside other units have been replayed, those units may return."""
    if unit.sizing.needs_empty_gpu and unit.state in SERVING:
        unit.sizing = replace(unit.sizing, needs_empty_gpu=any(claim.interruptions for claim in unit.requests.claims))


def _learned_from_load(unit: Unit) -> Learned:
    learned, observed = unit.learned, unit.observed
    served = {unit.profile.name: observed.served_context} if observed.served_context and not unit.is_fit_reduced else {}
    return replace(
        learned,
        profile=unit.profile,
        pressure=unit.sizing.pressure,
        reduction=unit.sizing.reduction or UNSET,
        served_context=learned.served_context | served,
        trained_context=observed.trained_context or learned.trained_context,
        takes_images=learned.takes_images if observed.takes_images is None else observed.takes_images,
    )
