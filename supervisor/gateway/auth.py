"""Who gets in: keys, and a guard against web pages that use the owner's browser."""

import base64
import hmac
import json
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from supervisor.config.reader import is_loopback, split_address
from supervisor.core.spec import Config, ServerSpec
from supervisor.gateway.errors import ApiError

H = TypeVar("H")
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")
_FLAGS = {"allowed_origins": "--allow-origin", "allowed_hosts": "--allow-host"}
_EXPOSED = "X-Supervisor-Unit, X-Supervisor-Profile, Retry-After"

NO_ADMIN_KEYS = "X-Supervisor-No-Admin-Keys"
"""Tells the dashboard that asking for a key is of no use."""
_ONLY_API_KEYS = (
    "`api_keys` are for inference only; add `admin_keys` to [server] in the config, and run `supervisorctl reload`"
)
_ONLY_API_KEY_FLAG = (
    "`--api-key` is for inference only; use `supervisorctl` on that machine, or a config file with `admin_keys`"
)


class Level(IntEnum):
    PUBLIC = 0
    INFERENCE = 1
    CONTROL = 2


def requires(level: Level, *, may_be_linked: bool = True) -> Callable[[H], H]:
    """Marks a handler; one without a mark is a control route. A GET that changes something may not be linked to."""

    def mark(handler: H) -> H:
        vars(handler).update(level=level, may_be_linked=may_be_linked)
        return handler

    return mark


def required_level(request: web.Request) -> Level:
    match = request.match_info
    return Level.INFERENCE if match.http_exception else getattr(match.handler, "level", Level.CONTROL)


def is_on_unix_socket(request: web.Request) -> bool:
    return isinstance(request.get_extra_info("sockname"), str)


class Auth:
    def __init__(self, config: Callable[[], Config], listen: str) -> None:
        self._config = config
        self._loopback = is_loopback(split_address(listen)[0])

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        required = required_level(request)
        if required is Level.PUBLIC or is_on_unix_socket(request):
            return await handler(request)
        config = self._config()
        server = config.server
        if request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers:
            _refuse_foreign_page(request, server)
            return _preflight(request)

        keys, is_ambient = _presented_keys(request)
        granted = _level_of(keys, server)
        if server.has_keys and granted < required:
            raise _key_error(granted, required, config)
        if required is Level.CONTROL and config.standalone_unit and not self._loopback:
            raise ApiError(403, "forbidden", "control is on the Unix socket only; use supervisorctl on that machine")
        if not granted or is_ambient:
            _refuse_foreign_page(request, server)
        if not granted and self._loopback:
            _refuse_foreign_host(request, server)
        return await handler(request)

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        origin = request.headers.get("Origin")
        if origin and _is_welcome(origin, request, self._config().server):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = _EXPOSED
            response.headers.add("Vary", "Origin")


def guard_tools(request: web.Request, server: ServerSpec, *, may_be_open: bool) -> None:
    """The server makes these checks itself on TCP, but takes every caller on its Unix socket for a local one.

    A config whose tools we can see is refused at the start. This covers those that a script hides.
    """
    address = request.get_extra_info("sockname")
    if server.has_keys or isinstance(address, str):
        return
    if address is not None and is_loopback(address[0].removeprefix("::ffff:")):
        _refuse_foreign_host(request, server)
    elif not may_be_open:
        raise ApiError(403, "forbidden", "the server's tools are closed to other machines until the daemon has a key")


def _presented_keys(request: web.Request) -> tuple[list[bytes], bool]:
    """The keys that came, and whether a browser may have added one unasked, as it does with Basic."""
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    is_basic = scheme.lower() == "basic"
    keys = [text.strip().encode(errors="surrogateescape") for text in (value, request.headers.get("x-api-key", ""))]
    if is_basic:
        try:
            keys[0] = base64.b64decode(keys[0]).partition(b":")[2]
        except ValueError:
            del keys[0]
    return keys, is_basic


def _level_of(presented: list[bytes], server: ServerSpec) -> Level:
    def among(keys: Sequence[str]) -> bool:
        return sum(hmac.compare_digest(offer, key.encode()) for offer in presented for key in keys) > 0

    return Level.CONTROL if among(server.admin_keys) else Level.INFERENCE if among(server.api_keys) else Level.PUBLIC


def _key_error(granted: Level, required: Level, config: Config) -> ApiError:
    if granted:
        error = ApiError(403, "admin_key_needed", "this key is for inference only; use one of [server] admin_keys")
    else:
        challenge = {"WWW-Authenticate": 'Basic realm="llama-supervisor"'}
        error = ApiError(401, "invalid_api_key", "send a valid key, as `Authorization: Bearer KEY`", challenge)
    if required is Level.CONTROL and not config.server.admin_keys:
        error.message = _ONLY_API_KEY_FLAG if config.standalone_unit else _ONLY_API_KEYS
        error.headers[NO_ADMIN_KEYS] = "1"
    return error


def is_in_allowed_origins(origin: str, server: ServerSpec) -> bool:
    return any(allowed.lower().rstrip("/") in (origin.lower(), "*") for allowed in server.allowed_origins)


def _is_welcome(origin: str, request: web.Request, server: ServerSpec) -> bool:
    scheme, _, host = origin.lower().partition("://")
    is_desktop_app = scheme not in ("http", "https", "null")
    return is_desktop_app or host == request.headers.get("Host", "").lower() or is_in_allowed_origins(origin, server)


def _refuse_foreign_page(request: web.Request, server: ServerSpec) -> None:
    headers = request.headers
    if origin := headers.get("Origin"):
        if not _is_welcome(origin, request, server):
            raise _refusal(f"a web page at {origin}", "allowed_origins", origin)
    elif not getattr(request.match_info.handler, "may_be_linked", True):
        # Over plain HTTP beyond loopback, a browser sends no Sec-Fetch-Site.
        source = "/".join(headers.get("Referer", "").split("/")[:3])
        is_foreign = headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") or source
        if is_foreign and not _is_welcome(source or "null", request, server):
            raise _refusal("a link from another site", "allowed_origins", source or "*")
    elif headers.get("Sec-Fetch-Site") == "cross-site":
        is_link = request.method == "GET" and headers.get("Sec-Fetch-Dest", "document") == "document"
        if not (is_link and headers.get("Sec-Fetch-Mode") == "navigate") and "*" not in server.allowed_origins:
            raise _refusal("a page on another site", "allowed_origins", "*")


def _refuse_foreign_host(request: web.Request, server: ServerSpec) -> None:
    """A page can point its own name at 127.0.0.1, and is then of the same origin as the daemon."""
    given = request.headers.get("Host", "localhost").lower()
    host = given[1:].partition("]")[0] if given.startswith("[") else given.partition(":")[0].rstrip(".")
    allowed = {name.lower() for name in server.allowed_hosts}
    is_local = is_loopback(host) or host.endswith(".localhost") or host in ("0.0.0.0", *_CONTAINER_HOSTS)
    if not (is_local or {host, given, "*"} & allowed):
        raise _refusal(f"a request for the host {host}", "allowed_hosts", host)


def _refusal(who: str, key: str, value: str) -> ApiError:
    remedy = f"add to [server]: {key} = [{json.dumps(value)}], or start the daemon with {_FLAGS[key]}"
    return ApiError(403, "foreign_page", f"refused {who}; to allow it, {remedy}")


def _preflight(request: web.Request) -> web.Response:
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, PUT, DELETE, OPTIONS",
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)
