"""`/openapi.json`: the control endpoints, generated from their types, and a summary of the inference routes."""

import inspect
import re
from importlib.metadata import version
from typing import Any

import msgspec
from aiohttp import web
from msgspec import Struct

from supervisor.control.endpoint import Endpoint, parsers
from supervisor.core.quantities import parse_size
from supervisor.gateway.apis import ROUTES
from supervisor.gateway.auth import Level, requires
from supervisor.gateway.errors import json_response
from supervisor.host.times import SINCE_FORMS

Json = dict[str, Any]
JSON = "application/json"
DESCRIPTION = """\
Runs model servers, called units, that take turns on the GPUs. An inference request loads the unit that its `model`
names, so most clients need no control route. To use a GPU for a job of your own, take a lease.

Control arguments go in the query or in a JSON body. An action replies once it is done, which can take minutes, so set
no short timeout.

Once the config has any key, `api_keys` open inference and this document, and `admin_keys` open /control as well.
The Unix socket needs none."""
KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    "basic": {"type": "http", "scheme": "basic", "description": "The key is the password, with any user name."},
}


class Problem(Struct):
    """`message` names the cause. `code` is for programs.

    400 `invalid_request`: fix the argument that it names. 401 `invalid_api_key`, 403 `admin_key_needed`: send a key,
    or an admin key. 404 `unit_not_found`, `model_not_found`: use one of the names that it lists. 409 `conflict`: there
    is no room until what it names has gone. 429, 503: try again after `Retry-After` seconds, but a unit that is
    `stopped` needs a start, and a crash's cause such as `config_error` needs the remedy in its `crash` event.
    """

    message: str
    type: str
    code: str


class Error(Struct):
    error: Problem


def openapi_route(endpoints: list[Endpoint]) -> web.RouteDef:
    @requires(Level.INFERENCE)
    async def show(request: web.Request) -> web.Response:
        return json_response(document(endpoints))

    return web.get("/openapi.json", show)


def document(endpoints: list[Endpoint]) -> Json:
    types = [Error, *(each.reply for each in endpoints)]
    (error, *replies), schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    for schema in schemas.values():
        if "properties" in schema:
            schema["required"] = list(schema["properties"])  # a reply has even the fields that have a default
    paths: dict[str, Json] = {}
    for each, reply in zip(endpoints, replies, strict=True):
        paths.setdefault(re.sub(r":[^}]*", "", each.path), {})[each.verb.lower()] = _operation(each, reply)
    return {
        "openapi": "3.1.0",
        "info": {"title": "llama-supervisor", "version": version("llama-supervisor"), "description": DESCRIPTION},
        "security": [*({name: []} for name in KEYS), {}],
        "paths": paths | _inference_paths(),
        "components": {
            "schemas": schemas,
            "securitySchemes": KEYS,
            "responses": {"Error": {"description": "A failure.", "content": {JSON: {"schema": error}}}},
        },
    }


def _operation(endpoint: Endpoint, reply: Json) -> Json:
    stream = {endpoint.streams: {"schema": {"type": "string"}}} if endpoint.streams else {}
    parameters = [
        _parameter(name, "path", msgspec.json.schema(hint)) | {"required": True}
        for name, hint in endpoint.parameters.items()
    ]
    operation = {
        "operationId": endpoint.method.__name__,
        "tags": ["control"],
        "description": inspect.getdoc(endpoint.method),
        "parameters": parameters,
        "responses": _responses("Done.", {JSON: {"schema": reply}} | stream),
    }
    fields = _fields(endpoint.arguments) if endpoint.arguments else {}
    if endpoint.verb == "GET":
        parameters += (_parameter(name, "query", schema) for name, schema in fields.items())
    elif fields:
        body = {"type": "object", "properties": fields, "additionalProperties": False}
        operation["requestBody"] = {"content": {JSON: {"schema": body}}}
    return operation


def _fields(arguments: type[Struct]) -> dict[str, Json]:
    """The schema of each argument as a client sends it: sizes and durations may be text."""
    fields: dict[str, Json] = msgspec.json.schema(arguments)["$defs"][arguments.__name__]["properties"]
    for name, parse in parsers(arguments).items():
        field = fields[name]
        types = ["string", "null"] if field.pop("anyOf", None) else ["string"]
        if parse is not parse_size:
            types.append("number")
            forms = SINCE_FORMS if name == "since" else '"90s" or "1h30m"'
            field["description"] += f" Seconds, or text such as {forms}."
        field["type"] = types
    return fields


def _parameter(name: str, place: str, schema: Json) -> Json:
    return {"name": name, "in": place, "description": schema.pop("description"), "schema": schema}


def _responses(description: str, content: Json) -> Json:
    return {
        "200": {"description": description, "content": content},
        "default": {"$ref": "#/components/responses/Error"},
    }


def _inference_paths() -> dict[str, Json]:
    def operation(path: str, description: str) -> Json:
        name = re.sub(r"\W", "_", path[1:])
        return {"operationId": name, "tags": ["inference"], "description": description}

    model = {"type": "string", "description": "A unit or an alias. Optional when there is one unit."}
    body = {"schema": {"type": "object", "properties": {"model": model}, "additionalProperties": True}}
    passes = "Passes to the unit that `model` names, and waits while it loads. The other fields are its server's."
    paths: dict[str, Json] = {
        path: {
            "post": operation(path, passes)
            | {
                "requestBody": {"content": {"multipart/form-data" if api.is_form else JSON: body}},
                "responses": _responses("The server's own reply or stream.", {"*/*": {}}),
            }
        }
        for path, api in ROUTES.items()
    }
    models = operation("/v1/models", "The names that `model` takes, each with its `context_length`. Wakes nothing.")
    paths["/v1/models"] = {"get": models | {"responses": _responses("A list in OpenAI's shape.", {JSON: {}})}}
    alive = {"200": {"description": "The daemon is up."}, "503": {"description": "The daemon is shutting down."}}
    health = operation("/health", "Whether the daemon is up, whatever the state of its units.")
    paths["/health"] = {"get": health | {"security": [], "responses": alive}}
    return paths
