"""Accepts the clients' connections, and bounds them in number and in idle time, for all listeners together.

asyncio's own server accepts without limit, and aiohttp sees a connection only once its TLS handshake is over.
"""

import fcntl
import socket
import termios
from asyncio import TimerHandle, get_running_loop
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from aiohttp import web

MOST_CONNECTIONS = 2048
OWN_FILES = 128
"""Left for the daemon itself: listeners, the history, saved caches, and each server's pipes and health checks."""
LONGEST_IDLE = 60.0
TIME_TO_SPEAK = 0.5
"""Seconds for which a connection does not give way to a newer one, since its request may be on its way."""
ACCEPTED_AT_ONCE = 32
READ_AT_ONCE = 4 << 20
"""Bytes, of all connections together, in one turn of the event loop. They are read before anything can refuse them."""
_NO_BYTES = bytes(4)

Serve = Callable[[socket.socket], None]


class Connection(socket.socket):
    """It is idle while no handler works for it and its client takes no reply. Half a request is no activity."""

    def __init__(self, accepted: socket.socket, owner: "Connections") -> None:
        super().__init__(accepted.family, accepted.type, accepted.proto, accepted.detach())
        self._owner = owner
        self.has_handler = False
        self.active_at = monotonic()
        self._unsent = _NO_BYTES

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        return super().recv(min(size, READ_AT_ONCE // len(self._owner)), flags)

    def has_been_idle_for(self, seconds: float) -> bool:
        """Asks the kernel whether a reply has moved since the last call, so that writing costs nothing more."""
        with suppress(OSError):
            if (unsent := fcntl.ioctl(self, termios.TIOCOUTQ, _NO_BYTES)) != self._unsent:
                self._unsent, self.active_at = unsent, monotonic()
        return monotonic() - self.active_at >= seconds

    def hang_up(self) -> None:
        """The event loop then finds it broken, and closes it, whether it was shaking hands, reading or writing."""
        self.active_at = monotonic()
        with suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        descriptor = self.fileno()
        super().close()
        self._owner.note_closed(descriptor)


class Connections:
    def __init__(self, open_files: int) -> None:
        for_requests = max(open_files - OWN_FILES, open_files // 2)
        self.most = min(for_requests // 2, MOST_CONNECTIONS)
        """Each may need a second descriptor, for its server."""
        self._open: dict[int, Connection] = {}
        self._listeners: dict[socket.socket, Serve] = {}
        self._waiting: dict[socket.socket, TimerHandle] = {}
        """The listeners that have a client for whom there is no room, in the order of their turns."""
        self._idle_check: TimerHandle | None = None

    def __len__(self) -> int:
        return len(self._open)

    @contextmanager
    def accepting(self, listener: socket.socket, serve: Serve) -> Iterator[None]:
        listener.setblocking(False)
        self._listeners[listener] = serve
        get_running_loop().add_reader(listener, self._accept, listener)
        try:
            yield
        finally:
            del self._listeners[listener]
            get_running_loop().remove_reader(listener)
            if retry := self._waiting.pop(listener, None):
                retry.cancel()

    def of(self, request: web.Request) -> Connection | None:
        """None once the client has left."""
        own = request.get_extra_info("socket")
        return self._open.get(own.fileno()) if own else None

    def note_closed(self, descriptor: int) -> None:
        if self._open.pop(descriptor, None) and self._waiting:
            self._resume(next(iter(self._waiting)))

    def _accept(self, listener: socket.socket) -> None:
        if not (room := self.most - len(self._open)):
            self._make_room(listener)
        for _ in range(min(room, ACCEPTED_AT_ONCE)):
            try:
                connection = Connection(listener.accept()[0], self)
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # the process or the machine is out of descriptors or memory all the same
                self._make_room(listener)
                return
            self._open[connection.fileno()] = connection
            self._idle_check = self._idle_check or get_running_loop().call_later(LONGEST_IDLE, self._end_idle)
            self._listeners[listener](connection)

    def _make_room(self, listener: socket.socket) -> None:
        """Meanwhile the new client waits in the kernel's backlog."""
        get_running_loop().remove_reader(listener)
        self._waiting[listener] = get_running_loop().call_later(TIME_TO_SPEAK / 5, self._resume, listener)
        for connection in sorted(self._idle(), key=lambda connection: connection.active_at):
            if connection.has_been_idle_for(TIME_TO_SPEAK):
                connection.hang_up()
                return

    def _resume(self, listener: socket.socket) -> None:
        self._waiting.pop(listener).cancel()
        get_running_loop().add_reader(listener, self._accept, listener)
        if len(self._open) < self.most:  # now, or a busier listener would take its turn
            self._accept(listener)

    def _end_idle(self) -> None:
        for connection in self._idle():
            if connection.has_been_idle_for(LONGEST_IDLE):
                connection.hang_up()
        self._idle_check = get_running_loop().call_later(LONGEST_IDLE / 10, self._end_idle) if self._open else None

    def _idle(self) -> Iterator[Connection]:
        return (connection for connection in self._open.values() if not connection.has_handler)


CONNECTIONS = web.AppKey("connections", Connections)
