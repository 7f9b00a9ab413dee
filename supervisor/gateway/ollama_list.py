"""Ollama's routes that describe the models. None of them wakes a unit."""

import hashlib
import time

from aiohttp import web
from anyio import current_time

from supervisor.core.lifecycle import SERVING
from supervisor.core.model_facts import ModelFacts
from supervisor.core.unit import Unit
from supervisor.gateway.apis.ollama.requests import Request, read_request
from supervisor.gateway.apis.usage import Json
from supervisor.gateway.auth import Level, requires
from supervisor.gateway.catalog import Catalog, Listing
from supervisor.gateway.errors import json_response
from supervisor.gateway.names import IMPLIED_TAG
from supervisor.gateway.request import as_bad_json
from supervisor.gateway.routes import Gateway
from supervisor.host.times import as_utc

VERSION = "0.24.0"
"""That of the Ollama whose replies these follow. Clients choose what to send by it."""
FOR_EVER = 100 * 365 * 86400.0


class OllamaList:
    def __init__(self, gateway: Gateway, catalog: Catalog) -> None:
        self._gateway, self._catalog = gateway, catalog

    def routes(self) -> list[web.RouteDef]:
        return [
            web.head("/", _is_running),
            web.get("/api/version", _version),
            web.get("/api/tags", self.tags),
            web.get("/api/ps", self.loaded),
            web.post("/api/show", self.show),
        ]

    @requires(Level.INFERENCE)
    async def tags(self, request: web.Request) -> web.Response:
        tags = [_tag(each) | {"modified_at": self._modified(each)} for each in await self._language_models()]
        return json_response({"models": tags})

    @requires(Level.INFERENCE)
    async def loaded(self, request: web.Request) -> web.Response:
        """Aliases, pools and remote units hold no memory of their own here, and are left out."""
        units = [
            each for each in await self._language_models() if each.name == each.unit.name and each.unit.spec.command
        ]
        return json_response(
            {"models": [_tag(each) | _in_memory(each) for each in units if each.unit.state in SERVING]}
        )

    @requires(Level.INFERENCE)
    async def show(self, http: web.Request) -> web.Response:
        body = (await self._gateway.read(http, http.path)).body
        with as_bad_json():
            model = read_request(body, Request).model
        listing = await self._catalog.find(self._gateway.names.destination(model).name)
        facts = listing.facts
        architecture = facts.architecture or "unknown"
        info = {
            "general.architecture": architecture,
            "general.basename": listing.unit.spec.title or (model or listing.name).removesuffix(IMPLIED_TAG),
            "general.parameter_count": facts.parameters,
            # Clients size their prompts by it, so it is what a request gets, where Ollama gives the trained context.
            f"{architecture}.context_length": listing.context or facts.trained_context,
            f"{architecture}.embedding_length": facts.embedding_length,
        }
        return json_response(
            {
                "details": _details(listing),
                "model_info": {key: value for key, value in info.items() if value},
                "capabilities": _capabilities(facts),
                "template": facts.chat_template or "",
                "modified_at": self._modified(listing),
            }
        )

    async def _language_models(self) -> list[Listing]:
        return [each for each in await self._catalog.all() if each.facts.chats or _embeds(each.facts)]

    def _modified(self, listing: Listing) -> str:
        return as_utc(listing.facts.modified or self._catalog.started)


@requires(Level.PUBLIC)
async def _is_running(request: web.Request) -> web.Response:
    return web.Response(content_type="text/plain")


@requires(Level.PUBLIC)
async def _version(request: web.Request) -> web.Response:
    return json_response({"version": VERSION})


def _tag(listing: Listing) -> Json:
    """Open WebUI looks a name up with its tag, so each has one."""
    name = listing.name if ":" in listing.name else listing.name + IMPLIED_TAG
    return {
        "name": name,
        "model": name,
        "size": listing.facts.size_bytes,
        "digest": hashlib.sha256(f"{name} {listing.unit.definition.identity}".encode()).hexdigest(),
        "details": _details(listing),
        "capabilities": _capabilities(listing.facts),
    }


def _details(listing: Listing) -> Json:
    facts, family = listing.facts, listing.facts.architecture or "unknown"
    millions = facts.parameters / 1e6
    size = f"{millions / 1000:.1f}B" if millions >= 1000 else f"{millions:.2f}M"
    return {
        "parent_model": "",
        "format": "gguf",
        "family": family,
        "families": [family],
        "parameter_size": size if millions else "unknown",
        "quantization_level": facts.quantization or "unknown",
    } | ({"context_length": listing.context} if listing.context else {})


def _embeds(facts: ModelFacts) -> bool:
    return facts.embeds and not facts.reranks


def _capabilities(facts: ModelFacts) -> list[str]:
    has = {
        "completion": facts.chats,
        "tools": facts.takes_tools,
        "thinking": facts.chats and facts.thinks,
        "vision": "image" in facts.inputs,
        "insert": facts.infills,
        "embedding": _embeds(facts),
    }
    return [name for name, is_there in has.items() if is_there]


def _in_memory(listing: Listing) -> Json:
    """The CLI works out the shares of the CPU and the GPU from the two sizes."""
    unit, observed = listing.unit, listing.unit.observed
    on_gpu = sum(unit.held.values()) or observed.gpu_weights
    is_all_on_gpu = on_gpu and (observed.gpu_layers or 0) >= (observed.layers or 0)
    in_ram = 0 if is_all_on_gpu else max(listing.facts.size_bytes - observed.gpu_weights, 0)
    sizes = {"size": on_gpu + in_ram, "size_vram": on_gpu}
    return sizes | {"expires_at": as_utc(time.time() + _until_sleep(unit)), "context_length": listing.context or 0}


def _until_sleep(unit: Unit) -> float:
    idle_for = 0 if unit.is_working else current_time() - max(unit.requests.last_used, unit.status.since)
    return FOR_EVER if unit.spec.pinned else min(max(unit.spec.idle - idle_for, 0), FOR_EVER)
