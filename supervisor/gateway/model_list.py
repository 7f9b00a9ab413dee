"""/v1/models, in one shape that the clients of OpenAI, Anthropic, llama.cpp and llama-swap can all read."""

from aiohttp import web

from supervisor.core.lifecycle import State
from supervisor.core.model_facts import ModelFacts
from supervisor.core.unit import Unit
from supervisor.gateway.apis.usage import Json
from supervisor.gateway.auth import Level, requires
from supervisor.gateway.catalog import Catalog, Listing, load_status
from supervisor.gateway.errors import json_response
from supervisor.gateway.request import is_on
from supervisor.host.times import as_utc


class ModelList:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self.list_models),
            web.get("/models", self.list_models),
            web.get("/v1/models/{name:.+}", self.show_model),
        ]

    @requires(Level.INFERENCE)
    async def list_models(self, request: web.Request) -> web.Response:
        listings = await self._catalog.all(with_aliases=is_on(request, "aliases"))
        first, last = (listings[0].name, listings[-1].name) if listings else (None, None)
        models = [_describe(listing, self._catalog.started) for listing in listings]
        return json_response({"object": "list", "data": models, "has_more": False, "first_id": first, "last_id": last})

    @requires(Level.INFERENCE)
    async def show_model(self, request: web.Request) -> web.Response:
        return json_response(_describe(await self._catalog.find(request.match_info["name"]), self._catalog.started))


def _describe(listing: Listing, created: float) -> Json:
    unit, pool, facts = listing.unit, listing.pool, listing.facts
    about = {"name": unit.spec.title if listing.name == unit.name else "", "description": unit.spec.description}
    extras: Json = {"units": pool.units} if pool else _those_known(about)
    return extras | {
        "id": listing.name,
        "object": "model",
        "type": "model",
        "display_name": extras.get("name", listing.name),
        "created": int(created),
        "created_at": as_utc(int(created)),
        "owned_by": "llama-supervisor",
        "aliases": () if pool else unit.spec.aliases,
        "tags": facts.tags,
        "context_length": listing.context,
        "max_input_tokens": listing.context,
        "architecture": {
            "input_modalities": facts.inputs,
            "output_modalities": facts.outputs,
            "modality": f"{'+'.join(facts.inputs)}->{'+'.join(facts.outputs)}",
        },
        "capabilities": _capabilities(facts),
        "supported_parameters": ("tools", "tool_choice") if facts.takes_tools else (),
        "meta": _meta(listing),
        "status": {"value": load_status(unit), "state": unit.state} | failure_of(unit),
    }


def _capabilities(facts: ModelFacts) -> Json:
    def turns(given: str, made: str) -> bool:
        return given in facts.inputs and made in facts.outputs

    return {
        "vision": turns("image", "text"),
        "function_calling": facts.takes_tools,
        "embedding": facts.embeds,
        "reranker": facts.reranks,
        "audio_transcriptions": turns("audio", "text"),
        "audio_speech": turns("text", "audio"),
        "image_generation": turns("text", "image"),
        "image_to_image": turns("image", "image"),
    }


def _meta(listing: Listing) -> Json:
    """One null `n_ctx` makes some clients reject the whole list."""
    unit, facts = listing.unit, listing.facts
    figures = {"n_ctx": listing.context, "n_embd": facts.embedding_length, "n_vocab": facts.vocabulary}
    figures |= {"n_params": facts.parameters, "size": facts.size_bytes}
    trained = {"n_ctx_train": unit.learned.trained_context or facts.trained_context or None}
    return trained | _those_known(figures | {"llamaswap": {} if listing.pool else unit.spec.metadata})


def failure_of(unit: Unit) -> Json:
    """The router's clients know a failure by an exit code other than 0."""
    return {"failed": True, "exit_code": 1} if unit.state is State.FAILED else {}


def _those_known(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value}
