"""A typed method as a route. Its arguments, its handler and its OpenAPI operation all come from its signature."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

import msgspec
from aiohttp import web
from msgspec import Struct

from supervisor.config.tables import reject_unknown
from supervisor.core.unit import Unit
from supervisor.gateway.body import read_small_body
from supervisor.gateway.errors import ApiError, json_response
from supervisor.runtime.supervisor import Supervisor

Method = Callable[..., Awaitable[Struct | web.StreamResponse]]
M = TypeVar("M", bound=Method)
LARGEST_BODY = 1 << 20
T = TypeVar("T", bound=msgspec.Struct)
UnitName = Annotated[str, msgspec.Meta(description="The name or an alias of a unit, as the status lists them.")]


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


async def arguments(request: web.Request, shape: type[T]) -> T:
    """Merges the query string and a JSON body. The body wins."""
    body = await read_small_body(request, LARGEST_BODY, "a control route")
    try:
        given: dict[str, object] = {key: ",".join(request.query.getall(key)) for key in request.query}
        given |= msgspec.json.decode(body, type=dict) if body.strip() else {}
        reject_unknown(given, shape.__struct_fields__, "argument")
        given |= {name: parse(given[name]) for name, parse in parsers(shape).items() if given.get(name) is not None}
        return msgspec.convert(given, shape, strict=False)
    except (ValueError, RecursionError) as error:
        raise bad_request(str(error)) from None


@cache
def parsers(shape: type[msgspec.Struct]) -> dict[str, Callable[[object], object]]:
    """The parser of each field that has one, as in `Annotated[float, parse_duration]`."""
    hints = get_type_hints(shape, include_extras=True)
    return {name: note for name, hint in hints.items() for note in getattr(hint, "__metadata__", ()) if callable(note)}


def bad_request(message: str) -> ApiError:
    return ApiError(400, "invalid_request", message[:500])


def unit_named(supervisor: Supervisor, name: str) -> Unit:
    if unit := supervisor.find(name):
        return unit
    names = ", ".join(supervisor.world.units)
    raise ApiError(404, "unit_not_found", f"there is no unit {name[:200]!r}; the units are: {names}")
