"""A client's WebSocket, held open while ComfyUI sleeps and joined to each process that comes. It wakes nothing."""

import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp
import anyio
from aiohttp import web
from yarl import URL

from supervisor.core.unit import Unit
from supervisor.gateway import headers
from supervisor.gateway.errors import ApiError
from supervisor.gateway.passthrough import open_websocket, pass_on
from supervisor.gateway.request import ClientRequest
from supervisor.host.upstream import LARGEST_MESSAGE, Unreachable
from supervisor.runtime.feed import Signal
from supervisor.runtime.run import Run
from supervisor.runtime.supervisor import Supervisor

NO_JOBS = {"exec_info": {"queue_remaining": 0}}
JOINS_WITHIN = 3.0
LONGEST_GREETING = 64 << 10


class HeldSocket:
    def __init__(self, supervisor: Supervisor, unit: Unit, request: ClientRequest) -> None:
        self._supervisor, self._unit, self._request = supervisor, unit, request
        self._client_id = request.http.query.get("clientId") or uuid.uuid4().hex
        self._client = web.WebSocketResponse(max_msg_size=LARGEST_MESSAGE, compress=False)
        self._greeting: str | None = None
        """The client's first message, which says what it can do. Each process is sent it."""
        self._joined: tuple[Run, aiohttp.ClientWebSocketResponse] | None = None
        self._has_joined = Signal()
        self._holding = anyio.CancelScope()

    async def serve(self) -> web.WebSocketResponse:
        supervisor, client = self._supervisor, self._client
        try:
            with supervisor.before_each_start(self._unit, self._join_or_give_up):
                await self._join_if_running()
                await client.prepare(self._request.http)
                with self._holding, suppress(*Unreachable):
                    if not self._joined:
                        await client.send_json({"type": "status", "data": {"status": NO_JOBS, "sid": self._client_id}})
                    await _until_one_ends(self._pass_on_from_client, self._pass_on_from_servers, self._until_removed)
        finally:
            self._holding.cancel()
            await self._leave()
        await client.close(code=aiohttp.WSCloseCode.GOING_AWAY)
        return client

    async def _join_if_running(self) -> None:
        if run := self._supervisor.serving_run(self._unit):
            try:
                await self._join(run)
            except Unreachable:
                await run.has_died()
                if self._supervisor.serving_run(self._unit) is run and not self._joined:
                    raise ApiError(503, "unavailable", f"{self._unit.name} did not take the WebSocket") from None

    async def _join_or_give_up(self, run: Run) -> None:
        try:
            with anyio.fail_after(JOINS_WITHIN):
                await self._join(run)
        except (ApiError, *Unreachable):
            self._holding.cancel()
        if self._holding.cancel_called:
            await self._leave()

    async def _join(self, run: Run) -> None:
        request = self._request
        target = URL(request.target, encoded=True).update_query(clientId=self._client_id).raw_path_qs
        outgoing = headers.for_server(request, self._supervisor.config.server, run)
        server = await open_websocket(run.upstream, target, outgoing, [])
        self._joined = run, server
        self._has_joined.fire()
        if self._greeting:
            await server.send_str(self._greeting)

    async def _leave(self) -> None:
        if self._joined:
            with anyio.move_on_after(JOINS_WITHIN, shield=True):
                await self._joined[1].close()

    async def _pass_on_from_client(self) -> None:
        async for message in self._client:
            if self._greeting is None and message.type is aiohttp.WSMsgType.TEXT:
                self._greeting = message.data if len(message.data) <= LONGEST_GREETING else ""
            if self._joined:
                with suppress(*Unreachable):
                    await pass_on(message, self._joined[1])

    async def _pass_on_from_servers(self) -> None:
        """Ends if jobs or messages may have been lost, as in a crash, since their client would wait for ever."""
        left = None
        while True:
            while not self._joined or self._joined is left:
                await self._has_joined.wait()
            run, server = left = self._joined
            async for message in server:
                with run.deliveries.under_way():
                    await pass_on(message, self._client)
            if not run.has_told_its_clients_all:
                return

    async def _until_removed(self) -> None:
        await self._supervisor.until(lambda: self._supervisor.world.units.get(self._unit.name) is not self._unit)


async def _until_one_ends(*activities: Callable[[], Awaitable[None]]) -> None:
    async def run(activity: Callable[[], Awaitable[None]]) -> None:
        with suppress(*Unreachable):
            await activity()
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for activity in activities:
            tasks.start_soon(run, activity)
