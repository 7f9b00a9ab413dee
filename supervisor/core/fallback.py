"""What to do about a crash. The stage that failed picks the remedy; docs/recovery.md has the table."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from supervisor.core.crash import Cause, Crash
from supervisor.core.profile import Observed, Profile, Traits
from supervisor.core.quantities import GIB, MIB, format_size
from supervisor.core.spec import UnitSpec

CONTEXT_STEP = 256
ASSUMED_CONTEXT = 32768
ASSUMED_UBATCH = 512
ASSUMED_CARD = 32 * GIB
SMALLEST_FIT_TARGET = 64 * MIB
CORRECT_IT = "correct the command or its files; a smaller profile cannot help"


class Action(Enum):
    RESTART = auto()
    CLEAR_CARD = auto()
    REDUCE = auto()
    GIVE_UP = auto()


class Remedy(Struct, frozen=True):
    action: Action
    text: str
    profile: Profile | None = None

    @property
    def is_new(self) -> bool:
        return self.action in (Action.CLEAR_CARD, Action.REDUCE)


class Needs(Struct, frozen=True):
    """What a request takes, in tokens: all of its prompt, and the most that must fit one micro-batch."""

    context: int = 0
    ubatch: int = 0


@dataclass(frozen=True)
class Scene:
    """Everything about a crash that bears on its remedy."""

    crash: Crash
    spec: UnitSpec
    traits: Traits
    profile: Profile
    observed: Observed
    needs: tuple[Needs, ...] = ()
    headroom: int = 0
    free: int | None = None
    """What its cards had free when the unit started, if they can be read."""
    card_size: int | None = None
    neighbour: str | None = None
    """A unit on the same card that can be put to sleep."""

    @property
    def context(self) -> int:
        return self.profile.context or self.observed.context or self.traits.context or ASSUMED_CONTEXT

    @property
    def fit_target(self) -> int:
        return self.profile.fit_target or self.traits.fit_target or 0

    def reduce(self, text: str, **changes: object) -> Remedy:
        return Remedy(Action.REDUCE, text, replace(self.profile, **changes))


Step = Callable[[Scene], Remedy | None]


def choose_remedy(scene: Scene) -> Remedy:
    cause = scene.crash.cause
    if cause is Cause.CONFIG_ERROR:
        return Remedy(Action.GIVE_UP, CORRECT_IT)
    if cause is Cause.UNREACHABLE:
        return Remedy(Action.GIVE_UP, "it is checked again every few seconds")
    if not cause.is_oom:
        return Remedy(Action.RESTART, "restart unchanged")
    if scene.crash.on_gpu and scene.neighbour:
        return Remedy(Action.CLEAR_CARD, f"put {scene.neighbour} to sleep and retry unchanged")
    if not scene.traits.adjustable:
        steps: tuple[Step, ...] = ()
    elif scene.spec.fallbacks is not None:
        steps = (_next_listed,)
    else:
        steps = _steps(scene.crash)
    return next(filter(None, (step(scene) for step in steps)), None) or _give_up(scene)


def _steps(crash: Crash) -> tuple[Step, ...]:
    moves_to_host = (_raise_fit_target, _move_mmproj, _offload)
    return tuple(step for step in _STEPS[crash.cause] if crash.on_gpu or step not in moves_to_host)


def _next_listed(scene: Scene) -> Remedy | None:
    names = [None, *(fallback.name for fallback in scene.spec.fallbacks or ())]
    later = names[names.index(scene.profile.fallback) + 1 :]
    return scene.reduce(f"use the fallback {later[0]}", fallback=later[0]) if later else None


def _raise_fit_target(scene: Scene) -> Remedy | None:
    """Comes first for a squeezed run, because fit would spend whatever another step frees."""
    if not scene.observed.squeezed or scene.observed.gpu_layers == 0:
        return None
    if scene.fit_target >= (scene.card_size or ASSUMED_CARD):
        return None
    target = max(2 * scene.fit_target, SMALLEST_FIT_TARGET)
    return scene.reduce(f"raise --fit-target to {target // MIB}", fit_target=target)


def _halve_ubatch(scene: Scene) -> Remedy | None:
    current = scene.profile.ubatch or scene.observed.ubatch or scene.traits.ubatch or ASSUMED_UBATCH
    floor = max(scene.spec.min_ubatch, scene.traits.image_tokens, *(needs.ubatch for needs in scene.needs))
    ubatch = max(current // 2, floor)
    return scene.reduce(f"lower -ub from {current} to {ubatch}", ubatch=ubatch) if ubatch < current else None


def _lower_context(scene: Scene) -> Remedy | None:
    full = scene.traits.context or scene.observed.trained_context or max(scene.context, ASSUMED_CONTEXT)
    servable = (needs.context for needs in scene.needs if needs.context <= full)
    prompt = -(-max(servable, default=0) // CONTEXT_STEP) * CONTEXT_STEP
    floor = max(scene.spec.min_context or max(full // 4, 4096), prompt)
    context = scene.context // 2
    while context > floor and _is_hopeless(scene, context):
        context //= 2
    context = max(context // CONTEXT_STEP * CONTEXT_STEP, floor)
    if context >= scene.context:
        return None
    return scene.reduce(f"lower -c from {scene.context} to {context}", context=context)


def _is_hopeless(scene: Scene, context: int) -> bool:
    crash = scene.crash
    if crash.cause is not Cause.OOM_KV or not crash.on_gpu or crash.failed_bytes is None or scene.free is None:
        return False
    return crash.failed_bytes * context // scene.context > scene.free - scene.observed.gpu_weights


def _offload(scene: Scene) -> Remedy | None:
    if scene.profile.offload or not (scene.spec.offload and scene.observed.can_fit):
        return None
    target = max(scene.headroom, 2 * scene.fit_target, MIB)
    text = "restore the context and let --fit move layers to the CPU"
    return scene.reduce(text, offload=True, context=None, fit_target=target)


def _move_mmproj(scene: Scene) -> Remedy | None:
    if scene.profile.mmproj_on_cpu:
        return None
    return scene.reduce("keep the projector on the CPU (--no-mmproj-offload)", mmproj_on_cpu=True)


def _lower_cache_ram(scene: Scene) -> Remedy | None:
    current = scene.traits.cache_ram if scene.profile.cache_ram is None else scene.profile.cache_ram
    if not current or not scene.observed.has_cache_ram:
        return None
    lower = current // 4 if current > 2 * GIB else 0
    return scene.reduce(f"lower --cache-ram to {lower // MIB}", cache_ram=lower)


def _give_up(scene: Scene) -> Remedy:
    text = "no smaller profile is allowed" if scene.traits.adjustable else "this command takes no smaller profile"
    if failed := scene.crash.failed_bytes:
        left = scene.free - scene.observed.gpu_weights if scene.free is not None and scene.crash.on_gpu else None
        if left is not None and 0 <= left < failed:
            text += f"; at least {format_size(failed - left)} is missing"
        else:
            text += f"; up to {format_size(failed)} is missing"
    return Remedy(Action.GIVE_UP, text)


_SHRINK: tuple[Step, ...] = (_raise_fit_target, _halve_ubatch, _lower_context, _offload)
_STEPS: dict[Cause, tuple[Step, ...]] = {
    Cause.OOM_COMPUTE: _SHRINK,
    Cause.OOM_RUNTIME: _SHRINK,
    Cause.OOM_MMPROJ: (_raise_fit_target, _move_mmproj, _halve_ubatch, _lower_context, _offload),
    Cause.OOM_KV: (_raise_fit_target, _lower_context, _offload),
    Cause.OOM_WEIGHTS: (_raise_fit_target, _offload),
    Cause.OOM_HOST: (_lower_cache_ram, _lower_context),
}

_ADVICE: dict[Step, str] = {
    _raise_fit_target: "if --fit left layers on the CPU or cut the context, raise --fit-target",
    _move_mmproj: "add --no-mmproj-offload",
    _halve_ubatch: "halve -ub",
    _lower_context: "lower -c",
    _offload: "remove -ngl and -ot, so that --fit can move layers to the CPU",
    _lower_cache_ram: "lower --cache-ram",
}


def describe_remedy(crash: Crash) -> str:
    """The steps for this crash in general, for a log whose command is not known."""
    if not crash.cause.is_oom:
        return CORRECT_IT if crash.cause is Cause.CONFIG_ERROR else "restart unchanged"
    return "; then ".join(_ADVICE[step] for step in _steps(crash)) or "free some RAM, or use a smaller model"
