"""A server's own routes: under /upstream/, on its unit's `listen`, and at the root in the no-config form."""

from urllib.parse import unquote

from aiohttp import web

from supervisor.core.claim import Purpose
from supervisor.core.unit import Unit
from supervisor.engines.base import Access
from supervisor.engines.comfyui.engine import ComfyEngine
from supervisor.gateway.apis import ROUTES
from supervisor.gateway.auth import Level, guard_tools, requires
from supervisor.gateway.comfyui.routes import ComfyRoutes
from supervisor.gateway.destination import Destination
from supervisor.gateway.errors import ApiError
from supervisor.gateway.light_use import relay_with_claim
from supervisor.gateway.passthrough import relay_once
from supervisor.gateway.request import normal_path
from supervisor.gateway.routes import Gateway
from supervisor.runtime.supervisor import Supervisor

_PURPOSES = {Access.LIGHT_USE: Purpose.LIGHT_USE, Access.PAGE_LOAD: Purpose.PAGE_LOAD}


class ServerRoutes:
    def __init__(self, supervisor: Supervisor, gateway: Gateway) -> None:
        self._supervisor, self._gateway = supervisor, gateway
        self._comfyui_stats: dict[str, bytes] = {}

    def routes(self) -> list[web.RouteDef]:
        """To be added last: in the no-config form they take every path that is left."""
        standalone = self._supervisor.config.standalone_unit
        left = self.direct_routes(standalone, "(?!control/).*") if standalone else []
        return [web.route("*", "/upstream/{rest:.+}", self.upstream), *left]

    def direct_routes(self, name: str, paths: str = ".*") -> list[web.RouteDef]:
        """Sends these paths to one unit as they are, for clients that cannot use a sub-path."""

        @requires(Level.INFERENCE)
        async def direct(request: web.Request) -> web.StreamResponse:
            return await self.pass_through(request, self._gateway.names.find_unit(name), request.rel_url.raw_path)

        return [web.route("*", f"/{{rest:{paths}}}", direct)]

    @requires(Level.INFERENCE)
    async def upstream(self, request: web.Request) -> web.StreamResponse:
        """A name may hold slashes, so it is the longest run of segments that names a unit."""
        segments = request.rel_url.raw_path.split("/", 32)[2:]
        for count in range(len(segments), 0, -1):
            if unit := self._supervisor.find(unquote("/".join(segments[:count]))):
                break
        else:
            unit, count = self._gateway.names.find_unit(unquote(segments[0]) or "/"), 1
        if count == len(segments):
            query = request.rel_url.raw_query_string
            raise web.HTTPPermanentRedirect(f"./{segments[-1]}/{query and '?'}{query}")
        return await self.pass_through(request, unit, "/" + "/".join(segments[count:]))

    async def pass_through(self, http: web.Request, unit: Unit, raw_path: str) -> web.StreamResponse:
        supervisor, server, path = self._supervisor, self._supervisor.config.server, normal_path(raw_path)
        run = supervisor.runs.get(unit.name)
        engine = run.engine if run else supervisor.engines[unit.name]
        if (access := engine.access(http.method, path)) is Access.FORBIDDEN:
            raise ApiError.forbidden_route(path, unit.name)
        request = await self._gateway.read(http, raw_path)
        if path.startswith(engine.tool_paths) or path.endswith(engine.tool_paths):  # a script may set a prefix
            guard_tools(http, server, may_be_open=engine.allows_open_tools)
            request.uses_tools = True
        if engine.has_resumable_streams and (handler := self._gateway.resumable.handlers.get((http.method, path))):
            return await handler(unit, request)
        if isinstance(engine, ComfyEngine):
            reply = await ComfyRoutes(supervisor, unit, request, self._comfyui_stats).answer()
            if reply is not None:
                return reply
        if access is Access.WORK:
            api = ROUTES.get(path) if http.method == "POST" else None
            return await self._gateway.answer(Destination([unit]), request.in_api(api) if api else request)
        if purpose := _PURPOSES.get(access):
            return await relay_with_claim(supervisor, unit, request, purpose)
        if not (run := supervisor.serving_run(unit)):
            raise ApiError(503, "not_running", f"{unit.name} is {unit.state}, and this request does not wake it")
        if unit.observed.self_sleeping and path in run.capabilities.woken_by:
            raise ApiError(503, "not_running", f"{unit.name} is in its own sleep, from which {path} would wake it")
        return await relay_once(run, request, server)
