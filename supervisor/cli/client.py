"""Finds the daemon and talks to it, with the standard library alone for the sake of start-up time."""

import http.client
import json
import socket
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from supervisor.cli.common import FAILED, NOT_FOUND, USAGE
from supervisor.host.paths import SERVICE_LINK, is_trusted, runtime_dirs

CONNECT_TIMEOUT = 5.0
LONGEST_SILENCE = 60.0
"""Of a stream, which has a heartbeat. A machine that loses power closes no connection."""
_UNIX = ("unix:", "/")


class DaemonError(Exception):
    def __init__(self, message: str, exit_status: int, code: str = "", *, is_busy: bool = False) -> None:
        super().__init__(message)
        self.exit_status, self.code = exit_status, code
        self.may_pass = is_busy or code == "unreachable"


@dataclass
class Client:
    url: str | None = None
    """`http://host:port`, or `unix:PATH`. If None, the one daemon whose socket this user can reach."""
    key: str | None = None
    _socket: socket.socket | None = field(default=None, init=False)

    def get(self, path: str, **query: object) -> Any:
        return self.call("GET", with_query(path, **query))

    def call(self, method: str, path: str, body: object = None) -> Any:
        return self._decode(b"".join(self._lines(method, path, body)))

    def records(self, path: str, **query: object) -> Iterator[Any]:
        """Of a stream of JSON lines, until it ends or is cut."""
        lines = self._lines("GET", with_query(path, **query), accept="application/x-ndjson", timeout=LONGEST_SILENCE)
        return (self._decode(line) for line in lines if line.endswith(b"\n"))

    def find_again(self) -> None:
        """After a restart, a daemon's socket may have another name."""
        self.url = _find_daemon(preferred=self.url)

    def hang_up(self) -> None:
        """Aborts the latest call from another thread, so that the daemon cancels it."""
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _decode(self, content: bytes) -> Any:
        try:
            return json.loads(content)
        except ValueError:
            raise DaemonError(f"{self.url} does not answer like llama-supervisor", NOT_FOUND) from None

    def _lines(
        self,
        method: str,
        path: str,
        body: object = None,
        accept: str = "application/json",
        timeout: float | None = None,
    ) -> Iterator[bytes]:
        self.url = self.url or _find_daemon()
        headers = {"Accept": accept} | ({"Authorization": f"Bearer {self.key.strip()}"} if self.key else {})
        try:
            connection, prefix = _connect(self.url)
            self._socket = connection.sock
            connection.sock.settimeout(timeout)
            with closing(connection):
                connection.request(method, prefix + path, None if body is None else json.dumps(body), headers)
                reply = connection.getresponse()
                if reply.status >= 400:
                    raise _error_from_reply(reply.status, reply.read())
                yield from reply
        except (OSError, http.client.HTTPException) as error:
            raise DaemonError(f"no answer from the daemon at {self.url}: {error}", NOT_FOUND, "unreachable") from None
        except ValueError:
            raise DaemonError(f"{self.url!r} is not a usable URL, or the key is not plain text", USAGE) from None


def web_address(url: str | None) -> str | None:
    """As http://HOST:PORT, with any sub-path. None for a Unix socket."""
    if not url or url.startswith(_UNIX):
        return None
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def unit_path(unit: str, action: str) -> str:
    return f"/control/units/{quote(unit, safe='')}/{action}"


def with_query(path: str, /, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value is not None})
    return f"{path}?{given}" if given else path


def _connect(url: str) -> tuple[http.client.HTTPConnection, str]:
    if url.startswith(_UNIX):
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(url.removeprefix("unix:"))
        return connection, ""
    parts = urlsplit(url if "://" in url else f"http://{url}")
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = kind(parts.hostname or "", parts.port, timeout=CONNECT_TIMEOUT)
    connection.connect()
    return connection, parts.path.rstrip("/").removesuffix("/v1")


def _find_daemon(preferred: str | None = None) -> str:
    folders = runtime_dirs()
    for folder in folders:
        answering = []
        with suppress(OSError):
            for path in (sorted(folder.glob("*.sock")) or [folder / SERVICE_LINK]) if is_trusted(folder) else ():
                with socket.socket(socket.AF_UNIX) as probe:
                    answering += [f"unix:{path}"] if probe.connect_ex(str(path)) == 0 else []
        if preferred and preferred in answering:
            return preferred
        if len(answering) > 1:
            raise DaemonError(f"several daemons are running; choose one with --url: {', '.join(answering)}", USAGE)
        if answering:
            return answering[0]
    places = ", ".join(map(str, folders))
    message = f"no daemon is running, or this user may not reach its socket; try --url\n  looked in {places}"
    raise DaemonError(message, NOT_FOUND, "unreachable")


def _error_from_reply(status: int, content: bytes) -> DaemonError:
    is_busy = status in (429, 502, 503, 504)
    try:
        error = json.loads(content)["error"]
        exit_status = {400: USAGE, 404: NOT_FOUND}.get(status, FAILED)
        return DaemonError(error["message"], exit_status, error["code"], is_busy=is_busy)
    except (ValueError, TypeError, LookupError):
        return DaemonError(f"the daemon answered with HTTP {status}", FAILED, is_busy=is_busy)
