"""Which GPUs a unit uses, and how its memory is spread over them.

A command gives only a first guess, since its numbers need not be the driver's: CUDA counts the fastest card first.
Where the driver lists the unit's processes overrules it.
"""

from collections.abc import Mapping

from supervisor.core.events import WarningEvent
from supervisor.core.lifecycle import SERVING
from supervisor.core.profile import GpuName
from supervisor.core.quantities import GIB
from supervisor.core.unit import PerGpu, Unit
from supervisor.core.world import World

MORE_THAN_A_CONTEXT = GIB
"""A CUDA program can hold a bare context on each GPU that it sees. Where it holds more than this, it computes."""
BENEFIT_OF_THE_DOUBT = 1.5
"""Contexts differ in size, so a GPU takes the place of an expected one only if it holds this many times as much."""


def allowed_gpus(world: World, unit: Unit) -> frozenset[int]:
    """Until a sighting is certain, both where the unit was expected and where it seems to be."""
    if unit.named_gpus == ():
        return frozenset()
    expected, held = _expected(world, unit), _peak_held(unit)
    return expected if held.keys() <= expected else expected | sighted_on(world, unit, held)


def spread_over_gpus(world: World, unit: Unit, memory: int) -> PerGpu:
    """As the unit was measured to; or else as its command says, or by the GPUs' sizes."""
    if not (memory and (gpus := allowed_gpus(world, unit))):
        return {}
    measured = unit.learned.footprints.get(unit.profile.name, {})
    shares = measured if measured.keys() == gpus and all(measured.values()) else _shares(world, unit)
    return {gpu: int(memory * shares.get(gpu, 0) // sum(shares.values())) for gpu in gpus}


def sighted_on(world: World, unit: Unit, held: PerGpu) -> frozenset[int]:
    """The GPUs that a process with these holdings computes on: the fullest, as many as its command names."""
    expected, seen = _expected(world, unit), _seen(world, unit)
    if not (count := _count(world, unit)):
        return seen.union(held)
    count = max(count, len(seen))
    if len(held) < count:
        return expected.union(held)  # it may yet use the others, as --fit does when it needs them
    ranked = sorted(held, key=lambda gpu: held[gpu] * (BENEFIT_OF_THE_DOUBT if gpu in expected else 1), reverse=True)
    return frozenset(ranked[:count]).union(gpu for gpu in held if held[gpu] > MORE_THAN_A_CONTEXT)


def wrong_gpu_warning(world: World, unit: Unit, seen: frozenset[int]) -> WarningEvent | None:
    """For the first sighting that contradicts the config."""
    named = _named(world, unit)
    if seen <= named or not _expected(world, unit) <= named:
        return None
    cure = "`gpus` does not keep it there, so check its command" if unit.spec.gpus else "set `gpus` to choose its GPU"
    message = f"{unit.name} was expected on {_in_words(named)}, but runs on {_in_words(seen)} and is counted there"
    return WarningEvent("wrong_gpu", f"{message}; {cure}", unit=unit.name)


def has_lost_its_split(unit: Unit) -> bool:
    """A profile that lets the server place the layers also drops -ts, and so opens the GPUs that had no share."""
    return unit.profile.offload and bool(unit.traits.split)


def _expected(world: World, unit: Unit) -> frozenset[int]:
    seen = _seen(world, unit)
    return seen if seen and len(seen) >= _count(world, unit) else seen | _named(world, unit)


def _seen(world: World, unit: Unit) -> frozenset[int]:
    """Without a GPU that has since been taken out."""
    return frozenset(gpu for gpu in unit.learned.seen_on or () if gpu in world.gpus or not world.gpus)


def _count(world: World, unit: Unit) -> int:
    """How many GPUs the command uses; 0 for a script that may choose any number of them."""
    if unit.traits.is_wrapped and not _names(unit):
        return 0
    return len({*_used(world, unit), *unit.traits.side_gpus})


def _peak_held(unit: Unit) -> PerGpu:
    """A start that died says where the next one will go."""
    if unit.process and (unit.process.peak_held or unit.state in SERVING):
        return unit.process.peak_held
    died = unit.previous_process if unit.crashes.last and not unit.learned.seen_on else None
    return died.peak_held if died else {}


def _shares(world: World, unit: Unit) -> Mapping[int, float]:
    """The command's proportions, moved to the GPUs that turned out to be meant."""
    held = _peak_held(unit)
    gpus = sighted_on(world, unit, held) if held and not unit.learned.seen_on else _expected(world, unit)
    named = _named(world, unit)
    moved = dict(zip(sorted(named - gpus), sorted(gpus - named), strict=False))
    shares = {
        moved.get(gpu, gpu): share for name, share in _used(world, unit).items() for gpu in _meant(world, unit, name)
    }
    return {
        gpu: shares.get(gpu) or (world.gpus[gpu].total if gpu in world.gpus else 1)
        for gpu in gpus & shares.keys() or gpus
    }


def _named(world: World, unit: Unit) -> frozenset[int]:
    names = (*_used(world, unit), *unit.traits.side_gpus)
    return frozenset(gpu for name in names for gpu in _meant(world, unit, name))


def _used(world: World, unit: Unit) -> dict[GpuName, float | None]:
    """The GPUs that hold the model, each with its share if the command gives one."""
    names = _names(unit) or sorted(_default_gpus(world))
    split = () if has_lost_its_split(unit) else unit.traits.split
    return {name: share for name, share in zip(names, split, strict=False) if share} or dict.fromkeys(names)


def _names(unit: Unit) -> tuple[GpuName, ...] | None:
    return unit.traits.gpus or unit.spec.gpus


def _meant(world: World, unit: Unit, name: GpuName) -> frozenset[int]:
    """The GPUs that a name can stand for."""
    if isinstance(name, int):
        return frozenset({name})
    by_uuid = [index for index, gpu in world.gpus.items() if gpu.uuid.startswith(name)]
    return frozenset(by_uuid or unit.spec.gpus or world.gpus or _default_gpus(world))


def _default_gpus(world: World) -> frozenset[int]:
    """If no GPU can be read, those that the config names."""
    cards = [index for index, gpu in world.gpus.items() if not gpu.is_integrated]
    named = (name for unit in world.units.values() for name in _names(unit) or () if isinstance(name, int))
    return frozenset(cards or world.gpus or (0, *named))


def _in_words(gpus: frozenset[int]) -> str:
    return f"GPU {' and '.join(map(str, sorted(gpus)))}"
