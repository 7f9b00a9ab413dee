"""Writes the history. The recorder only listens to events, so a file error cannot affect a request."""

import json
import math
import sqlite3
import time
from collections import deque

import anyio
import msgspec
from anyio import current_time
from msgspec.structs import asdict, replace

from supervisor.core.events import Event, PerfEvent, ProgressEvent, RequestEvent
from supervisor.recorder.database import Database, Row
from supervisor.recorder.schema import FILE_NAME
from supervisor.runtime.feed import Signal
from supervisor.runtime.status import GpuStatus, gpu_status
from supervisor.runtime.supervisor import Supervisor

BACKLOG = 5000
BATCH_SECONDS = 0.3
"""Also the least time that a request waits for the timings in its server's log."""
RETRY_SECONDS = 2.0
SAMPLE_INTERVAL = 1.0
UNCHANGED_SAMPLE_INTERVAL = 10.0
_SAMPLED_FIGURES = ("total_bytes", "free_bytes", "utilisation", "temperature", "power_watts")


class Recorder:
    def __init__(self, supervisor: Supervisor) -> None:
        self.path = supervisor.store.folder / FILE_NAME
        self.opened = anyio.Event()
        """Set after the first write, which creates or upgrades the file, whether or not it worked."""
        self._supervisor, self._bus = supervisor, supervisor.bus
        self._database = Database(self.path)
        self._awaiting_timings: deque[RequestEvent] = deque(maxlen=BACKLOG)
        self._timings: deque[PerfEvent] = deque(maxlen=256)
        self._backlog: deque[Row] = deque(maxlen=BACKLOG)
        self._arrived = Signal()
        self._writing = anyio.Lock()
        self._failing = False
        self._bus.listen(self._on_event)

    async def keep_recording(self) -> None:
        """Runs for as long as the daemon does."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_sampling)
            while True:
                with anyio.CancelScope(shield=True):
                    await self._write()
                self.opened.set()
                if not (self._backlog or self._awaiting_timings):
                    await self._arrived.wait()
                last_id = self._bus.history.count
                await anyio.sleep(RETRY_SECONDS if self._failing else BATCH_SECONDS)
                self._add_requests_up_to(last_id)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            self._add_requests_up_to(self._bus.history.count)
            await self._write()
            async with self._writing:
                await anyio.to_thread.run_sync(self._database.close)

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
        return replace(request, **{name: value for name, value in logged.items() if getattr(request, name) is None})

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

    async def _write(self) -> None:
        async with self._writing:
            server, batch = self._supervisor.config.server, list(self._backlog)
            self._backlog.clear()
            oldest = time.time() - server.history_age
            try:
                aside = await anyio.to_thread.run_sync(self._database.write, batch, oldest, server.history_size)
            except (sqlite3.Error, OSError) as error:
                self._backlog = deque([*batch, *self._backlog], maxlen=BACKLOG)
                if not self._failing:
                    self._bus.warn("history_not_saved", f"{self.path} cannot be written: {error}")
                self._failing = True
                return
            self._failing = False
            if aside:
                self._bus.warn("history_unreadable", f"{self.path} is corrupt; it is kept as {aside}")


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
