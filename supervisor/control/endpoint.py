"""A typed method as a route. The handler and the OpenAPI operation both come from its signature."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar, get_args, get_type_hints

from aiohttp import web
from msgspec import Struct

from supervisor.control.inputs import arguments
from supervisor.gateway.errors import json_response

Method = Callable[..., Awaitable[Struct | web.StreamResponse]]
M = TypeVar("M", bound=Method)


def endpoint(verb: str, path: str, streams: str | None = None) -> Callable[[M], M]:
    """Marks a method, whose name and docstring are the operation's id and description.

    The method takes the path's parameters by name, and may take `given`, a Struct of arguments, and `request`.
    It returns a Struct, or a response of its own with the content type `streams`.
    """

    def mark(method: M) -> M:
        vars(method)["endpoint"] = verb, path, streams
        return method

    return mark


@dataclass
class Endpoint:
    method: Method
    verb: str
    path: str
    streams: str | None

    def __post_init__(self) -> None:
        self.parameters: dict[str, Any] = get_type_hints(self.method, include_extras=True)
        returned = self.parameters.pop("return")
        self.reply: type[Struct] = get_args(returned)[0] if self.streams else returned
        self.arguments: type[Struct] | None = self.parameters.pop("given", None)
        self._takes_request = self.parameters.pop("request", None) is not None

    def route(self) -> web.RouteDef:
        return web.route(self.verb, self.path, self._handle)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        inputs: dict[str, object] = dict(request.match_info)
        if self.arguments:
            inputs["given"] = await arguments(request, self.arguments)
        if self._takes_request:
            inputs["request"] = request
        reply = await self.method(**inputs)
        return reply if isinstance(reply, web.StreamResponse) else json_response(reply)


def endpoints_of(*parts: object) -> list[Endpoint]:
    return [
        Endpoint(getattr(part, name), *member.endpoint)
        for part in parts
        for name, member in vars(type(part)).items()
        if inspect.isfunction(member) and hasattr(member, "endpoint")
    ]
