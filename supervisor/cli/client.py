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
from supervisor.host.paths import is_trusted, runtime_dirs

CONNECT_TIMEOUT = 5.0


class DaemonError(Exception):
    def __init__(self, message: str, exit_status: int, code: str = "") -> None:
        super().__init__(message)
        self.exit_status, self.code = exit_status, code


@dataclass
class Client:
    url: str | None = None
    """`http://host:port`, or `unix:PATH`. If None, the one daemon whose socket this user can reach."""
    key: str | None = None
    _socket: socket.socket | None = field(default=None, init=False)

    def get(self, path: str, **query: object) -> Any:
        return self.call("GET", with_query(path, **query))

    def call(self, method: str, path: str, body: object = None) -> Any:
        content = b"".join(self._lines(method, path, body))
        try:
            return json.loads(content)
        except ValueError:
            raise DaemonError(f"{self.url} does not answer like llama-supervisor", NOT_FOUND) from None

    def follow(self, path: str, **query: object) -> Iterator[str]:
        for line in self._lines("GET", with_query(path, **query), accept="text/event-stream"):
            yield line.decode(errors="replace").rstrip("\n")

    def hang_up(self) -> None:
        """Aborts the latest call from another thread, so that the daemon cancels it."""
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _lines(self, method: str, path: str, body: object = None, accept: str = "application/json") -> Iterator[bytes]:
        self.url = self.url or _find_daemon()
        headers = {"Accept": accept} | ({"Authorization": f"Bearer {self.key.strip()}"} if self.key else {})
        try:
            connection, prefix = _connect(self.url)
            self._socket = connection.sock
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


def unit_path(unit: str, action: str) -> str:
    return f"/control/units/{quote(unit, safe='')}/{action}"


def with_query(path: str, /, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value is not None})
    return f"{path}?{given}" if given else path


def _connect(url: str) -> tuple[http.client.HTTPConnection, str]:
    if url.startswith(("unix:", "/")):
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(url.removeprefix("unix:"))
        return connection, ""
    parts = urlsplit(url if "://" in url else f"http://{url}")
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = kind(parts.hostname or "", parts.port, timeout=CONNECT_TIMEOUT)
    connection.connect()
    connection.sock.settimeout(None)
    return connection, parts.path.rstrip("/").removesuffix("/v1")


def _find_daemon() -> str:
    folders = runtime_dirs()
    for folder in folders:
        answering = []
        with suppress(OSError):
            for path in sorted(folder.glob("*.sock")) if is_trusted(folder) else ():
                with socket.socket(socket.AF_UNIX) as probe:
                    answering += [f"unix:{path}"] if probe.connect_ex(str(path)) == 0 else []
        if len(answering) > 1:
            raise DaemonError(f"several daemons are running; choose one with --url: {', '.join(answering)}", USAGE)
        if answering:
            return answering[0]
    places = ", ".join(map(str, folders))
    message = f"no daemon is running, or this user may not reach its socket (in {places}); try --url"
    raise DaemonError(message, NOT_FOUND, "unreachable")


def _error_from_reply(status: int, content: bytes) -> DaemonError:
    try:
        error = json.loads(content)["error"]
        return DaemonError(error["message"], {400: USAGE, 404: NOT_FOUND}.get(status, FAILED), error["code"])
    except (ValueError, TypeError, LookupError):
        return DaemonError(f"the daemon answered with HTTP {status}", FAILED)
