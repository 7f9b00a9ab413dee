"""The client's end of a streamed reply: the connection, and the two ways in which events go to it."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import anyio
import msgspec
from aiohttp import web

from supervisor.gateway.apis.base import Api, ReplyBuilder, Rewrite, StreamEvent
from supervisor.gateway.errors import ApiError
from supervisor.gateway.resume_buffer import ResumeBuffer

CLIENT_LEFT = 499
HEARTBEAT = 15.0
CHECKS_PER_SILENCE = 3
SENT_AT_ONCE = 32 << 10
"""Up to here a write never waits for the client."""
STALLED_AFTER = 5.0


class ClientLeftError(Exception):
    """A type of its own, because aiohttp reports a lost client and a lost server alike."""


class ClientStream:
    def __init__(
        self, request: web.Request, write_timeout: float = math.inf, resume_buffer: ResumeBuffer | None = None
    ) -> None:
        """A client that reads nothing for `write_timeout` is dropped. `resume_buffer` gets a copy of what is sent."""
        self.resume_buffer = resume_buffer
        self._client_has_left = False
        self._write_timeout = write_timeout
        self._request = request
        self.response: web.StreamResponse | None = None
        """Set once the status and headers have gone out, after which they cannot change."""
        self.is_raw = False
        """The server's bytes are being copied unread, so nothing of ours may be put among them."""
        self.has_events = False
        """Something of the server's stream has been written, and not only a keep-alive."""
        self.on_stall: Callable[[], None] = lambda: None
        """Called when the client has not taken a write for `STALLED_AFTER` seconds."""
        self._writes = 0

    @property
    def is_open(self) -> bool:
        return self.response is not None

    async def open(
        self, status: int, headers: Mapping[str, str], content_type: str = "", length: int | None = None
    ) -> web.StreamResponse:
        if self.response is None:
            self.response = web.StreamResponse(status=status, headers=headers)
            self.response.headers["X-Accel-Buffering"] = "no"
            if not self.response.headers.get("Content-Type", "").startswith(content_type):  # it may name a charset
                self.response.headers["Content-Type"] = content_type
            self.response.content_length = length
            try:
                await self.response.prepare(self._request)
            except OSError as error:
                self._lose_client(error)
        return self.response

    async def write(self, data: bytes) -> None:
        assert self.response is not None
        self._writes += 1
        if self.resume_buffer:
            self.resume_buffer.append(data)
        if self._client_has_left:
            return
        transport = self._request.transport
        try:
            if transport and transport.get_write_buffer_size() + len(data) > SENT_AT_ONCE:
                await self._write_slowly(self.response, data)
            else:
                await self.response.write(data)
        except OSError as error:
            if transport:
                transport.abort()
            self._lose_client(error)

    async def _write_slowly(self, response: web.StreamResponse, data: bytes) -> None:
        alarm = asyncio.get_running_loop().call_later(STALLED_AFTER, self.on_stall)
        try:
            with anyio.fail_after(self._write_timeout):
                await response.write(data)
        finally:
            alarm.cancel()

    def _lose_client(self, error: OSError) -> None:
        if not (self.resume_buffer and self.resume_buffer.is_resumable):
            raise ClientLeftError from error
        self._client_has_left = True

    async def send_if_small(self, response: web.Response) -> None:
        """Sends a small reply now. A large one goes after the claim ends, so that a slow client holds no unit."""
        if (response.content_length or 0) <= SENT_AT_ONCE:
            with suppress(OSError):  # aiohttp meets it again, and deals with it
                await response.prepare(self._request)
                await response.write_eof()

    async def keep_alive(
        self, silence: float, comment: bytes, headers: Callable[[], dict[str, str] | None] = lambda: None
    ) -> None:
        """Sends the comment once nothing has been written for `silence`.

        If the status is still to go, it is 200 with `headers`. While they are None, nothing is sent.
        """
        quiet_checks, seen = 0, 0
        with suppress(ClientLeftError):
            while True:
                await anyio.sleep(silence / CHECKS_PER_SILENCE)
                quiet_checks = quiet_checks + 1 if seen == self._writes else 0
                is_due = quiet_checks >= CHECKS_PER_SILENCE and not self.is_raw
                if is_due and not self.is_open and (outgoing := headers()):
                    await self.open(200, outgoing)
                if is_due and self.is_open:
                    await self.write(comment)
                seen = self._writes

    def cut(self) -> web.StreamResponse:
        """Close without the final chunk, so that the reply cannot pass for a whole one."""
        if transport := self._request.transport:
            transport.close()
        assert self.response is not None
        return self.response


async def stream(
    request: web.Request, content_type: str, chunks: AsyncIterator[bytes], heartbeat: bytes = b""
) -> web.StreamResponse:
    """A reply of the daemon's own that goes on until the chunks end, or the client leaves."""
    client = ClientStream(request)
    async with anyio.create_task_group() as tasks:
        with suppress(ClientLeftError):
            await client.open(200, {"Content-Type": content_type, "X-Content-Type-Options": "nosniff"})
            if heartbeat:
                tasks.start_soon(client.keep_alive, HEARTBEAT, heartbeat)
            async for chunk in chunks:
                await client.write(chunk)
        tasks.cancel_scope.cancel()
    assert client.response is not None
    return client.response


@dataclass
class StreamSink:
    api: Api
    headers: Mapping[str, str]
    client: ClientStream

    async def send(self, events: list[StreamEvent]) -> None:
        await self._write(b"".join(map(self.api.event_for_client, events)))

    async def finish(self) -> web.StreamResponse:
        return await self._write(self.api.end_for_client())

    async def _write(self, data: bytes) -> web.StreamResponse:
        self.client.has_events |= bool(data)
        response = await self.client.open(200, self.headers, self.api.stream_type)
        if data:
            await self.client.write(data)
        return response


@dataclass
class WholeReplySink:
    """For a client that wants one reply, from a server that was asked for a stream for the guards or for a pause."""

    api: Api
    headers: Mapping[str, str]
    builder: ReplyBuilder
    last_step: Rewrite

    async def send(self, events: list[StreamEvent]) -> None:
        for event in events:
            if event.error is not None:
                raise ApiError.from_server(500, event.error)

    async def finish(self) -> web.StreamResponse:
        body = self.api.reply_for_client(msgspec.json.encode(self.last_step(self.builder.whole())))
        ours = {name: value for name, value in self.headers.items() if name.startswith("X-Supervisor-")}
        return web.Response(body=body, headers=ours, content_type="application/json")


Sink = StreamSink | WholeReplySink
