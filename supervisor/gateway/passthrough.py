"""Relays what the gateway does not read: replies as plain bytes, and WebSockets."""

from collections.abc import Mapping
from contextlib import suppress

import aiohttp
import anyio
from aiohttp import web

from supervisor.core.spec import ServerSpec
from supervisor.gateway import headers
from supervisor.gateway.client_stream import CLIENT_LEFT, ClientLeftError, ClientStream
from supervisor.gateway.errors import ApiError
from supervisor.gateway.outgoing import sendable
from supervisor.gateway.request import ClientRequest, normal_path
from supervisor.host.upstream import LARGEST_MESSAGE, Unreachable, Upstream
from supervisor.runtime.run import Run

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class NoReplyError(ApiError):
    def __init__(self, unit: str, failure: Exception) -> None:
        super().__init__(503, "unavailable", f"{unit} went away: {in_plain_words(failure)}")
        self.was_sent = not isinstance(failure, aiohttp.ClientConnectorError)


async def relay_once(run: Run, request: ClientRequest, server: ServerSpec) -> web.StreamResponse:
    """For a request that is no work for the server. It is not tried again, and leaves no event."""
    refuse_if_private(run, request.path)
    client, outgoing = ClientStream(request.http, server.queue_timeout), headers.for_server(request, server, run)
    try:
        if request.is_websocket:
            return await relay_websocket(request, run.upstream, outgoing)
        body = sendable(request.pieces)
        async with await run.upstream.send(request.http.method, request.target, outgoing, body) as reply:
            return await relay_bytes(run, reply, client)
    except ClientLeftError:
        return web.Response(status=CLIENT_LEFT)
    except Unreachable as failure:
        if client.response is None:
            raise NoReplyError(run.unit.name, failure) from None
        return client.cut()


def in_plain_words(failure: Exception) -> str:
    """What went wrong between us and a server. aiohttp's own words hold addresses and the reprs of exceptions."""
    if isinstance(failure, aiohttp.ClientConnectorError):
        return "it takes no connections"
    if isinstance(failure, aiohttp.ClientResponseError):
        return "its reply is not valid HTTP"
    if isinstance(failure, TimeoutError):
        return "it did not answer in time"
    return "the connection closed early" if isinstance(failure, Unreachable) else str(failure)


def refuse_if_private(run: Run, path: str) -> None:
    if run.capabilities.is_private(normal_path(path)):
        raise ApiError.forbidden_route(path, run.unit.name)


async def relay_bytes(run: Run, reply: aiohttp.ClientResponse, client: ClientStream) -> web.StreamResponse:
    client.is_raw = True
    run.note_chunk(reply)  # its body may be empty
    response = await client.open(reply.status, headers.for_client(reply, run), length=reply.content_length)
    async for chunk in reply.content.iter_any():
        run.note_chunk(reply)
        await client.write(chunk)
    return response


async def relay_websocket(
    request: ClientRequest, upstream: Upstream, outgoing: Mapping[str, str]
) -> web.WebSocketResponse:
    offered = request.http.headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()
    server = await open_websocket(upstream, request.target, outgoing, offered)
    agreed = [server.protocol] if server.protocol else []
    client = web.WebSocketResponse(protocols=agreed, max_msg_size=LARGEST_MESSAGE, compress=False)
    async with server:
        await client.prepare(request.http)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_copy, client, server, tasks.cancel_scope)
            tasks.start_soon(_copy, server, client, tasks.cancel_scope)
    await client.close(code=1000 if server.close_code == 1000 else aiohttp.WSCloseCode.GOING_AWAY)
    return client


async def open_websocket(
    upstream: Upstream, target: str, outgoing: Mapping[str, str], protocols: list[str]
) -> aiohttp.ClientWebSocketResponse:
    try:
        return await upstream.open_websocket(target, outgoing, protocols)
    except aiohttp.WSServerHandshakeError as error:
        raise ApiError(max(error.status, 400), "upstream_error", "the server refused the WebSocket") from None


async def pass_on(message: aiohttp.WSMessage, sink: Socket) -> None:
    if message.type is aiohttp.WSMsgType.TEXT:
        await sink.send_str(message.data)
    elif message.type is aiohttp.WSMsgType.BINARY:
        await sink.send_bytes(message.data)


async def _copy(source: Socket, sink: Socket, both: anyio.CancelScope) -> None:
    with suppress(*Unreachable):
        async for message in source:
            await pass_on(message, sink)
    both.cancel()
