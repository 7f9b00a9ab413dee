"""The streams that `supervisorctl` follows: JSON lines, each with a cursor from which a later stream can go on."""

import secrets
from collections.abc import AsyncIterator
from typing import Annotated, NamedTuple

import msgspec
from aiohttp import web
from msgspec import Meta

from supervisor.control.endpoint import bad_request
from supervisor.gateway.client_stream import stream

JSON_LINES = "application/x-ndjson"
THIS_DAEMON = secrets.token_hex(4)
"""Tells this daemon's numbers from those of the one before it, which also began at 1."""
CursorText = Annotated[str, Meta(description=f"With `Accept: {JSON_LINES}`, go on from the line with this `cursor`.")]


class Cursor(NamedTuple):
    daemon: str
    number: int
    """Of the last item that the reader has, in that daemon's feed."""
    time: float = 0.0

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        try:
            daemon, number, moment = text.split(":")
            if number.isdecimal():
                return cls(daemon, int(number), float(moment))
        except ValueError:
            pass
        raise bad_request(f"cursor must be one that a stream gave, not {text!r}")

    def record(self, **content: object) -> bytes:
        return msgspec.json.encode({"cursor": f"{self.daemon}:{self.number}:{self.time!r}", **content}) + b"\n"


def notice(text: str) -> bytes:
    return msgspec.json.encode({"notice": text}) + b"\n"


def fell_behind(missed: int, items: str) -> str:
    return f"{missed} {items} were dropped, because this reader fell behind"


def accepts(request: web.Request, content_type: str) -> bool:
    return content_type in request.headers.get("Accept", "")


async def stream_records(request: web.Request, records: AsyncIterator[bytes]) -> web.StreamResponse:
    return await stream(request, JSON_LINES, records, b"{}\n")
