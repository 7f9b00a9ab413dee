"""The inference routes: from a request to the unit that it is meant for."""

import itertools
import posixpath
import time
from dataclasses import replace
from functools import partial
from urllib.parse import unquote

from aiohttp import web

from supervisor.core.lifecycle import SERVING
from supervisor.core.world import Unit
from supervisor.engines.base import Access
from supervisor.engines.registry import engine_for
from supervisor.gateway.auth import Level, guard_tools, needs
from supervisor.gateway.call import Call, read_body, read_head
from supervisor.gateway.dialects import ROUTES, Dialect, Form
from supervisor.gateway.errors import ApiError, json_response
from supervisor.gateway.exchange import Exchange, look
from supervisor.gateway.recording import Recording
from supervisor.gateway.resumable import ResumableStreams, asks_to_be_resumable
from supervisor.gateway.shaping import shaped
from supervisor.runtime.status import profile_status
from supervisor.runtime.supervisor import Supervisor


class Gateway:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.exchanges: dict[str, Exchange] = {}
        """Requests that are running or waiting, by id."""
        self._ids = map(str, itertools.count(1))
        self._resumable = ResumableStreams(supervisor)
        self._started = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        """To be added last: in the no-config form they take every path that is left."""
        routes = [web.post(path, self.infer) for path in ROUTES]
        routes += [
            web.get("/v1/models", self.list_models),
            web.get("/v1/models/{name:.+}", self.show_model),
            web.route("*", "/upstream/{rest:.+}", self.upstream),
        ]
        if self._supervisor.config.stands_in_for:
            routes.append(web.route("*", "/{rest:(?!control/).*}", self.stand_in))
        return routes

    def routes_of_own_port(self, name: str) -> list[web.RouteDef]:
        """For clients that cannot use a sub-path."""

        @needs(Level.INFERENCE)
        async def direct(request: web.Request) -> web.StreamResponse:
            return await self.pass_through(request, self.find_unit(name), request.rel_url.raw_path)

        return [web.route("*", "/{rest:.*}", direct)]

    def find_unit(self, model: str | None) -> Unit:
        config, units = self._supervisor.config, self._supervisor.world.units
        if config.stands_in_for or not model:
            models = [unit for unit in units.values() if not unit.traits.worker_address]
            if len(models) == 1:
                return models[0]
        if unit := self._supervisor.find(model or ""):
            return unit
        names = ", ".join(name for unit in units.values() for name in (unit.name, *unit.spec.aliases))
        if not model:
            raise ApiError(400, "model_missing", f'the request needs a "model"; the valid names are: {names}')
        raise ApiError(404, "model_not_found", f"there is no model {model[:200]!r}; the valid names are: {names}")

    @needs(Level.INFERENCE)
    async def infer(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, self._supervisor.config.server.max_body)
        dialect = ROUTES[request.path]
        call = Call(request, request.rel_url.raw_path_qs, body, dialect, read_head(request, body, dialect))
        unit = self.find_unit(call.head.model or request.query.get("model"))
        if unit.traits.elastic:
            raise ApiError(400, "wrong_kind", f"{unit.name} takes jobs at /upstream/{unit.name}/prompt")
        if unit.traits.worker_address:
            raise ApiError(400, "wrong_kind", f"{unit.name} is an RPC worker; ask the llama unit that has it in --rpc")
        return await self.work(unit, call)

    @needs(Level.INFERENCE)
    async def by_model(self, request: web.Request) -> web.StreamResponse:
        """For an API that only a generic server has, and whose clients may name no model."""
        body = await read_body(request, self._supervisor.config.server.max_body)
        call = Call(request, request.rel_url.raw_path_qs, body)
        if body:
            call.dialect = Form() if request.content_type.startswith("multipart/") else Dialect()
            call.head = read_head(request, body, call.dialect)
        generic = [name for name, spec in self._supervisor.config.units.items() if spec.kind == "generic"]
        unit = self.find_unit(
            call.head.model or request.query.get("model") or (generic[0] if len(generic) == 1 else None)
        )
        if unit.spec.kind not in ("generic", "remote"):
            raise ApiError(
                400, "wrong_kind", f"{unit.name} is a {unit.spec.kind} unit; this route is for a generic one"
            )
        return await self.work(unit, call)

    @needs(Level.INFERENCE)
    async def upstream(self, request: web.Request) -> web.StreamResponse:
        """A name may hold slashes, so it is the longest run of segments that names a unit."""
        segments = request.rel_url.raw_path.split("/", 32)[2:]
        for count in range(len(segments), 0, -1):
            if unit := self._supervisor.find(unquote("/".join(segments[:count]))):
                break
        else:
            unit, count = self.find_unit(unquote(segments[0]) or "/"), 1
        if count == len(segments):
            query = request.rel_url.raw_query_string
            raise web.HTTPPermanentRedirect(f"./{segments[-1]}/{query and '?'}{query}")
        return await self.pass_through(request, unit, "/" + "/".join(segments[count:]))

    @needs(Level.INFERENCE)
    async def stand_in(self, request: web.Request) -> web.StreamResponse:
        return await self.pass_through(request, self.find_unit(None), request.rel_url.raw_path)

    async def pass_through(self, request: web.Request, unit: Unit, raw_path: str) -> web.StreamResponse:
        supervisor, query = self._supervisor, request.rel_url.raw_query_string
        path = "/" + posixpath.normpath(unquote(raw_path)).lstrip("/")
        run = supervisor.runs.get(unit.name)
        engine = run.engine if run else engine_for(unit.spec)
        access = engine.access(request.method, path)
        if access is Access.FORBIDDEN:
            raise ApiError(403, "forbidden", f"{path} would change {unit.name} behind the supervisor's back")
        body = await read_body(request, supervisor.config.server.max_body)
        call = Call(
            request, f"{raw_path}?{query}" if query else raw_path, body, uses_tools=path.startswith(engine.tool_paths)
        )
        if call.uses_tools:
            guard_tools(request, supervisor.config.server, may_be_open=engine.allows_open_tools)
        if unit.spec.kind == "llama" and (handler := self._resumable.handler(request.method, path)):
            return await handler(unit, call)
        if request.method == "POST" and path in ROUTES:
            call = replace(call, dialect=ROUTES[path], head=read_head(request, body, ROUTES[path]))
        if access is Access.WORK:
            return await self.work(unit, call)
        if access is Access.VISIT:
            with supervisor.claim(unit.name, visit=True) as ticket:
                await ticket.granted()
        if unit.observed.self_sleeping and path in engine.woken_by:
            raise ApiError(503, "not_running", f"{unit.name} is in its own sleep, from which {path} would wake it")
        if unit.state not in SERVING:
            raise ApiError(503, "not_running", f"{unit.name} is {unit.state}, and looking at it does not wake it")
        return await look(supervisor.runs[unit.name], call, supervisor.config.server)

    async def work(self, unit: Unit, call: Call) -> web.StreamResponse:
        recording = Recording() if asks_to_be_resumable(unit, call) else None
        exchange = Exchange(next(self._ids), self._supervisor, unit, shaped(call, unit.spec), recording)
        work = partial(self._while_listed, exchange)
        return await (self._resumable.run(unit, call, exchange, work) if recording else work())

    async def _while_listed(self, exchange: Exchange) -> web.StreamResponse:
        self.exchanges[exchange.id] = exchange
        try:
            return await exchange.work()
        finally:
            del self.exchanges[exchange.id]

    @needs(Level.INFERENCE)
    async def list_models(self, request: web.Request) -> web.Response:
        listed = [unit for unit in self._supervisor.world.units.values() if not unit.spec.unlisted]
        named = {name: unit for unit in listed for name in (unit.name, *unit.spec.alias_params)}
        models = [self._describe(named[name], name) for name in sorted(named)]
        return json_response({"object": "list", "data": models})

    @needs(Level.INFERENCE)
    async def show_model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        return json_response(self._describe(self.find_unit(name), name))

    def _describe(self, unit: Unit, name: str) -> dict[str, object]:
        context = profile_status(unit).context
        about = {"name": unit.spec.title if name == unit.name else "", "description": unit.spec.description}
        return {key: text for key, text in about.items() if text} | {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "llama-supervisor",
            "aliases": unit.spec.aliases,
            "context_length": context,
            "meta": {"n_ctx": context, "n_ctx_train": unit.learned.trained_context},
            "status": {"value": "loaded" if unit.state in SERVING else "unloaded", "state": unit.state},
        }
