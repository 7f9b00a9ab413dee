"""Converts a llama-swap model or peer to the keys of units."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from supervisor.config.generated import Keys
from supervisor.config.swap.document import MAX_DEPTH
from supervisor.config.swap.kinds import kind_of
from supervisor.config.swap.section import Section
from supervisor.config.tables import VARIABLE
from supervisor.core.spec import ANY_ANSWER
from supervisor.engines.command import find_program

Warn = Callable[[str, str], None]
"""Takes a message and its place."""

_USUAL_PROXY = re.compile(r"http://(?:localhost|127\.0\.0\.1):\$\{PORT\}/?")
_CLIENT_ONLY_FIELDS = ("model", "stream")
_NO_KNOWN_SERVER = (
    'its kind is "generic", since it names no server that we know; if it runs llama-server, set kind = "llama", '
    "or its crashes are not explained and its stalls not noticed"
)
_NULL = "left out a null, which TOML lacks"
_PREFIX_FLAGS = {"--api-prefix", "--request-path"}


def model_keys(name: str, model: Section, global_ttl: int, warn: Warn) -> Keys:
    model.define_macros(MODEL_ID=name)
    command, proxy = model.words("cmd"), model.text("proxy")
    for before, word in pairwise(command):
        if VARIABLE.fullmatch(word) and not before.startswith("-"):
            warn(f"{word} stays one word; if it holds several, write it as ${word[6:-1]}", f"{model.place}.cmd")
    kind, ttl = kind_of(name, command), model.number("ttl", -1)
    if kind == "generic":
        warn(_NO_KNOWN_SERVER, f"{model.place}.cmd")
    ttl = global_ttl if ttl < 0 else ttl
    keys = {
        "kind": kind != "llama" and kind,
        "command": command,
        "stop_command": _stop_command(model, warn),
        "url": not _USUAL_PROXY.fullmatch(proxy) and proxy,
        "health": _health_override(model.text("checkEndpoint").strip(), kind, command),
        "env": _environment(model, warn),
        "aliases": model.texts("aliases"),
        "model": model.text("useModelName"),
        "title": model.text("name"),
        "description": model.text("description"),
        "unlisted": model.flag("unlisted"),
        "capabilities": _capabilities(model.section("capabilities")),
        "metadata": _without_nulls(model.mapping("metadata"), partial(warn, _NULL, f"{model.place}.metadata")),
        "idle": f"{ttl}s" if ttl > 0 else "never",
        "max_requests": max(model.number("concurrencyLimit"), 0),
    }
    return _without_empty(keys | _filters(model.section("filters"), warn))


def peer_units(name: str, peer: Section, warn: Warn) -> Iterator[tuple[str, Keys]]:
    shared = {"kind": "remote", "url": peer.text("proxy"), "api_key": peer.text("apiKey")}
    filters = _filters(peer.section("filters"), warn)
    if not (models := peer.texts("models")):
        warn("left out, since it lists no models", peer.place)
    for model in dict.fromkeys(models):
        peer.macros.budget.spend(repr((shared, filters)))
        yield f"{name}/{model}", _without_empty(shared | {"model": model, "aliases": [model]} | filters)


def _capabilities(declared: Section) -> Keys:
    tools = {"tools": declared.flag("tools")} if "tools" in declared.names() else {}
    return _without_empty({"input": declared.texts("in"), "output": declared.texts("out")}) | tools


def _health_override(path: str, kind: str, command: list[str]) -> str:
    answers_while_loading = kind == "llama" and path == ANY_ANSWER
    loses_its_prefix = _PREFIX_FLAGS & set(command) and find_program(command, f"{kind}-server") is not None
    return "" if path == "/health" or answers_while_loading or loses_its_prefix else path


def _stop_command(model: Section, warn: Warn) -> list[str]:
    words = model.words("cmdStop")
    if any("${PID}" in word for word in words):
        warn("left out, since there is no ${PID}; the supervisor ends the process itself", f"{model.place}.cmdStop")
        return []
    return words


def _environment(model: Section, warn: Warn) -> dict[str, str]:
    entries = [entry.partition("=") for entry in model.texts("env")]
    if not all(equals for _, equals, _ in entries):
        warn("left out an entry that is not NAME=value", f"{model.place}.env")
    return {name: value for name, equals, value in entries if equals}


def _filters(filters: Section, warn: Warn) -> Keys:
    def params(fields: object, strip: list[str]) -> Keys:
        if not isinstance(fields, dict | None):
            raise ValueError(f"{filters.place}.setParamsByID: expected keys with values under each name")
        fields = _without_nulls(fields or {}, partial(warn, _NULL, filters.place))
        for key in (*fields, *strip):
            if key.removesuffix("?") in _CLIENT_ONLY_FIELDS:
                warn(f"left out {key}, which is the client's to choose", filters.place)
        fields = {key: value for key, value in fields.items() if key.removesuffix("?") not in _CLIENT_ONLY_FIELDS}
        for key in (key for key in strip if "." in key):
            warn(f"{key} will not be stripped, since only a top-level field can be", filters.place)
        stripped = [key for key in strip if key not in _CLIENT_ONLY_FIELDS]
        defaults = {key[:-1]: value for key, value in fields.items() if key.endswith("?")}
        forced = {key: value for key, value in fields.items() if not key.endswith("?")}
        return _without_empty({"strip": stripped, "default": _nested(defaults), "set": _nested(forced)})

    strip = f"{filters.text('stripParams')} {filters.text('strip_params')}".replace(",", " ").split()
    return {
        "params": params(filters.mapping("setParams"), strip),
        "alias_params": {alias: params(fields, []) for alias, fields in filters.mapping("setParamsByID").items()},
    }


def _nested(fields: Keys) -> Keys:
    """To llama-swap, a key with dots is a path into the request."""
    nested: Keys = {}
    for path in sorted(fields, key=lambda path: "." in path):
        *outer, name = path.split(".", MAX_DEPTH)
        table = nested
        for key in outer:
            if not isinstance(table.get(key), dict):
                table[key] = {}
            table = table[key]
        table[name] = fields[path]
    return nested


def _without_nulls(value: Any, found: Callable[[], None]) -> Any:
    if not isinstance(value, dict | list):
        return value
    if None in (value.values() if isinstance(value, dict) else value):
        found()
    if isinstance(value, list):
        return [_without_nulls(item, found) for item in value if item is not None]
    return {key: _without_nulls(item, found) for key, item in value.items() if item is not None}


def _without_empty(keys: Keys) -> Keys:
    return {key: value for key, value in keys.items() if value}
