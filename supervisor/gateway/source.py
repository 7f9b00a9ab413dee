"""The server's side of one attempt at a request: reads its reply, as events or whole."""

from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec
from aiohttp import ClientResponse

from supervisor.gateway.apis.base import ODD_SHAPE, Api, Json, Rewrite, StreamEvent, Usage
from supervisor.gateway.errors import ApiError
from supervisor.gateway.sse import EventParser, HoldBack
from supervisor.host.upstream import Unreachable
from supervisor.runtime.run import Run
from supervisor.runtime.status import profile_status


class BrokenReplyError(Exception):
    """The server spoiled its reply, although the connection may have held."""


class _Usage(msgspec.Struct):
    """Leaves the numbers of an embedding unread."""

    usage: Json | None = None


async def read_events(
    run: Run, reply: ClientResponse, api: Api, usage: Usage, rewrite: Rewrite | None
) -> AsyncIterator[list[StreamEvent]]:
    """Yields the events as they come. Raises if the stream ends before the answer does."""
    parser, hold_back = EventParser(api, usage, rewrite), HoldBack(can_continue=bool(api.prompt_key))

    def released(events: list[StreamEvent]) -> list[StreamEvent]:
        _raise_if_killed(run)
        for event in events:
            if event.error is not None:
                _raise_if_failed(run, 500, event.error)
        return [each for event in events for each in hold_back.release(event)]

    try:
        async for chunk in reply.content.iter_any():
            run.reply_chunks += not chunk.startswith(b":")  # a stuck server can still send its own comments
            if events := released(parser.feed(chunk)):
                yield events
    except Unreachable:
        if not hold_back.has_ended:
            raise
    last_events = released(parser.flush())
    # Some servers send no last event. But a server that is being terminated also ends its stream cleanly.
    if not hold_back.has_ended and ((api.builder and not hold_back.has_stop_reason) or await run.has_died()):
        raise BrokenReplyError("the stream ended before the answer did")
    run.note_reply(None)
    yield last_events + hold_back.held


async def read_whole(run: Run, reply: ClientResponse, rewrite: Rewrite | None) -> bytes:
    body = await reply.read()
    run.reply_chunks += 1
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
        reply = msgspec.json.decode(body) if api.builder else {"usage": msgspec.json.decode(body, type=_Usage).usage}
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
    if error:
        raise ApiError(error.status, "upstream_error", f"{run.unit.name}: {error.message}")


def _with_reason_for_reduction(body: bytes, run: Run) -> bytes:
    """Adds to the server's refusal of an input that is too long why it has less room than its command asks for."""
    unit, profile = run.unit, profile_status(run.unit)
    if b"exceed_context_size_error" in body and profile.context != profile.full_context:
        full = profile.full_context or "its full size"
        change = f"The context of {unit.name} was reduced from {full} to {profile.context}"
    elif b"too large to process" in body and profile.ubatch != unit.traits.ubatch:
        change = f"The micro-batch of {unit.name} was reduced from {unit.traits.ubatch} to {profile.ubatch}"
    else:
        return body
    content = msgspec.json.decode(body)
    content["error"]["message"] += f". {change} tokens for lack of memory; `supervisorctl reset` tries it again"
    return msgspec.json.encode(content)
