"""Who holds how much of each GPU, and who has to go so that something else fits."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, combinations, islice

from supervisor.core.lifecycle import ALIVE, SERVING, State
from supervisor.core.profile import FULL, Profile
from supervisor.core.workers import local_workers
from supervisor.core.world import Lease, PerGpu, Unit, World

MOST_VICTIM_SETS = 2000
MOST_HOLDERS_NAMED = 3


@dataclass(frozen=True)
class Want:
    gpus: frozenset[int]
    need: PerGpu | None
    """None when it is not known, or is all there is."""
    margin: int
    held: PerGpu
    """What the asker has of that already."""
    unit: Unit | None = None


@dataclass(frozen=True)
class Clearance:
    victims: tuple[Unit, ...] = ()
    obstacle: str | None = None
    """What rules it out, however many units go."""


def allowed_gpus(world: World, unit: Unit) -> frozenset[int]:
    named = unit.named_gpus
    if named is None:
        return _all_gpus(world)
    return frozenset().union(*({name} if isinstance(name, int) else _with_uuid(world, name) for name in named))


def _with_uuid(world: World, start: str) -> frozenset[int]:
    return frozenset(index for index, gpu in world.gpus.items() if gpu.uuid.startswith(start)) or _all_gpus(world)


def _all_gpus(world: World) -> frozenset[int]:
    """If they cannot be read, those that the config knows of."""
    named = (name for unit in world.units.values() for name in unit.named_gpus or () if isinstance(name, int))
    return frozenset(world.gpus or (0, *named))


def footprint(world: World, unit: Unit, *, parked: bool) -> PerGpu | None:
    """What the unit can be expected to hold at its peak; None if that is unknown, or all there is."""
    learned = unit.learned.footprints.get(unit.profile.name)
    if unit.named_gpus == () or unit.profile.on_cpu:
        return {}
    if parked:
        return dict.fromkeys(allowed_gpus(world, unit), 0) | (unit.held if unit.state in SERVING else learned or {})
    if unit.cramped and unit.state in SERVING and unit.spec.memory is None and not unit.wants_empty_gpu:
        return unit.held
    return footprint_in(world, unit, unit.profile)


def footprint_in(world: World, unit: Unit, profile: Profile) -> PerGpu | None:
    """What it takes when it is neither parked nor cramped."""
    if unit.wants_empty_gpu:
        return None
    if unit.spec.memory is not None:
        return _spread(world, unit, unit.spec.memory)
    return None if unit.traits.elastic else unit.learned.footprints.get(profile.name)


def _spread(world: World, unit: Unit, memory: int) -> PerGpu:
    sizes = {gpu: world.gpus[gpu].total if gpu in world.gpus else 1 for gpu in allowed_gpus(world, unit)}
    return {gpu: memory * size // sum(sizes.values()) for gpu, size in sizes.items() if memory}


def gpus_of(world: World, unit: Unit) -> frozenset[int]:
    expected = footprint(world, unit, parked=unit.parked)
    return allowed_gpus(world, unit) if expected is None else frozenset(expected)


def unit_wants(world: World, unit: Unit, *, parked: bool) -> Want:
    return _wants(world, unit, None if unit.wants_empty_gpu else footprint(world, unit, parked=parked))


def would_fit_afresh(world: World, unit: Unit) -> bool:
    """Whether a running unit, once stopped, could start again at its full size with nobody having to go."""
    want = _wants(world, unit, footprint_in(world, unit, unit.profile))
    return fits(world, want) or not (tenants(world, want.gpus, but=unit) or granted_leases(world, want.gpus))


def wants_for_full_profile(world: World, unit: Unit) -> Want | None:
    """None unless the unit is reduced, and the pressure that reduced it has gone."""
    if not unit.pressure or (free := free_for(world, unit)) is None or free - unit.pressure.free < unit.pressure.margin:
        return None
    return _wants(world, unit, footprint_in(world, unit, FULL))


def _wants(world: World, unit: Unit, need: PerGpu | None) -> Want:
    margin = max(world.gpu.headroom, unit.profile.fit_target or unit.traits.fit_target or 0)
    return Want(allowed_gpus(world, unit) if need is None else frozenset(need), need, margin, unit.held, unit)


def lease_wants(world: World, lease: Lease) -> Want:
    need = None if lease.memory is None else {lease.gpu: lease.memory}
    return Want(frozenset({lease.gpu}), need, world.gpu.headroom, lease.held)


def tenants(world: World, gpus: Collection[int], but: Unit | None = None) -> list[Unit]:
    alive = (unit for unit in world.units.values() if unit.state in ALIVE and unit is not but)
    return [unit for unit in alive if not gpus_of(world, unit).isdisjoint(gpus)]


def granted_leases(world: World, gpus: Collection[int]) -> list[Lease]:
    return [lease for lease in world.leases.values() if lease.expires is not None and lease.gpu in gpus]


def largest_holders(world: World, unit: Unit) -> list[tuple[str, int]]:
    """Who else holds the most memory on the unit's GPUs, and how many bytes."""
    gpus, held = allowed_gpus(world, unit) & world.gpus.keys(), Counter[str]()
    for gpu in gpus:
        held.update(world.gpus[gpu].outsiders)
        held.update({other.name: other.held.get(gpu, 0) for other in tenants(world, (gpu,), but=unit)})
        held.update({str(lease): lease.held.get(gpu, 0) for lease in granted_leases(world, (gpu,))})
    return (+held).most_common(MOST_HOLDERS_NAMED)


def available(world: World, gpu: int, staying: Collection[Unit], leaving: Collection[Unit] | None = None) -> int:
    """What is free on a GPU and promised to nobody: now, or once `leaving` has gone and all memory is back."""
    free = world.gpus[gpu].free
    if leaving is not None:
        if returning := world.returning.get(gpu):
            free = max(free, returning.free)
        free += sum(unit.held.get(gpu, 0) for unit in leaving)
    promises = [(footprint(world, unit, parked=unit.parked), unit.held) for unit in staying]
    promises += [(lease_wants(world, lease).need, lease.held) for lease in granted_leases(world, (gpu,))]
    for expected, held in promises:
        if expected is None:
            return 0
        free -= max(expected.get(gpu, 0) - held.get(gpu, 0), 0)
    return free


def free_for(world: World, unit: Unit) -> int | None:
    """What the unit's GPUs have for it, counting what it holds. None without readings."""
    gpus = allowed_gpus(world, unit) & world.gpus.keys()
    if not (world.has_readings and gpus):
        return None
    return sum(available(world, gpu, tenants(world, (gpu,), but=unit)) + unit.held.get(gpu, 0) for gpu in gpus)


def capacity(world: World, unit: Unit) -> int:
    return sum(world.gpus[gpu].total for gpu in allowed_gpus(world, unit) & world.gpus.keys())


def fits(world: World, want: Want, leaving: Collection[Unit] | None = None) -> bool:
    for gpu in want.gpus:
        staying = [unit for unit in tenants(world, (gpu,), but=want.unit) if unit not in (leaving or ())]
        shared = bool(staying or granted_leases(world, (gpu,)))
        if want.need is None or gpu not in world.gpus:
            if shared or (leaving is None and gpu in world.returning):
                return False
            continue
        own = want.held.get(gpu, 0)
        if available(world, gpu, staying, leaving) + own < want.need[gpu] + (want.margin if shared else 0):
            return False
    return True


def group_mates(world: World, unit: Unit | None) -> list[Unit]:
    if unit is None or not (exclusions := unit.spec.exclusions):
        return []
    alive = (other for other in world.units.values() if other.state in ALIVE and other is not unit)
    return [other for other in alive if other.spec.exclusions & exclusions]


def is_leaving(unit: Unit) -> bool:
    return unit.state is State.STOPPING or unit.wish is not None


def protection(unit: Unit, now: float) -> str | None:
    """Why the unit cannot be evicted, if it cannot."""
    if is_leaving(unit):
        return None
    if unit.held_until > now:
        return f"the hold on {unit.name}"
    return f"the pinned unit {unit.name}" if unit.spec.pinned else None


def clear(world: World, want: Want, now: float) -> Clearance:
    """The fewest and longest-idle units whose going makes room. Those already on their way out are among them."""
    mates = group_mates(world, want.unit)
    if obstacle := next(filter(None, (protection(mate, now) for mate in mates)), None):
        return Clearance(obstacle=obstacle)
    present = tenants(world, want.gpus, but=want.unit)
    if fits(world, want) and not mates:
        return Clearance()
    going = (*mates, *(unit for unit in present if is_leaving(unit) and unit not in mates))
    workers = local_workers(world, want.unit)
    candidates = sorted(
        (unit for unit in present if unit not in (*going, *workers) and not protection(unit, now)),
        key=lambda unit: (*_reluctance(unit), unit.last_used),
    )
    everyone = (*going, *candidates)
    if fits(world, want, everyone):
        return Clearance(next(_sufficient_sets(world, want, going, candidates)))
    if obstacle := _obstacle(world, want, present, now):
        return Clearance(obstacle=obstacle)
    return Clearance(everyone)


def _reluctance(unit: Unit) -> tuple[bool, int, bool]:
    return unit.state is not State.DRAINING, unit.spec.priority, unit.working or unit.state is State.STARTING


def _sufficient_sets(
    world: World, want: Want, going: tuple[Unit, ...], candidates: list[Unit]
) -> Iterator[tuple[Unit, ...]]:
    """Best first. Nobody is touched whom we are more reluctant to evict than we have to be."""
    enough = next(count for count in range(len(candidates) + 1) if fits(world, want, (*going, *candidates[:count])))
    if enough:
        pool = [unit for unit in candidates if _reluctance(unit) <= _reluctance(candidates[enough - 1])]
        smaller = chain.from_iterable(combinations(pool, count) for count in range(1, enough))
        yield from (going + extra for extra in islice(smaller, MOST_VICTIM_SETS) if fits(world, want, going + extra))
    yield (*going, *candidates[:enough])


def _obstacle(world: World, want: Want, present: list[Unit], now: float) -> str | None:
    """A unit is tried beside pinned ones, since it may fit after all. A lease is a promise, so it is not."""
    if leases := granted_leases(world, want.gpus):
        return ", ".join(map(str, leases))
    for unit in present:
        if (reason := protection(unit, now)) and (want.unit is None or unit.held_until > now):
            return reason
    return None
