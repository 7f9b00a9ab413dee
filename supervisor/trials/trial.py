"""Starts one server for measuring, under a private supervisor with fallbacks turned off."""

import math
import shlex
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import anyio
from anyio import current_time
from anyio.abc import TaskGroup
from msgspec import Struct
from msgspec.structs import replace

from supervisor.core.claim import Claim, RefusedError
from supervisor.core.crash import Crash
from supervisor.core.footprints import gpus_of
from supervisor.core.spec import PROFILE_ARGS, Config, ServerSpec, UnitSpec
from supervisor.engines.registry import engine_for
from supervisor.host.upstream import dig
from supervisor.runtime.bus import Bus
from supervisor.runtime.confinement import confining_env
from supervisor.runtime.run import Run
from supervisor.runtime.store import Store
from supervisor.runtime.supervisor import Supervisor

SEED = 42
REPEATABLE: dict[str, object] = {"seed": SEED, "temperature": 0, "cache_prompt": False}
SAMPLE_EVERY = 0.2
T = TypeVar("T")
Progress = Callable[[str], None]


class TrialError(Exception):
    """The server crashed, or refused a request."""

    def __init__(self, reason: Crash | str) -> None:
        super().__init__(str(reason))
        self.crash = reason if isinstance(reason, Crash) else None


class Answer(Struct, frozen=True):
    prompt_tokens: int
    """Not counting cached tokens."""
    tokens: int
    first_token_seconds: float
    seconds_per_token: float
    ended_by_itself: bool
    draft_tokens: int
    draft_accepted: int


class Gpus(Struct, frozen=True):
    """The GPUs that a unit may use."""

    confining_env: dict[str, str] = {}
    smallest_bytes: int | None = None


class Server:
    def __init__(self, supervisor: Supervisor, run: Run) -> None:
        self._supervisor, self.run = supervisor, run
        self.context = run.unit.observed.served_context or 4096
        self.peak_bytes: int | None = None
        self.least_free_bytes: int | None = None

    async def memory(self) -> int | None:
        """What the server holds on the GPUs now; None without readings."""
        await self._supervisor.gpu_sampler.read()
        world, unit = self._supervisor.world, self.run.unit
        if not world.has_readings:
            return None
        held = sum(unit.held.values())
        self.peak_bytes = max(self.peak_bytes or 0, held)
        for gpu in (world.gpus[index] for index in gpus_of(world, unit) & world.gpus.keys()):
            self.least_free_bytes = gpu.free if self.least_free_bytes is None else min(self.least_free_bytes, gpu.free)
        return held

    async def keep_reading_memory(self) -> None:
        while await self.memory() is not None:
            await anyio.sleep(SAMPLE_EVERY)

    async def count_tokens(self, text: str) -> int:
        return len((await self._ask("/tokenize", {"content": text}))["tokens"])

    async def chat(self, messages: Sequence[object], max_tokens: int, **fields: object) -> Answer:
        request = {"messages": messages, "max_tokens": max_tokens} | REPEATABLE
        began = current_time()
        reply = await self._ask("/v1/chat/completions", request | fields)
        timings = reply["timings"]
        tokens, generating = timings["predicted_n"], timings["predicted_ms"] / 1000
        return Answer(
            prompt_tokens=timings["prompt_n"],
            tokens=tokens,
            first_token_seconds=current_time() - began - generating,
            seconds_per_token=generating / max(tokens - 1, 1),  # the first token comes of the prefill
            ended_by_itself=reply["choices"][0]["finish_reason"] != "length",
            draft_tokens=timings.get("draft_n", 0),
            draft_accepted=timings.get("draft_n_accepted", 0),
        )

    async def _ask(self, path: str, body: object) -> Any:
        status, reply = await self.run.upstream.ask(path, body)
        if status == 200:
            return reply
        if await self.run.has_died() and (crash := self.run.unit.crashes.last):
            raise TrialError(crash)
        raise TrialError(dig(reply, "error", "message") or f"the server answered {path} with HTTP {status}")


def with_args(spec: UnitSpec, args: Sequence[str]) -> UnitSpec:
    """Of a repeated flag the last wins, so these override the unit's own. Raises ValueError."""
    engine = engine_for(spec)
    if spec.kind != "llama":
        raise ValueError(f"{spec.name} is a {spec.kind} unit; trials are for llama-server")
    if engine.command.launcher or not args:
        return replace(spec, command=(*spec.command, *args))
    if not any(PROFILE_ARGS in word for word in spec.command):
        raise ValueError(f"{spec.name} runs a script or a container, which needs {PROFILE_ARGS} to take other flags")
    words = (
        [*args, word] if word == PROFILE_ARGS else [word.replace(PROFILE_ARGS, f"{shlex.join(args)} {PROFILE_ARGS}")]
        for word in spec.command
    )
    return replace(spec, command=tuple(part for parts in words for part in parts))


async def trial(config: Config, spec: UnitSpec, args: Sequence[str], work: Callable[[Server], Awaitable[T]]) -> T:
    """Runs `work` on a new server with `args` added, and always stops that server. Raises TrialError."""
    async with _supervising(config, with_args(spec, args)) as (supervisor, tasks):
        try:
            with supervisor.holding(Claim(spec.name, current_time())) as claim:
                server = Server(supervisor, await supervisor.run_for(claim))
                tasks.start_soon(server.keep_reading_memory)
                return await work(server)
        except RefusedError as refused:
            failure = TrialError(supervisor.world.units[spec.name].crashes.last or refused.refusal.message)
        except TrialError as error:
            failure = error
    raise failure  # only now, so that the supervisor shuts down in order and no ExceptionGroup wraps it


async def usable_gpus(config: Config, spec: UnitSpec) -> Gpus:
    async with _supervising(config, spec) as (supervisor, _):
        await supervisor.gpu_sampler.read()
        world, unit = supervisor.world, supervisor.world.units[spec.name]
        sizes = [world.gpus[index].total for index in gpus_of(world, unit) & world.gpus.keys()]
        env = confining_env(unit, supervisor.gpu_sampler.latest.readings, supervisor.bus)
        return Gpus(env, min(sizes, default=None))


@asynccontextmanager
async def _supervising(config: Config, spec: UnitSpec) -> AsyncIterator[tuple[Supervisor, TaskGroup]]:
    spec = replace(spec, fallbacks=(), keep_cache=False, preload=False, idle=math.inf)
    alone = Config({spec.name: spec}, ServerSpec(), replace(config.gpu, yield_to=()))
    with tempfile.TemporaryDirectory(prefix="trial") as folder:
        async with anyio.create_task_group() as tasks:
            bus = Bus()
            supervisor = Supervisor(alone, bus, Store(Path(folder), bus), lambda: Path(folder), tasks)
            await supervisor.configure(alone)
            tasks.start_soon(supervisor.keep_time)
            tasks.start_soon(supervisor.gpu_sampler.keep_reading)
            yield supervisor, tasks
            await supervisor.shut_down(force=True)
            # The next trial's readings must not include this one's memory.
            while supervisor.world.pending_releases:
                await anyio.sleep(SAMPLE_EVERY / 4)
                await supervisor.gpu_sampler.read()
            tasks.cancel_scope.cancel()
