"""Which GPUs a unit uses, and how its memory is spread over them."""

from supervisor.core.unit import PerGpu, Unit
from supervisor.core.world import World


def allowed_gpus(world: World, unit: Unit) -> frozenset[int]:
    named = unit.named_gpus
    if named is None:
        return _all_gpus(world)
    return frozenset().union(*({name} if isinstance(name, int) else _with_uuid(world, name) for name in named))


def _with_uuid(world: World, start: str) -> frozenset[int]:
    return frozenset(index for index, gpu in world.gpus.items() if gpu.uuid.startswith(start)) or _all_gpus(world)


def _all_gpus(world: World) -> frozenset[int]:
    """If no GPU can be read, those that the config names."""
    named = (name for unit in world.units.values() for name in unit.named_gpus or () if isinstance(name, int))
    return frozenset(world.gpus or (0, *named))


def spread_over_gpus(world: World, unit: Unit, memory: int) -> PerGpu:
    sizes = {gpu: world.gpus[gpu].total if gpu in world.gpus else 1 for gpu in allowed_gpus(world, unit)}
    return {gpu: memory * size // sum(sizes.values()) for gpu, size in sizes.items() if memory}
