"""Which headers cross the proxy, in each direction."""

from urllib.parse import quote

from aiohttp import ClientResponse
from multidict import CIMultiDict

from supervisor.core.claim import Priority
from supervisor.core.spec import ServerSpec
from supervisor.core.unit import Unit
from supervisor.gateway.auth import is_in_allowed_origins
from supervisor.gateway.request import PRIORITY, ClientRequest
from supervisor.runtime.run import Run

CONVERSATION_ID = "x-conversation-id"
_OF_ONE_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer", "upgrade"}
    | {"content-length", "transfer-encoding", "expect"}
)
_CREDENTIALS = frozenset({"authorization", "x-api-key"})
_OF_THE_PAGE = frozenset({"origin", "sec-fetch-site"})
_OF_THIS_SITE = _OF_THE_PAGE | {"host", "cookie", "referer", "api-key"}
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F)))


def for_server(request: ClientRequest, server: ServerSpec, run: Run) -> CIMultiDict[str]:
    engine, dropped = run.engine, _OF_ONE_HOP
    server_checks_key = not server.has_keys and run.upstream.has_key and (engine.has_hidden_key or request.uses_tools)
    if engine.is_remote:
        dropped |= _CREDENTIALS | _OF_THIS_SITE
    # The server would refuse a page that the owner has allowed. Whether it may run tools stays up to the server.
    if is_in_allowed_origins(request.http.headers.get("Origin", "*"), server) and not request.uses_tools:
        dropped |= _OF_THE_PAGE
    if engine.has_resumable_streams:
        dropped |= {CONVERSATION_ID}  # or the server would work on after we hang up
    if server.has_keys:
        dropped |= _CREDENTIALS
    if run.upstream.has_key and not server_checks_key:
        dropped |= {"authorization"}
    if request.api:
        dropped |= {"accept-encoding"}  # so that the reply can be read
    headers = CIMultiDict(
        (name, value)
        for name, value in request.http.headers.items()
        if name.lower() not in dropped and not name.lower().startswith("sec-websocket-")
    )
    if engine.is_remote and request.priority is not Priority.NORMAL:
        headers[PRIORITY] = request.priority.name.lower()  # which a pool may have given it
    if server_checks_key:
        headers.setdefault("Authorization", "")  # keeps our own key out
    return headers


def for_client(reply: ClientResponse, run: Run) -> CIMultiDict[str]:
    headers = CIMultiDict(
        (name, value)
        for name, value in reply.headers.items()
        if name.lower() not in _OF_ONE_HOP and not name.lower().startswith("access-control-")
    )
    # Only the supervisor on the other machine knows whether its unit is reduced.
    headers.update(unit_and_profile(run.unit, headers.get("X-Supervisor-Profile")))
    return headers


def unit_and_profile(unit: Unit, profile: str | None = None) -> dict[str, str]:
    names = {"X-Supervisor-Unit": unit.name, "X-Supervisor-Profile": profile or unit.profile_name}
    return {header: quote(name, _PRINTABLE) for header, name in names.items()}
