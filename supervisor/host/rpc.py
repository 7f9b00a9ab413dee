"""Health checks of a llama.cpp RPC worker. They avoid its protocol, which changes from build to build.

A worker serves one connection at a time, and closes one that sends nothing. Others wait in the kernel's queue.
"""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import SocketAttribute, SocketStream

_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3}
"""A machine that is unplugged or switched off is noticed after 25 s."""


async def is_listening(address: str) -> bool:
    with suppress(OSError):
        async with _connection(address):
            return True
    return False


async def until_free(address: str) -> None:
    """Returns once the worker has no other client. Raises OSError if it is unreachable, or dies meanwhile."""
    async with _connection(address) as stream:
        raw = stream.extra(SocketAttribute.raw_socket)
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEP_ALIVE.items():
            raw.setsockopt(socket.IPPROTO_TCP, option, value)
        try:
            await stream.send_eof()
            await stream.receive()
        except anyio.EndOfStream:
            pass
        except anyio.BrokenResourceError:
            raise ConnectionResetError("the connection was reset") from None


@asynccontextmanager
async def _connection(address: str) -> AsyncIterator[SocketStream]:
    host, _, port = address.rpartition(":")
    try:
        *_, (ipv4, number) = (await anyio.getaddrinfo(host, port, family=socket.AF_INET))[0]  # as llama.cpp does
    except UnicodeError as error:
        raise OSError(f"{host!r} is not a host name") from error
    async with await anyio.connect_tcp(ipv4, number) as stream:
        yield stream
