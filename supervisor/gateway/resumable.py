"""llama.cpp's resumable streams: one that has an X-Conversation-Id goes on after its client leaves.

The supervisor plays the server's part, and the server never sees the header. So the request keeps its claim for as
long as it works, guards and `cancel` really stop it, and offsets stay right across a crash or a sleep.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import anyio
import msgspec
from aiohttp import web

from supervisor.core.unit import Unit
from supervisor.gateway.admission import SHARE
from supervisor.gateway.apis.base import EVENT_STREAM
from supervisor.gateway.client_stream import CLIENT_LEFT, ClientLeftError, ClientStream
from supervisor.gateway.errors import ApiError, json_response
from supervisor.gateway.exchange import Exchange
from supervisor.gateway.headers import CONVERSATION_ID
from supervisor.gateway.request import ClientRequest, as_bad_json
from supervisor.gateway.resume_buffer import OffsetLostError, ResumeBuffer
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
    resume_buffer: ResumeBuffer
    cancel: Callable[[], None] | None
    """None once it has ended."""
    expiry: anyio.CancelScope


class _Lookup(msgspec.Struct):
    conversation_ids: list[str] = []


class ResumableStreams:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._streams: dict[_Key, _Stream] = {}
        self.handlers: dict[tuple[str, str], Callable[[Unit | None, ClientRequest], Awaitable[web.StreamResponse]]] = {
            ("GET", "/v1/stream"): self._resume,
            ("DELETE", "/v1/stream"): self._stop,
            ("POST", "/v1/streams/lookup"): self._look_up,
        }
        """For those of a llama unit's routes that are answered here. They wake nothing; None stands for any unit."""

    async def answer(
        self, unit: Unit, request: ClientRequest, exchange: Exchange, work: Callable[[], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        key = _Key(unit.name, _credentials(request), request.http.headers[CONVERSATION_ID])
        resume_buffer = exchange.resume_buffer
        assert resume_buffer
        self._discard(key)
        stream = self._streams[key] = _Stream(resume_buffer, exchange.cancel, anyio.CancelScope())
        working, share = anyio.CancelScope(), request.http[SHARE]

        async def work_then_keep() -> web.StreamResponse:
            try:
                with working:
                    return await work()
                return web.Response(status=CLIENT_LEFT)
            finally:
                share.release()
                stream.cancel = None  # or the stream would keep its request's body
                resume_buffer.end()
                self._supervisor.tasks.start_soon(self._keep, key, stream)

        share.hold()
        try:
            return await self._supervisor.run_to_end(work_then_keep, ApiError)
        finally:
            if not resume_buffer.is_resumable:
                working.cancel()

    async def _keep(self, key: _Key, stream: _Stream) -> None:
        if stream.resume_buffer.is_resumable and stream.resume_buffer.size:
            ended = [other for other, each in self._streams.items() if each.resume_buffer.ended_at and other != key]
            for oldest in ended[: max(len(ended) + 1 - MOST_ENDED, 0)]:
                self._discard(oldest)
            with stream.expiry:
                await anyio.sleep(KEPT_FOR)
        if self._streams.get(key) is stream:
            del self._streams[key]

    def _discard(self, key: _Key) -> None:
        if stream := self._streams.pop(key, None):
            stream.expiry.cancel()
            if stream.resume_buffer.is_resumable and stream.cancel:
                stream.cancel()

    def _of_caller(self, unit: Unit | None, request: ClientRequest) -> dict[_Key, _Stream]:
        own = {key: stream for key, stream in self._streams.items() if key.credentials == _credentials(request)}
        return {key: stream for key, stream in own.items() if not unit or key.unit == unit.name}

    def _asked_for(self, unit: Unit | None, request: ClientRequest) -> list[_Key]:
        """The latest comes last."""
        if not (conversation := request.http.query.get("conv_id")):
            raise ApiError(400, "invalid_request", "name the stream with ?conv_id=, which is its X-Conversation-Id")
        return [key for key in self._of_caller(unit, request) if key.conversation == conversation]

    async def _resume(self, unit: Unit | None, request: ClientRequest) -> web.StreamResponse:
        keys, start = self._asked_for(unit, request), request.http.query.get("from") or "0"
        stream = self._streams[keys[-1]] if keys else None
        if not (stream and stream.resume_buffer.is_resumable):
            raise ApiError(404, "stream_not_found", "there is no such stream; it may have expired")
        resume_buffer = stream.resume_buffer
        if not (start.isascii() and start.isdigit() and len(start) < 20 and int(start) >= resume_buffer.oldest):
            raise ApiError(400, "invalid_request", f"`from` must be a byte offset of {resume_buffer.oldest} or more")
        client = ClientStream(request.http, self._supervisor.config.server.queue_timeout)
        with suppress(ClientLeftError):
            await client.open(200, {}, EVENT_STREAM)
            try:
                async for data in resume_buffer.follow(int(start)):
                    await client.write(data)
            except OffsetLostError:
                client.cut()
        assert client.response is not None
        return client.response

    async def _stop(self, unit: Unit | None, request: ClientRequest) -> web.StreamResponse:
        for key in self._asked_for(unit, request):
            self._discard(key)
        return web.Response(status=204)

    async def _look_up(self, unit: Unit | None, request: ClientRequest) -> web.StreamResponse:
        with as_bad_json():
            wanted = set(msgspec.json.decode(request.body, type=_Lookup).conversation_ids)
        return json_response(
            [
                _describe(key.conversation, stream.resume_buffer)
                for key, stream in self._of_caller(unit, request).items()
                if stream.resume_buffer.is_resumable
                # The web UI adds "::MODEL" to a conversation's id.
                if key.conversation in wanted or key.conversation.partition("::")[0] in wanted
            ]
        )


def _credentials(request: ClientRequest) -> str:
    headers = request.http.headers
    return headers.get("Authorization", "").removeprefix("Bearer ") or headers.get("x-api-key", "")


def _describe(conversation: str, resume_buffer: ResumeBuffer) -> dict[str, object]:
    return {
        "conversation_id": conversation,
        "is_done": resume_buffer.ended_at is not None,
        "total_bytes": resume_buffer.size,
        "started_at": int(resume_buffer.started_at),
        "completed_at": int(resume_buffer.ended_at or 0),
    }
