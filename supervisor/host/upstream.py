"""An HTTP client for one server, set up so that it changes nothing that passes through it."""

import socket
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import aiohttp
import msgspec
from multidict import CIMultiDict
from yarl import URL

KEEP_ALIVE = 2.0
"""llama-server drops an idle connection after 5 s, and a request sent on it just then would fail."""
LONGEST_SOCKET_PATH = 100
LARGEST_MESSAGE = 64 << 20

Unreachable = (aiohttp.ClientError, OSError)


class Upstream:
    def __init__(self, address: Path | str, key: str | None = None) -> None:
        """`address` is a Unix socket or a base URL."""
        connector = partial(aiohttp.UnixConnector, str(address)) if isinstance(address, Path) else aiohttp.TCPConnector
        self._base = "http://localhost" if isinstance(address, Path) else address.rstrip("/")
        self._key = key
        self._replies: WeakSet[aiohttp.ClientResponse] = WeakSet()
        self._session = aiohttp.ClientSession(
            connector=connector(limit=0, keepalive_timeout=KEEP_ALIVE),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=3),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
        )

    @property
    def has_key(self) -> bool:
        return bool(self._key)

    async def send(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes | None = None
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

    async def aclose(self) -> None:
        # Closing the session alone would leave whoever reads a reply waiting for ever.
        for reply in list(self._replies):
            if not reply.closed:
                reply.close()
        await self._session.close()

    def _prepare(self, target: str, headers: Mapping[str, str]) -> tuple[URL, CIMultiDict[str]]:
        if self._session.closed:
            raise aiohttp.ClientConnectionError("the server is being stopped")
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
