"""Bounds the requests that the daemon holds at once: in number, and in the bytes of their bodies."""

from collections.abc import Callable
from time import monotonic

from aiohttp import web
from aiohttp.typedefs import Handler

from supervisor.gateway.auth import Level, is_on_unix_socket, required_level
from supervisor.gateway.connections import Connections
from supervisor.gateway.errors import ApiError

KEPT_FOR_EACH_RANK = 16
"""Connections that a request leaves to each kind that outranks it."""


class Admission:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self.requests = 0
        self.buffered = 0

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        most = self._connections.most
        if self.requests >= most - _outranked_by(request) * min(KEPT_FOR_EACH_RANK, most // 8):
            message = f"the daemon already holds {self.requests} requests, and has no connections for more"
            raise ApiError.busy("too_many_requests", message)
        share = request[SHARE] = Share(self)
        if connection := self._connections.of(request):
            connection.has_handler = True
        try:
            return await handler(request)
        finally:
            share.release()
            if connection:
                connection.has_handler, connection.active_at = False, monotonic()

    async def close_if_spent(self, request: web.Request, response: web.StreamResponse) -> None:
        """A client that is answered early may never send its body, and one that is turned away makes room."""
        if response.status == 429 or not request.content.is_eof():
            response.force_close()
            response.headers["Connection"] = "close"


class Share:
    """What one request holds. It is given back when the last of its holders lets go; the first is its handler."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._holders = 1
        self._size = 0
        self.free_body: Callable[[], None] | None = None
        admission.requests += 1

    def grow_to(self, size: int, max_buffered: int) -> None:
        if (more := size - self._size) <= 0:
            return
        if self._admission.buffered + more > max_buffered:
            message = f"other requests' bodies fill the {max_buffered:,} bytes that [server] max_buffered allows"
            raise ApiError.busy("buffer_full", message)
        self._admission.buffered += more
        self._size = size

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._admission.requests -= 1
            self._admission.buffered -= self._size
            if self.free_body:
                self.free_body()
                self.free_body = None


SHARE = web.RequestKey("share", Share)


def _outranked_by(request: web.Request) -> int:
    """The ranks are: /health, control on the Unix socket, control over TCP, and inference."""
    match required_level(request):
        case Level.PUBLIC:
            return 0
        case Level.CONTROL:
            return 1 if is_on_unix_socket(request) else 2
        case Level.INFERENCE:
            return 3
