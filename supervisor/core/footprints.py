"""How much GPU memory a unit needs."""

from supervisor.core.cards import allowed_gpus, spread_over_gpus
from supervisor.core.lifecycle import SERVING
from supervisor.core.profile import Profile
from supervisor.core.unit import PerGpu, Unit
from supervisor.core.world import World


def footprint(world: World, unit: Unit) -> PerGpu | None:
    """The most that the unit is expected to hold as it is now; None if unmeasured, or if it takes whole GPUs."""
    return expected_memory(world, unit, without_jobs=unit.has_released_memory)


def expected_memory(world: World, unit: Unit, *, without_jobs: bool) -> PerGpu | None:
    if unit.uses_no_gpu:
        return {}
    if without_jobs:
        held = unit.held if unit.state in SERVING else unit.learned.footprints.get(unit.profile.name, {})
        return dict.fromkeys(allowed_gpus(world, unit), 0) | held
    if unit.is_fit_reduced and unit.state in SERVING and unit.spec.memory is None and not unit.sizing.needs_empty_gpu:
        return unit.held
    return footprint_in(world, unit, unit.profile)


def footprint_in(world: World, unit: Unit, profile: Profile) -> PerGpu | None:
    """What the unit takes in that profile, at its full size and with jobs running."""
    if unit.sizing.needs_empty_gpu:
        return None
    if unit.spec.memory is not None:
        return spread_over_gpus(world, unit, unit.spec.memory)
    return None if unit.traits.elastic else unit.learned.footprints.get(profile.name)


def gpus_of(world: World, unit: Unit) -> frozenset[int]:
    expected = footprint(world, unit)
    return allowed_gpus(world, unit) if expected is None else frozenset(expected)


def awaits_estimate(world: World, unit: Unit) -> bool:
    return False
