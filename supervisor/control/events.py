"""Events, past or live: from the daemon's memory, and from the history for the time before that."""

import time
from collections.abc import AsyncIterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Union

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from supervisor.config.tables import reject_unknown
from supervisor.control.endpoint import bad_request, unit_named
from supervisor.control.following import (
    JSON_LINES,
    THIS_DAEMON,
    Cursor,
    CursorText,
    accepts,
    fell_behind,
    notice,
    stream_records,
)
from supervisor.control.past_units import unit_on_record
from supervisor.core.events import Event
from supervisor.gateway.client_stream import stream
from supervisor.host.times import parse_since
from supervisor.recorder.past_events import EVENT_CLASSES, PastEvents, Period, Selection, read_events
from supervisor.recorder.recorder import Recorder, UnreadableHistoryError
from supervisor.runtime.bus import EVENTS_KEPT
from supervisor.runtime.supervisor import Supervisor

EVENT_TYPES = list(EVENT_CLASSES)
Count = Annotated[int, Meta(ge=0, le=1 << 53)]

if TYPE_CHECKING:
    AnyEvent = Event
else:
    AnyEvent = Union[*EVENT_CLASSES.values()]


class EventFilter(Struct):
    type: Annotated[str, Meta(description=f"Comma-separated, of: {', '.join(EVENT_TYPES)}.")] = ""
    unit: Annotated[str, Meta(description="Only this unit's.")] = ""
    since: Annotated[float | None, parse_since, Meta(description="How far back, also to before a restart.")] = None
    after: Annotated[Count, Meta(description="Only those after the event with this `id`.")] = 0
    limit: Annotated[Count | None, Meta(description="Only the newest so many, and 5,000 at most.")] = None
    cursor: CursorText = ""


class Events(Struct):
    """Oldest first. `type` tells the kinds apart, `time` is in Unix seconds, and none holds a prompt or an answer.

    `left_out` counts, by type, the older ones that matched but were beyond the limit.
    """

    events: list[AnyEvent]
    left_out: dict[str, int]


class EventReader:
    def __init__(self, supervisor: Supervisor, recorder: Recorder) -> None:
        self._supervisor, self._recorder, self._feed = supervisor, recorder, supervisor.bus.history

    async def reply(self, request: web.Request, given: EventFilter) -> Events | web.StreamResponse:
        start = None if given.since is None else time.time() - given.since
        wanted = await self._selection(given)
        if given.cursor and accepts(request, JSON_LINES):
            return await stream_records(request, self._resumed(wanted, Cursor.parse(given.cursor)))
        if last_seen := request.headers.get("Last-Event-ID"):
            # A reconnection repeats the URL, whose limit would drop events that the reader missed.
            given.after, given.limit, start = _event_id(last_seen), None, None
        # An id that we have yet to reach is from before the daemon restarted.
        after = 0 if given.after > self._feed.count else given.after
        limit = EVENTS_KEPT if given.limit is None else min(given.limit, EVENTS_KEPT)
        now, in_memory = self._now(), self._feed.after(after)
        past = PastEvents() if start is None or after else await self._recorded(wanted, start, in_memory, limit)
        recent = wanted.of(event for event in in_memory if event.time > (start or 0))
        past = PastEvents(past.events + recent, past.left_out).newest(limit)
        if accepts(request, JSON_LINES):
            return await stream_records(request, self._records(wanted, past, len(recent), now))
        if accepts(request, "text/event-stream"):
            frames = self._frames(wanted, past.events, len(recent), now.number)
            return await stream(request, "text/event-stream", frames, b": still here\n\n")
        return Events(past.events, dict(past.left_out))

    async def _selection(self, given: EventFilter) -> Selection:
        types = list(filter(None, given.type.split(",")))
        try:
            reject_unknown(types, EVENT_TYPES, "event type")
        except ValueError as error:
            raise bad_request(str(error)) from None
        unit = given.unit or None
        if unit and given.since is None:  # only the history can know a unit that has left the config
            unit = unit_named(self._supervisor, unit).name
        elif unit:
            unit = await unit_on_record(self._supervisor, self._recorder, unit)
        return Selection(types or EVENT_TYPES, unit)

    def _now(self) -> Cursor:
        return Cursor(THIS_DAEMON, self._feed.count, time.time())

    async def _recorded(self, wanted: Selection, start: float, in_memory: list[Event], limit: int) -> PastEvents:
        """Those from before the ones in memory."""
        period = Period.before(in_memory, start, time.time())
        if period.end <= start:
            return PastEvents()
        return await self._recorder.read("events", partial(read_events, wanted=wanted, period=period, limit=limit))

    async def _resumed(self, wanted: Selection, cursor: Cursor) -> AsyncIterator[bytes]:
        is_ours = cursor.daemon == THIS_DAEMON
        now, in_memory, past = self._now(), self._feed.after(0), PastEvents()
        try:
            past = await self._recorded(wanted, cursor.time, in_memory, EVENTS_KEPT)
        except UnreadableHistoryError as error:
            yield notice(f"events may be missing, because {error}")
        recent = wanted.of(event for event in in_memory if not is_ours or event.id > cursor.number)
        async for record in self._records(wanted, PastEvents(past.events + recent, past.left_out), len(recent), now):
            yield record

    async def _records(self, wanted: Selection, past: PastEvents, recent: int, now: Cursor) -> AsyncIterator[bytes]:
        """The last `recent` of the past events are from memory. The ids of the others may be an earlier daemon's."""
        if past.left_out:
            yield msgspec.json.encode({"left_out": dict(past.left_out)}) + b"\n"
        for place, event in enumerate(past.events):
            is_recent = place >= len(past.events) - recent
            yield Cursor(THIS_DAEMON, event.id if is_recent else 0, event.time).record(event=event)
        yield now.record()
        async for missed, events in self._feed.follow(now.number):
            if missed:
                yield notice(fell_behind(missed, "events"))
            for event in wanted.of(events):
                yield Cursor(THIS_DAEMON, event.id, event.time).record(event=event)

    async def _frames(self, wanted: Selection, past: list[Event], recent: int, after: int) -> AsyncIterator[bytes]:
        for place, event in enumerate(past):
            # An earlier daemon's id must not come back as a Last-Event-ID.
            yield _frame(event) if place >= len(past) - recent else b"data: %s\n\n" % msgspec.json.encode(event)
        async for missed, events in self._feed.follow(after):
            if missed:
                yield f": {fell_behind(missed, 'events')}\n\n".encode()
            for event in wanted.of(events):
                yield _frame(event)


def _frame(event: Event) -> bytes:
    return b"id: %d\ndata: %s\n\n" % (event.id, msgspec.json.encode(event))


def _event_id(text: str) -> int:
    if not text.isdecimal():
        raise bad_request(f"Last-Event-ID must be the id of an event, not {text!r}")
    return int(text)
