"""Ollama only shows its tools to the model, so its clients are careless with them. llama-server makes a grammar."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from supervisor.gateway.apis.usage import Json

LONGEST_TOOLS = 2 << 20
_MAPS_OF_SCHEMAS = ("properties", "$defs")
_SCHEMAS = ("items", "anyOf", "oneOf", "allOf")


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Tool(Struct):
    function: _Function


def tools_for_server(tools: Raw) -> list[Json]:
    """Raises ValueError or RecursionError."""
    if len(tools) > LONGEST_TOOLS:
        raise ValueError(f"`tools` must take at most {LONGEST_TOOLS >> 20} MiB")
    try:
        functions = [tool.function for tool in msgspec.json.decode(tools, type=list[_Tool])]
    except ValueError as error:
        raise ValueError(f"in `tools`: {error}") from None
    return [{"type": "function", "function": _for_server(function)} for function in functions]


def _for_server(function: _Function) -> Json:
    parameters = _valid_schema(function.parameters or {"type": "object", "properties": {}})
    return {"name": function.name, "description": function.description or "", "parameters": parameters}


def _valid_schema(schema: Any) -> Any:
    """The Python client writes a union as "integer, string", and others send null or "" for what they leave out."""
    if isinstance(schema, list):
        return list(map(_valid_schema, schema))
    if not isinstance(schema, dict):
        return schema
    valid: Json = {}
    for key, value in schema.items():
        if key == "type" and isinstance(value, str) and "," in value:
            valid[key] = [each.strip() for each in value.split(",")]
        elif key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            valid[key] = {name: _valid_schema(each) for name, each in value.items()}
        elif value not in (None, "") or key in ("const", "default"):
            valid[key] = _valid_schema(value) if key in _SCHEMAS else value
    return valid
