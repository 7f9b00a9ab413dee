"""Sends a body to a server a little at a time. Given it whole, aiohttp and asyncio would each make a copy."""

from collections.abc import Sequence

from aiohttp import Payload
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import StreamWriter

from supervisor.gateway.json_parts import WINDOW, Piece, windows

MOST_UNSENT = 1024
"""Beyond this, no further window is copied into the transport, for a server that is slow to read."""


class _Pieces(Payload):
    _value: Sequence[Piece]
    _autoclose = True

    @property
    def size(self) -> int:
        return sum(map(len, self._value))

    async def write(self, writer: AbstractStreamWriter) -> None:
        if isinstance(writer, StreamWriter) and writer.transport:
            writer.transport.set_write_buffer_limits(MOST_UNSENT)
        for piece in self._value:
            for window in windows(piece):
                await writer.write(window)
                await writer.drain()

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return b"".join(self._value).decode(encoding, errors)


def sendable(pieces: Sequence[Piece]) -> bytes | Payload:
    """The body for `Upstream.send`. Only a short one is copied."""
    return b"".join(pieces) if sum(map(len, pieces)) <= WINDOW else _Pieces(pieces)
