"""The routes of llama.cpp's router mode, by which clients load and unload models and reach one model's server."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NoReturn

import msgspec
from aiohttp import web

from supervisor.core.events import ReloadEvent, StateEvent
from supervisor.core.lifecycle import SERVING
from supervisor.core.unit import Unit
from supervisor.gateway.apis.base import EVENT_STREAM, Api, encode_event
from supervisor.gateway.apis.usage import Json
from supervisor.gateway.auth import Level, requires
from supervisor.gateway.catalog import Catalog, load_status
from supervisor.gateway.client_stream import stream
from supervisor.gateway.errors import ApiError, json_response
from supervisor.gateway.model_list import failure_of
from supervisor.gateway.request import ClientRequest, is_on
from supervisor.gateway.routes import Gateway
from supervisor.gateway.server_routes import ServerRoutes
from supervisor.runtime import client_actions
from supervisor.runtime.supervisor import Supervisor

_OF_ONE_SERVER = (
    "/v1/realtime", "/v1/chat/completions/control", "/lora-adapters", "/slots", "/slots/{id}", "/tools", "/cors-proxy",
)  # fmt: skip
_UNLOADED = {"status": "unloaded"}


class _Naming(msgspec.Struct):
    model: str | None = None
    id: str | None = None
    """Of a running chat completion."""


class RouterRoutes:
    def __init__(self, supervisor: Supervisor, gateway: Gateway, catalog: Catalog, servers: ServerRoutes) -> None:
        self._supervisor, self._gateway, self._catalog, self._servers = supervisor, gateway, catalog, servers

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/models/load", self.load),
            web.post("/models/unload", self.unload),
            web.get("/models/sse", self.follow),
            *(web.route(method, "/models", refuse_to_manage_models) for method in ("POST", "DELETE")),
            web.get("/props", self.props),
            web.post("/props", self.to_its_server),
            *(web.route("*", path, self.to_its_server) for path in _OF_ONE_SERVER),
            *(web.route(method, path, self.resumable_stream) for method, path in self._gateway.resumable.handlers),
        ]

    @requires(Level.INFERENCE)
    async def load(self, http: web.Request) -> web.Response:
        request = await self._read_model(http)
        unit = self._gateway.names.find_unit(request.model)
        await client_actions.begin_load(self._supervisor, unit, request.with_priority().priority)
        return json_response({"success": True})

    @requires(Level.INFERENCE)
    async def unload(self, http: web.Request) -> web.Response:
        await client_actions.unload(
            self._supervisor, self._gateway.names.units_named((await self._read_model(http)).model)
        )
        return json_response({"success": True})

    async def _read_model(self, http: web.Request) -> ClientRequest:
        request = await self._gateway.read(http, http.rel_url.raw_path)
        return request.in_api(Api()) if request.body else request

    @requires(Level.INFERENCE)
    async def follow(self, http: web.Request) -> web.StreamResponse:
        return await stream(http, EVENT_STREAM, self._changes(), Api.keep_alive)

    async def _changes(self) -> AsyncIterator[bytes]:
        """Begins with the models that are not unloaded."""
        history = self._supervisor.bus.history
        seen, told = history.count, self._statuses()
        yield _status_events({}, told)
        async for missed, events in history.follow(seen):
            if missed or any(isinstance(event, StateEvent | ReloadEvent) for event in events):
                before, told = told, self._statuses()
                removed = b"".join(_event(name, "model_remove") for name in before if name not in told)
                has_reloaded = any(isinstance(event, ReloadEvent) for event in events)
                yield removed + (_event("*", "models_reload") if has_reloaded else b"") + _status_events(before, told)

    def _statuses(self) -> dict[str, Json]:
        units = {name: self._gateway.names.find_unit(name) for name in self._catalog.names()}
        return {name: {"status": load_status(unit)} | failure_of(unit) for name, unit in units.items()}

    @requires(Level.INFERENCE)
    async def props(self, http: web.Request) -> web.StreamResponse:
        """Loads nothing unless it is asked to. With no model, it is about the llama unit that was used last."""
        llamas = [unit for unit in self._supervisor.world.units.values() if unit.spec.kind == "llama"]
        if (model := http.query.get("model")) or not llamas:
            unit = self._gateway.names.find_unit(model)
        else:
            unit = max(llamas, key=lambda unit: (unit.state in SERVING, unit.requests.last_used))
        if is_on(http, "autoload"):
            await client_actions.load(self._supervisor, unit, (await self._read_model(http)).with_priority().priority)
        if unit.state in SERVING:
            return await self._servers.pass_through(http, unit, "/props")
        return json_response((unit.observed.props or await self._props_from_files(unit)) | {"is_sleeping": True})

    async def _props_from_files(self, unit: Unit) -> Json:
        listing = await self._catalog.find(unit.name)
        settings = {"n_ctx": listing.context} if listing.context else {}
        return listing.facts.as_props() | {"default_generation_settings": settings, "model_alias": unit.name}

    @requires(Level.INFERENCE)
    async def to_its_server(self, http: web.Request) -> web.StreamResponse:
        """The same as under /upstream/, for the unit that the request names."""
        naming = _Naming()
        with suppress(ValueError, RecursionError):  # there is no body, or it is a list
            naming = msgspec.json.decode((await self._gateway.read(http, "")).body, type=_Naming)
        unit = self._answering(naming.id) or self._gateway.names.find_unit(naming.model or http.query.get("model"))
        return await self._servers.pass_through(http, unit, http.rel_url.raw_path)

    def _answering(self, completion_id: str | None) -> Unit | None:
        exchanges = self._gateway.exchanges.values() if completion_id else ()
        return next((exchange.unit for exchange in exchanges if exchange.completion_id == completion_id), None)

    @requires(Level.INFERENCE)
    async def resumable_stream(self, http: web.Request) -> web.StreamResponse:
        handler = self._gateway.resumable.handlers["GET" if http.method == "HEAD" else http.method, http.path]
        return await handler(None, await self._gateway.read(http, http.rel_url.raw_path))


@requires(Level.INFERENCE)
async def refuse_to_manage_models(http: web.Request) -> NoReturn:
    message = (
        "llama-supervisor serves the models that it lists, and does not download, create or delete any on request. "
        "Put a GGUF file in its models_dir, or add a unit to its config"
    )
    raise ApiError(501, "not_supported", message)


def _status_events(before: dict[str, Json], now: dict[str, Json]) -> bytes:
    changed = {name: status for name, status in now.items() if status != before.get(name, _UNLOADED)}
    return b"".join(_event(name, "status_change", data=status) for name, status in changed.items())


def _event(model: str, kind: str, **fields: object) -> bytes:
    return encode_event({"model": model, "event": kind, **fields}).sse
