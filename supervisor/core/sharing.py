"""Who gets a GPU next, and who is evicted for it. docs/sharing-a-gpu.md gives the policy in words."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from supervisor.core import decisions as do
from supervisor.core import pools, room, sentences, yielding
from supervisor.core.claim import SHUTTING_DOWN, Place, Priority, Refusal
from supervisor.core.footprints import gpus_of
from supervisor.core.lifecycle import (
    DOWN,
    RESTARTING,
    RUNNING,
    SERVING,
    SHORT_BACKOFF,
    Reason,
    State,
    Why,
    making_room_for,
)
from supervisor.core.lingering import lingers_until
from supervisor.core.loads import give_up_if_overdue, unwanted_at
from supervisor.core.quantities import format_duration, format_size
from supervisor.core.room import Demand, EvictionPlan
from supervisor.core.step import Decision, Refuse
from supervisor.core.unit import JobState, RestartPolicy, Unit
from supervisor.core.world import Holder, Lease, World

RESULTS_GRACE = 0.5
"""Seconds that an elastic unit outlives its last job, so that a client that waits can ask for what is not kept."""
REGROW_AFTER_IDLE = 2.0


def sharing_deadlines(world: World, unit: Unit) -> Iterator[float]:
    """Every time that `GpuSharing` compares with the clock for this unit."""
    yield from (unit.target.held_until, unit.crashes.retry_at - SHORT_BACKOFF)
    if _needs_room(unit):
        yield _end_of_max_wait(world, unit)
        yield from (lingers_until(world, other, unit) for other in world.units.values())
    if unit.traits.elastic:
        yield unit.requests.last_used + RESULTS_GRACE
    if _could_regrow(unit):
        yield unit.requests.last_used + REGROW_AFTER_IDLE


@dataclass
class GpuSharing:
    """One pass over the demands for GPUs, most urgent first. The pass ends at its first decision."""

    world: World
    now: float
    reserved: dict[int | str, str] = field(default_factory=dict)
    """The GPUs and groups that an earlier demand is clearing, with the name of that demand."""
    victims: dict[Unit, Place | None] = field(default_factory=dict)
    """The units that an earlier demand is evicting, with the place of the first such demand if it has one."""

    def decide(self, units: list[Unit]) -> Decision | None:
        """Outside programs; RPC workers and held or pinned units; requests and leases in order; other restarts."""
        protected = [unit for unit in units if self._restarts_first(unit)]
        others = [unit for unit in units if unit not in protected]
        askers: list[Holder] = [unit for unit in others if _needs_room(unit)]
        askers += [lease for lease in self.world.leases.values() if lease.expires is None]
        unasked = [unit for unit in others if (unit.target.restart or _could_regrow(unit)) and not self.world.closing]
        unasked.sort(key=lambda unit: (unit.target.restart is not RestartPolicy.NOW, -unit.spec.priority))
        return (
            _first(self._yield_to_named_programs(unit) for unit in units if unit.state in RUNNING)
            or _first(map(self._give_headroom_back, self.world.outside))
            or _first(map(self._restart_protected, protected))
            or _first(map(self._serve, sorted(askers, key=_place)))
            or _first(self._restart(unit) if unit.state in DOWN else self._regrow(unit) for unit in unasked)
        )

    def _yield_to_named_programs(self, unit: Unit) -> Decision | None:
        leases = yielding.leases_against(self.world, unit)
        if not leases or yielding.reason_to_stay(self.world, unit, self.now):
            return None
        self.victims.setdefault(unit, None)
        names = ", ".join(map(str, leases))
        if unit.state is State.STARTING:  # to load on would take the program's memory, or crash for want of it
            return do.Terminate(unit, making_room_for(names), unit.restart_after_eviction)
        decision = self._evict(unit, making_room_for(names), room.lease_demand(self.world, leases[0]))
        is_holding_up = unit.state is State.DRAINING and unit.requests.waiting
        return decision or (_explain_wait(unit, names) if is_holding_up else None)

    def _give_headroom_back(self, gpu: int) -> Decision | None:
        if not (unit := yielding.next_to_give_way(self.world, gpu, self.now)):
            return None
        self.victims.setdefault(unit, None)
        demand = Demand(frozenset({gpu}), {gpu: self.world.gpu_spec.headroom}, margin=0, held={})
        return self._evict(unit, making_room_for(f"outside programs, which have grown on GPU {gpu}"), demand)

    def _restarts_first(self, unit: Unit) -> bool:
        if unit.target.restart is not RestartPolicy.NOW or unit.state not in DOWN or self.world.closing:
            return False
        return bool(unit.traits.worker_address or (unit.previous_process and room.protection(unit, self.now)))

    def _restart_protected(self, unit: Unit) -> Decision | None:
        if self.now < unit.crashes.retry_at:
            self._reserve(room.unit_demand(self.world, unit), unit.name)
        return self._serve(unit) if unit.requests.waiting else self._restart(unit)

    def _serve(self, asker: Holder) -> Decision | None:
        if isinstance(asker, Unit) and asker.state in DOWN and self.now < asker.crashes.retry_at:
            if self.now >= asker.crashes.retry_at - SHORT_BACKOFF:
                self._reserve(room.unit_demand(self.world, asker, without_jobs=_has_no_work(asker)), asker.name)
            elif decision := self._send_elsewhere(asker, "its next try"):
                return decision
            after = f" after it {sentences.what_happened(crash)}" if (crash := asker.crashes.last) else ""
            return _explain_wait(asker, f"its next try{after}")
        if self.world.reading_began <= _place(asker).since:
            return do.ReadGpus()  # a caller who frees memory and then asks must find it free
        return self._serve_lease(asker) if isinstance(asker, Lease) else self._serve_unit(asker)

    def _serve_unit(self, unit: Unit) -> Decision | None:
        waiting, without_jobs = unit.requests.waiting, _has_no_work(unit)
        only_page_loads = all(claim.is_page_load for claim in waiting)
        if decision := self._try_full_profile(unit, may_evict=not only_page_loads):
            return decision
        demand = room.unit_demand(self.world, unit, without_jobs=without_jobs)
        plan = room.plan_eviction(self.world, demand, self.now)
        if only_page_loads and (holder := self._earlier_demand(demand) or plan.obstacle or _names(plan.victims)):
            advice = f"reload later, or run {sentences.command('swap', unit.name)}"
            message = f"there is no room for {unit.name} beside {holder}; {advice}"
            return Refuse(unit, waiting, Refusal("no_room", message, 30))
        if plan.obstacle and self.world.closing:
            return Refuse(unit, waiting, SHUTTING_DOWN)
        if plan.obstacle and (decision := self._send_elsewhere(unit, plan.obstacle)):
            return decision
        asked_for = Why(Reason.REQUESTED, "asked for")
        start = do.AllowJobs(unit) if unit.process else do.Launch(unit, asked_for, without_jobs=without_jobs)
        return self._make_room(unit, demand, plan, start, self._drain_at(unit, plan.victims))

    def _send_elsewhere(self, unit: Unit, obstacle: str) -> Decision | None:
        """Sends requests back to their pool, if another of its units can serve them now."""
        movable = (
            each for each in unit.requests.waiting if pools.any_can_serve(self.world, each.alternatives(), self.now)
        )
        claims = tuple(movable)
        return Refuse(unit, claims, Refusal(pools.HELD_OFF, f"{unit.name} waits for {obstacle}")) if claims else None

    def _drain_at(self, unit: Unit, victims: tuple[Unit, ...]) -> float:
        """From when the unit's requests no longer wait for the victims to fall idle by themselves."""
        priority, theirs = unit.requests.first.priority, [c.priority for v in victims for c in v.requests.claims]
        if priority is Priority.LOW:
            return math.inf
        is_urgent = priority is Priority.HIGH or any(claim.urgent for claim in unit.requests.waiting)
        return -math.inf if is_urgent or (theirs and max(theirs) < priority) else _end_of_max_wait(self.world, unit)

    def _try_full_profile(self, unit: Unit, *, may_evict: bool) -> Decision | None:
        """Decided at a cold start, and before any eviction, so that room is made for the profile that will run."""
        plan = room.plan_for_full_profile(self.world, unit, self.now)
        return do.TryFullProfile(unit) if plan and (may_evict or not plan.victims) else None

    def _serve_lease(self, lease: Lease) -> Decision | None:
        demand, gpu = room.lease_demand(self.world, lease), self.world.gpus.get(lease.gpu)
        plan, timeout = room.plan_eviction(self.world, demand, self.now), self.world.server.queue_timeout
        if plan.obstacle:
            message = f"there is no room for it beside {plan.obstacle}; ask for less, or later"
            return do.EndLease(lease, Refusal("conflict", message))
        if gpu and (lease.memory or 0) > gpu.total:
            message = f"GPU {lease.gpu} has only {format_size(gpu.total)}; ask for less"
            return do.EndLease(lease, Refusal("conflict", message))
        if self.now >= lease.since + timeout:
            return do.EndLease(lease, timed_out("the lease", timeout, lease.waiting_for))
        if not room.fits(self.world, demand, plan.victims):
            return _explain_wait(lease, "programs outside the supervisor, which hold the memory")
        return self._make_room(lease, demand, plan, do.GrantLease(lease), drain_at=-math.inf)

    def _make_room(
        self, asker: Holder, demand: Demand, plan: EvictionPlan, start: Decision, drain_at: float
    ) -> Decision | None:
        """`start` once there is room, and until then the next step of the plan. Busy victims drain from `drain_at`."""
        world, victims, name = self.world, plan.victims, asker.name if isinstance(asker, Unit) else str(asker)
        if blocker := plan.obstacle or self._earlier_demand(demand):
            return _explain_wait(asker, blocker)
        busy = [unit for unit in victims if self._is_busy(unit, asker)]
        if not victims:
            # Started beside a pinned unit that is still loading, the asker would race that one for the memory.
            busy = [unit for unit in room.units_on(world, demand.gpus) if unit.state is State.STARTING]
            if room.fits(world, demand) or (not busy and demand.gpus.isdisjoint(world.pending_releases)):
                return start
        if overdue := _first(give_up_if_overdue(world, unit, self.now, in_the_way_of=name) for unit in busy):
            return overdue
        if not busy or self.now >= drain_at:
            self._reserve(demand, name)
            rival = _place(asker) if isinstance(asker, Lease) or asker.requests.waiting else None
            self.victims = dict.fromkeys(victims, rival) | self.victims
            if decision := _first(self._evict(victim, making_room_for(name), demand) for victim in victims):
                return decision
        work = (f"the {'render' if unit.jobs is JobState.HAS_JOBS else 'work'} on {unit.name}" for unit in busy)
        return _explain_wait(asker, ", ".join(work) or _names(victims) or "memory to come free")

    def _is_busy(self, unit: Unit, asker: Holder) -> bool:
        if unit.state is State.STARTING:
            return self.now < unwanted_at(unit)
        is_lingering = isinstance(asker, Unit) and self.now < lingers_until(self.world, unit, asker)
        return unit.state in SERVING and (unit.is_working or is_lingering)

    def _evict(self, unit: Unit, why: Why, demand: Demand) -> Decision | None:
        rival = self.victims[unit]
        if self.now >= unwanted_at(unit):
            return do.Terminate(unit, why)
        if unit.state is State.STARTING and _gives_up_its_load_for(unit, rival):
            return do.Terminate(unit, why, unit.restart_after_eviction)
        if unit.state is State.READY and (unit.is_working or unit.traits.elastic):
            return do.Drain(unit, why, rival)
        if unit.state is State.DRAINING and unit.is_working and rival != unit.requests.rival:
            return do.Drain(unit, why, rival)
        if unit.state not in SERVING or unit.is_working or unit.jobs is JobState.RELEASING_MEMORY or unit.target.state:
            return None
        if unit.traits.elastic:
            may_suffice = self.world.has_readings and demand.memory is not None and not unit.has_released_memory
            if may_suffice and unit not in room.conflicting_units(self.world, demand.unit):
                return do.ReleaseMemory(unit)
            if self.now < unit.requests.last_used + RESULTS_GRACE:
                return None
        return do.Terminate(unit, why, unit.restart_after_eviction)

    def _restart(self, unit: Unit) -> Decision | None:
        """Start a unit that no request waits for."""
        if unit.requests.waiting or self.now < unit.crashes.retry_at:
            return None
        if decision := self._try_full_profile(unit, may_evict=False):
            return decision
        demand = room.unit_demand(self.world, unit, without_jobs=unit.traits.elastic)
        plan = room.plan_eviction(self.world, demand, self.now)
        is_preload = unit.spec.preload and unit.state is not State.BACKOFF
        if is_preload and any(other.target.swapped_in for other in room.units_on(self.world, demand.gpus)):
            return None
        if plan.obstacle or not all(self._gives_way(victim, unit, demand) for victim in plan.victims):
            return None if is_preload else do.CancelRestart(unit)
        if unit.target.restart is RestartPolicy.WHEN_IT_FITS and (
            not room.fits(self.world, demand, plan.victims) or yielding.would_be_crowded(self.world, unit, demand)
        ):
            return None
        why = Why(Reason.PRELOAD, "loading ahead of requests (preload)") if is_preload else RESTARTING
        start = do.Launch(unit, why, unit.traits.elastic)
        return self._make_room(unit, demand, plan, start, drain_at=math.inf)

    def _gives_way(self, victim: Unit, unit: Unit, demand: Demand) -> bool:
        """At the first start, one preload steps aside so that the next can be measured. It returns if both fit."""
        unmeasured = demand.memory is None and not unit.previous_process and self.world.has_readings
        others = (other.spec for other in self.world.units.values() if other is not victim)
        would_lose_its_place = any(spec.preload and spec.exclusions & victim.spec.exclusions for spec in others)
        return room.is_leaving(victim) or (unmeasured and victim.spec.preload and not would_lose_its_place)

    def _regrow(self, unit: Unit) -> Decision | None:
        """Restart an idle unit that runs smaller than it should for lack of memory, if memory has come free since."""
        world = self.world
        if not (unit.process and _could_regrow(unit)) or unit.is_working or unit.requests.waiting:
            return None
        free, before = room.free_for(world, unit), unit.process.free_at_launch
        if free is None or before is None or free - before < room.noticeable_change(world, unit):
            return None
        has_room = self.reserved.keys().isdisjoint(gpus_of(world, unit)) and room.would_fit_afresh(world, unit)
        if has_room and self.now >= unit.requests.last_used + REGROW_AFTER_IDLE:
            why = RESTARTING._replace(text="restarting, as the GPU has more room for it")
            return do.Terminate(unit, why, RestartPolicy.NOW)
        return None

    def _reserve(self, demand: Demand, name: str) -> None:
        self.reserved |= dict.fromkeys(_gpus_and_groups(demand), name)

    def _earlier_demand(self, demand: Demand) -> str | None:
        name = next((self.reserved[each] for each in _gpus_and_groups(demand) if each in self.reserved), None)
        return name and f"{name}, which asked first"


def timed_out(who: str, timeout: float, waiting_for: str) -> Refusal:
    message = f"{who} waited {format_duration(timeout)} for {waiting_for}; try again, or raise `queue_timeout`"
    return Refusal("queue_timeout", message, 30)


def _first(decisions: Iterable[Decision | None]) -> Decision | None:
    return next(filter(None, decisions), None)


def _place(asker: Holder) -> Place:
    return Place.of(Priority.NORMAL, asker.since) if isinstance(asker, Lease) else asker.requests.first.place


def _end_of_max_wait(world: World, unit: Unit) -> float:
    return max(unit.requests.first.since, unit.requests.gpu_wait_began) + world.server.max_wait


def _gives_up_its_load_for(unit: Unit, rival: Place | None) -> bool:
    """A high request would otherwise wait for two loads."""
    if not (rival and rival.priority is Priority.HIGH) or unit.traits.worker_address or unit.target.state:
        return False
    return all(claim.priority < Priority.HIGH and not claim.urgent for claim in unit.requests.waiting)


def _needs_room(unit: Unit) -> bool:
    has_no_room = unit.state in DOWN or (unit.state is State.READY and unit.has_released_memory)
    return has_no_room and bool(unit.requests.waiting)


def _has_no_work(unit: Unit) -> bool:
    return not any(claim.is_work for claim in unit.requests.waiting)


def _could_regrow(unit: Unit) -> bool:
    return unit.state is State.READY and (unit.is_fit_reduced or unit.profile.on_cpu)


def _gpus_and_groups(demand: Demand) -> list[int | str]:
    return [*demand.gpus, *(sorted(demand.unit.spec.exclusions) if demand.unit else ())]


def _explain_wait(waiter: Holder, waiting_for: str) -> Decision | None:
    known = waiter.waiting_for if isinstance(waiter, Lease) else waiter.requests.waiting_for
    return None if known == waiting_for else do.ExplainWait(waiter, waiting_for)


def _names(units: tuple[Unit, ...]) -> str:
    return ", ".join(unit.name for unit in units)
