"""What fits: each unit by itself as its command is written, and the units together as they run."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from supervisor.core.cards import allowed_gpus
from supervisor.core.fallback import USABLE_CONTEXT
from supervisor.core.footprints import Source, estimate_by_gpu, need
from supervisor.core.profile import FULL, Profile
from supervisor.core.quantities import MIB, format_size
from supervisor.core.room import margin_for
from supervisor.core.sizes import Sizes, largest_that_fits
from supervisor.core.together import largest_sets
from supervisor.core.unit import PerGpu, Unit
from supervisor.core.world import Holder, World

COST_OF_OFFLOAD = ", which moves layers to the slower CPU"
FlagsFor = Callable[[Unit, Profile], str]
"""Says how the unit's command would have to change to be in that profile."""


class UnitPlan(Struct, kw_only=True):
    """The GPU memory of a unit's command as it is written, once it has read a long prompt.

    `memory_bytes` is the sum of weights, KV cache and the rest. A unit `fits` if that is free with every other unit
    asleep, except the pinned ones. `largest_context` is for one request, and leaves the headroom free; 0 means none.
    `flags` are what would make it fit, and with `flags_offload` they move layers to the CPU. With `fits_itself`, the
    server's own --fit does that otherwise, and `missing_bytes` includes the --fit-target that it keeps free.
    `profile` is the one that it runs in, which is not `full` after a crash. What is not known is null, as `note` says.
    """

    name: str
    source: Source
    memory_bytes: int | None = None
    weights_bytes: int | None = None
    kv_bytes: int | None = None
    rest_bytes: int | None = None
    gpus: list[int] = []
    context: int | None = None
    largest_context: int | None = None
    fits: bool | None = None
    fits_itself: bool = False
    missing_bytes: int | None = None
    flags: str | None = None
    flags_offload: bool = False
    profile: str
    note: str | None = None

    @property
    def flags_and_cost(self) -> str | None:
        return self.flags and self.flags + COST_OF_OFFLOAD * self.flags_offload

    @property
    def problem(self) -> str | None:
        """Set for a unit that will crash when it starts."""
        if self.fits is not False or self.fits_itself:
            return None
        needs, missing = format_size(self.memory_bytes or 0), format_size(max(self.missing_bytes or 0, MIB))
        return f"it needs {needs} of GPU memory ({self.source}), which is {missing} more than there is for it"


class GpuPlan(Struct):
    """`available_bytes` is what units can have: the rest is held by the driver and by outside programs."""

    index: int
    total_bytes: int
    available_bytes: int


class Plan(Struct):
    """Each list in `together` can be loaded at once, and has no room for one more. There may be more such lists."""

    units: list[UnitPlan]
    together: list[list[str]]
    together_is_complete: bool
    gpus: list[GpuPlan]
    headroom_bytes: int


class _Start(NamedTuple):
    """The unit's command as it is written, started with so much room."""

    memory: PerGpu | None
    source: Source
    sizes: Sizes | None = None
    """Adds up to `memory`, at the context that the server would have."""


class _Share(NamedTuple):
    """What a unit takes beside others."""

    unit: Unit
    memory: PerGpu
    whole_gpus: frozenset[int] = frozenset()


def make_plan(world: World, flags_for: FlagsFor) -> Plan:
    available = {index: _available_to_units(world, index) for index in world.gpus}
    units = [unit for unit in world.units.values() if not unit.target.removed]
    pinned = [_share(world, unit, available) for unit in units if unit.spec.pinned]

    def room_for(unit: Unit) -> PerGpu:
        others = [share.memory for share in pinned if share.unit is not unit]
        return {gpu: max(size - sum(each.get(gpu, 0) for each in others), 0) for gpu, size in available.items()}

    def fit_beside_pinned(shares: list[_Share]) -> bool:
        return _fit_together(world, pinned + shares, available)

    plans = [_plan_for(world, unit, room_for(unit), flags_for) for unit in units]
    shares = [_share(world, unit, room_for(unit)) for unit in units if not (unit.spec.pinned or unit.is_fetching)]
    sets, is_complete = largest_sets(shares, fit_beside_pinned)
    sets = sets or ([[]] if pinned and fit_beside_pinned([]) else [])
    together = [[share.unit.name for share in pinned + each] for each in sets]
    gpus = [GpuPlan(index, gpu.total, available[index]) for index, gpu in world.gpus.items()]
    return Plan(plans, together, is_complete, gpus, world.gpu_spec.headroom)


def _available_to_units(world: World, gpu: int) -> int:
    """Leases count as over, since a unit would wait for them."""
    holders: list[Holder] = [*world.units.values(), *world.leases.values()]
    held = sum(holder.held.get(gpu, 0) for holder in holders)
    held += sum(lease.program_bytes or 0 for lease in world.leases.values() if lease.gpu == gpu)
    free = max(world.gpus[gpu].free, release.free_after if (release := world.pending_releases.get(gpu)) else 0)
    return min(free + held, world.gpus[gpu].total)


# One unit


def _plan_for(world: World, unit: Unit, room: PerGpu, flags_for: FlagsFor) -> UnitPlan:
    memory, source, sizes = _start(world, unit, room)
    plan = UnitPlan(name=unit.name, source=source, profile=unit.profile_name, context=unit.traits.context)
    plan.gpus = sorted(allowed_gpus(world, unit) if memory is None else memory)
    if memory is None:
        plan.note = _why_unknown(unit)
        return plan
    plan.memory_bytes = sum(memory.values())
    if sizes:
        plan.context, plan.fits_itself = sizes.context, unit.traits.fits_layers
        plan.weights_bytes = sum(buffers.weights for buffers in sizes.devices)
        plan.kv_bytes = sum(buffers.kv for buffers in sizes.devices)
        plan.rest_bytes = plan.memory_bytes - plan.weights_bytes - plan.kv_bytes
    if unknown := memory.keys() - room.keys():
        plan.note = f"the size of GPU {min(unknown)} is not known"
        return plan
    plan.missing_bytes = _missing(unit, memory, sizes, room)
    plan.fits = not plan.missing_bytes
    if sizes:
        spare = max(world.gpu_spec.headroom, _left_by_fit(unit, sizes) * unit.traits.fits_layers)
        largest = sizes.largest_context(max(sizes.trained_context or 0, sizes.context), sizes.ubatch, spare)
        plan.largest_context = max(largest, sizes.context if plan.fits else 0)
        if not plan.fits and (cure := _cure(unit, sizes, spare)):
            plan.flags, plan.flags_offload = flags_for(unit, cure), cure.offload
    return plan


def _why_unknown(unit: Unit) -> str:
    if unit.is_fetching:
        return "it is downloading"
    if unit.traits.elastic:
        return "it takes all that is free for its jobs, unless it has `memory`"
    return f"there is no estimate: {unit.failed_estimate.why}" if unit.failed_estimate else "it has never been measured"


def _start(world: World, unit: Unit, room: PerGpu) -> _Start:
    memory, source = need(world, unit, FULL)
    gpus, sizes = estimate_by_gpu(world, unit) or ([], None)
    if not (memory and sizes and set(gpus) == memory.keys()):
        return _Start(memory, source)
    sizes = replace(sizes, free=tuple(room.get(gpu, 0) for gpu in gpus))
    if source is not Source.ESTIMATED:
        served = unit.learned.served_context.get(FULL.name) if unit.traits.least_fit_context else None
        if corrected := _adding_up_to([memory[gpu] for gpu in gpus], sizes.at(served or sizes.context)):
            return _Start(memory, source, corrected)
        if not (source is Source.MEASURED and unit.traits.fits_layers):  # or else --fit had left some on the CPU
            return _Start(memory, source)
    if (least := unit.traits.least_fit_context) and memory.keys() <= room.keys():
        chosen = sizes.largest_context(sizes.context, sizes.ubatch, _left_by_fit(unit, sizes))
        sizes = sizes.at(max(chosen, min(least, sizes.context)))
    return _Start(dict(zip(gpus, sizes.needed(sizes.context, sizes.ubatch), strict=True)), Source.ESTIMATED, sizes)


def _adding_up_to(totals: list[int], sizes: Sizes) -> Sizes | None:
    """The estimate, corrected by figures that are more trusted. None if those are too small to hold the same model."""
    devices = []
    for buffers, total, estimated in zip(sizes.devices, totals, sizes.needed(sizes.context, sizes.ubatch), strict=True):
        devices.append(replace(buffers, other=buffers.other + total - estimated))
    has_room = sum(buffers.weights + buffers.kv + buffers.compute // 2 for buffers in devices) <= sum(totals)
    return replace(sizes, devices=tuple(devices)) if has_room else None


def _left_by_fit(unit: Unit, sizes: Sizes) -> int:
    """What --fit keeps free on each GPU, less the scratch memory, of which it knows nothing."""
    return max((unit.traits.fit_target or 0) - sizes.scratch_per_token * sizes.ubatch, 0)


def _missing(unit: Unit, memory: PerGpu, sizes: Sizes | None, room: PerGpu) -> int:
    """--fit moves layers to the CPU before the GPU is full."""
    spare = _left_by_fit(unit, sizes) if sizes and unit.traits.fits_layers else 0
    return sum(max(size + spare - room[gpu], 0) for gpu, size in memory.items())


def _cure(unit: Unit, sizes: Sizes, spare: int) -> Profile | None:
    least_context = min(unit.spec.min_context or USABLE_CONTEXT, sizes.context)
    if largest := largest_that_fits(sizes, spare, least_context, max(unit.spec.min_ubatch, unit.traits.image_tokens)):
        context, ubatch = largest
        return Profile(context if context < sizes.context else None, ubatch if ubatch < sizes.ubatch else None)
    offload = Profile(offload=True, fit_target=spare + sizes.scratch_per_token * sizes.ubatch)
    return None if unit.traits.fits_layers else offload


# Several units


def _share(world: World, unit: Unit, room: PerGpu) -> _Share:
    """One of unknown size has its GPUs to itself, and so has one that --fit shrinks to fill them."""
    memory, _, sizes = _start(world, unit, room) if unit.profile == FULL else _Start(*need(world, unit, unit.profile))
    if memory is None:
        return _Share(unit, {}, allowed_gpus(world, unit))
    if not memory.keys() <= room.keys() or (sizes and unit.traits.fits_layers and _missing(unit, memory, sizes, room)):
        return _Share(unit, {}, frozenset(memory))
    return _Share(unit, memory)


def _fit_together(world: World, shares: list[_Share], available: PerGpu) -> bool:
    """As the scheduler has it: only a GPU that is shared has to keep a margin free."""
    exclusions = [each for share in shares for each in share.unit.spec.exclusions]
    if len(set(exclusions)) < len(exclusions):
        return False
    for gpu in {gpu for share in shares for gpu in (*share.memory, *share.whole_gpus)}:
        users = [share for share in shares if gpu in share.memory or gpu in share.whole_gpus]
        if any(share.whole_gpus for share in users):
            has_room = len(users) == 1 and (gpu in available or not available)
        else:
            margin = max(margin_for(world, share.unit) for share in users) if len(users) > 1 else 0
            has_room = sum(share.memory[gpu] for share in users) + margin <= available[gpu]
        if not has_room:
            return False
    return True
