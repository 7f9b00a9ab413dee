"""The inference routes: reads a request, and has the unit that it is meant for answer it."""

import itertools
from collections import defaultdict
from functools import partial

from aiohttp import web

from supervisor.core.conversations import RecentTurns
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
from supervisor.gateway.names import ModelNames
from supervisor.gateway.request import ClientRequest, normal_path
from supervisor.gateway.resumable import ResumableStreams
from supervisor.runtime.supervisor import Supervisor
from supervisor.runtime.unit_files import why_doomed

_BODY = web.RequestKey[Body]("body")


class Gateway:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.names = ModelNames(supervisor)
        self.exchanges: dict[str, Exchange] = {}
        """Requests that are running or waiting, by id."""
        self._ids = map(str, itertools.count(1))
        self.resumable = ResumableStreams(supervisor)
        self._recent_turns: defaultdict[str, RecentTurns] = defaultdict(RecentTurns)

    def routes(self) -> list[web.RouteDef]:
        return [web.post(path, self.infer) for path in ROUTES]

    @requires(Level.INFERENCE)
    async def infer(self, http: web.Request) -> web.StreamResponse:
        request = (await self.read(http, http.rel_url.raw_path)).in_api(ROUTES[http.path])
        return await self.answer(self.names.destination(request.model), request)

    @requires(Level.INFERENCE)
    async def by_model(self, http: web.Request) -> web.StreamResponse:
        """For an API that only a generic server has, and whose clients may name no model."""
        request, engines = await self.read(http, http.rel_url.raw_path), self._supervisor.engines
        if request.body:
            request = request.in_api(Upload() if http.content_type.startswith("multipart/") else Api())
        configured = self._supervisor.config.units
        generic = [name for name in configured if engines[name].serves_any_api and not engines[name].is_remote]
        only_one = generic[0] if len(generic) == 1 else None
        unit = self.names.find_unit(request.model or only_one)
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
