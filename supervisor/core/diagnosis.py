"""Whether a server that died without giving a reason ran out of GPU memory. Its log often loses the last lines."""

from msgspec.structs import replace

from supervisor.core.cards import allowed_gpus
from supervisor.core.crash import Cause, Crash, Detail
from supervisor.core.footprints import estimate_against_free_memory
from supervisor.core.lifecycle import State
from supervisor.core.profile import Observed, ubatch_in_use
from supervisor.core.quantities import MIB, format_size
from supervisor.core.unit import Unit
from supervisor.core.world import World

UNKNOWN_RETRIES = 3
AMPLE_FREE = 768 * MIB
"""--fit leaves 1 GiB by default, which is under 5% of a large GPU and is no shortage."""
SCRATCH_PER_TOKEN = 256 << 10
"""Bytes that a backend may allocate during a request, for each token of the micro-batch."""
_FATAL_SIGNALS = ("SIGABRT", "SIGSEGV", "SIGBUS")


def is_nearly_full(free: int, total: int, scratch: int = 0) -> bool:
    return free < max(min(total // 20, AMPLE_FREE), scratch)


def is_unexplained(crash: Crash) -> bool:
    """Whether no reason was given. A script that complains and exits has given one, although we cannot classify it."""
    is_silent = crash.exit in _FATAL_SIGNALS or crash.device is not None or not crash.evidence
    return crash.cause is Cause.UNKNOWN and is_silent


def by_projection(crash: Crash, observed: Observed) -> Crash:
    """An unexplained death is out of memory if the server's own dry run had found the load too large."""
    if not (is_unexplained(crash) and (shortage := observed.projected_shortage)):
        return crash
    return replace(shortage, exit=crash.exit, evidence=(*shortage.evidence, *crash.evidence))


def diagnose(world: World, unit: Unit, crash: Crash) -> Crash:
    """The crash, as out of memory if the log, the GPU or the estimate says so. Read the GPUs after the exit first."""
    crash, is_loading = by_projection(crash, unit.observed), unit.state is State.STARTING
    if not is_unexplained(crash) or not (is_loading or unit.is_working):
        return crash
    if not (unit.traits.loses_last_lines or crash.exit in _FATAL_SIGNALS or crash.device):
        return crash
    if is_loading and crash.device:
        return replace(crash, cause=_stage_reached(unit.observed))
    if judged := _by_the_gpu(world, unit, crash):
        return judged
    if is_loading and (missing := _estimated_shortage(world, unit)):
        why = f"no reason was logged, but by its estimate it needs {format_size(missing)} more than was free"
        return replace(crash, cause=_stage_reached(unit.observed), evidence=(*crash.evidence, why))
    if is_loading and unit.observed.gpu_weights and unit.crashes.failed_starts >= UNKNOWN_RETRIES:
        why = "no reason was logged, but every start ended while the context was being allocated"
        return replace(crash, cause=_stage_reached(unit.observed), evidence=(*crash.evidence, why))
    return crash


def _by_the_gpu(world: World, unit: Unit, crash: Crash) -> Crash | None:
    if not (world.has_readings and unit.process) or unit.profile.on_cpu:
        return None
    observed, peak = unit.observed, unit.process.peak_held
    scratch = SCRATCH_PER_TOKEN * ubatch_in_use(unit.profile, observed, unit.traits)
    used = peak.keys() or allowed_gpus(world, unit)
    for index in sorted(used & world.gpus.keys()):
        gpu = world.gpus[index]
        # The driver may or may not have handed the dead process's memory back yet.
        free_at_death = min(gpu.free, abs(gpu.free - peak.get(index, 0)))
        if not is_nearly_full(free_at_death, gpu.total, scratch):
            continue
        why = f"no reason was logged, but GPU {index} had only {format_size(free_at_death)} free"
        judged = replace(crash, evidence=(*crash.evidence, why))
        if unit.state is not State.STARTING:
            return replace(judged, cause=Cause.OOM_RUNTIME)
        if crash.exit == "SIGABRT" and not observed.gpu_weights and is_nearly_full(gpu.free, gpu.total, scratch):
            return replace(judged, cause=Cause.OOM_WEIGHTS, detail=Detail.NO_GPU_CONTEXT)
        # Weights that cannot be loaded always end in exit 1. A SIGSEGV comes from a later stage.
        if crash.exit == "1" and not observed.gpu_weights and is_nearly_full(gpu.free, gpu.total):
            return replace(judged, cause=Cause.OOM_WEIGHTS)
        return replace(judged, cause=_stage_reached(observed))
    return None


def _estimated_shortage(world: World, unit: Unit) -> int:
    """Bytes that the load lacked by its estimate; 0 if the server logged a dry run, as it may then have shrunk."""
    if unit.observed.sizes or not unit.process:
        return 0
    sizes = estimate_against_free_memory(world, unit, unit.process)
    return sizes.shortage(sizes.context, sizes.ubatch) if sizes else 0


def _stage_reached(observed: Observed) -> Cause:
    """A load allocates weights, KV cache and compute buffer in turn. In doubt, lowering -c is the mildest remedy."""
    return Cause.OOM_COMPUTE if observed.has_kv_cache else Cause.OOM_KV
