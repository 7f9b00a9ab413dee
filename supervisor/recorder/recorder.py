"""Writes the history. The recorder only listens to events, so a file error cannot affect a request."""

import json
import math
import sqlite3
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import anyio
import msgspec
from anyio import current_time
from msgspec.structs import asdict, replace

from supervisor.core.events import CrashEvent, Event, PerfEvent, ProgressEvent, RequestEvent, StateEvent
from supervisor.core.lifecycle import State
from supervisor.host.blocking import in_thread
from supervisor.recorder.crash_output import RunOutput
from supervisor.recorder.database import Database, Row
from supervisor.recorder.schema import FILE_NAME, reading
from supervisor.runtime.feed import Signal
from supervisor.runtime.status import GpuStatus, gpu_status
from supervisor.runtime.supervisor import Supervisor

BACKLOG = 5000
BATCH_SECONDS = 0.3
"""Also the least time that a request waits for the timings in its server's log."""
RETRY_SECONDS = 2.0
LAST_WRITE_SECONDS = 3.0
SAMPLE_INTERVAL = 1.0
UNCHANGED_SAMPLE_INTERVAL = 10.0
_SAMPLED_FIGURES = ("total_bytes", "free_bytes", "utilisation", "temperature", "power_watts")
T = TypeVar("T")


class UnreadableHistoryError(Exception):
    pass


class Recorder:
    def __init__(self, supervisor: Supervisor) -> None:
        self.path = supervisor.store.folder / FILE_NAME
        self.lines_at_last_crash: dict[str, int] = {}
        """By unit: how many lines of output it had printed by then, under this daemon."""
        self._opened = anyio.Event()
        """Set after the first write, which creates or upgrades the file, whether or not it worked."""
        self._supervisor, self._bus = supervisor, supervisor.bus
        self._database = Database(self.path)
        self._awaiting_timings: deque[RequestEvent] = deque(maxlen=BACKLOG)
        self._timings: deque[PerfEvent] = deque(maxlen=256)
        self._backlog: deque[Row] = deque(maxlen=BACKLOG)
        self._unwritten: deque[Row] = deque(maxlen=BACKLOG)
        """What the writing thread has taken from the backlog. Only that thread knows if a late write went through."""
        self._runs: dict[str, RunOutput] = {}
        self._arrived = Signal()
        self._recording = anyio.CancelScope()
        self._failing = False
        self._bus.listen(self._on_event)

    async def keep_recording(self) -> None:
        """Runs until `close`."""
        with self._recording:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_sampling)
                while True:
                    await self._write()
                    self._opened.set()
                    if not (self._backlog or self._unwritten or self._awaiting_timings):
                        await self._arrived.wait()
                    last_id = self._bus.history.count
                    await anyio.sleep(RETRY_SECONDS if self._failing else BATCH_SECONDS)
                    self._add_requests_up_to(last_id)

    async def close(self) -> None:
        self._recording.cancel()
        self._add_requests_up_to(self._bus.history.count)
        with anyio.move_on_after(LAST_WRITE_SECONDS, shield=True) as patience:
            await self._write(then_close=True)
        if patience.cancelled_caught:
            self._note_failure("its disk does not answer, and the daemon is stopping")

    async def read(self, purpose: str, query: Callable[[sqlite3.Connection], T]) -> T:
        def run(path: Path) -> T:
            with reading(path) as history:
                return query(history)

        return await self.read_file(purpose, run)

    async def read_file(self, purpose: str, query: Callable[[Path], T]) -> T:
        """Queries take turns only with those of the same purpose, so a slow report does not hold up the dashboard."""
        await self._opened.wait()
        if self._backlog and not self._failing:
            await self._write()
        try:
            return await in_thread(f"the query for {purpose}", partial(query, self.path))
        except (sqlite3.Error, OSError, ValueError) as error:  # ValueError: rows that were changed by hand
            raise UnreadableHistoryError(f"{self.path} cannot be read: {error}") from None

    def _on_event(self, event: Event) -> None:
        if isinstance(event, ProgressEvent):
            return
        if isinstance(event, PerfEvent):
            self._timings.append(event)
        if isinstance(event, RequestEvent):
            self._awaiting_timings.append(event)
            self._arrived.fire()
        else:
            self._add("events", {"time": event.time, "type": event.type, "unit": event.unit, "data": _json(event)})
            self._keep_crash_output(event)

    def _keep_crash_output(self, event: Event) -> None:
        match event:
            case StateEvent(unit=str(unit), state=State.STARTING):
                output = self._supervisor.output[unit]
                self._runs[unit] = RunOutput(self._supervisor.engines[unit], output, output.count)
            case StateEvent(unit=str(unit), state=State.STOPPING):
                self._runs.pop(unit, None)
            case CrashEvent(unit=str(unit)) if run := self._runs.pop(unit, None):
                self.lines_at_last_crash[unit] = run.output.count
                text = "\n".join(run.to_keep(event))
                self._add("crash_output", {"unit": unit, "time": event.time, "cause": event.cause, "output": text})

    def _add(self, table: str, values: dict[str, object]) -> None:
        self._backlog.append((table, {name: _storable(value) for name, value in values.items()}))
        self._arrived.fire()

    def _add_requests_up_to(self, last_id: int) -> None:
        while self._awaiting_timings and self._awaiting_timings[0].id <= last_id:
            values = asdict(self._with_timings(self._awaiting_timings.popleft()))
            del values["id"], values["time"]
            self._add("requests", values)

    def _with_timings(self, request: RequestEvent) -> RequestEvent:
        """Some APIs leave the timings out of their replies, but the server logs them all the same."""
        matches = [perf for perf in self._timings if _is_same_task(request, perf)]
        if not matches:
            return request
        perf = min(matches, key=lambda perf: abs(perf.time - request.end_time))
        self._timings.remove(perf)
        logged = {
            "prefill_seconds": perf.prompt_ms / 1000,
            "generation_seconds": perf.completion_ms / 1000,
            "draft_tokens": perf.draft_tokens,
            "draft_accepted": perf.draft_accepted,
            "first_token_time": max(request.end_time - perf.completion_ms / 1000, request.start_time),
        }
        if request.first_token_time:  # or else the daemon could not tell the prefill from the generation
            logged = {name: value for name, value in logged.items() if getattr(request, name) is None}
        return replace(request, **logged)

    async def _keep_sampling(self) -> None:
        sampler = self._supervisor.gpu_sampler
        recorded: list[GpuStatus] = []
        recorded_at, seen = -math.inf, None
        while True:
            if sampler.latest is seen:
                await sampler.sampled.wait()
            seen, gpus = sampler.latest, [gpu_status(self._supervisor, reading) for reading in sampler.latest.readings]
            if gpus != recorded or current_time() - recorded_at >= UNCHANGED_SAMPLE_INTERVAL:
                recorded, recorded_at = gpus, current_time()
                for gpu in gpus:
                    self._add("gpu_samples", _sample(gpu))
                await anyio.sleep(SAMPLE_INTERVAL)

    async def _write(self, *, then_close: bool = False) -> None:
        server = self._supervisor.config.server
        write = partial(self._write_backlog, time.time() - server.history_age, server.history_size, then_close)
        try:
            aside = await in_thread("the history's disk", write)
        except (sqlite3.Error, OSError) as error:
            self._note_failure(str(error))
            return
        self._failing = False
        if aside:
            self._bus.warn("history_unreadable", f"{self.path} is corrupt; it is kept as {aside}")

    def _write_backlog(self, oldest: float, size: int, then_close: bool) -> str | None:
        """Runs on a thread."""
        self._unwritten.extend(self._backlog.popleft() for _ in range(len(self._backlog)))
        try:
            aside = self._database.write(self._unwritten, oldest, size)
            self._unwritten.clear()
            return aside
        finally:
            if then_close:
                self._database.close()

    def _note_failure(self, reason: str) -> None:
        if not self._failing:
            self._bus.warn("history_not_saved", f"{self.path} cannot be written: {reason}")
        self._failing = True


def _is_same_task(request: RequestEvent, perf: PerfEvent) -> bool:
    return (
        perf.unit == request.unit
        and perf.time >= request.start_time
        and perf.completion_tokens == request.completion_tokens
        and perf.prompt_tokens + (request.cached_tokens or 0) == request.prompt_tokens
    )


def _sample(gpu: GpuStatus) -> dict[str, object]:
    holders = [{"name": each.name, "kind": each.kind, "memory_bytes": each.memory_bytes} for each in gpu.holders]
    figures = {name: getattr(gpu, name) for name in _SAMPLED_FIGURES}
    lists = {"throttled": ",".join(gpu.throttled), "holders": _json(holders)}
    return {"time": time.time(), "gpu": gpu.index, **figures, **lists}


def _json(content: object) -> str:
    return json.dumps(msgspec.to_builtins(content), separators=(",", ":"))


def _storable(value: object) -> object:
    """SQLite refuses text that is not Unicode, as a path may be, and numbers beyond 64 bits."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return None if isinstance(value, int) and value.bit_length() > 63 else value
