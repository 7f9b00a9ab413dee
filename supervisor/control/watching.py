"""Watching the daemon: events and server output, past or live, and the running requests, which can be cancelled."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Union

import anyio
import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from supervisor.config.tables import reject_unknown
from supervisor.control.endpoint import UnitName, bad_request, endpoint, unit_named
from supervisor.core.events import Event
from supervisor.gateway.client_stream import ClientLeftError, ClientStream
from supervisor.gateway.errors import ApiError
from supervisor.gateway.exchange import RequestStatus
from supervisor.gateway.routes import Gateway
from supervisor.runtime.feed import Feed
from supervisor.runtime.supervisor import Supervisor

EVENT_TYPES = [str(kind.__struct_config__.tag) for kind in Event.__subclasses__()]
HEARTBEAT = 15.0
Count = Annotated[int, Meta(ge=0, le=1 << 53)]
RequestId = Annotated[str, Meta(description="The `id` of a request, from the list of them.")]

if TYPE_CHECKING:
    AnyEvent = Event
else:
    AnyEvent = Union[*Event.__subclasses__()]


class EventFilter(Struct):
    type: Annotated[str, Meta(description=f"Comma-separated, of: {', '.join(EVENT_TYPES)}.")] = ""
    unit: Annotated[str, Meta(description="Only this unit's.")] = ""
    after: Annotated[Count, Meta(description="Only those after the event with this `id`.")] = 0
    limit: Annotated[Count | None, Meta(description="Only the newest so many. Without it, up to 5,000.")] = None

    def select(self, events: list[Event]) -> list[Event]:
        types = self.type.split(",")
        return [e for e in events if (not self.type or e.type in types) and (not self.unit or e.unit == self.unit)]


class LogArguments(Struct):
    lines: Annotated[Count, Meta(description="How many of the latest lines.")] = 200
    follow: Annotated[bool, Meta(description="Stream plain text, without end.")] = False


class Events(Struct):
    """Oldest first. `type` tells the kinds apart, `time` is in Unix seconds, and none holds a prompt or an answer."""

    events: list[AnyEvent]


class Lines(Struct):
    lines: list[str]


class Requests(Struct):
    requests: list[RequestStatus]


class WatchRoutes:
    def __init__(self, supervisor: Supervisor, gateway: Gateway) -> None:
        self._supervisor, self._exchanges = supervisor, gateway.exchanges

    @endpoint("GET", "/control/events", streams="text/event-stream")
    async def list_events(self, request: web.Request, given: EventFilter) -> Events | web.StreamResponse:
        """What has happened since the daemon started. A `crash` has its cause, evidence and remedy.

        With `Accept: text/event-stream` it sends each as a `data:` line and then follows, without end.
        `Last-Event-ID` then overrides `after` and `limit`.
        """
        history = self._supervisor.bus.history
        given.unit = given.unit and unit_named(self._supervisor, given.unit).name
        try:
            reject_unknown(filter(None, given.type.split(",")), EVENT_TYPES, "event type")
            if last_seen := request.headers.get("Last-Event-ID"):
                # A reconnection repeats the URL, whose limit would drop events that the reader missed.
                given.after, given.limit = _event_id(last_seen), None
        except ValueError as error:
            raise bad_request(str(error)) from None
        # An id that we have yet to reach is from before the daemon restarted.
        after = 0 if given.after > history.count else given.after
        past = given.select(history.after(after))
        past = past if given.limit is None else past[max(len(past) - given.limit, 0) :]
        if "text/event-stream" not in request.headers.get("Accept", ""):
            return Events(past)
        start = past[0].id - 1 if past else history.count
        return await stream(request, "text/event-stream", _event_frames(history, start, given), b": still here\n\n")

    @endpoint("GET", "/control/units/{name:.+}/logs", streams="text/plain")
    async def get_logs(self, request: web.Request, name: UnitName, given: LogArguments) -> Lines | web.StreamResponse:
        """What a unit's server has printed. Wakes nothing."""
        output = self._supervisor.output[unit_named(self._supervisor, name).name]
        if not given.follow:
            return Lines(output.after(output.count - given.lines))
        return await stream(request, "text/plain; charset=utf-8", _text_lines(output, output.count - given.lines))

    @endpoint("GET", "/control/requests")
    async def list_requests(self) -> Requests:
        """The inference requests that are running or waiting, with the `tokens` streamed so far."""
        return Requests([exchange.status() for exchange in self._exchanges.values()])

    @endpoint("DELETE", "/control/requests/{request_id}")
    async def cancel_request(self, request_id: RequestId) -> RequestStatus:
        """End one request. Its client gets the error `cancelled`, and the unit stays up."""
        if not (exchange := self._exchanges.get(request_id)):
            message = "no such request is running; it may have ended just now. GET /control/requests lists the others"
            raise ApiError(404, "request_not_found", message)
        exchange.cancel()
        return exchange.status()


def _event_id(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"Last-Event-ID must be the id of an event, not {text!r}")
    return int(text)


async def stream(
    request: web.Request, content_type: str, chunks: AsyncIterator[bytes], heartbeat: bytes = b""
) -> web.StreamResponse:
    client = ClientStream(request)
    async with anyio.create_task_group() as tasks:
        with suppress(ClientLeftError):
            await client.open(200, {"Content-Type": content_type, "X-Content-Type-Options": "nosniff"})
            if heartbeat:
                tasks.start_soon(client.keep_alive, HEARTBEAT, heartbeat, dict)
            async for chunk in chunks:
                await client.write(chunk)
        tasks.cancel_scope.cancel()
    assert client.response is not None
    return client.response


async def _text_lines(output: Feed[str], after: int) -> AsyncIterator[bytes]:
    async for missed, lines in output.follow(after):
        gap = [f"[{missed} lines were dropped, because this reader fell behind]"] if missed else []
        yield "\n".join([*gap, *lines, ""]).encode()


async def _event_frames(history: Feed[Event], after: int, wanted: EventFilter) -> AsyncIterator[bytes]:
    async for missed, events in history.follow(after):
        if missed:
            yield b": %d events were dropped, because this reader fell behind\n\n" % missed
        for event in wanted.select(events):
            yield b"id: %d\ndata: %s\n\n" % (event.id, msgspec.json.encode(event))
