"""Converts a llama-swap model or peer to the keys of units."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from supervisor.config.generated import Keys
from supervisor.config.swap.document import MAX_DEPTH
from supervisor.config.swap.section import Section
from supervisor.config.tables import VARIABLE
from supervisor.core.spec import ANY_ANSWER
from supervisor.engines.command import find_program

Warn = Callable[[str], None]

_USUAL_PROXY = re.compile(r"http://(?:localhost|127\.0\.0\.1):\$\{PORT\}/?")
_KIND_PATTERNS: dict[str, re.Pattern[str]] = {
    "llama": re.compile(r"llama[-_]server[^/]*$|llama\.cpp:(?!/)"),
    "whisper": re.compile(r"whisper[-_]server[^/]*$|whisper\.cpp:(?!/)"),
    "comfyui": re.compile(r"comfy[^/]*(?:/main\.py)?$", re.IGNORECASE),
}
_CLIENT_ONLY_FIELDS = ("model", "stream")
_PREFIX_FLAGS = {"--api-prefix", "--request-path"}


def model_keys(name: str, model: Section, global_ttl: int, warn: Warn) -> Keys:
    model.define_macros(MODEL_ID=name)
    command, proxy = model.words("cmd"), model.text("proxy")
    for before, word in pairwise(command):
        if VARIABLE.fullmatch(word) and not before.startswith("-"):
            warn(f"{model.place}.cmd: {word} stays one word; if it holds several, write it as ${word[6:-1]}")
    kind, ttl = _kind(name, command), model.number("ttl", -1)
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
        "idle": f"{ttl}s" if ttl > 0 else "never",
        "max_requests": max(model.number("concurrencyLimit"), 0),
    }
    return _without_empty(keys | _filters(model.section("filters"), warn))


def peer_units(name: str, peer: Section, warn: Warn) -> Iterator[tuple[str, Keys]]:
    shared = {"kind": "remote", "url": peer.text("proxy"), "api_key": peer.text("apiKey")}
    filters = _filters(peer.section("filters"), warn)
    if not (models := peer.texts("models")):
        warn(f"{peer.place}: left out, since it lists no models")
    for model in dict.fromkeys(models):
        peer.macros.budget.spend(repr((shared, filters)))
        yield f"{name}/{model}", _without_empty(shared | {"model": model, "aliases": [model]} | filters)


def _kind(name: str, command: list[str]) -> str:
    is_comfy = name == "comfyui_auto" or ("comfy" in name.lower() and any(w.endswith("main.py") for w in command))
    if command and find_program(command, "llama-server") is not None and not is_comfy:
        return "llama"
    signs = (kind for word in command for kind, sign in _KIND_PATTERNS.items() if sign.search(word[-255:]))
    return "comfyui" if is_comfy else next(signs, "generic")


def _health_override(path: str, kind: str, command: list[str]) -> str:
    answers_while_loading = kind == "llama" and path == ANY_ANSWER
    loses_its_prefix = _PREFIX_FLAGS & set(command) and find_program(command, f"{kind}-server") is not None
    return "" if path == "/health" or answers_while_loading or loses_its_prefix else path


def _stop_command(model: Section, warn: Warn) -> list[str]:
    words = model.words("cmdStop")
    if any("${PID}" in word for word in words):
        warn(f"{model.place}.cmdStop: left out, since there is no ${{PID}}; the supervisor ends the process itself")
        return []
    return words


def _environment(model: Section, warn: Warn) -> dict[str, str]:
    entries = [entry.partition("=") for entry in model.texts("env")]
    if not all(equals for _, equals, _ in entries):
        warn(f"{model.place}.env: left out an entry that is not NAME=value")
    return {name: value for name, equals, value in entries if equals}


def _filters(filters: Section, warn: Warn) -> Keys:
    def params(fields: object, strip: list[str]) -> Keys:
        if not isinstance(fields, dict | None):
            raise ValueError(f"{filters.place}.setParamsByID: expected keys with values under each name")
        fields = _without_nulls(fields or {}, lambda: warn(f"{filters.place}: left out a null, which TOML lacks"))
        for key in (*fields, *strip):
            if key.removesuffix("?") in _CLIENT_ONLY_FIELDS:
                warn(f"{filters.place}: left out {key}, which is the client's to choose")
        fields = {key: value for key, value in fields.items() if key.removesuffix("?") not in _CLIENT_ONLY_FIELDS}
        for key in (key for key in strip if "." in key):
            warn(f"{filters.place}: {key} will not be stripped, since only a top-level field can be")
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
