"""Who holds how much of each GPU, and who has to go so that something else fits."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, combinations, islice

from msgspec import Struct

from supervisor.core.cards import allowed_gpus
from supervisor.core.footprints import expected_memory, footprint, footprint_in, gpus_of
from supervisor.core.lifecycle import ALIVE, State
from supervisor.core.profile import FULL
from supervisor.core.unit import PerGpu, Unit
from supervisor.core.workers import local_workers
from supervisor.core.world import Lease, World

MOST_VICTIM_SETS = 2000
MOST_HOLDERS_NAMED = 3


class Demand(Struct, frozen=True):
    gpus: frozenset[int]
    memory: PerGpu | None
    """Bytes needed; None if unmeasured, or if it takes whole GPUs."""
    margin: int
    held: PerGpu
    """The part of `memory` that the asker holds already."""
    unit: Unit | None = None


class EvictionPlan(Struct, frozen=True):
    victims: tuple[Unit, ...] = ()
    obstacle: str | None = None
    """The lease, hold or pinned unit that leaves no room, however many units are evicted."""


def unit_demand(world: World, unit: Unit, *, without_jobs: bool = False) -> Demand:
    memory = None if unit.sizing.needs_empty_gpu else expected_memory(world, unit, without_jobs=without_jobs)
    return _demand(world, unit, memory)


def would_fit_afresh(world: World, unit: Unit) -> bool:
    """Whether a running unit, once stopped, could start again at its full size with nobody having to go."""
    demand = _demand(world, unit, footprint_in(world, unit, unit.profile))
    return fits(world, demand) or not (units_on(world, demand.gpus, but=unit) or granted_leases(world, demand.gpus))


def plan_for_full_profile(world: World, unit: Unit, now: float) -> EvictionPlan | None:
    """None unless the unit is reduced, starts cold, and can have its full size because the pressure has gone."""
    pressure = unit.sizing.pressure if unit.state in (State.ASLEEP, State.FAILED) else None
    if not pressure or (free := free_for(world, unit)) is None or free - pressure.free < pressure.margin:
        return None
    plan = plan_eviction(world, _demand(world, unit, footprint_in(world, unit, FULL)), now)
    return None if plan.obstacle else plan


def margin_for(world: World, unit: Unit) -> int:
    """What has to stay free on a GPU that the unit shares. With less, its own --fit would make it smaller."""
    return max(world.gpu_spec.headroom, unit.profile.fit_target or unit.traits.fit_target or 0)


def _demand(world: World, unit: Unit, memory: PerGpu | None) -> Demand:
    gpus = allowed_gpus(world, unit) if memory is None else frozenset(memory)
    return Demand(gpus, memory, margin_for(world, unit), unit.held, unit)


def lease_demand(world: World, lease: Lease) -> Demand:
    memory = None if lease.memory is None else {lease.gpu: lease.memory}
    return Demand(frozenset({lease.gpu}), memory, world.gpu_spec.headroom, lease.held)


def units_on(world: World, gpus: Collection[int], but: Unit | None = None) -> list[Unit]:
    alive = (unit for unit in world.units.values() if unit.state in ALIVE and unit is not but)
    return [unit for unit in alive if not gpus_of(world, unit).isdisjoint(gpus)]


def neighbours(world: World, unit: Unit | None, gpus: Collection[int]) -> list[Unit]:
    """The other units on those GPUs, except this unit's own RPC workers, which it cannot run without."""
    workers = local_workers(world, unit)
    return [other for other in units_on(world, gpus, but=unit) if other not in workers]


def evicted_by_swap(world: World, unit: Unit) -> list[Unit]:
    rivals = dict.fromkeys((*neighbours(world, unit, gpus_of(world, unit)), *conflicting_units(world, unit)))
    return [other for other in rivals if not other.spec.pinned]


def granted_leases(world: World, gpus: Collection[int]) -> list[Lease]:
    return [lease for lease in world.leases.values() if lease.expires is not None and lease.gpu in gpus]


def largest_holders(world: World, unit: Unit) -> list[tuple[str, int]]:
    """Who else holds the most memory on the unit's GPUs, and how many bytes."""
    gpus, held = allowed_gpus(world, unit) & world.gpus.keys(), Counter[str]()
    for gpu in gpus:
        held.update(world.gpus[gpu].outsiders)
        held.update({other.name: other.held.get(gpu, 0) for other in units_on(world, (gpu,), but=unit)})
        held.update({str(lease): lease.held.get(gpu, 0) for lease in granted_leases(world, (gpu,))})
    return (+held).most_common(MOST_HOLDERS_NAMED)


def available(world: World, gpu: int, staying: Collection[Unit], leaving: Collection[Unit] | None = None) -> int:
    """Bytes that are free on a GPU and promised to nobody: now, or after `leaving` and all pending releases."""
    free = world.gpus[gpu].free
    if leaving is not None:
        if release := world.pending_releases.get(gpu):
            free = max(free, release.free_after)
        free += sum(unit.held.get(gpu, 0) for unit in leaving)
    owed = promised(world, gpu, staying)
    return 0 if owed is None else free - owed


def promised(world: World, gpu: int, staying: Collection[Unit]) -> int | None:
    """Bytes that those units and the leases do not hold yet, but may. None if one of them may take all."""
    promises = [(footprint(world, unit), unit.held) for unit in staying]
    promises += [(lease_demand(world, lease).memory, lease.held) for lease in granted_leases(world, (gpu,))]
    owed = 0
    for expected, held in promises:
        if expected is None:
            return None
        owed += max(expected.get(gpu, 0) - held.get(gpu, 0), 0)
    return owed


def free_for(world: World, unit: Unit) -> int | None:
    """What the unit's GPUs have for it, counting what it holds. None without readings."""
    gpus = allowed_gpus(world, unit) & world.gpus.keys()
    if not (world.has_readings and gpus):
        return None
    others = units_on(world, gpus, but=unit)
    if unit.profile.on_cpu:
        # It starts beside any load. Were that to count, its failure would look like memory that has come free.
        others = [other for other in others if other.state is not State.STARTING]
    staying = {gpu: [other for other in others if gpu in gpus_of(world, other)] for gpu in gpus}
    return sum(available(world, gpu, staying[gpu]) + unit.held.get(gpu, 0) for gpu in gpus)


def capacity(world: World, unit: Unit) -> int:
    return sum(world.gpus[gpu].total for gpu in allowed_gpus(world, unit) & world.gpus.keys())


def noticeable_change(world: World, unit: Unit) -> int:
    """5% of the unit's GPUs, in bytes. A smaller change in their free memory is not acted on."""
    return capacity(world, unit) // 20


def fits(world: World, demand: Demand, leaving: Collection[Unit] | None = None) -> bool:
    for gpu in demand.gpus:
        staying = [unit for unit in units_on(world, (gpu,), but=demand.unit) if unit not in (leaving or ())]
        leases = granted_leases(world, (gpu,))
        if any(lease.memory is None for lease in leases):
            return False
        shared = bool(staying or leases)
        if demand.memory is None or gpu not in world.gpus:
            if shared or (leaving is None and gpu in world.pending_releases):
                return False
            continue
        own = demand.held.get(gpu, 0)
        if available(world, gpu, staying, leaving) + own < demand.memory[gpu] + (demand.margin if shared else 0):
            return False
    return True


def conflicting_units(world: World, unit: Unit | None) -> list[Unit]:
    """The running units that share this one's group or fixed address."""
    if unit is None or not (exclusions := unit.spec.exclusions):
        return []
    alive = (other for other in world.units.values() if other.state in ALIVE and other is not unit)
    return [other for other in alive if other.spec.exclusions & exclusions and not other.is_fetching]


def is_leaving(unit: Unit) -> bool:
    return unit.state is State.STOPPING or unit.target.state is not None


def protection(unit: Unit, now: float) -> str | None:
    """Why the unit cannot be evicted, if it cannot."""
    if is_leaving(unit):
        return None
    if unit.target.held_until > now:
        return f"the hold on {unit.name}"
    return f"the pinned unit {unit.name}" if unit.spec.pinned else None


def plan_eviction(world: World, demand: Demand, now: float) -> EvictionPlan:
    """The fewest and longest-idle units whose eviction makes room, with those that are stopping anyway."""
    conflicting = conflicting_units(world, demand.unit)
    if obstacle := next(filter(None, (protection(other, now) for other in conflicting)), None):
        return EvictionPlan(obstacle=obstacle)
    present = units_on(world, demand.gpus, but=demand.unit)
    if fits(world, demand) and not conflicting:
        return EvictionPlan()
    going = (*conflicting, *(unit for unit in present if is_leaving(unit) and unit not in conflicting))
    evictable = (unit for unit in neighbours(world, demand.unit, demand.gpus) if not protection(unit, now))
    candidates = [unit for unit in evictable if unit not in going]
    candidates.sort(key=lambda unit: (*_eviction_order(unit), unit.requests.last_used))
    everyone = (*going, *candidates)
    if fits(world, demand, everyone):
        return EvictionPlan(next(_sufficient_sets(world, demand, going, candidates)))
    if obstacle := _obstacle(world, demand, present, now):
        return EvictionPlan(obstacle=obstacle)
    return EvictionPlan(everyone)


def _eviction_order(unit: Unit) -> tuple[bool, int, bool]:
    return unit.state is not State.DRAINING, unit.spec.priority, unit.is_working or unit.state is State.STARTING


def _sufficient_sets(
    world: World, demand: Demand, going: tuple[Unit, ...], candidates: list[Unit]
) -> Iterator[tuple[Unit, ...]]:
    """Sets of victims that make room, best first. None reaches further down the eviction order than it must."""
    enough = next(count for count in range(len(candidates) + 1) if fits(world, demand, (*going, *candidates[:count])))
    if enough:
        pool = [unit for unit in candidates if _eviction_order(unit) <= _eviction_order(candidates[enough - 1])]
        smaller = chain.from_iterable(combinations(pool, count) for count in range(1, enough))
        yield from (going + extra for extra in islice(smaller, MOST_VICTIM_SETS) if fits(world, demand, going + extra))
    yield (*going, *candidates[:enough])


def _obstacle(world: World, demand: Demand, present: list[Unit], now: float) -> str | None:
    """A pinned unit rules out a lease, which is a promise, but not another unit, which may fit after all."""
    if leases := granted_leases(world, demand.gpus):
        return ", ".join(map(str, leases))
    for unit in present:
        if (reason := protection(unit, now)) and (demand.unit is None or unit.target.held_until > now):
            return reason
    return None
