"""The server's side of one attempt at a request: reads its reply, as events or whole."""

from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec
from aiohttp import ClientResponse
from msgspec.structs import asdict

from supervisor.gateway.apis.base import ODD_SHAPE, PROMPT_TOO_LONG, Api, Delta, Rewrite, StreamEvent, encode_event
from supervisor.gateway.apis.usage import Json, Usage
from supervisor.gateway.errors import ApiError
from supervisor.host.upstream import Unreachable
from supervisor.runtime.run import Run
from supervisor.runtime.status import profile_status

LONGEST_EVENT = 16 << 20
MOST_HELD = 100
_decode = msgspec.json.Decoder(Json).decode


class BrokenReplyError(Exception):
    """The server spoiled its reply, although the connection may have held."""


class OverflowedError(Exception):
    """The server dropped the request, because those that ran together did not fit the KV cache that they share."""

    def __init__(self, as_it_came: ApiError) -> None:
        super().__init__(as_it_came.message)
        self.as_it_came = as_it_came


class _Usage(msgspec.Struct):
    """Leaves the numbers of an embedding unread."""

    usage: Json | None = None
    error: object = None


async def read_events(
    run: Run, reply: ClientResponse, api: Api, prompts: int, usage: Usage, rewrite: Rewrite | None
) -> AsyncIterator[list[StreamEvent]]:
    """Yields the events as they come. Raises if the stream ends before the answer does."""
    parser, hold_back = EventParser(api, usage, rewrite), HoldBack(prompts, can_continue=bool(api.prompt_key))

    def released(events: list[StreamEvent]) -> list[StreamEvent]:
        _raise_if_killed(run)
        for event in events:
            if event.error is not None:
                _raise_if_failed(run, 500, event.error)
        return [each for event in events for each in hold_back.release(event)]

    try:
        async for chunk in reply.content.iter_any():
            if not chunk.startswith(b":"):  # a stuck server can still send its own comments
                run.note_chunk(reply)
            if events := released(parser.feed(chunk)):
                yield events
    except Unreachable:
        if not hold_back.has_ended:
            raise
    last_events = released(parser.flush())
    # Some servers send no last event. But a server that is being terminated also ends its stream cleanly.
    if not hold_back.has_ended and ((api.builder and hold_back.unfinished) or await run.has_died()):
        raise BrokenReplyError("the stream ended before the answer did")
    run.note_reply(None)
    yield last_events + hold_back.held


async def read_whole(run: Run, reply: ClientResponse, rewrite: Rewrite | None) -> bytes:
    body = await reply.read()
    run.note_chunk(reply)
    _raise_if_killed(run)
    _raise_if_failed(run, reply.status, body)
    with suppress(*ODD_SHAPE):
        if reply.status >= 400 and run.unit.is_reduced:
            return _with_reason_for_reduction(body, run)
        if reply.status == 200 and rewrite:
            return msgspec.json.encode(rewrite(msgspec.json.decode(body)))
    return body


def read_usage(body: bytes, api: Api, usage: Usage) -> None:
    with suppress(*ODD_SHAPE):
        reply = msgspec.json.decode(body) if api.builder else asdict(msgspec.json.decode(body, type=_Usage))
        api.read_usage(reply, usage)
        thinking, rest = (sum(len(text or "") for text in texts) for texts in api.texts(reply))
        usage.thinking_share = thinking / max(thinking + rest, 1)


def _raise_if_killed(run: Run) -> None:
    if run.kill_reason:
        raise BrokenReplyError(f"the server was killed: {run.kill_reason}")


def _raise_if_failed(run: Run, status: int, body: bytes) -> None:
    run.note_reply(error := run.engine.error_in(status, body))
    if error and error.fault:
        raise BrokenReplyError(error.message)
    if error and error.is_overflow:
        raise OverflowedError(ApiError.from_server(status, body))
    if error:
        raise ApiError(error.status, "upstream_error", f"{run.unit.name}: {error.message}")


def _with_reason_for_reduction(body: bytes, run: Run) -> bytes:
    """Adds to the server's refusal of an input that is too long why it has less room than its command asks for."""
    unit, profile = run.unit, profile_status(run.unit)
    if PROMPT_TOO_LONG.encode() in body and profile.context != profile.full_context:
        full = profile.full_context or "its full size"
        change = f"The context of {unit.name} was reduced from {full} to {profile.context}"
    elif b"too large to process" in body and profile.ubatch != unit.traits.ubatch:
        change = f"The micro-batch of {unit.name} was reduced from {unit.traits.ubatch} to {profile.ubatch}"
    else:
        return body
    content = msgspec.json.decode(body)
    content["error"]["message"] += f". {change} tokens for lack of memory; `supervisorctl reset` tries it again"
    return msgspec.json.encode(content)


class EventParser:
    def __init__(self, api: Api, usage: Usage, rewrite: Rewrite | None = None) -> None:
        self._api, self._usage, self._rewrite = api, usage, rewrite
        self._partial = b""

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        data = self._partial + chunk
        separator = b"\r\n\r\n" if b"\r" in data else b"\n\n"
        *whole, self._partial = data.split(separator)
        events = [event for sse in whole if (event := self._parse(sse + separator))]
        return events + self.flush() if len(self._partial) > LONGEST_EVENT else events

    def flush(self) -> list[StreamEvent]:
        """The bytes after the last blank line, as an event."""
        sse, self._partial = self._partial, b""
        return [event] if sse and (event := self._parse(sse)) else []

    def _parse(self, sse: bytes) -> StreamEvent | None:
        payload = sse.partition(b":" if sse.startswith(b"error:") else b"data:")[2]
        error = payload if sse.startswith((b"error:", b"event: error")) else None
        try:
            data = _decode(payload)
            if data.get("error"):
                error = payload
            elif self._rewrite and not error:
                if (data := self._rewrite(data)) is None:
                    return None
                sse = encode_event(data, data["type"] if sse.startswith(b"event:") else None).sse
            delta = Delta() if error else self._api.read(data)
        except ODD_SHAPE:  # the client gets it as it is
            return StreamEvent(sse, delta=Delta(is_last=payload.strip() == b"[DONE]"), error=error)
        if delta.is_last or delta.has_stop_reason or not delta.is_output or "usage" in data:
            with suppress(*ODD_SHAPE):
                self._api.read_usage(data, self._usage)
        return StreamEvent(sse, data, delta, error)


class HoldBack:
    """The opening events wait for the first output. Where the answer can be continued, the closing events wait for
    the last, and white space for the next word, because a chat template trims it from the text to be continued.
    """

    def __init__(self, prompts: int, *, can_continue: bool) -> None:
        self._can_continue = can_continue
        self._has_output = False
        self.held: list[StreamEvent] = []
        self.has_ended = False
        """The server has sent its last event, or an error."""
        self.unfinished = set(range(prompts))
        """The indexes of the answers that have had no stop reason yet."""

    def release(self, event: StreamEvent) -> list[StreamEvent]:
        """Takes the next event, and returns those that may go to the client now."""
        delta = event.delta
        if delta.has_stop_reason:
            self.unfinished.discard(delta.index)
        elif delta.is_output:
            self.unfinished.add(delta.index)
        self.has_ended |= event.error is not None or (delta.is_last and not (delta.has_stop_reason and self.unfinished))
        self._can_continue &= not delta.is_other_output
        self._has_output |= delta.is_output
        is_progress = "prompt_progress" in event.data and not (delta.is_output or self.has_ended)
        if is_progress or event.sse.startswith(b":"):
            return [StreamEvent(event.sse)]
        self.held.append(event)
        ends_in_space = (delta.answer or delta.thinking)[-1:].isspace()
        is_safe_stop = delta.is_output and not ends_in_space if self._can_continue else self._has_output
        if not (is_safe_stop or self.has_ended or len(self.held) > MOST_HELD):
            return []
        released, self.held = self.held, []
        return released
