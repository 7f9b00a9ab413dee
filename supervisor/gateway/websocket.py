"""Relays a WebSocket, message by message, until either side closes."""

from collections.abc import Mapping
from contextlib import suppress

import aiohttp
import anyio
from aiohttp import web

from supervisor.gateway.call import Call
from supervisor.gateway.errors import ApiError
from supervisor.host.upstream import LARGEST_MESSAGE, Unreachable, Upstream

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def relay_websocket(call: Call, upstream: Upstream, headers: Mapping[str, str]) -> web.WebSocketResponse:
    offered = call.request.headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()
    try:
        server = await upstream.open_websocket(call.target, headers, offered)
    except aiohttp.WSServerHandshakeError as error:
        raise ApiError(max(error.status, 400), "upstream_error", "the server refused the WebSocket") from None
    client = web.WebSocketResponse(
        protocols=[server.protocol] if server.protocol else [], max_msg_size=LARGEST_MESSAGE, compress=False
    )
    async with server:
        await client.prepare(call.request)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_copy, client, server, tasks.cancel_scope)
            tasks.start_soon(_copy, server, client, tasks.cancel_scope)
    await client.close(code=1000 if server.close_code == 1000 else aiohttp.WSCloseCode.GOING_AWAY)
    return client


async def _copy(source: Socket, sink: Socket, both: anyio.CancelScope) -> None:
    with suppress(*Unreachable):
        async for message in source:
            if message.type is aiohttp.WSMsgType.TEXT:
                await sink.send_str(message.data)
            elif message.type is aiohttp.WSMsgType.BINARY:
                await sink.send_bytes(message.data)
    both.cancel()
