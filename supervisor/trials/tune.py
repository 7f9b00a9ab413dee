"""`tune`: the fastest flags that hold, found by changing one thing at a time."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import psutil
from msgspec import Struct

from supervisor.core.quantities import MIB, format_size
from supervisor.core.spec import Config, Fallback, UnitSpec
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.engine import LlamaEngine
from supervisor.engines.llama.flags import LlamaFlags
from supervisor.host.process import Command, output_of
from supervisor.trials.trial import Gpus, Progress, Server, TrialError, trial, usable_gpus, with_args
from supervisor.trials.workload import TEMPLATE_ROOM, document, user_message

UBATCHES, QUICK_UBATCHES = (128, 256, 512, 1024, 2048, 4096), (128, 256, 512)
TYPICAL_PROMPT, TYPICAL_ANSWER = 2000, 200
"""Candidates are ranked by the time that they would take for a request of so many tokens."""
MIN_SPEEDUP = 0.03
SCRATCH_PER_TOKEN = 128 << 10
"""What a micro-batch takes during a prefill, beyond the compute buffer that fit allows for. Doubled if too little."""
PLACEMENT_TRIES = 3
# llama-fit-params rejects the flags that only the server has, so it gets just those that affect memory.
_MEMORY_FLAGS = (
    *(f.MODEL, f.HF_REPO, f.CONTEXT, f.BATCH, f.UBATCH, f.PARALLEL, f.DEVICE),
    *(f.FLASH_ATTENTION, f.CACHE_TYPE_K, f.CACHE_TYPE_V, f.SPLIT_MODE, f.MAIN_GPU),
)


class Attempt(Struct):
    args: list[str]
    result: str
    """"ok", "no_headroom", "refused", or the cause of the crash."""
    detail: str = ""
    prefill_tps: float | None = None
    generation_tps: float | None = None
    seconds: float | None = None
    peak_vram_bytes: int | None = None
    free_vram_bytes: int | None = None

    @property
    def is_ok(self) -> bool:
        return self.result == "ok"

    @property
    def lacks_memory(self) -> bool:
        return self.result.startswith("oom_") or self.result in ("no_headroom", "unknown")


class Tuning(Struct):
    unit: str
    context: int | None
    headroom_bytes: int
    tried: list[Attempt]
    args: list[str] | None
    """To append to the command; None if every attempt failed."""
    fallbacks: list[Fallback]


@dataclass
class Tuner:
    config: Config
    spec: UnitSpec
    progress: Progress
    context: int | None = None
    cache_types: Sequence[str] = ()
    quick: bool = False
    tried: list[Attempt] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._engine = LlamaEngine(with_args(self.spec, ()))
        self._headroom = self.config.gpu.headroom
        self._fit_reduced = False
        self._gpus = Gpus()
        self._asked_context = self.context or 0
        self._best: Attempt | None = None

    async def tune(self) -> Tuning:
        """Raises TrialError if the command itself is wrong."""
        self._gpus = await usable_gpus(self.config, self.spec)
        if (gpu := self._gpus.smallest_bytes) and self._headroom > gpu // 4:
            self._headroom = gpu // 20  # the default would rule out everything on a very small GPU
        base = self._context_args(self.context) if self.context else []
        self.context = self.context or self._engine.traits.context
        first = await self._attempt(base)
        if not (first.is_ok or first.lacks_memory):
            raise TrialError(f"{self.spec.name} does not work as it is: {first.detail}")
        for types in ([], *(["-ctk", name, "-ctv", name, "-fa", "on"] for name in self.cache_types)):
            await self._search_memory([*base, *types])
        for changes in self._refinements() if self._best else ():
            assert self._best
            await self._attempt([*self._best.args, *changes])
        winner = await self._confirmed_winner()
        args = _without_repeats(winner.args) if winner else None
        return Tuning(self.spec.name, self.context, self._headroom, self.tried, args, self._fallbacks(args))

    async def _search_memory(self, args: list[str]) -> None:
        """Tries each micro-batch size. If the model does not fit, tries each again with llama-fit-params' placement."""
        ubatches = [size for size in (QUICK_UBATCHES if self.quick else UBATCHES) if size <= (self.context or size)]
        sized = [(size, self._with_ubatch(args, size)) for size in ubatches or UBATCHES[:1]]
        fits = False
        for _, candidate in sized:
            if not (await self._attempt(candidate)).is_ok:
                break
            fits = True
        if self._fit_reduced or not fits:
            for size, candidate in sized:
                if not await self._place(candidate, size * SCRATCH_PER_TOKEN):
                    break

    async def _place(self, args: list[str], scratch: int) -> bool:
        for _ in range(PLACEMENT_TRIES):
            spec = with_args(self.spec, self._with_context(args))
            self.progress("asking llama-fit-params")
            placement = await fitted_placement(spec, self._headroom + scratch, self._gpus.confining_env)
            if placement is None:
                return False
            if not (attempt := await self._attempt([*args, *placement])).lacks_memory:
                return attempt.is_ok
            scratch = 2 * max(scratch, 16 * MIB)
        return False

    def _refinements(self) -> list[list[str]]:
        assert self._best
        cores = min(psutil.cpu_count(logical=False) or 1, len(psutil.Process().cpu_affinity()))
        threads = sorted({max(cores // 2, 1), max(cores - 1, 1), cores} - {self._engine.flags.number(f.THREADS)})
        ubatch = self._ubatch(self._best.args)
        return [*(["-t", str(count), "-tb", str(count)] for count in threads), ["-b", str(ubatch)]]

    async def _confirmed_winner(self) -> Attempt | None:
        """Scratch memory also grows as the context fills, so the winner has to get through all of it."""
        working = [attempt for attempt in self.tried if attempt.is_ok]
        for candidate in sorted(working, key=lambda attempt: (attempt is not self._best, attempt.seconds)):
            if self.quick or (await self._attempt(candidate.args, full_context=True)).is_ok:
                return candidate
        return None

    async def _attempt(self, args: list[str], *, full_context: bool = False) -> Attempt:
        known = next((each for each in self.tried if each.args == _without_repeats(self._with_context(args))), None)
        if known and not full_context:
            return known  # timed again, it could only win by chance
        shown = _without_repeats(args)
        doing = "filling the context with" if full_context else "trying"
        self.progress(f"{doing} {' '.join(shown) or 'the unit as configured'}")
        attempt = Attempt(shown, "ok", "with the context full" if full_context else "")
        try:
            await trial(self.config, self.spec, self._with_context(args), partial(self._measure, attempt, full_context))
        except TrialError as error:
            attempt.result, attempt.detail = error.crash.cause if error.crash else "refused", str(error)
        attempt.args = _without_repeats(self._with_context(args))
        self.tried.append(attempt)
        is_faster = self._best is None or (attempt.seconds or 0) < (self._best.seconds or 0) * (1 - MIN_SPEEDUP)
        if attempt.is_ok and is_faster and not full_context:
            self._best = attempt
        return attempt

    async def _measure(self, attempt: Attempt, full_context: bool, server: Server) -> None:
        if server.context < self._asked_context:
            raise TrialError(f"it serves a context of {server.context}, not the {self._asked_context} asked for")
        self.context = self.context or server.context
        self._fit_reduced |= server.run.unit.observed.fit_reduced
        answer_tokens = 24 if self.quick else 128
        # One length for all, so that their speeds compare, and enough for full micro-batches of the largest size.
        largest = max(self._ubatch([]), QUICK_UBATCHES[-1] if self.quick else 2 * UBATCHES[-1])
        room = max(server.context - answer_tokens - TEMPLATE_ROOM, 1)
        prompt = await document(server, room if full_context else min(room, largest + 32))
        await server.chat(user_message("Say hello."), 2)
        answer = await server.chat(user_message(prompt), answer_tokens, ignore_eos=True)
        await server.memory()

        per_prompt_token = answer.first_token_seconds / answer.prompt_tokens
        attempt.prefill_tps = round(1 / per_prompt_token, 1)
        attempt.generation_tps = round(1 / answer.seconds_per_token, 1)
        attempt.seconds = round(TYPICAL_PROMPT * per_prompt_token + TYPICAL_ANSWER * answer.seconds_per_token, 3)
        attempt.peak_vram_bytes, attempt.free_vram_bytes = server.peak_bytes, server.least_free_bytes
        if server.least_free_bytes is not None and server.least_free_bytes < self._headroom:
            attempt.result, attempt.detail = "no_headroom", f"less than {format_size(self._headroom)} was left free"

    def _context_args(self, context: int) -> list[str]:
        """The flags that give each request `context` tokens."""
        return ["-c", str(context * self._engine.flags.context_shares)]

    def _with_context(self, args: list[str]) -> list[str]:
        """If the unit sets no context, fixes it at the first attempt's, or --fit would trade context for speed."""
        if self._engine.traits.context or not self.context:
            return args
        return [*self._context_args(self.context), *args] if "-c" not in args else args

    def _with_ubatch(self, args: list[str], size: int) -> list[str]:
        batch = max(size, f.DEFAULT_BATCH)
        own = (self._engine.flags.number(f.BATCH) or f.DEFAULT_BATCH, self._ubatch([]))
        return args if (batch, size) == own else [*args, "-b", str(batch), "-ub", str(size)]

    def _ubatch(self, args: list[str]) -> int:
        return LlamaEngine(with_args(self.spec, args)).traits.ubatch or f.DEFAULT_UBATCH

    def _fallbacks(self, args: list[str] | None) -> list[Fallback]:
        """Each step needs less than the one before, and the context goes last."""
        if args is None:
            return []
        ubatch, floor, steps = self._ubatch(args), self.spec.min_ubatch, []
        while ubatch > floor:
            ubatch = max(ubatch // 2, floor)
            steps.append(Fallback(f"ub{ubatch}", ("-ub", str(ubatch))))
        for context in (self.context // 2, self.context // 4) if self.context else ():
            if context >= (self.spec.min_context or 1024):
                steps.append(Fallback(f"c{context}", ("-ub", str(ubatch), *self._context_args(context))))
        return steps


def _without_repeats(args: list[str]) -> list[str]:
    """Keeps the last value of each flag. `args` must alternate flags and values."""
    return [word for pair in dict(zip(args[::2], args[1::2], strict=True)).items() for word in pair]


async def fitted_placement(spec: UnitSpec, leave_free: int, confining_env: Mapping[str, str]) -> list[str] | None:
    """`-ngl`, and `-ts` and `-ot` where needed. None if the tool is not beside the server, or finds no way."""
    engine = LlamaEngine(spec)
    server = engine.command.locate(engine.command.executable) if engine.launcher else None
    if not server or not (tool := server.resolve().with_name("llama-fit-params")).exists():
        return None
    given = [word for each in _MEMORY_FLAGS if (value := engine.flags.value(each)) for word in (each.name, value)]
    env = dict(engine.flags.without(*f.PLACEMENT).env) | dict(confining_env) | spec.env
    output = await output_of(Command([str(tool), *given, "--fit-target", str(leave_free // MIB)], env, spec.cwd))
    answers = [line for line in output.splitlines() if line.startswith("-c ")]
    return list(LlamaFlags(shlex.split(answers[-1])).without(f.CONTEXT).args) if answers else None
