"""How much GPU memory a unit needs, and where that figure is from."""

from enum import StrEnum, auto
from typing import NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from supervisor.core.cards import allowed_gpus, spread_over_gpus
from supervisor.core.lifecycle import DOWN, SERVING
from supervisor.core.profile import FULL, Profile
from supervisor.core.quantities import MIB
from supervisor.core.sizes import Buffers, Sizes
from supervisor.core.unit import PerGpu, Process, Unit
from supervisor.core.world import World

LARGEST_DRIVER_CONTEXT = 560 * MIB
DRIVER_CONTEXT_SHARE = 25
"""The driver's context grows with a GPU's cores, and so roughly with its memory, of which it is taken to be 1/25."""


class Source(StrEnum):
    """From the most trusted to the least."""

    DECLARED = auto()
    MEASURED = auto()
    ESTIMATED = auto()
    UNKNOWN = auto()


class Need(NamedTuple):
    memory: PerGpu | None
    """None if it is not known, or if the unit takes whole GPUs."""
    source: Source


def need(world: World, unit: Unit, profile: Profile) -> Need:
    """What the unit takes in that profile, at its full size and with jobs running."""
    if unit.is_fetching:
        return Need(None, Source.UNKNOWN)
    if unit.named_gpus == () or profile.on_cpu:
        return Need({}, Source.DECLARED)
    if unit.spec.memory is not None:
        return Need(spread_over_gpus(world, unit, unit.spec.memory), Source.DECLARED)
    ubatch = profile.ubatch or unit.traits.ubatch or 0
    if not unit.traits.elastic and (peak := unit.learned.footprints.get(profile.name)) is not None:
        still_to_come = max(ubatch - unit.learned.largest_batch.get(profile.name, 0), 0) * unit.traits.scratch_per_token
        return Need({gpu: size + still_to_come for gpu, size in peak.items()}, Source.MEASURED)
    is_only_resized = replace(profile, context=None, ubatch=None, cache_ram=None) == FULL
    if is_only_resized and (estimate := estimate_by_gpu(world, unit)):
        gpus, sizes = estimate
        needed = sizes.needed(profile.context or sizes.context, profile.ubatch or sizes.ubatch)
        return Need(dict(zip(gpus, needed, strict=True)), Source.ESTIMATED)
    return Need(None, Source.UNKNOWN)


def estimate_by_gpu(world: World, unit: Unit) -> tuple[list[int], Sizes] | None:
    """The unit's GPUs, and its estimate with a device for each. Each has a compute buffer and a driver's context."""
    if (sizes := unit.learned.estimate) is UNSET:
        return None
    whole, shares = sizes.devices[0], spread_over_gpus(world, unit, MIB)

    def part_on(gpu: int) -> Buffers:
        driver = world.gpus[gpu].total // DRIVER_CONTEXT_SHARE if gpu in world.gpus else LARGEST_DRIVER_CONTEXT
        spread = {name: getattr(whole, name) * shares[gpu] // MIB for name in ("weights", "kv", "growing_kv", "other")}
        return replace(whole, **spread | {"other": spread["other"] + min(driver, LARGEST_DRIVER_CONTEXT)})

    return list(shares), replace(sizes, devices=tuple(map(part_on, shares)))


def estimate_against_free_memory(world: World, unit: Unit, process: Process) -> Sizes | None:
    """The unit's estimate, with `free` set to what each of its GPUs has free once `process` has let go of it."""
    estimate = estimate_by_gpu(world, unit)
    if not (estimate and unit.profile == FULL and world.has_readings and set(estimate[0]) <= world.gpus.keys()):
        return None
    gpus, sizes = estimate
    return replace(sizes, free=tuple(world.gpus[gpu].free + process.held.get(gpu, 0) for gpu in gpus))


def footprint(world: World, unit: Unit) -> PerGpu | None:
    """The most that the unit is expected to hold as it is now; None if not known, or if it takes whole GPUs."""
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
    return None if unit.sizing.needs_empty_gpu else need(world, unit, profile).memory


def gpus_of(world: World, unit: Unit) -> frozenset[int]:
    expected = footprint(world, unit)
    return allowed_gpus(world, unit) if expected is None else frozenset(expected)


def is_still_to_be_estimated(unit: Unit) -> bool:
    has_failed = unit.failed_estimate and unit.failed_estimate.definition == unit.definition
    is_untried = unit.learned.estimate is UNSET and not has_failed
    return is_untried and unit.traits.has_dry_run and unit.named_gpus != () and not unit.target.blueprint


def has_no_size_yet(world: World, unit: Unit) -> bool:
    """Whether the scheduler has no figure for the unit, and a dry run may give it one."""
    has_figure = unit.learned.footprints or unit.spec.memory is not None
    return bool(world.gpus) and not has_figure and is_still_to_be_estimated(unit) and not unit.lacks_files


def awaits_estimate(world: World, unit: Unit) -> bool:
    return unit.state in DOWN and has_no_size_yet(world, unit)
