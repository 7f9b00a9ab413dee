"""The client's end of a streamed reply."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress

import anyio
from aiohttp import web

from supervisor.gateway.recording import Recording

COMMENT = b": waiting\n\n"
LOOKS = 3
SENT_AT_ONCE = 32 << 10
"""Up to here a write never waits for the client."""


class ClientLeftError(Exception):
    """Its own type, because aiohttp reports a lost client and a lost server alike."""


class Outlet:
    def __init__(
        self,
        request: web.Request,
        patience: float = math.inf,
        recording: Recording | None = None,
        *,
        takes_comments: bool = True,
    ) -> None:
        """A client that reads nothing for `patience` is dropped. `recording` gets a copy of all that is written."""
        self._recording = recording
        self._client_has_left = False
        self._patience = patience
        self._request = request
        self.response: web.StreamResponse | None = None
        """Set once the status and headers have gone out, after which they cannot change."""
        self.takes_comments = takes_comments
        self._writes = 0

    async def open(self, status: int, headers: Mapping[str, str], length: int | None = None) -> web.StreamResponse:
        if self.response is None:
            self.response = web.StreamResponse(status=status, headers=headers)
            self.response.headers["X-Accel-Buffering"] = "no"
            self.response.content_length = length
            try:
                await self.response.prepare(self._request)
            except OSError as error:
                self._lose_client(error)
        return self.response

    async def write(self, data: bytes) -> None:
        assert self.response is not None
        self._writes += 1
        if self._recording:
            self._recording.append(data)
        if self._client_has_left:
            return
        transport = self._request.transport
        try:
            if transport and transport.get_write_buffer_size() + len(data) > SENT_AT_ONCE:
                with anyio.fail_after(self._patience):
                    await self.response.write(data)
            else:
                await self.response.write(data)
        except OSError as error:
            if transport:
                transport.abort()
            self._lose_client(error)

    def _lose_client(self, error: OSError) -> None:
        if not (self._recording and self._recording.is_resumable):
            raise ClientLeftError from error
        self._client_has_left = True

    async def send_if_small(self, response: web.Response) -> None:
        """Ahead of our own book-keeping. A larger one waits for that, so that a slow client does not hold its unit."""
        if (response.content_length or 0) <= SENT_AT_ONCE:
            with suppress(OSError):  # aiohttp meets it again, and deals with it
                await response.prepare(self._request)
                await response.write_eof()

    async def keep_alive(self, silence: float, headers: Callable[[], dict[str, str]]) -> None:
        """Sends comments once nothing has been written for `silence`."""
        quiet_looks, seen = 0, 0
        with suppress(ClientLeftError):
            while True:
                await anyio.sleep(silence / LOOKS)
                quiet_looks = quiet_looks + 1 if seen == self._writes else 0
                if quiet_looks >= LOOKS and self.takes_comments:
                    await self.open(200, headers() | {"Content-Type": "text/event-stream"})
                    await self.write(COMMENT)
                seen = self._writes

    def cut(self) -> None:
        """Close without the final chunk, so that the reply cannot pass for a whole one."""
        if transport := self._request.transport:
            transport.close()
