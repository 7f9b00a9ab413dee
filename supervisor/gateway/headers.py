"""Which headers cross the proxy, in each direction."""

from urllib.parse import quote

from aiohttp import ClientResponse
from multidict import CIMultiDict

from supervisor.core.spec import ServerSpec
from supervisor.gateway.call import Call
from supervisor.runtime.run import Run
from supervisor.runtime.status import profile_name

CONVERSATION_ID = "x-conversation-id"
_OF_ONE_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer", "upgrade"}
    | {"content-length", "transfer-encoding", "expect"}
)
_CREDENTIALS = frozenset({"authorization", "x-api-key"})
_OF_THIS_SITE = frozenset({"host", "cookie", "origin", "referer", "sec-fetch-site", "api-key"})
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F)))


def for_server(call: Call, server: ServerSpec, run: Run) -> CIMultiDict[str]:
    unit, dropped = run.unit.spec, _OF_ONE_HOP
    server_checks_key = not server.has_keys and run.upstream.has_key and (run.engine.has_hidden_key or call.uses_tools)
    if unit.kind == "remote":
        dropped |= _CREDENTIALS | _OF_THIS_SITE
    if unit.kind == "llama":
        dropped |= {CONVERSATION_ID}  # or the server would work on after we hang up
    if server.has_keys:
        dropped |= _CREDENTIALS
    if run.upstream.has_key and not server_checks_key:
        dropped |= {"authorization"}
    if call.dialect:
        dropped |= {"accept-encoding"}  # so that the reply can be read
    headers = CIMultiDict(
        (name, value)
        for name, value in call.request.headers.items()
        if name.lower() not in dropped and not name.lower().startswith("sec-websocket-")
    )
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
    headers.update(naming(run.unit.name, headers.get("X-Supervisor-Profile") or profile_name(run.unit)))
    return headers


def naming(unit: str, profile: str) -> dict[str, str]:
    return {"X-Supervisor-Unit": quote(unit, _PRINTABLE), "X-Supervisor-Profile": quote(profile, _PRINTABLE)}
