"""llama-swap's routes and reply formats, for the scripts and clients that use them."""

import math
from collections.abc import AsyncIterator

import msgspec
from aiohttp import web
from yarl import URL

from supervisor.config.secrets import masked
from supervisor.control.endpoint import unit_named
from supervisor.core.events import Event
from supervisor.core.lifecycle import ALIVE, State
from supervisor.core.unit import Unit
from supervisor.gateway.auth import Level, requires
from supervisor.gateway.client_stream import stream
from supervisor.gateway.errors import ApiError, json_response
from supervisor.gateway.request import is_on
from supervisor.gateway.routes import Gateway
from supervisor.gateway.server_routes import ServerRoutes
from supervisor.runtime import operations
from supervisor.runtime.feed import Feed
from supervisor.runtime.supervisor import Supervisor

_LLAMA_SWAP_STATES = {State.STARTING: "starting", State.READY: "ready"}
_SOURCES: dict[str, type] = {"": object, "proxy": Event, "upstream": str}


class CompatRoutes:
    def __init__(self, supervisor: Supervisor, gateway: Gateway, server_routes: ServerRoutes) -> None:
        self._supervisor, self._gateway, self._server_routes = supervisor, gateway, server_routes

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/running", self.running),
            web.get("/unload", self.unload, allow_head=False),
            web.post("/api/models/unload", self.unload),
            web.post("/api/models/unload/{name:.+}", self.unload),
            web.get("/logs", self.logs),
            web.get("/logs/stream{source:(/.*)?}", self.follow_logs),
            web.route("*", "/comfyui{rest:(/.*)?}", self.comfyui),
            web.route("*", "/sdapi/v1/{rest:.+}", self._gateway.by_model),
            web.route("*", "/v1/audio/voices", self._gateway.by_model),
        ]

    async def running(self, request: web.Request) -> web.Response:
        units = sorted(self._local_units(), key=lambda unit: unit.name)
        return json_response({"running": [_as_running(unit) for unit in units if unit.state in ALIVE]})

    @requires(Level.CONTROL, may_be_linked=False)
    async def unload(self, request: web.Request) -> web.Response:
        name = request.match_info.get("name")
        units = [unit_named(self._supervisor, name)] if name else self._local_units()
        options = operations.Options(force=is_on(request, "force"))
        await operations.perform(operations.sleep, self._supervisor, units, options)
        return web.Response(text="OK") if name or request.method == "GET" else json_response({"msg": "ok"})

    async def logs(self, request: web.Request) -> web.Response:
        return web.Response(text="".join(map(_as_line, self._supervisor.journal.after(0))))

    async def follow_logs(self, request: web.Request) -> web.StreamResponse:
        source = request.match_info["source"].strip("/")
        feed: Feed[str] | Feed[str | Event] = self._supervisor.journal
        if source not in _SOURCES:
            feed = self._supervisor.output[unit_named(self._supervisor, source).name]

        async def lines() -> AsyncIterator[bytes]:
            async for _, items in feed.follow(feed.count if "no-history" in request.query else 0):
                wanted = (item for item in items if isinstance(item, _SOURCES.get(source, str)))
                yield "".join(map(_as_line, wanted)).encode()

        return await stream(request, "text/plain; charset=utf-8", lines())

    @requires(Level.INFERENCE)
    async def comfyui(self, request: web.Request) -> web.StreamResponse:
        if not (unit := next((unit for unit in self._local_units() if unit.spec.kind == "comfyui"), None)):
            raise ApiError(404, "model_not_found", 'there is no unit with kind = "comfyui"')
        if not request.match_info["rest"]:
            raise web.HTTPPermanentRedirect(URL("./comfyui/").with_query(request.query))
        raw_path = request.rel_url.raw_path.removeprefix("/comfyui")
        return await self._server_routes.pass_through(request, unit, raw_path)

    def _local_units(self) -> list[Unit]:
        return [unit for unit in self._supervisor.world.units.values() if unit.spec.kind not in ("remote", "rpc")]


def _as_running(unit: Unit) -> dict[str, object]:
    spec = unit.spec
    return {
        "model": unit.name,
        "state": _LLAMA_SWAP_STATES.get(unit.state, "stopping"),
        "cmd": masked(spec.command),
        "proxy": f"/upstream/{unit.name}",
        "ttl": 0 if spec.pinned or spec.idle == math.inf else round(spec.idle),
        "name": spec.title,
        "description": spec.description,
    }


def _as_line(item: str | Event) -> str:
    return f"{item if isinstance(item, str) else msgspec.json.encode(item).decode()}\n"
