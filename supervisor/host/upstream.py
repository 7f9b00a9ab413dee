"""An HTTP client for one server, set up so that it changes nothing that passes through it."""

import os
import socket
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import aiohttp
import anyio
import msgspec
from multidict import CIMultiDict
from yarl import URL

KEEP_ALIVE = 2.0
"""llama-server drops an idle connection after 5 s, and a request sent on it just then would fail."""
CONNECT_TIMEOUT = 3.0
LONGEST_SOCKET_PATH = 100
LARGEST_MESSAGE = 64 << 20

Unreachable = (aiohttp.ClientError, OSError)


class _HeldSocketFile:
    """A server's socket file, kept open so that `path` leads to it even after a logout has removed its folder."""

    def __init__(self, file: Path) -> None:
        self._file, self._is_held = file, False
        self._descriptor = os.open(os.devnull, os.O_PATH)
        self.path = f"/proc/self/fd/{self._descriptor}"

    def take_hold(self) -> None:
        """Raises FileNotFoundError until the server has made the file."""
        if not self._is_held:
            opened = os.open(self._file, os.O_PATH)
            os.dup2(opened, self._descriptor, inheritable=False)
            os.close(opened)
            self._is_held = True

    def close(self) -> None:
        os.close(self._descriptor)
        self._file.unlink(missing_ok=True)


class Upstream:
    def __init__(self, address: Path | str, key: str | None = None) -> None:
        """`address` is a Unix socket or a base URL."""
        self._socket = _HeldSocketFile(address) if isinstance(address, Path) else None
        connector = partial(aiohttp.UnixConnector, self._socket.path) if self._socket else aiohttp.TCPConnector
        self._base = "http://localhost" if isinstance(address, Path) else address.rstrip("/")
        self._key = key
        self._replies: WeakSet[aiohttp.ClientResponse] = WeakSet()
        self._session = aiohttp.ClientSession(
            connector=connector(limit=0, keepalive_timeout=KEEP_ALIVE),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
        )

    @property
    def has_key(self) -> bool:
        return bool(self._key)

    async def send(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes | aiohttp.Payload | None = None
    ) -> aiohttp.ClientResponse:
        """`target` is a path and query, already encoded. Our key is added unless `headers` has an Authorization."""
        url, headers = self._prepare(target, headers)
        reply = await self._session.request(method, url, headers=headers, data=body or None, allow_redirects=False)
        self._replies.add(reply)
        return reply

    async def open_websocket(
        self, target: str, headers: Mapping[str, str], protocols: list[str]
    ) -> aiohttp.ClientWebSocketResponse:
        url, headers = self._prepare(target, headers)
        return await self._session.ws_connect(url, headers=headers, protocols=protocols, max_msg_size=LARGEST_MESSAGE)

    async def ask(self, target: str, body: object = None) -> tuple[int, Any]:
        """GET, or POST `body` as JSON. The status is 0 if nothing answered; the content is None if it is not JSON."""
        try:
            if body is None:
                reply = await self.send("GET", target, {})
            else:
                reply = await self.send("POST", target, {"Content-Type": "application/json"}, msgspec.json.encode(body))
            async with reply:
                content = await reply.read()
        except Unreachable:
            return 0, None
        try:
            return reply.status, msgspec.json.decode(content)
        except ValueError:
            return reply.status, None

    async def refuses_connections(self) -> bool:
        """Sends nothing, so that the server has nothing to log. Call it only once the server has answered."""
        if self._session.closed:
            return False
        url, file = URL(self._base), self._socket
        with anyio.move_on_after(CONNECT_TIMEOUT):
            try:
                connecting = anyio.connect_unix(file.path) if file else anyio.connect_tcp(url.host or "", url.port or 0)
                await (await connecting).aclose()
            except OSError as error:
                # anyio wraps what it met at each of a host's addresses.
                causes = getattr(error.__cause__, "exceptions", [error.__cause__ or error])
                return any(isinstance(cause, ConnectionRefusedError) for cause in causes)
        return False

    async def aclose(self) -> None:
        # Closing the session alone would leave whoever reads a reply waiting for ever.
        for reply in list(self._replies):
            if not reply.closed:
                reply.close()
        await self._session.close()
        if self._socket:
            self._socket.close()
            self._socket = None

    def _prepare(self, target: str, headers: Mapping[str, str]) -> tuple[URL, CIMultiDict[str]]:
        if self._session.closed:
            raise aiohttp.ClientConnectionError("the server is being stopped")
        if self._socket:
            self._socket.take_hold()
        merged = CIMultiDict(headers)
        if self._key:
            merged.setdefault("Authorization", f"Bearer {self._key}")
        return URL(self._base + target, encoded=True), merged


def fresh_port() -> int:
    """Each start needs a new port: some builds cannot rebind a recent one, and some share one that is in use."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def dig(document: Any, *keys: str) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document
