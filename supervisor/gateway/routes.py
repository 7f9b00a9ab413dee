"""The inference routes: from a request to the unit that it is meant for."""

import itertools
from collections import defaultdict
from functools import partial

from aiohttp import web

from supervisor.core.conversations import RecentTurns
from supervisor.core.fallback import PromptSize
from supervisor.core.spec import PoolSpec
from supervisor.core.unit import Unit
from supervisor.gateway.apis import ROUTES
from supervisor.gateway.apis.base import Api
from supervisor.gateway.apis.without_text import Upload
from supervisor.gateway.auth import Level, requires
from supervisor.gateway.body import read_body
from supervisor.gateway.destination import Destination
from supervisor.gateway.errors import ApiError
from supervisor.gateway.exchange import Exchange
from supervisor.gateway.json_parts import Body
from supervisor.gateway.request import ClientRequest, normal_path
from supervisor.gateway.resumable import ResumableStreams
from supervisor.runtime.supervisor import Supervisor
from supervisor.runtime.unit_files import why_doomed

IMPLIED_TAG = ":latest"
_BODY = web.RequestKey[Body]("body")


class Gateway:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.exchanges: dict[str, Exchange] = {}
        """Requests that are running or waiting, by id."""
        self._ids = map(str, itertools.count(1))
        self.resumable = ResumableStreams(supervisor)
        self._recent_turns: defaultdict[str, RecentTurns] = defaultdict(RecentTurns)

    def routes(self) -> list[web.RouteDef]:
        return [web.post(path, self.infer) for path in ROUTES]

    def configured_name(self, model: str) -> str:
        """Ollama's clients add a tag to a name, and take no care of its case."""
        if model in self._supervisor.config.pools or self._supervisor.find(model):
            return model
        names = {name.casefold(): name for name in self._names()}
        return names.get(model.casefold()) or names.get(model.casefold().removesuffix(IMPLIED_TAG), model)

    def _names(self) -> list[str]:
        units = self._supervisor.world.units.values()
        return [*(name for unit in units for name in (unit.name, *unit.spec.aliases)), *self._supervisor.config.pools]

    def find_unit(self, model: str | None) -> Unit:
        """For a pool, the unit that a short request would go to now."""
        config, model = self._supervisor.config, self.configured_name(model or "")
        if pool := config.pools.get(model):
            return self._pool_destination(pool).choose(self._supervisor.world, PromptSize())
        if config.standalone_unit or not model:
            models = [unit for unit in self._supervisor.world.units.values() if not unit.traits.worker_address]
            if len(models) == 1:
                return models[0]
        if unit := self._supervisor.find(model):
            return unit
        names = ", ".join(self._names()) or "none yet"
        if not model:
            raise ApiError(400, "model_missing", f'the request needs a "model"; the valid names are: {names}')
        raise ApiError(404, "model_not_found", f"there is no model {model[:200]!r}; the valid names are: {names}")

    def units_named(self, model: str | None) -> list[Unit]:
        pool = self._supervisor.config.pools.get(self.configured_name(model or ""))
        return self._pool_destination(pool).units if pool else [self.find_unit(model)]

    def _pool_destination(self, pool: PoolSpec) -> Destination:
        members = {name: self.find_unit(name) for name in pool.units}
        return Destination(list(members.values()), pool, {unit.name: name for name, unit in members.items()})

    def destination(self, model: str | None) -> Destination:
        """Of an inference request."""
        config, name = self._supervisor.config, self.configured_name(model or "")
        if not (name in config.pools or self._supervisor.find(name)):
            name = config.server.default_model or name
        if pool := config.pools.get(name):
            return self._pool_destination(pool)
        unit = self.find_unit(name)
        if reason := self._supervisor.engines[unit.name].no_inference:
            raise ApiError(400, "wrong_kind", reason.format(unit.name))
        return Destination([unit], stand_ins={} if name == (model or "") else {unit.name: name})

    @requires(Level.INFERENCE)
    async def infer(self, http: web.Request) -> web.StreamResponse:
        request = (await self.read(http, http.rel_url.raw_path)).in_api(ROUTES[http.path])
        return await self.answer(self.destination(request.model), request)

    @requires(Level.INFERENCE)
    async def by_model(self, http: web.Request) -> web.StreamResponse:
        """For an API that only a generic server has, and whose clients may name no model."""
        request, engines = await self.read(http, http.rel_url.raw_path), self._supervisor.engines
        if request.body:
            request = request.in_api(Upload() if http.content_type.startswith("multipart/") else Api())
        configured = self._supervisor.config.units
        generic = [name for name in configured if engines[name].serves_any_api and not engines[name].is_remote]
        only_one = generic[0] if len(generic) == 1 else None
        unit = self.find_unit(request.model or only_one)
        if not engines[unit.name].serves_any_api:
            message = f"{unit.name} is a {unit.spec.kind} unit; this route is for a generic one"
            raise ApiError(400, "wrong_kind", message)
        return await self.answer(Destination([unit]), request)

    async def read(self, http: web.Request, raw_path: str) -> ClientRequest:
        """It may be called again for the same request."""
        if _BODY not in http:
            http[_BODY] = await read_body(http, self._supervisor.config.server)
        query = http.rel_url.raw_query_string
        return ClientRequest(http, f"{raw_path}?{query}" if query else raw_path, http[_BODY])

    async def answer(self, destination: Destination, request: ClientRequest) -> web.StreamResponse:
        request = request.with_priority(destination.pool.priority if destination.pool else "normal")
        if request.http.method == "POST":
            destination.units = await self._those_that_serve(destination.units, normal_path(request.path))
        exchange = Exchange(next(self._ids), self._supervisor, destination, request, self._recent_turns)
        work = partial(self._answer_and_track, exchange)
        return await (
            self.resumable.answer(exchange.unit, request, exchange, work) if exchange.resume_buffer else work()
        )

    async def _those_that_serve(self, units: list[Unit], path: str) -> list[Unit]:
        """Raises the first unit's reason if none does."""
        engines = self._supervisor.engines
        dooms = [await why_doomed(engines[unit.name], path) if unit.name in engines else None for unit in units]
        if all(dooms) and dooms[0]:
            raise ApiError(*dooms[0])
        return [unit for unit, doom in zip(units, dooms, strict=True) if not doom]

    async def _answer_and_track(self, exchange: Exchange) -> web.StreamResponse:
        self.exchanges[exchange.id] = exchange
        try:
            return await exchange.answer()
        finally:
            del self.exchanges[exchange.id]
