"""The routes that read the history: the report, the doctor's findings and the dashboard's timeline."""

import math
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import anyio
from msgspec import Meta, Struct

from supervisor.control.endpoint import endpoint, unit_named
from supervisor.core.quantities import Duration, parse_duration
from supervisor.gateway.errors import ApiError
from supervisor.recorder.advice.gather import examine
from supervisor.recorder.advice.rules import Finding
from supervisor.recorder.recorder import Recorder
from supervisor.recorder.report import By, Report, report
from supervisor.recorder.schema import reading
from supervisor.recorder.timeline import Timeline, read_timeline
from supervisor.runtime.gpu_sampler import FRESH_ENOUGH_TO_SHOW
from supervisor.runtime.supervisor import Supervisor

LONGEST_RANGE = parse_duration("366d")
T = TypeVar("T")


def _period(given: object) -> float:
    return parse_duration(given) if given else math.inf


class ReportArguments(Struct):
    since: Annotated[float | None, _period, Meta(description="How far back. Without it, the whole history.")] = None
    unit: Annotated[str | None, Meta(description="Only the requests to this unit or alias.")] = None
    by: Annotated[By, Meta(description="What to compare within each model.")] = "model"


def _range(given: object) -> float:
    if not 1 <= (seconds := parse_duration(given)) <= LONGEST_RANGE:
        raise ValueError(f'since must be from "1s" to "366d", not {given!r}')
    return seconds


class TimelineArguments(Struct):
    since: Annotated[float, _range, Meta(description="How far back, up to 366 days.")] = 3600


class AdviceArguments(Struct):
    unit: Annotated[str | None, Meta(description="Only this unit.")] = None
    since: Annotated[Duration, Meta(description="How much of the history counts.")] = 7 * 86400


class Advice(Struct):
    """The most severe first. Each has its `evidence`, and a `fix` for the owner to make."""

    findings: list[Finding]


class HistoryRoutes:
    def __init__(self, supervisor: Supervisor, recorder: Recorder) -> None:
        self._supervisor, self._recorder = supervisor, recorder
        # A lock for each, so that a slow report does not hold up the dashboard.
        self._report_lock, self._timeline_lock = anyio.Lock(), anyio.Lock()

    @endpoint("GET", "/control/report")
    async def get_report(self, given: ReportArguments) -> Report:
        """How fast past requests were, where their time went, and the ten slowest."""
        start = 0.0 if given.since is None else time.time() - given.since

        def read(path: Path) -> Report:
            with reading(path) as connection:
                return report(connection, start, given.unit or None, given.by)

        answer = await self._read(read, self._report_lock)
        if given.unit and not answer.requests:
            unit_named(self._supervisor, given.unit)  # the 404 comes last, as a removed unit may have a history
        return answer

    @endpoint("GET", "/control/advice")
    async def get_advice(self, given: AdviceArguments) -> Advice:
        """Find what makes llama units slow or unreliable, from their commands and history. Wakes nothing."""
        supervisor = self._supervisor
        units = [unit_named(supervisor, given.unit)] if given.unit else list(supervisor.world.units.values())
        await self._recorder.opened.wait()
        await supervisor.gpu_sampler.read(FRESH_ENOUGH_TO_SHOW)
        return Advice(await examine(units, supervisor.gpu_sampler.latest.readings, self._recorder.path, given.since))

    @endpoint("GET", "/control/timeline")
    async def get_timeline(self, given: TimelineArguments) -> Timeline:
        """GPU memory, speeds, crashes, swaps and the latest requests, thinned to 360 steps for a chart."""
        now = time.time()
        return await self._read(lambda path: read_timeline(path, now - given.since, now), self._timeline_lock)

    async def _read(self, query: Callable[[Path], T], lock: anyio.Lock) -> T:
        """Runs the query off the event loop, one at a time."""
        path = self._recorder.path
        await self._recorder.opened.wait()
        try:
            async with lock:
                return await anyio.to_thread.run_sync(query, path)
        except sqlite3.Error as error:
            remedy = "try again, and if it lasts, close whatever holds the file or move it aside"
            raise ApiError(503, "history_unavailable", f"{path} cannot be read: {error}; {remedy}") from None
