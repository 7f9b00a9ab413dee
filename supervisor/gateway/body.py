"""Reads a request's body, once there is room for it, and for as long as it keeps coming."""

import asyncio
import io
import mmap
from collections.abc import AsyncIterator
from functools import partial

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from supervisor.core.spec import ServerSpec
from supervisor.gateway.admission import SHARE
from supervisor.gateway.errors import ApiError
from supervisor.gateway.json_parts import Body

LARGEST_ON_HEAP = 1 << 20
"""A larger body has pages of its own, which grow without a copy, and are freed whatever still refers to them."""
LONGEST_PAUSE = 20.0
SLOWEST_RATE = 8 << 10
"""Bytes a second. A body may fall behind this by `LONGEST_PAUSE`."""
MALFORMED_HTTP = (HttpProcessingError, web.RequestPayloadError)


async def continue_later(request: web.Request) -> None:
    """In place of aiohttp's handler for `Expect`, which asks for the body before anything can refuse it."""


async def read_small_body(request: web.Request, limit: int, set_by: str) -> bytes:
    """Outside `max_buffered`, so that an operator can still act when that is full."""
    _refuse_if_over(request.content_length or 0, limit, set_by)
    body = io.BytesIO()
    async for chunk in _chunks(request):
        _refuse_if_over(body.tell() + len(chunk), limit, set_by)
        body.write(chunk)
    return body.getvalue()


async def read_body(request: web.Request, server: ServerSpec) -> Body:
    """It is valid for as long as the request's share is held."""
    share, declared = request[SHARE], request.content_length or 0

    def reserve(size: int) -> None:
        _refuse_if_over(size, server.max_body, "[server] max_body")
        _refuse_if_over(size, server.max_buffered, "[server] max_buffered")
        share.grow_to(size, server.max_buffered)

    reserve(declared)
    # Its whole size at once, since growing would leave holes in the heap.
    body: io.BytesIO | mmap.mmap = io.BytesIO(bytes(declared if declared <= LARGEST_ON_HEAP else 0))
    async for chunk in _chunks(request):
        reserve(size := max(body.tell() + len(chunk), declared))
        if isinstance(body, mmap.mmap):
            body.resize(size)
        elif size > LARGEST_ON_HEAP:
            start, body = body.getvalue(), mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            body.write(start)
            share.free_body = partial(body.madvise, mmap.MADV_DONTNEED)
            del start
        body.write(chunk)
    body.seek(0)
    return body if isinstance(body, mmap.mmap) else body.getvalue()


async def _chunks(request: web.Request) -> AsyncIterator[bytes]:
    content, clock = request.content, asyncio.get_running_loop().time
    expects = request.headers.get("Expect", "").lower() == "100-continue" and request.version == HttpVersion11
    if expects and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    deadline = clock() + LONGEST_PAUSE
    try:
        while not content.at_eof():
            if not (chunk := content.read_nowait()):
                async with asyncio.timeout_at(deadline):
                    chunk = await content.readany()
            deadline = min(deadline + len(chunk) / SLOWEST_RATE, clock() + LONGEST_PAUSE)
            yield chunk
    except TimeoutError:
        message = f"the body stopped coming, or came at under {SLOWEST_RATE:,} bytes a second"
        raise ApiError(408, "request_timeout", message) from None
    except (*MALFORMED_HTTP, OSError):
        raise ApiError(400, "invalid_request", "the body broke off, or its chunks are malformed") from None


def _refuse_if_over(size: int, limit: int, set_by: str) -> None:
    if size > limit:
        raise ApiError(413, "request_too_large", f"the body is larger than the {limit:,} bytes that {set_by} allows")
