"""The run of a unit that lacks its files: the server's own downloader, ended before it loads the model."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import anyio
from anyio import current_time
from msgspec.structs import replace

from supervisor.core import fetching, sentences
from supervisor.core.crash import Cause, Crash
from supervisor.core.fleet import Tell
from supervisor.core.quantities import format_duration
from supervisor.core.unit import Download, Unit
from supervisor.engines.base import Engine
from supervisor.engines.llama.download_log import DownloadLog, bytes_written
from supervisor.engines.llama.engine import LlamaEngine
from supervisor.engines.log import Log
from supervisor.engines.logline import strip_ansi
from supervisor.host.process import Child, describe_exit, spawn
from supervisor.host.upstream import Upstream
from supervisor.runtime.launch import Surroundings
from supervisor.runtime.run import Run
from supervisor.runtime.unit_files import with_files_of

CHECK_EVERY = 0.5
HUB_ANSWERS_WITHIN = 10.0
"""Seconds, after which a model that is in the cache is used without the hub."""


class FetchRun(Run):
    def __init__(self, unit: Unit, engine: Engine, tell: Tell, around: Surroundings, others: Sequence[Run]) -> None:
        super().__init__(unit, engine, tell)
        self.downloaded: str | None = None
        """Set once the unit has all its files; see `Definition.downloaded`."""
        self._around, self._others = around, others
        self._download = Download(unit.definition.downloads)
        self._files: set[str] = set()
        self._totals: dict[str, int] = {}
        self._working = anyio.CancelScope()

    def stop(self, *, save_cache: bool) -> None:
        super().stop(save_cache=save_cache)
        self._working.cancel()

    def kill(self, reason: Crash) -> None:
        self.kill_reason = self.kill_reason or replace(reason, evidence=(self._failure(), *reason.evidence))
        self._working.cancel()

    def _is_for_want_of_a_peer(self, crash: Crash) -> bool:
        return False

    async def _live(self) -> Crash:
        engine, name = self.engine, self.unit.name
        with self._working:
            try:
                if problems := await with_files_of(name, engine.certain_problems):
                    return Crash(Cause.CONFIG_ERROR, evidence=problems)
                if not (isinstance(engine, LlamaEngine) and engine.downloads.names):
                    self.downloaded = ""
                elif crash := await self._download_all(engine):
                    return crash
                else:
                    self.downloaded = await with_files_of(name, engine.downloads.fingerprint)
            except (OSError, ValueError) as error:
                return Crash(Cause.CONFIG_ERROR, evidence=(str(error),))
        return self.kill_reason or Crash(Cause.KILLED)

    async def _download_all(self, engine: LlamaEngine) -> Crash | None:
        await self._wait_for_same_files(engine)
        is_cached = bool(await with_files_of(self.unit.name, engine.main_model))
        patience = min(HUB_ANSWERS_WITHIN, (self.unit.spec.start_timeout or math.inf) / 2, engine.stall)
        while True:
            before, log = self._download.done, DownloadLog()
            crash = await self._attempt(engine, log, patience if is_cached else engine.stall)
            if crash and crash.cause is Cause.STALLED and is_cached and not log.files:
                log = DownloadLog()
                log.trouble.append(f"the hub has not answered for {format_duration(patience)}")
                crash = await self._attempt(engine, log, engine.stall, offline=True)
            if not crash and log.trouble and not log.files:
                advice = f"{sentences.command('reset', self.unit.name)} asks the hub again"
                message = f"{engine.downloads.names} is taken from the cache ({log.trouble[0]}); {advice}"
                self._around.bus.warn("download_failed", message, self.unit.name)
            # A download that broke off is resumed for as long as each attempt takes it further.
            if not crash or self._download.done <= before:
                return crash

    async def _wait_for_same_files(self, engine: LlamaEngine) -> None:
        for other in self._others:
            if isinstance(other, FetchRun) and other._shares_files_with(engine):
                while not other._ended.is_set():
                    self._tell(fetching.download_advanced, self.unit, other._download)
                    with anyio.move_on_after(CHECK_EVERY):
                        await other._ended.wait()

    def _shares_files_with(self, engine: LlamaEngine) -> bool:
        return isinstance(self.engine, LlamaEngine) and self.engine.downloads.overlaps(engine.downloads)

    async def _attempt(
        self, engine: LlamaEngine, log: DownloadLog, patience: float, *, offline: bool = False
    ) -> Crash | None:
        """One process. `patience` is how long it may take to begin a download, or to find that it needs none."""
        name, around = self.unit.name, self._around
        plan = await with_files_of(name, lambda: engine.plan_download(around.socket(), offline=offline))
        upstream = Upstream(plan.address, plan.key)
        try:
            async with spawn(plan.command, around.store.owner) as child, anyio.create_task_group() as tasks:
                self.pid = child.pid
                tasks.start_soon(self._read_output, child, log, plan.log)
                tasks.start_soon(self._end_if_it_serves, child, log, upstream)
                silence = await self._watch(child, log, patience)
                await child.drain_output()
                ending = describe_exit(await child.wait(), through_wrapper=False)
                tasks.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await upstream.aclose()
        await self._measure(log)
        if log.has_model and not (log.lacks_a_file or (log.trouble and await self._lacks_a_repo(engine))):
            return None
        if silence:
            return Crash(Cause.STALLED, None, (self._failure(), f"nothing came for {format_duration(silence)}"))
        return self._crash(engine, log, plan.log, ending)

    async def _read_output(self, child: Child, log: DownloadLog, usual_log: Log) -> None:
        async for lines in child.lines():
            for line in filter(log.feed, lines):
                self._around.output.append(strip_ansi(line))
                usual_log.feed(line)
            if log.has_model:
                child.kill()

    async def _end_if_it_serves(self, child: Child, log: DownloadLog, upstream: Upstream) -> None:
        """A repository may make the server a router, which opens no model."""
        await anyio.sleep(CHECK_EVERY)
        while not await self.engine.is_ready(upstream):
            await anyio.sleep(CHECK_EVERY)
        log.has_model = True
        child.kill()

    async def _watch(self, child: Child, log: DownloadLog, patience: float) -> float | None:
        """Returns None when the process has exited, or else how long nothing has come."""
        advanced_at, written = current_time(), 0
        while True:
            with anyio.move_on_after(CHECK_EVERY):
                await child.wait()
                return None
            if written != (written := await self._measure(log)):
                advanced_at = current_time()
            if current_time() - advanced_at >= (limit := self.engine.stall if log.files else patience):
                return limit

    async def _measure(self, log: DownloadLog) -> int:
        """The bytes of every attempt so far."""
        self._files, written = self._files | log.files, 0
        self._totals |= log.totals
        with suppress(OSError):
            written = await with_files_of(self.unit.name, partial(bytes_written, self._files, self.unit.spec.cwd))
        if written > self._download.done:
            self._download = replace(self._download, done=written, total=sum(self._totals.values()) or None)
            self._tell(fetching.download_advanced, self.unit, self._download)
        return written

    async def _lacks_a_repo(self, engine: LlamaEngine) -> bool:
        downloads = engine.downloads
        return await with_files_of(self.unit.name, lambda: not all(map(downloads.cached, downloads.repos)))

    def _crash(self, engine: LlamaEngine, log: DownloadLog, usual_log: Log, ending: str) -> Crash:
        """Never of a cause that could be taken for a lack of GPU memory."""
        own = usual_log.crashes.verdict(ending) or Crash(Cause.UNKNOWN, ending)
        if log.trouble and (log.has_model or ending != "SIGKILL"):  # one that was killed might have got over it
            advice = "" if log.files else "; check the name, and HF_TOKEN if it is private or gated"
            return Crash(
                Cause.CONFIG_ERROR, None if log.has_model else ending, (self._failure() + advice, *log.trouble)
            )
        cause = own.cause if own.cause in (Cause.CONFIG_ERROR, Cause.KILLED) else Cause.CRASH_OTHER
        return Crash(cause, ending, (f"{engine.downloads.names} could not be opened", *own.evidence), detail=own.detail)

    def _failure(self) -> str:
        return f"{self._download.source or 'its files'} could not be downloaded"
