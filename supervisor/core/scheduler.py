"""What happens next: a pure function of the world and the time. docs/sharing-a-gpu.md gives the policy in words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from supervisor.core import room
from supervisor.core.decisions import (
    Decision,
    Drain,
    EndLease,
    Grant,
    GrantLease,
    Halt,
    Launch,
    Measure,
    Park,
    Refuse,
    Resume,
    Settle,
    TryFullProfile,
    Unpark,
    Wait,
)
from supervisor.core.events import MAKING_ROOM
from supervisor.core.lifecycle import ALIVE, DOWN, RUNNING, SERVING, State
from supervisor.core.quantities import format_duration, format_size
from supervisor.core.workers import awaits_worker, units_on_worker
from supervisor.core.world import Claim, Comeback, Lease, Refusal, Unit, Wish, World

READING_IS_FRESH = 0.25
RESULTS_GRACE = 3.0
"""How long an elastic unit outlives its last job, because its results are gone with the process."""
REGROW_AFTER_IDLE = 2.0
SHORT_BACKOFF = 2.0
"""A unit that will retry this soon keeps its turn on the GPU."""
_NO_ROOM = "there is no room for {0} beside {1}; reload later, or run `supervisorctl swap {0}`"
_WISH_TEXT = {Wish.SLEEP: "asked to sleep", Wish.STOP: "stopped by an operator", Wish.REMOVE: "removed from the config"}


@dataclass(frozen=True)
class Rest:
    """Nothing is to be done before this time, unless the world changes."""

    until: float


def decide(world: World, now: float) -> Decision | Rest:
    """The most pressing decision. Apply it and ask again."""
    turn = _Turn(world, now)
    return next(turn.decisions(), None) or Rest(turn.next_deadline)


@dataclass
class _Turn:
    """One look at the world. Only its first decision is taken, so no later step has to allow for an earlier one."""

    world: World
    now: float
    next_deadline: float = math.inf
    contested: dict[int | str, str] = field(default_factory=dict)
    """GPUs and groups that an earlier demand is clearing, and that demand's name."""
    yielding: set[Unit] = field(default_factory=set)

    def passed(self, moment: float) -> bool:
        if moment > self.now:
            self.next_deadline = min(self.next_deadline, moment)
        return moment <= self.now

    def decisions(self) -> Iterator[Decision]:
        units = [unit for unit in self.world.units.values() if not _is_dormant(unit)]
        for unit in units:
            yield from self.answer_claims(unit)
            yield from self.retire(unit)
        for lease in self.world.leases.values():
            if lease.expires is not None and self.passed(lease.expires):
                yield EndLease(lease, Refusal("lapsed", f"{lease} was not renewed"))
        owed = self.world.returning.values()
        overdue = any(self.passed(memory.until) for memory in owed)
        if owed and not self.world.measuring and (overdue or self.world.measured_at == -math.inf):
            yield Measure()
        is_fresh = self.now - self.world.measured_at <= READING_IS_FRESH
        for decision in self.share_gpus(units):
            if isinstance(decision, Wait) or (is_fresh and not isinstance(decision, Measure)):
                yield decision
            elif self.world.measuring:
                return
            else:
                yield Measure()
        for unit in units:
            if unit.state is State.DRAINING and not (unit.wish or unit in self.yielding):
                yield Resume(unit)

    def answer_claims(self, unit: Unit) -> Iterator[Decision]:
        if not unit.waiting:
            return
        if refusal := self.refusal_for_all(unit):
            yield Refuse(unit, tuple(unit.waiting), refusal)
        if admitted := _admissible(unit):
            yield Grant(unit, admitted)
        if unit.state is State.STARTING:
            return
        timeout = self.world.server.queue_timeout
        if late := tuple(claim for claim in unit.waiting if self.passed(claim.queued_at + timeout)):
            behind = unit.waiting_for or f"the work that {unit.name} is finishing"
            yield Refuse(unit, late, _timed_out(unit.name, timeout, behind))

    def refusal_for_all(self, unit: Unit) -> Refusal | None:
        if unit.state is State.STOPPED:
            return Refusal("stopped", f"{unit.name} was stopped by an operator; `supervisorctl start` undoes that", 30)
        if unit.state is State.FAILED and unit.last_crash and not self.may_try_again(unit):
            message = f"{unit.name} cannot run: {unit.last_error}"
            return Refusal(unit.last_crash.cause, message, unit.retry_at - self.now)
        return None

    def may_try_again(self, unit: Unit) -> bool:
        """Nothing is evicted for a unit whose RPC worker is known to be away, unless an operator asks."""
        is_urgent = any(claim.urgent for claim in unit.waiting)
        return self.passed(unit.retry_at) and (is_urgent or not awaits_worker(self.world, unit))

    def retire(self, unit: Unit) -> Iterator[Decision]:
        is_working = unit.working or bool(units_on_worker(self.world, unit))
        unused = not (is_working or unit.waiting)
        if unit.wish and unit.state in DOWN:
            yield Settle(unit)
        elif unit.state not in RUNNING:
            return
        elif unit.wish:
            why = "restarting" if unit.comeback is Comeback.NOW else _WISH_TEXT[unit.wish]
            if unit.forced or unused or (unit.state is State.DRAINING and not is_working):
                yield Halt(unit, why, unit.comeback)
            elif unit.state is State.READY:
                yield Drain(unit, why)
        elif unused and self.world.closing:
            yield Halt(unit, "the daemon is stopping")
        elif unused and unit.state is State.READY and self.passed(_bedtime(unit)):
            yield Halt(unit, f"idle for {format_duration(unit.spec.idle)}")

    def share_gpus(self, units: list[Unit]) -> Iterator[Decision]:
        """RPC workers and restarts of held or pinned units; demands in order of arrival; what nobody is waiting for."""
        due = (unit for unit in units if unit.comeback is Comeback.NOW and unit.state in DOWN)
        protected = [unit for unit in due if self.goes_first(unit) and not self.world.closing]
        for unit in protected:
            yield from self.keep_place(unit)
        units = [unit for unit in units if unit not in protected]
        demands: list[tuple[float, Unit | Lease]] = [(unit.waiting[0].since, unit) for unit in units if _asks(unit)]
        demands += [(lease.since, lease) for lease in self.world.leases.values() if lease.expires is None]
        for _, asker in sorted(demands, key=lambda demand: demand[0]):
            yield from self.serve_lease(asker) if isinstance(asker, Lease) else self.serve_unit(asker)
        if self.world.closing:
            return
        unasked = [unit for unit in units if unit.comeback or unit.awaits_room]
        for unit in sorted(unasked, key=lambda unit: (unit.comeback is not Comeback.NOW, -unit.spec.priority)):
            if unit.comeback and not unit.waiting and unit.state in DOWN and self.passed(unit.retry_at):
                yield from self.bring_back(unit)
            elif unit.awaits_room and unit.state is State.READY and not (unit.working or unit.waiting):
                yield from self.regrow(unit)

    def goes_first(self, unit: Unit) -> bool:
        return bool(unit.traits.worker_address or (unit.launches and room.protection(unit, self.now)))

    def keep_place(self, unit: Unit) -> Iterator[Decision]:
        if unit.waiting:
            yield from self.serve_unit(unit)
        elif self.passed(unit.retry_at):
            yield from self.bring_back(unit)
        if not self.passed(unit.retry_at):
            self.contest(room.unit_wants(self.world, unit, parked=False), unit.name)

    def serve_unit(self, unit: Unit) -> Iterator[Decision]:
        work = [claim for claim in unit.waiting if not claim.visit]
        want = room.unit_wants(self.world, unit, parked=not work)
        if unit.state in DOWN and not self.passed(unit.retry_at):
            if self.passed(unit.retry_at - SHORT_BACKOFF):
                self.contest(want, unit.name)
            yield from _wait(unit, f"its next try after {unit.last_error}")
            return
        yield from self.read_gpus_after(unit.waiting[0].since)
        yield from self.try_full_profile(unit, may_evict=bool(work))
        clearance = room.clear(self.world, want, self.now)
        if not work and (holder := self.rival(want) or clearance.obstacle or _names(clearance.victims)):
            yield Refuse(unit, tuple(unit.waiting), Refusal("no_room", _NO_ROOM.format(unit.name, holder), 30))
        if clearance.obstacle and self.world.closing:
            yield Refuse(unit, tuple(unit.waiting), SHUTTING_DOWN)
        patience = 0 if any(claim.urgent for claim in work) else self.world.server.max_wait
        start = Unpark(unit) if unit.state in ALIVE else Launch(unit, "asked for", parked=not work)
        yield from self.make_room(unit, want, clearance, unit.waiting[0].since + patience, start)

    def try_full_profile(self, unit: Unit, *, may_evict: bool) -> Iterator[Decision]:
        """At a cold start, and before room is made, so that it is made for the profile that will run."""
        if unit.state in (State.ASLEEP, State.FAILED) and (want := room.wants_for_full_profile(self.world, unit)):
            clearance = room.clear(self.world, want, self.now)
            if not clearance.obstacle and (may_evict or not clearance.victims):
                yield TryFullProfile(unit)

    def read_gpus_after(self, asked_at: float) -> Iterator[Decision]:
        """Whoever frees memory and then asks must find it free, which a reading that was under way may not show."""
        if self.world.reading_began <= asked_at:
            yield Measure()

    def serve_lease(self, lease: Lease) -> Iterator[Decision]:
        yield from self.read_gpus_after(lease.since)
        want = room.lease_wants(self.world, lease)
        clearance = room.clear(self.world, want, self.now)
        timeout = self.world.server.queue_timeout
        if clearance.obstacle:
            yield EndLease(
                lease,
                Refusal("conflict", f"there is no room for it beside {clearance.obstacle}; ask for less, or later"),
            )
        gpu = self.world.gpus.get(lease.gpu)
        if gpu and (lease.memory or 0) > gpu.total:
            yield EndLease(lease, Refusal("conflict", f"GPU {lease.gpu} has only {format_size(gpu.total)}"))
        if self.passed(lease.since + timeout):
            yield EndLease(lease, _timed_out("the lease", timeout, lease.waiting_for))
        if room.fits(self.world, want, clearance.victims):
            yield from self.make_room(lease, want, clearance, -math.inf, GrantLease(lease))
        else:
            yield from _wait(lease, "programs outside the supervisor, which hold the memory")

    def make_room(
        self, asker: Unit | Lease, want: room.Want, clearance: room.Clearance, patience_ends: float, start: Decision
    ) -> Iterator[Decision]:
        name = asker.name if isinstance(asker, Unit) else str(asker)
        if blocker := clearance.obstacle or self.rival(want):
            self.wake_when_holds_end()
            yield from _wait(asker, blocker)
            return
        victims = clearance.victims
        busy = [unit for unit in victims if unit.state is State.STARTING or (unit.state in SERVING and unit.working)]
        if not victims:
            # Tried beside a pinned unit that is still loading, it would race that one for the memory.
            busy = [unit for unit in room.tenants(self.world, want.gpus) if unit.state is State.STARTING]
            if room.fits(self.world, want) or (not busy and want.gpus.isdisjoint(self.world.returning)):
                yield start
        if not busy or self.passed(patience_ends):
            self.contest(want, name)
            self.yielding.update(victims)
            for victim in victims:
                yield from self.evict(victim, MAKING_ROOM + name, want)
        yield from _wait(asker, _describe(busy) or _names(victims) or "memory to come free")

    def evict(self, unit: Unit, why: str, want: room.Want) -> Iterator[Decision]:
        if unit.state is State.READY and (unit.working or unit.traits.elastic):
            yield Drain(unit, why)
        if unit.state not in SERVING or unit.working or unit.parking or unit.wish:
            return
        if unit.traits.elastic:
            might_do = self.world.has_readings and want.need is not None
            if might_do and not unit.parked and unit not in room.group_mates(self.world, want.unit):
                yield Park(unit)
            if not self.passed(unit.last_used + RESULTS_GRACE):
                return
        yield Halt(unit, why, Comeback.WHEN_IT_FITS if unit.spec.preload else None)

    def bring_back(self, unit: Unit) -> Iterator[Decision]:
        yield from self.try_full_profile(unit, may_evict=False)
        want = room.unit_wants(self.world, unit, parked=unit.traits.elastic)
        clearance = room.clear(self.world, want, self.now)
        why = "restarting" if unit.state is State.BACKOFF or not unit.spec.preload else "preload"
        start = Launch(unit, why, parked=unit.traits.elastic)
        if any(tenant.swapped_in for tenant in room.tenants(self.world, want.gpus)) and why == "preload":
            return
        if clearance.obstacle or not all(self.gives_way(victim, unit, want) for victim in clearance.victims):
            if unit.state is State.BACKOFF or not unit.spec.preload:
                yield Settle(unit)
        elif unit.comeback is Comeback.NOW or room.fits(self.world, want, clearance.victims):
            yield from self.make_room(unit, want, clearance, math.inf, start)

    def gives_way(self, victim: Unit, unit: Unit, want: room.Want) -> bool:
        """At the first start, one preload steps aside so that the next can be measured; it is back if both fit."""
        unmeasured = want.need is None and unit.launches == 0 and self.world.has_readings
        others = (other.spec for other in self.world.units.values() if other is not victim)
        would_lose_its_place = any(spec.preload and spec.exclusions & victim.spec.exclusions for spec in others)
        return room.is_leaving(victim) or (unmeasured and victim.spec.preload and not would_lose_its_place)

    def regrow(self, unit: Unit) -> Iterator[Decision]:
        free, before = room.free_for(self.world, unit), unit.free_at_launch
        if free is None or before is None or free - before < room.capacity(self.world, unit) // 20:
            return
        uncontested = self.contested.keys().isdisjoint(room.gpus_of(self.world, unit))
        if uncontested and room.would_fit_afresh(self.world, unit) and self.passed(unit.last_used + REGROW_AFTER_IDLE):
            yield Halt(unit, "there is room for more of it now", Comeback.NOW)

    def contest(self, want: room.Want, name: str) -> None:
        self.contested |= dict.fromkeys(_stakes(want), name)

    def rival(self, want: room.Want) -> str | None:
        earlier = next((self.contested[stake] for stake in _stakes(want) if stake in self.contested), None)
        return earlier and f"{earlier}, which asked first"

    def wake_when_holds_end(self) -> None:
        for unit in self.world.units.values():
            self.passed(unit.held_until)


SHUTTING_DOWN = Refusal("shutting_down", "the supervisor is shutting down", 5)


def _is_dormant(unit: Unit) -> bool:
    return unit.state in DOWN and not (unit.waiting or unit.wish or unit.comeback)


def _bedtime(unit: Unit) -> float:
    return math.inf if unit.spec.pinned else max(unit.last_used + unit.spec.idle, unit.held_until)


def _asks(unit: Unit) -> bool:
    return bool(unit.waiting) and (unit.state in DOWN or (unit.state is State.READY and unit.parked))


def _admissible(unit: Unit) -> tuple[Claim, ...]:
    if unit.state not in SERVING:
        return ()
    if unit.state is State.DRAINING or unit.parked or any(claim.alone for claim in unit.running):
        return tuple(claim for claim in unit.waiting if claim.visit)
    if suspect := next((claim for claim in unit.waiting if claim.alone), None):
        return () if unit.running else (suspect,)
    return tuple(unit.waiting)


def _stakes(want: room.Want) -> list[int | str]:
    return [*want.gpus, *(sorted(want.unit.spec.exclusions) if want.unit else ())]


def _wait(waiter: Unit | Lease, reason: str) -> Iterator[Decision]:
    if waiter.waiting_for != reason:
        yield Wait(waiter, reason)


def _timed_out(who: str, timeout: float, behind: str) -> Refusal:
    return Refusal("queue_timeout", f"{who} waited {format_duration(timeout)} for {behind}", 30)


def _names(units: tuple[Unit, ...]) -> str:
    return ", ".join(unit.name for unit in units)


def _describe(busy: list[Unit]) -> str:
    return ", ".join(f"the {'render' if unit.has_jobs else 'work'} on {unit.name}" for unit in busy)
