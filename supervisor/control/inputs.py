"""Reads a control request's arguments into a typed struct."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, TypeVar, get_type_hints

import msgspec
from aiohttp import web

from supervisor.config.tables import reject_unknown
from supervisor.core.unit import Unit
from supervisor.gateway.errors import ApiError
from supervisor.gateway.request import read_body
from supervisor.runtime.supervisor import Supervisor

LARGEST_BODY = 1 << 20
T = TypeVar("T", bound=msgspec.Struct)
UnitName = Annotated[str, msgspec.Meta(description="The name or an alias of a unit, as the status lists them.")]


async def arguments(request: web.Request, shape: type[T]) -> T:
    """Merges the query string and a JSON body. The body wins."""
    body = await read_body(request, LARGEST_BODY, "a control route")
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
