"""One life of one server process, from its launch until it is reaped."""

import logging
import math
from pathlib import Path
from typing import Protocol

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from supervisor.core.crash import Cause, Crash
from supervisor.core.events import Event, WarningEvent
from supervisor.core.profile import Observed
from supervisor.core.quantities import format_duration
from supervisor.core.world import Unit
from supervisor.engines.base import Engine, Plan
from supervisor.engines.log import Log
from supervisor.engines.logline import strip_ansi
from supervisor.engines.warmth import Turn, Warmth
from supervisor.host.process import Child, describe_exit, spawn
from supervisor.host.shelf import Shelf
from supervisor.host.upstream import Upstream
from supervisor.runtime.bus import Bus
from supervisor.runtime.feed import Feed, Signal
from supervisor.runtime.jobs import Keeper, tend_jobs
from supervisor.runtime.stalls import StallWatch

LINES_AT_A_TIME = 20
LOG_SETTLES = 0.05
DEATH_SHOWS_WITHIN = 3.0
FAULTS_WHEN_BROKEN = 2


class Owner(Keeper, Protocol):
    bus: Bus

    def observing(self, run: "Run", observed: Observed) -> None: ...
    async def came_up(self, run: "Run") -> None: ...
    def ended(self, run: "Run", crash: Crash) -> None: ...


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
        self._warmth = Warmth()
        self._sentence: Crash | None = None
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
    def only_prompt_tokens(self) -> int | None:
        """The length of the running request's prompt, as the log has it, if there is no other that it could be."""
        return (len(self.unit.running) == 1 and self.unit.observed.prompt_tokens) or None

    def halt(self, *, save: bool) -> None:
        self._halt.set()
        if not save:
            self._saving.cancel()

    def note_turn(self, turn: Turn) -> None:
        self._publish(self._warmth.note(turn))

    def note_answer(self, fault: str | None) -> None:
        self._faults = self._faults + 1 if fault else 0
        if fault and self._faults >= FAULTS_WHEN_BROKEN:
            self._condemn(Crash(Cause.CRASH_OTHER, evidence=(f"it keeps answering: {fault}",)))

    async def has_died(self) -> bool:
        """Asked when a connection breaks. That can come a little before the exit, or from a server that is well."""
        with anyio.move_on_after(DEATH_SHOWS_WITHIN):
            while not self.is_over and not await self.engine.is_ready(self.upstream):
                with anyio.move_on_after(0.1):
                    await self._over.wait()
        if self._sentence:
            await self._over.wait()
        return self.is_over

    async def live(self, socket: Path, shelf: Shelf) -> None:
        try:
            plan = await self.engine.plan(self.profile, socket, self._usable(shelf))
            self._warmth = plan.warmth
            self._owner.observing(self, plan.log.observed)
            self.crash = await self._attend(plan)
        except (OSError, ValueError) as error:
            self.crash = Crash(Cause.CONFIG_ERROR, evidence=(str(error),))
        except ExceptionGroup as errors:  # a fault of ours in attending one server must not end the others
            logging.getLogger(__name__).exception("attending %s", self.unit.name)
            self.crash = Crash(Cause.CRASH_OTHER, evidence=(f"the supervisor failed it: {errors.exceptions[0]!r}",))
        finally:
            socket.unlink(missing_ok=True)  # noqa: ASYNC240  (one system call, on a tmpfs)
        self._over.set()
        self._owner.ended(self, self.crash)
        self._publish(await self._warmth.close())

    async def recovers(self) -> bool:
        """Once it is over: waits to see whether what it ran comes back by itself."""
        return False

    def _usable(self, shelf: Shelf) -> Shelf | None:
        try:
            shelf.make()
        except OSError as error:
            self._owner.bus.warn("cache_not_saved", f"there is no place for caches: {error}", self.unit.name)
            return None
        return shelf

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
        ending = describe_exit(status, through_wrapper=self.engine.traits.opaque)
        if self._sentence:
            own = log.crashes.verdict(None)
            return replace(own if own and own.cause is not Cause.UNKNOWN else self._sentence, exit=ending)
        return log.crashes.verdict(ending) or Crash(Cause.UNKNOWN, ending, ("it exited by itself",))

    async def _until_exit(self, child: Child, log: Log) -> int:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._come_up, log)
            tasks.start_soon(self._watch_for_stalls, child, log)
            tasks.start_soon(_cancel_on_exit, child, tasks)
            await self._halt.wait()
            tasks.cancel_scope.cancel()
        if self._halt.is_set():
            with self._saving:
                self._publish(await self._warmth.save(self.upstream))
            # llama-server ignores SIGTERM for as long as a request is open.
            await self.upstream.aclose()
            await child.terminate()
        return await child.wait()

    async def _come_up(self, log: Log) -> None:
        self._publish(await self._warmth.open())
        while not await self.engine.is_ready(self.upstream):
            # The delay that polling adds stays a small share of any load, without flooding a long one.
            await anyio.sleep(min(0.004 + (anyio.current_time() - self.launched_at) / 100, 0.25))
        self._publish(await self.engine.inspect(self.upstream, self.profile, log.observed))
        self._publish(await self._warmth.restore(self.upstream))
        self.ready_at = anyio.current_time()
        await self._owner.came_up(self)
        if self.engine.traits.elastic:
            await tend_jobs(self.unit, self.engine, self.upstream, self._owner)

    async def _watch_for_stalls(self, child: Child, log: Log) -> None:
        if self.engine.stall < math.inf:
            watch = StallWatch(
                self.unit, self.engine, self.upstream, child.pid, lambda: log.progress + self.reply_chunks
            )
            await watch.until_stalled()
            self._condemn(Crash(Cause.STALLED, evidence=(f"no progress for {format_duration(self.engine.stall)}",)))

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
            while seen != self._output.count and not self.engine.is_beyond_hope(log):
                seen = self._output.count
                await anyio.sleep(LOG_SETTLES)
            self._publish(log.flush())
            if self.engine.is_beyond_hope(log):
                self._condemn(Crash(Cause.CRASH_OTHER, evidence=("its log says that it cannot go on",)))

    def _publish(self, events: list[Event]) -> None:
        for event in events:
            if not (isinstance(event, WarningEvent) and event.code == "cpu_fallback" and self.unit.named_cards == ()):
                self._owner.bus.publish(event, self.unit.name)


async def _cancel_on_exit(child: Child, tasks: TaskGroup) -> None:
    await child.wait()
    tasks.cancel_scope.cancel()
