"""Serves an application on sockets that are already bound."""

import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from aiohttp import web

from supervisor.cli.listeners import BACKLOG

READ_BUFFER = 1 << 20
"""Large enough that reading a long prompt does not pause the socket."""
SHUTDOWN_TIMEOUT = 0.25


@asynccontextmanager
async def web_server(app: web.Application, tls: ssl.SSLContext | None, *sockets: socket.socket) -> AsyncIterator[None]:
    # Without handler_cancellation, a handler would not notice that its client has left until it next wrote.
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        auto_decompress=False,
        access_log=None,
        read_bufsize=READ_BUFFER,
        shutdown_timeout=SHUTDOWN_TIMEOUT,
    )
    await runner.setup()
    try:
        for each in sockets:
            context = None if each.family == socket.AF_UNIX else tls
            await web.SockSite(runner, each, ssl_context=context, backlog=BACKLOG).start()
        yield
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()
