"""The one owner of unit state. Facts and wishes go in; `advance` returns what the runtime has to do about them."""

import math
from collections.abc import Callable, Iterable
from typing import assert_never

from supervisor.core import decisions as do
from supervisor.core import notices, recovery, room
from supervisor.core.crash import Crash
from supervisor.core.events import Event, StateEvent
from supervisor.core.fallback import Action
from supervisor.core.ledger import Ledger
from supervisor.core.lifecycle import HEALTHY_AFTER, RUNNING, SERVING, Move, State, after, backoff
from supervisor.core.profile import FULL, Observed
from supervisor.core.scheduler import SHUTTING_DOWN, Rest, decide
from supervisor.core.spec import UnitSpec
from supervisor.core.workers import local_workers, units_on_worker
from supervisor.core.world import Claim, Comeback, Lease, Pressure, Refusal, Unit, Wish, World

Effect = do.Grant | do.Refuse | do.Launch | do.Halt | Event


class Fleet:
    def __init__(self, world: World, chance: Callable[[], float]) -> None:
        self.world = world
        self.ledger = Ledger(world)
        self.next_deadline = math.inf
        self._chance = chance
        self._effects: list[Effect] = []

    def advance(self, now: float) -> list[Effect]:
        while not isinstance(decision := decide(self.world, now), Rest):
            self._apply(decision, now)
        self.next_deadline = decision.until
        effects, self._effects = self._effects, []
        return effects

    # Requests

    def admit(self, claim: Claim) -> Refusal | None:
        unit = self.world.units.get(claim.unit)
        if self.world.closing:
            return SHUTTING_DOWN
        if unit is None or unit.wish is Wish.REMOVE:
            return notices.removed(claim.unit)
        if len(unit.waiting) + len(unit.running) >= unit.spec.max_requests and not (claim.urgent or claim.visit):
            return Refusal("queue_full", f"{unit.name} already has {unit.spec.max_requests} requests (max_requests)")
        claim.queued_at, claim.alone = claim.since, unit.traits.leaks_options
        unit.waiting.append(claim)
        for worker in local_workers(self.world, unit):
            if worker.state is State.ASLEEP:
                worker.comeback = Comeback.NOW
        return None

    def release(self, claim: Claim, now: float) -> None:
        if unit := self.world.units.get(claim.unit):
            if claim in unit.running:
                unit.running.remove(claim)
                unit.last_used = now
                unit.has_jobs |= unit.traits.elastic  # until its queue is seen to be empty
            else:
                _dequeue(unit, (claim,))
            if unit.state in SERVING:
                unit.wants_empty_gpu &= unit.is_replaying

    def report_jobs(self, unit: Unit, now: float, *, any_left: bool) -> None:
        if unit.has_jobs:
            unit.last_used = now
        unit.has_jobs = any_left and unit.state in RUNNING
        if unit.has_jobs:
            unit.parked = unit.parking = False

    def lease(self, lease: Lease) -> None:
        self.world.leases[lease.id] = lease

    def renew(self, lease: Lease, ttl: float, now: float) -> None:
        lease.ttl = ttl
        if lease.expires is not None:
            lease.expires = now + ttl

    def end_lease(self, lease: Lease, refusal: Refusal) -> None:
        if self.world.leases.pop(lease.id, None):
            self.ledger.vacate(lease)
            lease.ended = refusal
            self._effects.append(notices.lease_changed(lease, refusal.code))

    # Operators

    def wish(self, unit: Unit, wish: Wish, *, force: bool = False) -> None:
        if wish is Wish.SLEEP and unit.state is State.STOPPED:
            return
        unit.wish = max(wish, unit.wish or wish, key=lambda candidate: candidate.value)
        unit.forced |= force
        unit.comeback, unit.held_until, unit.swapped_in = None, -math.inf, False
        for user in units_on_worker(self.world, unit):
            self.wish(user, Wish.SLEEP, force=force)

    def recycle(self, unit: Unit) -> None:
        """Replace the process once its running work has ended."""
        if unit.state in RUNNING and not unit.wish:
            unit.wish, unit.comeback = Wish.SLEEP, Comeback.NOW

    def retry(self, unit: Unit, now: float) -> None:
        """What made it fail has gone."""
        if unit.state is State.FAILED:
            unit.retry_at, unit.failures, unit.comeback = now, 0, Comeback.NOW

    def enable(self, unit: Unit, now: float) -> None:
        """Let a stopped or failed unit start at once."""
        unit.wish = Wish.SLEEP if unit.wish is Wish.STOP else unit.wish
        unit.retry_at = now
        if unit.state is State.STOPPED:
            self._move(unit, Move.REST, "started by an operator", now)

    def swap(self, unit: Unit, now: float, hold: float, *, force: bool = False) -> list[Unit]:
        """Give the unit its GPUs. Returns those that have to go."""
        self.enable(unit, now)
        gpus, mates = room.gpus_of(self.world, unit), room.group_mates(self.world, unit)
        for other in self.world.units.values():
            if other in mates or not gpus.isdisjoint(room.gpus_of(self.world, other)):
                other.held_until, other.swapped_in = -math.inf, False
        rivals = {*room.tenants(self.world, gpus, but=unit), *mates} - set(local_workers(self.world, unit))
        leaving = [other for other in rivals if not other.spec.pinned]
        for other in leaving:
            self.wish(other, Wish.SLEEP, force=force)
            other.comeback = Comeback.WHEN_IT_FITS if other.spec.preload else None
        unit.held_until, unit.swapped_in = now + hold, True
        return leaving

    def define(self, new: Unit, now: float, *, force: bool = False) -> None:
        """Add a unit, or replace one of that name once its running work has ended."""
        old = self.world.units.setdefault(new.name, new)
        if old is new:
            new.since, new.profile, new.pressure = now, new.learned.profile, new.learned.pressure
            new.comeback = Comeback.NOW if new.spec.preload and new.state is not State.STOPPED else None
            return
        for user in units_on_worker(self.world, old):
            self.recycle(user)
        old.successor = new
        old.forced |= force
        if new.spec.preload or (old.state in RUNNING and old.wish in (None, Wish.REMOVE)):
            old.comeback = Comeback.NOW
        stopped = State.STOPPED in (old.state, new.state) or old.wish is Wish.STOP
        old.wish = Wish.STOP if stopped else Wish.SLEEP

    def amend(self, unit: Unit, spec: UnitSpec) -> None:
        """Take up keys that do not bear on the process."""
        if spec.preload and not unit.spec.preload and unit.state is State.ASLEEP:
            unit.comeback = Comeback.NOW
        (unit.successor or unit).spec = spec

    def close(self, *, force: bool) -> None:
        """Take no new requests. Those already here are served, unless forced."""
        self.world.closing = True
        for lease in list(self.world.leases.values()):
            self.end_lease(lease, SHUTTING_DOWN)
        for unit in self.world.units.values():
            unit.held_until = -math.inf
            if force:
                self._refuse(unit, (*unit.waiting, *unit.running), SHUTTING_DOWN)
                self.wish(unit, Wish.SLEEP, force=True)

    # Processes

    def observe(self, unit: Unit, observed: Observed) -> None:
        """Follow what the unit's new process says of itself."""
        unit.observed = observed

    def came_up(self, unit: Unit, now: float) -> None:
        if unit.state is not State.STARTING:
            return
        self._move(unit, Move.COME_UP, f"loaded in {now - unit.launched_at:.1f} s", now)
        unit.last_used, unit.futile_starts, unit.trouble_since = now, 0, None
        unit.wants_empty_gpu &= unit.is_replaying
        learned, observed = unit.learned, unit.observed
        learned.profile, learned.pressure = unit.profile, unit.pressure
        learned.trained_context = observed.trained_context or learned.trained_context
        if observed.takes_images is not None:
            learned.takes_images = observed.takes_images
        if observed.served_context and not unit.cramped:
            learned.served_context[unit.profile.name] = observed.served_context
        self.ledger.learn(unit)
        if unit.reduced:
            self._effects.append(notices.runs_reduced(unit))

    def parked(self, unit: Unit) -> None:
        """It will give no more back."""
        unit.parking = False

    def ended(self, unit: Unit, crash: Crash, now: float) -> Crash:
        """The process is gone. `crash` is how its log reads, and counts unless we were stopping the process anyway.

        Returns the crash as it is judged with what else is known, such as how full the GPU was.
        """
        if unit.state is State.STOPPING:
            self._settle(unit, unit.why, now)
        else:
            verdict = recovery.judge(self.world, unit, crash, now)
            self._recover(unit, verdict, now)
            crash = verdict.crash
        self.ledger.vacate(unit, now)
        unit.has_jobs = unit.parked = unit.parking = unit.crowded = False
        return crash

    def _recover(self, unit: Unit, verdict: recovery.Verdict, now: float) -> None:
        crash, remedy = verdict.crash, verdict.remedy
        starting = unit.state is State.STARTING
        if not starting and now - unit.launched_at >= HEALTHY_AFTER:
            unit.failures = 0
        unit.crashes += 1
        unit.trouble_since = None if verdict.fails else unit.trouble_since or (unit.launched_at if starting else now)
        unit.failures += not remedy.is_new
        unit.futile_starts = 0 if remedy.is_new else unit.futile_starts + starting
        unit.retry_at = now + backoff(unit.failures, self._chance())
        self._effects.append(notices.crashed(unit, crash, remedy.text, now))
        unit.last_crash, unit.last_error = crash, f"{crash}; {remedy.text}"
        unit.wants_empty_gpu |= remedy.action is Action.CLEAR_GPU
        unit.comeback = None if verdict.fails else unit.comeback if unit.wish else Comeback.NOW
        if remedy.profile:
            unit.profile, unit.pressure = remedy.profile, recovery.pressure_at(self.world, unit, crash)
            self._effects.append(notices.profile_changed(unit, f"{crash.cause}: {remedy.text}"))

        message = f"{unit.name} crashed each time it ran this request: {unit.last_error}"
        self._refuse(unit, verdict.culprits, Refusal(crash.cause, message, unit.retry_at - now))
        for claim in unit.running:
            claim.replays += 1
            claim.strikes += not remedy.is_new
            claim.alone |= len(unit.running) > 1 and not remedy.is_new
        unit.waiting = sorted((*unit.running, *unit.waiting), key=lambda claim: claim.since)
        unit.running.clear()
        for claim in unit.waiting:
            claim.queued_at = now
        self._move(unit, Move.GIVE_UP if verdict.fails else Move.CRASH, f"{crash.cause}: {remedy.text}", now)

    # Decisions

    def _apply(self, decision: do.Decision, now: float) -> None:  # noqa: C901  (one short case per decision)
        match decision:
            case do.Grant(unit, claims):
                _dequeue(unit, claims)
                unit.running.update(claim for claim in claims if not claim.visit)
                self._effects.append(decision)
            case do.Refuse(unit, claims, refusal):
                self._refuse(unit, claims, refusal)
            case do.Launch():
                self._launch(decision, now)
            case do.TryFullProfile(unit):
                unit.profile, unit.pressure = FULL, None
                self._effects.append(notices.profile_changed(unit, "more memory is free than when it failed"))
            case do.Drain(unit, why):
                self._move(unit, Move.DRAIN, why, now)
            case do.Resume(unit):
                unit.parking = False
                self._move(unit, Move.RESUME, "gave its memory back" if unit.parked else "the room is not needed", now)
            case do.Halt(unit, why, comeback):
                self._refuse(unit, tuple(unit.running), Refusal("interrupted", f"{unit.name} was interrupted: {why}"))
                unit.comeback = comeback
                if comeback is not Comeback.NOW:
                    unit.held_until, unit.swapped_in = -math.inf, False
                self._move(unit, Move.HALT, why, now)
                self.ledger.vacate(unit, math.inf)
                self._effects.append(decision)
            case do.Settle(unit):
                if not unit.wish:
                    unit.comeback = Comeback.WHEN_IT_FITS if unit.spec.preload else None
                self._settle(unit, "asked to sleep" if unit.wish else "there is no room to restart it", now)
            case do.Park(unit):
                unit.parked = unit.parking = True
                self.world.measured_at = -math.inf  # the last one may be from before its job
            case do.Unpark(unit):
                unit.parked = False
            case do.Wait(waiter, reason):
                waiter.waiting_for = reason
            case do.Measure():
                self.world.measuring = True
            case do.GrantLease(lease):
                lease.expires, lease.waiting_for = now + lease.ttl, ""
                self._effects.append(notices.lease_changed(lease, "granted"))
            case do.EndLease(lease, refusal):
                self.end_lease(lease, refusal)
            case _:
                assert_never(decision)

    def _launch(self, launch: do.Launch, now: float) -> None:
        unit = launch.unit
        free = room.free_for(self.world, unit)
        if unit.pressure and free is not None and unit.state is State.BACKOFF:
            # What ran the unit out of memory may have arrived after its start.
            unit.pressure = Pressure(min(unit.pressure.free, free), unit.pressure.margin)
        capacity = room.capacity(self.world, unit)
        unit.free_at_launch, unit.crowded = free, free is not None and capacity - free > capacity // 20
        unit.observed, unit.parked, unit.comeback, unit.waiting_for = Observed(), launch.parked, None, ""
        unit.launches += 1
        unit.launched_at, unit.peak_held = now, {}
        self._move(unit, Move.LAUNCH, launch.why, now)
        self._effects.append(launch)

    def _settle(self, unit: Unit, why: str, now: float) -> None:
        wish, unit.wish, unit.forced, unit.trouble_since = unit.wish, None, False, None
        if successor := unit.successor:
            self._take_over(unit, successor, now)
        if wish is Wish.STOP:
            unit.comeback = None
            self._move(unit, Move.DISABLE, "stopped by an operator", now)
        else:
            self._move(unit, Move.REST, why, now)
        if wish is Wish.REMOVE:
            self._refuse(unit, tuple(unit.waiting), notices.removed(unit.name))
            del self.world.units[unit.name]

    def _take_over(self, unit: Unit, successor: Unit, now: float) -> None:
        learned = successor.learned
        changed = unit.profile != learned.profile
        unit.spec, unit.traits, unit.learned, unit.successor = successor.spec, successor.traits, learned, None
        unit.profile, unit.pressure, unit.observed = learned.profile, learned.pressure, Observed()
        unit.failures, unit.futile_starts, unit.retry_at, unit.last_error = 0, 0, now, None
        if changed:
            self._effects.append(notices.profile_changed(unit, "reset"))

    def _move(self, unit: Unit, move: Move, why: str, now: float) -> None:
        previous, unit.state = unit.state, after(unit.state, move)
        if unit.state is not previous:
            unit.since, unit.why = now, why
            self._effects.append(StateEvent(unit=unit.name, state=unit.state, previous=previous, why=why))

    def _refuse(self, unit: Unit, claims: tuple[Claim, ...], refusal: Refusal) -> None:
        if claims:
            _dequeue(unit, claims)
            unit.running.difference_update(claims)
            self._effects.append(do.Refuse(unit, claims, refusal))


def _dequeue(unit: Unit, claims: Iterable[Claim]) -> None:
    gone = set(claims)
    unit.waiting = [claim for claim in unit.waiting if claim not in gone]
    if not unit.waiting:
        unit.waiting_for = ""
