"""What fits: each unit by itself as its command is written, and the units together as they run."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from supervisor.core.cards import allowed_gpus
from supervisor.core.fallback import USABLE_CONTEXT
from supervisor.core.footprints import Source, estimate_by_gpu, need
from supervisor.core.profile import FULL, Profile
from supervisor.core.quantities import MIB, format_size
from supervisor.core.sizes import Sizes, largest_that_fits
from supervisor.core.together import largest_sets
from supervisor.core.unit import PerGpu, Unit
from supervisor.core.world import Holder, World

FlagsFor = Callable[[Unit, Profile], str]
"""Says how the unit's command would have to change to be in that profile."""


class UnitPlan(Struct, kw_only=True):
    """The GPU memory of a unit's command as it is written, once it has read a long prompt.

    `memory_bytes` is the sum of weights, KV cache and the rest. A unit `fits` if that is free with every other unit
    asleep, except the pinned ones. `largest_context` is for one request, and leaves the headroom free; 0 means none.
    `flags` are what would make it fit. With `fits_itself`, the server's own --fit makes it smaller when it does not.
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
    profile: str
    note: str | None = None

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


class _Share(NamedTuple):
    """What a unit takes beside others."""

    unit: Unit
    memory: PerGpu
    margin: int
    whole_gpus: frozenset[int] = frozenset()


def make_plan(world: World, flags_for: FlagsFor) -> Plan:
    available = {index: _available_to_units(world, index) for index in world.gpus}
    units = [unit for unit in world.units.values() if not unit.target.removed]
    pinned = {unit: need(world, unit, unit.profile).memory or {} for unit in units if unit.spec.pinned}
    plans = {}
    for unit in units:
        room = Counter(available)
        for other in pinned.keys() - {unit}:
            room.subtract({gpu: size for gpu, size in pinned[other].items() if gpu in available})
        plans[unit] = _plan_for(world, unit, dict(room), flags_for)
    shares = [_share(world, unit, plan) for unit, plan in plans.items()]
    sets, is_complete = largest_sets(shares, lambda some: _fit_together(some, available))
    gpus = [GpuPlan(index, gpu.total, available[index]) for index, gpu in world.gpus.items()]
    together = [[share.unit.name for share in each] for each in sets]
    return Plan(list(plans.values()), together, is_complete, gpus, world.gpu_spec.headroom)


def _available_to_units(world: World, gpu: int) -> int:
    """Leases count as over, since a unit would wait for them."""
    holders: list[Holder] = [*world.units.values(), *world.leases.values()]
    free = max(world.gpus[gpu].free, release.free_after if (release := world.pending_releases.get(gpu)) else 0)
    return min(free + sum(holder.held.get(gpu, 0) for holder in holders), world.gpus[gpu].total)


def _plan_for(world: World, unit: Unit, room: PerGpu, flags_for: FlagsFor) -> UnitPlan:
    memory, source = need(world, unit, FULL)
    plan = UnitPlan(name=unit.name, source=source, profile=unit.profile_name, context=unit.traits.context)
    if memory is None:
        return replace(plan, gpus=sorted(allowed_gpus(world, unit)), note=_why_unknown(unit))
    plan = replace(plan, memory_bytes=sum(memory.values()), gpus=sorted(memory))
    sizes = _sizes_adding_up_to(memory, world, unit, source)
    plan = _with_parts(plan, sizes, sizes.context) if sizes else plan
    if not memory.keys() <= room.keys():
        return replace(plan, note=f"the size of GPU {min(memory.keys() - room.keys())} is not known")
    plan.fits_itself = bool(unit.traits.fit_target and sizes)
    margin = (unit.traits.fit_target or 0) if plan.fits_itself and source is not Source.MEASURED else 0
    plan.missing_bytes = sum(max(size + margin - room[gpu], 0) for gpu, size in memory.items())
    plan.fits = not plan.missing_bytes
    if not sizes:
        return plan
    return _with_alternatives(plan, unit, replace(sizes, free=tuple(map(room.__getitem__, memory))), world, flags_for)


def _why_unknown(unit: Unit) -> str:
    if unit.traits.elastic:
        return "it takes all that is free for its jobs, unless it has `memory`"
    why = unit.failed_estimate.why if unit.failed_estimate else "it has no dry run"
    return f"{why}; it is measured when it first runs"


def _sizes_adding_up_to(memory: PerGpu, world: World, unit: Unit, source: Source) -> Sizes | None:
    """The estimate, corrected by a figure that is more trusted. None if the two are not about the same load."""
    gpus, sizes = estimate_by_gpu(world, unit) or ([], None)
    if not sizes or not memory or set(gpus) != memory.keys():
        return None
    served = unit.learned.served_context.get(FULL.name) if source is Source.MEASURED else None
    if served and not unit.traits.context:
        sizes = sizes.at(served)
    devices = []
    for gpu in memory:
        buffers = sizes.devices[gpus.index(gpu)]
        if buffers.weights + buffers.kv > memory[gpu]:
            return None
        error = memory[gpu] - sizes.needed(sizes.context, sizes.ubatch)[gpus.index(gpu)]
        devices.append(replace(buffers, other=buffers.other + error))
    return replace(sizes, devices=tuple(devices))


def _with_parts(plan: UnitPlan, sizes: Sizes, context: int) -> UnitPlan:
    total, devices = sum(sizes.needed(context, sizes.ubatch)), sizes.at(context).devices
    weights, kv = sum(buffers.weights for buffers in devices), sum(buffers.kv for buffers in devices)
    parts = {"weights_bytes": weights, "kv_bytes": kv, "rest_bytes": total - weights - kv}
    return replace(plan, memory_bytes=total, context=context, **parts)


def _with_alternatives(plan: UnitPlan, unit: Unit, sizes: Sizes, world: World, flags_for: FlagsFor) -> UnitPlan:
    spare = max(world.gpu_spec.headroom, unit.traits.fit_target or 0)
    limit = max(sizes.trained_context or 0, sizes.context)
    plan.largest_context = max(sizes.largest_context(limit, sizes.ubatch, spare), sizes.context if plan.fits else 0)
    if plan.fits:
        return plan
    if plan.fits_itself and not unit.traits.context:
        chosen = sizes.largest_context(sizes.context, sizes.ubatch, unit.traits.fit_target or 0)
        if chosen >= USABLE_CONTEXT:  # with no -c, --fit chooses the context
            return replace(_with_parts(plan, sizes, chosen), fits=True, missing_bytes=0, largest_context=chosen)
    least_context = min(unit.spec.min_context or USABLE_CONTEXT, sizes.context)
    profile = Profile(offload=True, fit_target=max(spare + sizes.scratch_per_token * sizes.ubatch, MIB))
    if largest := largest_that_fits(sizes, spare, least_context, max(unit.spec.min_ubatch, unit.traits.image_tokens)):
        context, ubatch = largest
        profile = Profile(context if context < sizes.context else None, ubatch if ubatch < sizes.ubatch else None)
    return replace(plan, flags=flags_for(unit, profile) if largest or not plan.fits_itself else None)


def _share(world: World, unit: Unit, plan: UnitPlan) -> _Share:
    memory, source = need(world, unit, unit.profile)
    margin = max(world.gpu_spec.headroom, unit.profile.fit_target or unit.traits.fit_target or 0)
    is_squeezed = plan.fits_itself and source is Source.ESTIMATED and plan.memory_bytes != sum((memory or {}).values())
    if memory is None or is_squeezed or (plan.fits_itself and not plan.fits) or not memory.keys() <= world.gpus.keys():
        return _Share(unit, {}, margin, allowed_gpus(world, unit) if memory is None else frozenset(memory))
    return _Share(unit, memory, margin)


def _fit_together(shares: list[_Share], available: PerGpu) -> bool:
    """As the scheduler has it: a GPU that is shared keeps a margin free, and one of unknown use is not shared."""
    exclusions = [each for share in shares for each in share.unit.spec.exclusions]
    if len(set(exclusions)) < len(exclusions):
        return False
    for gpu in {gpu for share in shares for gpu in (*share.memory, *share.whole_gpus)}:
        users = [share for share in shares if gpu in share.memory or gpu in share.whole_gpus]
        if any(share.whole_gpus for share in users):
            if len(users) > 1:
                return False
        elif sum(share.memory[gpu] for share in users) + _margin(users) > available[gpu]:
            return False
    return True


def _margin(users: list[_Share]) -> int:
    return max(share.margin for share in users) if len(users) > 1 else 0
