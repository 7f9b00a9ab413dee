"""One life of one server process, from its launch until it is reaped."""

import logging
import math
from pathlib import Path
from typing import Protocol

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from supervisor.core.crash import Cause, Crash
from supervisor.core.diagnosis import is_unexplained
from supervisor.core.events import Event, WarningEvent
from supervisor.core.lifecycle import State
from supervisor.core.profile import Observed
from supervisor.core.quantities import format_duration
from supervisor.core.world import Unit
from supervisor.engines.base import Engine, Objection, Plan
from supervisor.engines.cache_keeper import CachedRequest, CacheKeeper
from supervisor.engines.log import Log
from supervisor.engines.logline import strip_ansi
from supervisor.host.cache_dir import CacheDir
from supervisor.host.process import Child, describe_exit, spawn
from supervisor.host.upstream import Upstream
from supervisor.runtime.bus import Bus
from supervisor.runtime.feed import Feed, Signal
from supervisor.runtime.jobs import Keeper, tend_jobs
from supervisor.runtime.stalls import StallWatch
from supervisor.runtime.workers import START_WITHIN, Workers

LINES_AT_A_TIME = 20
LOG_SETTLES = 0.05
DEATH_SHOWS_WITHIN = 3.0
FAULTS_WHEN_BROKEN = 2
ABORT_ENDS_WITHIN = 1.0
CHECK_IN_DOUBT = 2.0


class Owner(Keeper, Protocol):
    bus: Bus

    def observing(self, run: "Run", observed: Observed) -> None: ...
    async def came_up(self, run: "Run") -> None: ...
    async def read_gpus(self) -> None: ...
    def ended(self, run: "Run", crash: Crash) -> Crash: ...


class Run:
    upstream: Upstream
    """There from before the unit is ready."""

    def __init__(self, unit: Unit, engine: Engine, output: Feed[str], owner: Owner) -> None:
        self.unit = unit
        self.engine = engine
        self.profile = unit.profile
        self.launched_at = self.ready_at = anyio.current_time()
        self.trouble_since = self.launched_at if unit.trouble_since is None else unit.trouble_since
        self.flags, self.build = engine.flags_fingerprint(), engine.build_fingerprint()
        self.crash: Crash | None = None
        self.reply_chunks = 0
        self._output = output
        self._owner = owner
        self._child: Child | None = None
        self._cache_keeper = CacheKeeper()
        self._sentence: Crash | None = None
        self._workers = Workers(engine.traits.workers)
        self._hung_in_abort = False
        self._faults = 0
        self._halt = anyio.Event()
        self._saving = anyio.CancelScope()
        self._over = anyio.Event()
        self._logged = Signal()

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    @property
    def is_over(self) -> bool:
        return self._over.is_set() or self._halt.is_set()

    @property
    def was_killed_as_broken(self) -> bool:
        """What still arrives from such a server may be wrong."""
        return self._sentence is not None

    @property
    def only_prompt_tokens(self) -> int | None:
        """The length of the running request's prompt, as the log has it, if there is no other that it could be."""
        return (len(self.unit.running) == 1 and self.unit.observed.prompt_tokens) or None

    def halt(self, *, save: bool) -> None:
        self._halt.set()
        if not save:
            self._saving.cancel()

    def note_turn(self, turn: CachedRequest) -> None:
        self._publish(self._cache_keeper.note(turn))

    def note_answer(self, objection: Objection | None = None) -> None:
        self._faults = self._faults + 1 if objection and objection.fault else 0
        if objection and objection.fault and (objection.is_fatal or self._faults >= FAULTS_WHEN_BROKEN):
            self._condemn(objection.fault)

    async def has_died(self) -> bool:
        """Asked when a connection breaks. That can come a little before the exit, or from a server that is well."""
        with anyio.move_on_after(DEATH_SHOWS_WITHIN):
            while not self.is_over and not await self.engine.is_ready(self.upstream):
                with anyio.move_on_after(0.1):
                    await self._over.wait()
        if self._sentence:
            await self._over.wait()
        return self.is_over

    async def live(self, socket: Path, cache_dir: CacheDir) -> None:
        try:
            plan = await self.engine.plan(self.profile, socket, self._usable(cache_dir))
            self._cache_keeper = plan.cache_keeper
            self._owner.observing(self, plan.log.observed)
            self.crash = await self._workers.absent(START_WITHIN) or await self._attend(plan)
        except (OSError, ValueError) as error:
            self.crash = Crash(Cause.CONFIG_ERROR, evidence=(str(error),))
        except ExceptionGroup as errors:  # a fault of ours in attending one server must not end the others
            logging.getLogger(__name__).exception("attending %s", self.unit.name)
            self.crash = Crash(Cause.CRASH_OTHER, evidence=(f"the supervisor failed it: {errors.exceptions[0]!r}",))
        finally:
            socket.unlink(missing_ok=True)  # noqa: ASYNC240  (one system call, on a tmpfs)
        if is_unexplained(self.crash) and not self._halt.is_set():
            await self._owner.read_gpus()
        self._over.set()
        self.crash = self._owner.ended(self, self.crash)
        self._publish(await self._cache_keeper.close())

    async def recovers(self) -> bool:
        """Once it is over: waits for the other machine or worker whose absence made the unit fail.

        It asks quietly, so that a machine that is off for the night is one event and not thousands.
        """
        launches = self.unit.launches
        while self._depends_on_a_peer:
            await anyio.sleep(CHECK_IN_DOUBT)
            if self.unit.state is not State.FAILED or self.unit.launches != launches:
                break
            if await self._peer_is_back():
                return True
        return False

    @property
    def _depends_on_a_peer(self) -> bool:
        return bool(self._workers.addresses and self.crash and self.crash.cause is Cause.UNREACHABLE)

    async def _peer_is_back(self) -> bool:
        return not await self._workers.absent()

    def _usable(self, cache_dir: CacheDir) -> CacheDir | None:
        try:
            cache_dir.make()
        except OSError as error:
            self._owner.bus.warn("cache_not_saved", f"there is no place for caches: {error}", self.unit.name)
            return None
        return cache_dir

    async def _attend(self, plan: Plan) -> Crash:
        log, self.upstream = plan.log, Upstream(plan.address, plan.key)
        try:
            async with spawn(plan.command) as child, anyio.create_task_group() as tasks:
                self._child = child
                tasks.start_soon(self._read_output, child, log)
                tasks.start_soon(self._flush_when_quiet, log)
                status = await self._until_exit(child, log)
                await child.last_words()
                tasks.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await self.upstream.aclose()
        self._publish(log.close())
        if self._sentence or log.crashes.broken:
            self._cache_keeper.discard_save()
        ending = "SIGABRT" if self._hung_in_abort else describe_exit(status, through_wrapper=self.engine.traits.opaque)
        crash = self._read_crash(log, ending)
        return crash if self._halt.is_set() else await self._workers.blame(crash)

    def _read_crash(self, log: Log, ending: str) -> Crash:
        """If we killed the server, its log may know better than we did what was wrong, except about a worker."""
        if not self._sentence:
            return log.crashes.verdict(ending) or Crash(Cause.UNKNOWN, ending, ("it exited by itself",))
        own = log.crashes.verdict(None) if self._sentence.cause is not Cause.UNREACHABLE else None
        return replace(own if own and own.cause is not Cause.UNKNOWN else self._sentence, exit=ending)

    async def _until_exit(self, child: Child, log: Log) -> int:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._come_up, log)
            tasks.start_soon(self._watch_for_stalls, child, log)
            tasks.start_soon(self._end_a_hung_abort, child, log)
            tasks.start_soon(_cancel_on_exit, child, tasks)
            await self._halt.wait()
            tasks.cancel_scope.cancel()
        if self._halt.is_set():
            with self._saving:
                self._publish(await self._cache_keeper.save(self.upstream))
            # llama-server ignores SIGTERM for as long as a request is open.
            await self.upstream.aclose()
            await child.terminate()
        return await child.wait()

    async def _come_up(self, log: Log) -> None:
        self._publish(await self._cache_keeper.open())
        while not await self.engine.is_ready(self.upstream):
            # The delay that polling adds stays a small share of any load, without flooding a long one.
            await anyio.sleep(min(0.004 + (anyio.current_time() - self.launched_at) / 100, 0.25))
        self._publish(await self.engine.inspect(self.upstream, self.profile, log.observed))
        self._publish(await self._cache_keeper.restore(self.upstream))
        if self._sentence:
            return
        self.ready_at = anyio.current_time()
        await self._owner.came_up(self)
        await self._workers.watch(self._condemn)
        if self.engine.traits.elastic:
            await tend_jobs(self.unit, self.engine, self.upstream, self._owner)

    async def _watch_for_stalls(self, child: Child, log: Log) -> None:
        if self.engine.stall < math.inf:
            watch = StallWatch(
                self.unit, self.engine, self.upstream, child.pid, lambda: log.progress + self.reply_chunks
            )
            await watch.until_stalled()
            self._condemn(Crash(Cause.STALLED, evidence=(f"no progress for {format_duration(self.engine.stall)}",)))

    async def _end_a_hung_abort(self, child: Child, log: Log) -> None:
        """An aborting ggml program waits for a debugger. Ours ends at once, but a container has its own."""
        while self.engine.program:
            await self._logged.wait()
            if log.crashes.has_announced_its_abort:
                await anyio.sleep(ABORT_ENDS_WITHIN)
                if log.crashes.has_announced_its_abort:
                    self._hung_in_abort = True
                    child.kill()

    def _condemn(self, sentence: Crash) -> None:
        """A wedged server answers only to SIGKILL, and what it holds is not worth saving."""
        if self._child and not self._sentence:
            self._sentence = sentence
            self._child.kill()

    async def _read_output(self, child: Child, log: Log) -> None:
        async for lines in child.lines():
            for number, line in enumerate(lines, 1):
                self._output.append(strip_ansi(line))
                self._publish(log.feed(line))
                if number % LINES_AT_A_TIME == 0:
                    await anyio.lowlevel.checkpoint()
            self._logged.fire()

    async def _flush_when_quiet(self, log: Log) -> None:
        while True:
            await self._logged.wait()
            seen = -1
            while seen != self._output.count and not self.engine.reason_to_kill(log):
                seen = self._output.count
                await anyio.sleep(LOG_SETTLES)
            self._publish(log.flush())
            if reason := self.engine.reason_to_kill(log):
                self._condemn(reason)

    def _publish(self, events: list[Event]) -> None:
        has_no_gpu = self.unit.named_gpus == () or self.profile.on_cpu
        for event in events:
            if not (isinstance(event, WarningEvent) and event.code == "cpu_fallback" and has_no_gpu):
                self._owner.bus.publish(event, self.unit.name)


async def _cancel_on_exit(child: Child, tasks: TaskGroup) -> None:
    await child.wait()
    tasks.cancel_scope.cancel()
