"""llama.cpp's resumable streams: one that has an X-Conversation-Id goes on after its client leaves.

The supervisor plays the server's part, and the server never sees the header. So the request keeps its claim for as
long as it works, guards and `cancel` really stop it, and offsets stay right across a crash or a sleep.
"""

import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import anyio
import msgspec
from aiohttp import web

from supervisor.core.world import Unit
from supervisor.gateway.call import Call, as_bad_json
from supervisor.gateway.errors import ApiError, json_response
from supervisor.gateway.exchange import Exchange
from supervisor.gateway.headers import CONVERSATION_ID
from supervisor.gateway.outlet import ClientLeftError, Outlet
from supervisor.gateway.recording import OffsetLostError, Recording
from supervisor.runtime.supervisor import Supervisor

KEPT_FOR = 300.0
"""Seconds after its end for which a stream can still be read, as on the bare server."""
MOST_ENDED = 16


class _Key(NamedTuple):
    unit: str
    credentials: str
    """A caller finds only its own streams, also where the server and not the supervisor checks the keys."""
    conversation: str


@dataclass
class _Stream:
    recording: Recording
    cancel: Callable[[], None]
    expiry: anyio.CancelScope


class _Lookup(msgspec.Struct):
    conversation_ids: list[str] = []


def asks_to_be_resumable(unit: Unit, call: Call) -> bool:
    is_stream = call.is_streaming and bool(call.dialect and call.dialect.streams_events)
    return unit.spec.kind == "llama" and is_stream and bool(call.request.headers.get(CONVERSATION_ID))


class ResumableStreams:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._streams: dict[_Key, _Stream] = {}

    def handler(self, method: str, path: str) -> Callable[[Unit, Call], Awaitable[web.StreamResponse]] | None:
        """For those of a llama unit's routes that are answered here. None of them wakes the unit."""
        routes = {
            ("GET", "/v1/stream"): self._resume,
            ("DELETE", "/v1/stream"): self._stop,
            ("POST", "/v1/streams/lookup"): self._look_up,
        }
        return routes.get((method, path))

    async def run(
        self, unit: Unit, call: Call, exchange: Exchange, work: Callable[[], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Does the work in a task of the daemon's, since aiohttp cancels the handler of a client that leaves."""
        key, recording = _key(unit, call, call.request.headers[CONVERSATION_ID]), exchange.recording
        assert recording
        self._discard(key)
        stream = self._streams[key] = _Stream(recording, exchange.cancel, anyio.CancelScope())
        outcome, ended, working = Future[web.StreamResponse](), anyio.Event(), anyio.CancelScope()

        async def work_then_keep() -> None:
            with working:
                try:
                    outcome.set_result(await work())
                except Exception as error:
                    outcome.set_exception(error)
                    if not isinstance(error, ApiError):
                        logging.getLogger(__name__).exception("relaying a resumable stream of %s", unit.name)
            recording.end()
            ended.set()
            await self._keep(key, stream)

        self._supervisor.start_task(work_then_keep)
        try:
            await ended.wait()
        finally:
            if not recording.is_resumable:
                working.cancel()
        return outcome.result()

    async def _keep(self, key: _Key, stream: _Stream) -> None:
        if stream.recording.is_resumable and stream.recording.size:
            ended = [other for other, each in self._streams.items() if each.recording.ended_at and other != key]
            for oldest in ended[: max(len(ended) + 1 - MOST_ENDED, 0)]:
                self._discard(oldest)
            with stream.expiry:
                await anyio.sleep(KEPT_FOR)
        if self._streams.get(key) is stream:
            del self._streams[key]

    def _discard(self, key: _Key) -> None:
        if stream := self._streams.pop(key, None):
            stream.expiry.cancel()
            if stream.recording.is_resumable and stream.recording.ended_at is None:
                stream.cancel()

    async def _resume(self, unit: Unit, call: Call) -> web.StreamResponse:
        stream, start = self._streams.get(_asked_for(unit, call)), call.request.query.get("from") or "0"
        if not (stream and stream.recording.is_resumable):
            raise ApiError(404, "stream_not_found", "there is no such stream; it may have expired")
        recording = stream.recording
        if not (start.isascii() and start.isdigit() and len(start) < 20 and int(start) >= recording.oldest):
            raise ApiError(400, "invalid_request", f"`from` must be a byte offset of {recording.oldest} or more")
        outlet = Outlet(call.request, self._supervisor.config.server.queue_timeout)
        with suppress(ClientLeftError):
            await outlet.open(200, {"Content-Type": "text/event-stream"})
            try:
                async for data in recording.follow(int(start)):
                    await outlet.write(data)
            except OffsetLostError:
                outlet.cut()
        assert outlet.response
        return outlet.response

    async def _stop(self, unit: Unit, call: Call) -> web.StreamResponse:
        self._discard(_asked_for(unit, call))
        return web.Response(status=204)

    async def _look_up(self, unit: Unit, call: Call) -> web.StreamResponse:
        with as_bad_json():
            wanted = set(msgspec.json.decode(call.body, type=_Lookup).conversation_ids)
        return json_response(
            [
                _describe(key.conversation, stream.recording)
                for key, stream in self._streams.items()
                if stream.recording.is_resumable and key == _key(unit, call, key.conversation)
                # The web UI adds "::MODEL" to a conversation's id.
                if key.conversation in wanted or key.conversation.partition("::")[0] in wanted
            ]
        )


def _key(unit: Unit, call: Call, conversation: str) -> _Key:
    headers = call.request.headers
    credentials = headers.get("Authorization", "").removeprefix("Bearer ") or headers.get("x-api-key", "")
    return _Key(unit.name, credentials, conversation)


def _asked_for(unit: Unit, call: Call) -> _Key:
    if not (conversation := call.request.query.get("conv_id")):
        raise ApiError(400, "invalid_request", "name the stream with ?conv_id=, which is its X-Conversation-Id")
    return _key(unit, call, conversation)


def _describe(conversation: str, recording: Recording) -> dict[str, object]:
    return {
        "conversation_id": conversation,
        "is_done": recording.ended_at is not None,
        "total_bytes": recording.size,
        "started_at": int(recording.started_at),
        "completed_at": int(recording.ended_at or 0),
    }
