"""The routes that read the history: events, logs, past requests, the report, advice and the timeline."""

import math
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from supervisor.control.endpoint import UnitName, endpoint, unit_named
from supervisor.control.events import Count, EventFilter, EventReader, Events
from supervisor.control.logs import Lines, LogArguments, LogReader
from supervisor.control.past_units import unit_on_record
from supervisor.core.quantities import parse_duration
from supervisor.gateway.errors import ApiError
from supervisor.host.times import parse_since
from supervisor.recorder.advice.gather import examine
from supervisor.recorder.advice.rules import Finding
from supervisor.recorder.incidents import read_incidents
from supervisor.recorder.past_events import has_unit
from supervisor.recorder.past_requests import Order, Outcome, Page, PastRequests, read_requests
from supervisor.recorder.recorder import Recorder, UnreadableHistoryError
from supervisor.recorder.report import By, Report, report
from supervisor.recorder.timeline import Timeline, read_timeline
from supervisor.runtime.planning import plan_in_daemon
from supervisor.runtime.supervisor import Supervisor

LONGEST_RANGE = parse_duration("366d")


def _period(given: object) -> float:
    return parse_since(given) if given else math.inf


class ReportArguments(Struct):
    since: Annotated[float | None, _period, Meta(description="How far back. Without it, the whole history.")] = None
    unit: Annotated[str | None, Meta(description="Only the requests to this unit or alias.")] = None
    by: Annotated[By, Meta(description="What to compare within each model.")] = "model"


def _range(given: object) -> float:
    if not 1 <= (seconds := parse_since(given)) <= LONGEST_RANGE:
        raise ValueError(f'since must be from "1s" to "366d", not {given!r}')
    return seconds


class TimelineArguments(Struct):
    since: Annotated[float, _range, Meta(description="How far back, up to 366 days.")] = 3600


class PastRequestsArguments(Struct):
    since: Annotated[float | None, _period, Meta(description="How far back. Without it, the whole history.")] = None
    unit: Annotated[str | None, Meta(description="Only the requests to this unit.")] = None
    outcome: Annotated[Outcome, Meta(description="A request whose client left counts as failed.")] = "any"
    order: Annotated[Order, Meta(description="Which come first.")] = "newest"
    offset: Annotated[Count, Meta(description="How many to skip.")] = 0
    limit: Annotated[int, Meta(ge=1, le=1000, description="How many to list.")] = 50
    up_to: Annotated[Count | None, Meta(description="From the first page's reply. Leaves out later requests.")] = None


class AdviceArguments(Struct):
    unit: Annotated[str | None, Meta(description="Only this unit.")] = None
    since: Annotated[float, parse_since, Meta(description="How much of the history counts.")] = 7 * 86400


class Advice(Struct):
    """The most severe first. Each has its `evidence`, and a `fix` for the owner to make."""

    findings: list[Finding]


class HistoryRoutes:
    def __init__(self, supervisor: Supervisor, recorder: Recorder) -> None:
        self._supervisor, self._recorder = supervisor, recorder
        self._events, self._logs = EventReader(supervisor, recorder), LogReader(supervisor, recorder)

    @endpoint("GET", "/control/events", streams="text/event-stream")
    async def list_events(self, request: web.Request, given: EventFilter) -> Events | web.StreamResponse:
        """What has happened since the daemon started, or `since` a time. A `crash` has its cause, evidence and remedy.

        With `Accept: text/event-stream` it sends each as a `data:` line and then follows, without end.
        `Last-Event-ID` then overrides `since`, `after` and `limit`.
        """
        with _unreadable_as_503():
            return await self._events.reply(request, given)

    @endpoint("GET", "/control/units/{name:.+}/logs", streams="text/plain")
    async def get_logs(self, request: web.Request, name: UnitName, given: LogArguments) -> Lines | web.StreamResponse:
        """What a unit's server has printed, and what it printed before its last crash. Wakes nothing."""
        return await self._logs.reply(request, name, given)

    @endpoint("GET", "/control/past-requests")
    async def list_past_requests(self, given: PastRequestsArguments) -> PastRequests:
        """The requests that have ended, a page at a time, with where their time went and why any failed."""
        with _unreadable_as_503():
            unit = await unit_on_record(self._supervisor, self._recorder, given.unit) if given.unit else None
            start = _start_of(given.since)
            page = Page(start, given.order, given.outcome, unit, given.up_to, given.offset, given.limit)
            return await self._recorder.read("past requests", partial(read_requests, page=page))

    @endpoint("GET", "/control/report")
    async def get_report(self, given: ReportArguments) -> Report:
        """How fast past requests were, where their time went, the ten slowest, and what crashed."""
        start, name = _start_of(given.since), given.unit or None
        unit = self._supervisor.find(name) if name else None

        def read(history: sqlite3.Connection) -> Report:
            answer = report(history, start, name, given.by)
            answer.incidents = read_incidents(history, start, unit.name if unit else name)
            return answer

        def is_on_record(history: sqlite3.Connection) -> bool:
            return has_unit(history, given.unit or "")

        with _unreadable_as_503():
            answer = await self._recorder.read("the report", read)
            # The 404 comes last, as a removed unit may have a history.
            if name and not (unit or answer.requests or await self._recorder.read("the report", is_on_record)):
                unit_named(self._supervisor, name)
        return answer

    @endpoint("GET", "/control/advice")
    async def get_advice(self, given: AdviceArguments) -> Advice:
        """Find what makes units slow or unreliable, from their commands, crashes and history. Wakes nothing."""
        supervisor = self._supervisor
        units = [unit_named(supervisor, given.unit)] if given.unit else list(supervisor.world.units.values())
        plan = await plan_in_daemon(supervisor, is_polled=True)
        gpus, max_wait = supervisor.gpu_sampler.latest.readings, supervisor.config.server.max_wait
        return Advice(await examine(units, gpus, plan, self._recorder, given.since, max_wait))

    @endpoint("GET", "/control/timeline")
    async def get_timeline(self, given: TimelineArguments) -> Timeline:
        """GPU memory, speeds, crashes, swaps and the latest requests, thinned to 360 steps for a chart."""
        now = time.time()
        query = partial(read_timeline, start=now - given.since, end=now)
        with _unreadable_as_503():
            return await self._recorder.read_file("the timeline", query)


def _start_of(since: float | None) -> float:
    return 0.0 if since is None else time.time() - since


@contextmanager
def _unreadable_as_503() -> Iterator[None]:
    try:
        yield
    except UnreadableHistoryError as error:
        remedy = "try again, and if it lasts, check its disk, close whatever holds the file or move it aside"
        raise ApiError(503, "history_unavailable", f"{error}; {remedy}") from None
