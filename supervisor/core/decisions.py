"""What the scheduler can decide. `Refuse` is in step.py."""

import math

from msgspec.structs import replace

from supervisor.core import commands, facts, room
from supervisor.core.claim import Claim, Place, Refusal
from supervisor.core.crash import Crash
from supervisor.core.lifecycle import Move, Reason, State, Why
from supervisor.core.profile import Observed
from supervisor.core.step import Decision, Refuse, Step
from supervisor.core.unit import JobState, Process, RestartPolicy, Sizing, Unit
from supervisor.core.world import Holder, Lease


class Grant(Decision):
    """Let requests go to the server."""

    unit: Unit
    claims: tuple[Claim, ...]

    def apply(self, step: Step) -> None:
        step.remove_claims(self.unit, self.claims)
        self.unit.requests = replace(self.unit.requests, running=self.unit.requests.running.union(self.claims))
        for claim in self.claims:
            claim.is_paused = False
        step.effects.append(self)


class Pause(Decision):
    """Take running requests from the server, and put them back in the queue."""

    unit: Unit
    claims: tuple[Claim, ...]

    def apply(self, step: Step) -> None:
        for claim in self.claims:
            claim.is_paused, claim.pauses = True, claim.pauses + 1
        step.enqueue(self.unit, self.claims)
        step.effects.append(self)


class Launch(Decision):
    unit: Unit
    why: Why
    without_jobs: bool = False
    """Start an elastic unit with no room for a job yet."""

    def apply(self, step: Step) -> None:
        unit = self.unit
        free, capacity = room.free_for(step.world, unit), room.capacity(step.world, unit)
        if (pressure := unit.sizing.pressure) and free is not None and unit.state is State.BACKOFF:
            # The program that ran the unit out of memory may have arrived after the unit's last start.
            unit.sizing = replace(unit.sizing, pressure=replace(pressure, free=min(pressure.free, free)))
        beside_others = free is not None and capacity - free > room.noticeable_change(step.world, unit)
        jobs = JobState.MEMORY_RELEASED if self.without_jobs else JobState.NO_JOBS
        unit.process = Process(step.now, free, beside_others, jobs, Observed(), advanced_at=step.now)
        unit.target = replace(unit.target, restart=None)
        step.move(unit, Move.LAUNCH, self.why)
        step.effects.append(self)


class TryFullProfile(Decision):
    unit: Unit

    def apply(self, step: Step) -> None:
        full = Sizing(needs_empty_gpu=self.unit.sizing.needs_empty_gpu)
        step.resize(self.unit, full, "more memory is free than when it failed")


class Drain(Decision):
    unit: Unit
    why: Why
    rival: Place | None = None

    def apply(self, step: Step) -> None:
        step.drain(self.unit, self.why, self.rival)


class StopDraining(Decision):
    unit: Unit

    def apply(self, step: Step) -> None:
        facts.memory_released(step, self.unit)
        text = "gave its memory back" if self.unit.has_released_memory else "stays, as its memory is no longer needed"
        step.move(self.unit, Move.STOP_DRAINING, Why(Reason.NOT_EVICTED, text))


class Terminate(Decision):
    unit: Unit
    why: Why
    restart: RestartPolicy | None = None

    def apply(self, step: Step) -> None:
        unit = self.unit
        interrupted = Refusal("interrupted", f"{unit.name} was interrupted: {self.why.text}")
        Refuse(unit, tuple(unit.requests.running), interrupted).apply(step)
        target = unit.target if self.restart is RestartPolicy.NOW else unit.target.without_hold()
        unit.target = replace(target, restart=self.restart)
        step.move(unit, Move.TERMINATE, self.why)
        step.ledger.expect_release(unit.held, gone_at=math.inf)
        step.update_process(unit, held={})
        step.effects.append(self)


class GiveUpLoad(Decision):
    """Kill a server that does not get ready. Its unit then fails."""

    unit: Unit
    crash: Crash

    def apply(self, step: Step) -> None:
        step.update_process(self.unit, is_given_up=True)
        step.effects.append(self)


class ApplyTarget(Decision):
    unit: Unit

    def apply(self, step: Step) -> None:
        step.apply_target(self.unit, self.unit.target.why)


class CancelRestart(Decision):
    unit: Unit

    def apply(self, step: Step) -> None:
        self.unit.target = replace(self.unit.target, restart=self.unit.restart_after_eviction)
        step.apply_target(self.unit, Why(Reason.NO_ROOM, "there was no room to restart it"))


class ReleaseMemory(Decision):
    """Ask an elastic server to free its GPU memory, which may spare it an eviction."""

    unit: Unit

    def apply(self, step: Step) -> None:
        step.update_process(self.unit, jobs=JobState.RELEASING_MEMORY)
        step.world.reading_ended = -math.inf  # the last reading may be from before its last job
        step.effects.append(self)


class AllowJobs(Decision):
    """An elastic server that had released its memory has room for jobs again."""

    unit: Unit

    def apply(self, step: Step) -> None:
        step.update_process(self.unit, jobs=JobState.NO_JOBS)


class ExplainWait(Decision):
    waiter: Holder
    waiting_for: str

    def apply(self, step: Step) -> None:
        if isinstance(self.waiter, Lease):
            self.waiter.waiting_for = self.waiting_for
        else:
            step.explain_wait(self.waiter, self.waiting_for)


class ReadGpus(Decision):
    """The sampler reads at once while `awaits_reading` is set."""

    def apply(self, step: Step) -> None:
        step.world.awaits_reading = True


class GrantLease(Decision):
    lease: Lease

    def apply(self, step: Step) -> None:
        self.lease.expires, self.lease.waiting_for = step.now + self.lease.ttl, ""
        step.effects.append(self.lease.event("granted"))


class EndLease(Decision):
    lease: Lease
    refusal: Refusal

    def apply(self, step: Step) -> None:
        commands.end_lease(step, self.lease, self.refusal)
