"""What to do about a crash. The stage that failed picks the remedy; docs/recovery.md has the table."""

import dataclasses
from collections.abc import Callable
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from supervisor.core.crash import CURE_FOR_CUDA, Cause, Crash, Detail
from supervisor.core.profile import ASSUMED_UBATCH, FULL, LARGEST_IMAGE, Observed, Profile, Traits, ubatch_in_use
from supervisor.core.quantities import GIB, MIB, format_size
from supervisor.core.sizes import CONTEXT_STEP, Sizes, largest_that_fits
from supervisor.core.spec import UnitSpec

ASSUMED_CONTEXT = 32768
USABLE_CONTEXT = 4096
ASSUMED_GPU = 32 * GIB
SMALLEST_FIT_TARGET = 64 * MIB


class Action(Enum):
    RESTART = auto()
    CLEAR_GPU = auto()
    REDUCE = auto()
    GIVE_UP = auto()


class Remedy(Struct, frozen=True):
    action: Action
    text: str
    profile: Profile | None = None

    @property
    def is_new(self) -> bool:
        """Whether the next start will differ from the one that crashed."""
        return self.action in (Action.CLEAR_GPU, Action.REDUCE)


class PromptSize(Struct, frozen=True):
    """A prompt's length, as a range: with the server gone there is no tokenizer."""

    fewest_tokens: int = 0
    most_tokens: int = 0
    needs_one_ubatch: bool = False
    """The whole prompt must fit one micro-batch, as an embedding's does."""


@dataclasses.dataclass(frozen=True)
class CrashContext:
    """Everything that the choice of a remedy depends on."""

    crash: Crash
    spec: UnitSpec
    traits: Traits
    profile: Profile
    observed: Observed
    prompts: tuple[PromptSize, ...] = ()
    headroom: int = 0
    free: int | None = None
    """What its GPUs had free when the unit started, if they can be read."""
    gpu_size: int | None = None
    evictable: str = ""
    """The names of the units on the same GPUs that can be put to sleep."""
    holders: tuple[tuple[str, int], ...] = ()
    """Who else holds the most memory on its GPUs, and how many bytes."""
    sizes: Sizes | None = None
    """The figures of the load, if they explain why it ran out of memory."""

    @property
    def wants_a_gpu(self) -> bool:
        return not self.profile.on_cpu and () not in (self.spec.gpus, self.traits.gpus)

    @property
    def context(self) -> int:
        return self.profile.context or self.observed.context or self.traits.context or ASSUMED_CONTEXT

    @property
    def fit_target(self) -> int:
        return self.profile.fit_target or self.traits.fit_target or 0

    @property
    def image_tokens(self) -> int:
        """The micro-batch that an image needs. Only a server that has run tells for certain whether it takes any."""
        if self.observed.takes_images is None:
            return self.traits.image_tokens
        return (self.traits.image_tokens or LARGEST_IMAGE) if self.observed.takes_images else 0

    @property
    def ubatch(self) -> int:
        return ubatch_in_use(self.profile, self.observed, self.traits)

    @property
    def least_ubatch(self) -> int:
        embeddings = (prompt.most_tokens for prompt in self.prompts if prompt.needs_one_ubatch)
        return max(self.spec.min_ubatch, self.image_tokens, *embeddings)

    @property
    def least_context(self) -> int:
        full = self.traits.context or self.observed.trained_context or max(self.context, ASSUMED_CONTEXT)
        servable = (prompt.most_tokens for prompt in self.prompts if prompt.fewest_tokens <= full)
        prompt = (max(servable, default=0) // CONTEXT_STEP + 1) * CONTEXT_STEP  # a reply needs at least one token
        return max(context_floor(self.spec, full), prompt)

    def reduce(self, text: str, **changes: object) -> Remedy:
        total, each = self.observed.total_context or 0, self.observed.context or 1
        if changes.get("context") and self.traits.is_wrapped and total > each:
            changes["context_shares"] = total // each
        return Remedy(Action.REDUCE, text, replace(self.profile, **changes))


def context_floor(spec: UnitSpec, full_context: int) -> int:
    return spec.min_context or max(full_context // 4, USABLE_CONTEXT)


RemedyRule = Callable[[CrashContext], Remedy | None]


def crash_that_counts(case: CrashContext) -> Crash:
    """That CUDA did not start is no fault in a unit that wants no GPU."""
    is_harmless = case.crash.detail is Detail.CUDA_DID_NOT_START and not case.wants_a_gpu
    return replace(case.crash, detail=None) if is_harmless else case.crash


def choose_remedy(case: CrashContext) -> Remedy:
    crash = crash_that_counts(case)
    case = dataclasses.replace(case, crash=crash)
    if crash.cause is Cause.CONFIG_ERROR or crash.detail is Detail.CUDA_DID_NOT_START:
        return Remedy(Action.GIVE_UP, _without_steps(crash))
    if crash.cause is Cause.UNREACHABLE:
        # A worker that comes back is a new process, of whose memory nothing is known.
        return Remedy(Action.GIVE_UP, _without_steps(crash), FULL if case.profile != FULL else None)
    if crash.lacked_local_gpu_memory and case.evictable:
        return Remedy(Action.CLEAR_GPU, f"put {case.evictable} to sleep and retry unchanged")
    if not case.traits.adjustable or (case.profile.on_cpu and crash.lacked_local_gpu_memory):
        steps: tuple[RemedyRule, ...] = ()
    elif case.spec.fallbacks is not None:
        steps = (_next_listed,) if crash.cause.is_oom or crash.detail is Detail.GPU_TIMEOUT else ()
    else:
        steps = _steps(crash)
    if case.sizes:
        steps = tuple(dict.fromkeys(_resize if step in (_halve_ubatch, _lower_context) else step for step in steps))
    if remedy := next(filter(None, (step(case) for step in steps)), None):
        return remedy
    return _give_up(case) if crash.cause.is_oom else Remedy(Action.RESTART, _without_steps(crash))


def _steps(crash: Crash) -> tuple[RemedyRule, ...]:
    steps = _STEPS.get(crash.detail or crash.cause, ())
    gpu_only = (_raise_fit_target, _move_mmproj, _move_draft, _lower_expert_cache, _offload, _run_on_cpu)
    return tuple(step for step in steps if crash.on_gpu or step not in gpu_only)


def _without_steps(crash: Crash) -> str:
    """What to say of a crash that no change of profile answers."""
    return _WITHOUT_STEPS.get(crash.detail or crash.cause, "restart unchanged")


def _next_listed(case: CrashContext) -> Remedy | None:
    names = [None, *(fallback.name for fallback in case.spec.fallbacks or ())]
    later = names[names.index(case.profile.fallback) + 1 :]
    return case.reduce(f"switched to the fallback {later[0]}", fallback=later[0]) if later else None


def _raise_fit_target(case: CrashContext) -> Remedy | None:
    """Comes first for a run that --fit has reduced, because --fit would spend whatever another step frees."""
    if not case.observed.fit_reduced or case.observed.gpu_layers == 0:
        return None
    if case.fit_target >= (case.gpu_size or ASSUMED_GPU):
        return None
    target = max(2 * case.fit_target, SMALLEST_FIT_TARGET)
    return case.reduce(f"raised --fit-target to {target // MIB}", fit_target=target)


def _resize(case: CrashContext) -> Remedy | None:
    """Straight to the largest context and micro-batch that leave the headroom free, or else to the smallest."""
    if not (sizes := case.sizes):
        return None
    least_context, least_ubatch = smallest = _smallest(case, sizes)
    largest = largest_that_fits(sizes, case.headroom, least_context, least_ubatch)
    if not largest and replace(sizes, scratch_per_token=0).shortage(*smallest):
        return None
    context, ubatch = largest or smallest
    lowered = [("context", "-c", sizes.context, context), ("ubatch", "-ub", sizes.ubatch, ubatch)]
    changes = {key: new for key, _, old, new in lowered if new < old}
    text = " and ".join(f"{flag} from {old} to {new}" for _, flag, old, new in lowered if new < old)
    return case.reduce(f"lowered {text}", **changes) if changes else None


def _smallest(case: CrashContext, sizes: Sizes) -> tuple[int, int]:
    return min(case.least_context, sizes.context), min(case.least_ubatch, sizes.ubatch)


def _halve_ubatch(case: CrashContext) -> Remedy | None:
    ubatch = max(case.ubatch // 2, case.least_ubatch)
    return case.reduce(f"lowered -ub from {case.ubatch} to {ubatch}", ubatch=ubatch) if ubatch < case.ubatch else None


def _lower_context(case: CrashContext) -> Remedy | None:
    floor, context = case.least_context, case.context // 2
    while context > floor and _cannot_fit(case, context):
        context //= 2
    context = max(context // CONTEXT_STEP * CONTEXT_STEP, floor)
    if context >= case.context:
        return None
    return case.reduce(f"lowered -c from {case.context} to {context}", context=context)


def _cannot_fit(case: CrashContext, context: int) -> bool:
    crash = case.crash
    lacked_kv_memory = crash.cause is Cause.OOM_KV and crash.lacked_local_gpu_memory
    if not lacked_kv_memory or crash.failed_bytes is None or case.free is None:
        return False
    return crash.failed_bytes * context // case.context > case.free - case.observed.gpu_weights


def _offload(case: CrashContext) -> Remedy | None:
    if case.profile.offload or not (case.spec.offload and case.observed.can_fit):
        return None
    target = max(case.headroom + case.traits.scratch_per_token * case.ubatch, 2 * case.fit_target, MIB)
    text = "let --fit move layers to the CPU, with the full context"
    return case.reduce(text, offload=True, context=None, fit_target=target)


def _run_on_cpu(case: CrashContext) -> Remedy | None:
    """For a GPU that cannot be used at all: an offloaded server still takes a context and a compute buffer there."""
    is_last_resort = case.profile.offload or case.crash.detail is Detail.NO_GPU_CONTEXT
    if case.profile.on_cpu or not (is_last_resort and case.spec.offload and case.crash.lacked_local_gpu_memory):
        return None
    profile = Profile(on_cpu=True, cache_ram=case.profile.cache_ram)
    return Remedy(Action.REDUCE, f"moved to the CPU until the GPU has room{_who_holds_it(case)}", profile)


def _move_draft(case: CrashContext) -> Remedy | None:
    return None if case.profile.draft_on_cpu else case.reduce("moved the draft model to the CPU", draft_on_cpu=True)


def _lower_expert_cache(case: CrashContext) -> Remedy | None:
    full = case.traits.expert_cache
    current = full if case.profile.expert_cache is None else case.profile.expert_cache
    lower = current // 2 if current > full // 4 else 0
    return case.reduce(f"lowered --moe-cache-mib to {lower // MIB}", expert_cache=lower) if current else None


def _make_room_for_an_image(case: CrashContext) -> Remedy | None:
    """For a profile that was chosen before the server was known to take images."""
    full = case.traits.ubatch or ASSUMED_UBATCH
    if not case.profile.ubatch or case.profile.ubatch >= (needed := min(case.image_tokens, full)):
        return None
    return case.reduce(f"raised -ub to {needed}, for images", ubatch=needed if needed < full else None)


def _move_mmproj(case: CrashContext) -> Remedy | None:
    if case.profile.mmproj_on_cpu:
        return None
    return case.reduce("moved the projector to the CPU (--no-mmproj-offload)", mmproj_on_cpu=True)


def _lower_cache_ram(case: CrashContext) -> Remedy | None:
    current = case.traits.cache_ram if case.profile.cache_ram is None else case.profile.cache_ram
    if not current or not case.observed.has_cache_ram:
        return None
    lower = current // 4 if current > 2 * GIB else 0
    return case.reduce(f"lowered --cache-ram to {lower // MIB}", cache_ram=lower)


def _give_up(case: CrashContext) -> Remedy:
    crash = case.crash
    text = "no smaller settings are left to try" if case.traits.adjustable else "its command cannot be made smaller"
    if crash.detail is Detail.NO_GPU_CONTEXT:
        text = f"the GPU has no room even for the driver's context, and {text}"
    elif case.sizes and (missing := case.sizes.shortage(*_smallest(case, case.sizes))):
        text += f"; {format_size(max(missing, MIB))} is missing"
    elif failed := crash.failed_bytes:
        is_measured = case.free is not None and crash.lacked_local_gpu_memory
        left = (case.free or 0) - case.observed.gpu_weights
        if is_measured and 0 <= left < failed:
            text += f"; at least {format_size(max(failed - left, MIB))} is missing"
        else:
            text += f"; up to {format_size(max(failed, MIB))} is missing"
    return Remedy(Action.GIVE_UP, text + _who_holds_it(case))


def _who_holds_it(case: CrashContext) -> str:
    holders = case.holders if case.crash.lacked_local_gpu_memory else ()
    return "".join(f"; {name} holds {format_size(size)}" for name, size in holders)


_MOVE_OFF_THE_GPU: tuple[RemedyRule, ...] = (_offload, _run_on_cpu)
_SHRINK_CONTEXT: tuple[RemedyRule, ...] = (_lower_expert_cache, _lower_context, *_MOVE_OFF_THE_GPU)
_STEPS: dict[Cause | Detail, tuple[RemedyRule, ...]] = {
    Cause.OOM_COMPUTE: (_raise_fit_target, _halve_ubatch, *_SHRINK_CONTEXT),
    Cause.OOM_RUNTIME: (_raise_fit_target, _halve_ubatch, *_SHRINK_CONTEXT),
    Cause.OOM_MMPROJ: (_raise_fit_target, _move_mmproj, _halve_ubatch, *_SHRINK_CONTEXT),
    Cause.OOM_KV: (_raise_fit_target, _lower_context, *_MOVE_OFF_THE_GPU),
    Cause.OOM_WEIGHTS: (_raise_fit_target, *_MOVE_OFF_THE_GPU),
    Cause.OOM_HOST: (_lower_cache_ram, _lower_context),
    Detail.NO_GPU_CONTEXT: (_run_on_cpu,),
    Detail.EXPERT_CACHE: _SHRINK_CONTEXT,
    Detail.DRAFT_MODEL: (_raise_fit_target, _move_draft, *_SHRINK_CONTEXT),
    Detail.GPU_TIMEOUT: (_halve_ubatch,),
    Detail.IMAGE_TOO_LARGE: (_make_room_for_an_image,),
}

_WITHOUT_STEPS: dict[Cause | Detail, str] = {
    Cause.CONFIG_ERROR: "correct that, then run `supervisorctl reload`",
    Cause.UNREACHABLE: "it is checked again every few seconds",
    Detail.WRONG_BUILD: "this build does not match the hardware or its driver; install one that was compiled for them",
    Detail.IMAGE_TOO_LARGE: "an image must fit one micro-batch; raise -ub and -b, or lower --image-max-tokens",
    Detail.CUDA_DID_NOT_START: CURE_FOR_CUDA,
    Detail.CUDA_BROKE_OFF: f"restart unchanged; {CURE_FOR_CUDA}",
}

_ADVICE: dict[RemedyRule, str] = {
    _raise_fit_target: "if --fit left layers on the CPU or cut the context, raise --fit-target",
    _move_mmproj: "add --no-mmproj-offload",
    _move_draft: "keep the draft model on the CPU with -devd none, or use a smaller one",
    _halve_ubatch: "halve -ub",
    _lower_expert_cache: "if the command has --moe-cache-mib, lower it",
    _lower_context: "lower -c",
    _offload: "remove -ngl and -ot, so that --fit can move layers to the CPU",
    _run_on_cpu: "stop whatever else holds the GPU, or run on the CPU with CUDA_VISIBLE_DEVICES empty",
    _lower_cache_ram: "lower --cache-ram",
}


def describe_remedy(crash: Crash) -> str:
    """The steps for this crash in general, for a log whose command is not known."""
    advice = "; then ".join(_ADVICE[step] for step in _steps(crash) if step in _ADVICE)
    needs_memory = crash.cause.is_oom and crash.detail is not Detail.CUDA_DID_NOT_START
    return advice or ("free some RAM, or use a smaller model" if needs_memory else _without_steps(crash))
