"""Ollama's routes that run a model. A request goes the way of any other, once it has been translated."""

from collections.abc import Callable
from typing import Any, TypeVar

from aiohttp import web

from supervisor.core.model_facts import ModelFacts
from supervisor.gateway.apis.ollama.replies import OllamaChat, OllamaEmbed, OllamaOldEmbed, Translation, generate_api
from supervisor.gateway.apis.ollama.requests import (
    ChatRequest,
    EmbedRequest,
    ForText,
    GenerateRequest,
    OldEmbedRequest,
    Request,
    read_request,
)
from supervisor.gateway.auth import Level, requires
from supervisor.gateway.catalog import Catalog
from supervisor.gateway.errors import ApiError, json_response
from supervisor.gateway.request import as_bad_json
from supervisor.gateway.router_routes import refuse_to_manage_models
from supervisor.gateway.routes import Gateway
from supervisor.runtime import client_actions
from supervisor.runtime.supervisor import Supervisor

R = TypeVar("R", bound=Request)
_MANAGING = ("/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete", "/api/blobs/{digest}")


class OllamaRoutes:
    def __init__(self, supervisor: Supervisor, gateway: Gateway, catalog: Catalog) -> None:
        self._supervisor, self._gateway, self._catalog = supervisor, gateway, catalog

    def routes(self) -> list[web.RouteDef]:
        return [
            self._route("/api/chat", ChatRequest, OllamaChat),
            self._route("/api/generate", GenerateRequest, generate_api),
            self._route("/api/embed", EmbedRequest, OllamaEmbed),
            self._route("/api/embeddings", OldEmbedRequest, OllamaOldEmbed),
            *(web.route("*", path, refuse_to_manage_models) for path in _MANAGING),
        ]

    def _route(self, path: str, kind: type[R], api_for: Callable[[R], Translation[Any]]) -> web.RouteDef:
        @requires(Level.INFERENCE)
        async def handle(http: web.Request) -> web.StreamResponse:
            request = await self._gateway.read(http, path)
            with as_bad_json():
                asked = read_request(request.body, kind)
                is_empty = asked.is_empty
            api, destination = api_for(asked), self._gateway.destination(asked.model)
            units = list(destination.units)
            if is_empty and asked.asks_to_unload:
                await client_actions.unload(self._supervisor, units)
                return json_response(api.empty_reply("unload"))
            if is_empty:
                unit = self._gateway.find_unit(destination.name)
                await client_actions.load(self._supervisor, unit, request.with_priority().priority)
                return json_response(api.empty_reply("load"))
            request = request.in_api(api)
            if isinstance(asked, ForText) and (asked.has_tools or asked.think):
                _refuse_what_it_lacks(destination.name, (await self._catalog.find(destination.name)).facts, asked)
            try:
                return await self._gateway.answer(destination, request)
            finally:
                if asked.asks_to_unload:
                    self._supervisor.tasks.start_soon(client_actions.unload_if_unused, self._supervisor, units)

        return web.post(path, handle)


def _refuse_what_it_lacks(name: str, facts: ModelFacts, asked: ForText) -> None:
    """llama-server would answer as if it had not been asked. Clients look for Ollama's words, "does not support"."""
    if asked.has_tools and not facts.takes_tools:
        raise ApiError(400, "not_supported", f"{name} does not support tools: its chat template has no place for them")
    if asked.think and facts.thinks is False:
        raise ApiError(400, "not_supported", f"{name} does not support thinking: its chat template has none")
