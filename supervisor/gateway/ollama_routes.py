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
from supervisor.gateway.destination import Destination
from supervisor.gateway.errors import ApiError, json_response
from supervisor.gateway.request import ClientRequest, as_bad_json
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
            api = api_for(asked)
            if is_empty and asked.asks_to_unload:
                await client_actions.unload(self._supervisor, self._gateway.names.units_named(asked.model))
                return json_response(api.empty_reply("unload"))
            destination = self._gateway.names.destination(asked.model)
            if is_empty:
                unit = self._gateway.names.find_unit(destination.name)
                await client_actions.load(self._supervisor, unit, request.with_priority().priority)
                return json_response(api.empty_reply("load"))
            return await self._answer(destination, request.in_api(api), asked)

        return web.post(path, handle)

    async def _answer(self, destination: Destination, request: ClientRequest, asked: Request) -> web.StreamResponse:
        if isinstance(asked, ForText) and ((has_images := request.has_media) or asked.has_tools or asked.think):
            facts = (await self._catalog.find(destination.name)).facts
            if lack := _what_it_lacks(facts, asked, has_images=has_images):
                raise ApiError(400, "not_supported", f"{destination.name} does not support {lack}")
        try:
            return await self._gateway.answer(destination, request)
        finally:
            if asked.asks_to_unload and destination.chosen:
                self._supervisor.tasks.start_soon(client_actions.unload_if_unused, self._supervisor, destination.chosen)


def _what_it_lacks(facts: ModelFacts, asked: ForText, *, has_images: bool) -> str | None:
    """llama-server would answer without tools or thinking, as if it had not been asked."""
    if asked.has_tools and not facts.takes_tools:
        return "tools: its chat template has no place for them"
    if asked.think and facts.thinks is False:
        return "thinking: its chat template has none"
    if has_images and facts.is_known and "image" not in facts.inputs:
        return "images: it has no projector for them"
    return None
