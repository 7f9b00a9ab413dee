"""The client's side of a reply that comes from the server as events."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
from aiohttp import web

from supervisor.gateway.apis.base import Api, ReplyBuilder, Rewrite, StreamEvent
from supervisor.gateway.client_stream import ClientStream
from supervisor.gateway.errors import ApiError


@dataclass
class StreamSink:
    api: Api
    headers: Mapping[str, str]
    client: ClientStream

    async def send(self, events: list[StreamEvent]) -> None:
        await self.client.open(200, self.headers, self.api.stream_type)
        await self.client.write(b"".join(map(self.api.event_for_client, events)))

    async def finish(self) -> web.StreamResponse:
        return await self.client.open(200, self.headers, self.api.stream_type)


@dataclass
class WholeReplySink:
    """For a client that wants one reply, from a server that was asked for a stream so that guards can watch it."""

    api: Api
    headers: Mapping[str, str]
    builder: ReplyBuilder
    last_step: Rewrite

    async def send(self, events: list[StreamEvent]) -> None:
        for event in events:
            if event.error is not None:
                raise ApiError.from_server(500, event.error)

    async def finish(self) -> web.StreamResponse:
        body = self.api.reply_for_client(msgspec.json.encode(self.last_step(self.builder.whole())))
        ours = {name: value for name, value in self.headers.items() if name.startswith("X-Supervisor-")}
        return web.Response(body=body, headers=ours, content_type="application/json")


Sink = StreamSink | WholeReplySink
