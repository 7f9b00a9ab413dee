"""Serves an application on sockets that are already bound."""

import asyncio
import asyncio.sslproto
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, suppress
from functools import partial

import anyio
from aiohttp import web

from supervisor.cli.listeners import BACKLOG
from supervisor.gateway.body import MALFORMED_HTTP
from supervisor.gateway.connections import CONNECTIONS, LONGEST_IDLE

READ_BUFFER = 128 << 10
"""aiohttp pauses a socket above twice this, which is as much as asyncio reads at once."""
SHUTDOWN_TIMEOUT = 0.25

# Every TLS connection, even a silent one, gets a buffer of this size. asyncio's is 256 KiB, and has no setting.
asyncio.sslproto.SSLProtocol.max_size = 32 << 10

_log = logging.getLogger(__name__)
# A client that sends malformed HTTP gets a 400, and the daemon's owner has nothing to fix.
_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], MALFORMED_HTTP)))


Listen = Callable[[socket.socket], AbstractContextManager[None]]
"""Accepts connections from a bound socket, and closes it on leaving. Those that were accepted live on."""


@asynccontextmanager
async def web_server(app: web.Application, tls: ssl.SSLContext | None, tcp: socket.socket) -> AsyncIterator[Listen]:
    """Yields the way to serve the application on further sockets."""
    # Without handler_cancellation, a handler would not notice that its client has left until it next wrote.
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        auto_decompress=False,
        access_log=None,
        logger=_log,
        # A refused body is read and dropped, because most clients look for a reply only once they have sent it all.
        lingering_time=LONGEST_IDLE,
        read_bufsize=READ_BUFFER,
        shutdown_timeout=SHUTDOWN_TIMEOUT,
    )
    await runner.setup()
    openings: set[asyncio.Task[None]] = set()

    async def hand_over(context: ssl.SSLContext | None, connection: socket.socket) -> None:
        assert runner.server
        with suppress(OSError):  # a failed handshake, after which asyncio closes the socket
            await asyncio.get_running_loop().connect_accepted_socket(runner.server, connection, ssl=context)

    def serve(context: ssl.SSLContext | None, connection: socket.socket) -> None:
        openings.add(opening := asyncio.create_task(hand_over(context, connection)))
        opening.add_done_callback(openings.discard)

    @contextmanager
    def listen(bound: socket.socket) -> Iterator[None]:
        context = None if bound.family == socket.AF_UNIX else tls
        with bound:
            bound.listen(BACKLOG)
            with app[CONNECTIONS].accepting(bound, partial(serve, context)):
                yield

    try:
        with listen(tcp):
            yield listen
    finally:
        for opening in openings:
            opening.cancel()
        with anyio.CancelScope(shield=True):
            await runner.cleanup()
