"""From a unit's table to its spec."""

import math
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from supervisor.config.shell import Script, read_script, read_words
from supervisor.config.shell_expansion import expand_home
from supervisor.config.tables import as_text, convert, errors_in, expect_table, keys_of, reject_unknown
from supervisor.core.spec import ANY_ANSWER, PORT, CapabilitiesSpec, Params, UnitSpec
from supervisor.engines.registry import ENGINES, engine_for

_HOST = r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[\da-fA-F:.]+\]"
_URL = re.compile(rf"https?://(?:{_HOST})(?::\d+)?(?:/[\w./~%:+-]*)?", re.ASCII)


def read_unit_keys(table: object, defaults: dict[str, Any], place: str, folder: Path) -> dict[str, Any]:
    """The keys that a table itself sets, typed. A relative path starts at `folder`."""
    hints = keys_of(UnitSpec)
    with errors_in(place):
        given = expect_table(table)
        for key, value in given.items():
            if key not in hints and isinstance(value, dict) and "command" in value:
                raise ValueError('a name with a dot in it needs quotes, like [units."qwen3.5"]')
        reject_unknown(given, hints)
    fields: dict[str, Any] = {}
    script = Script()

    def here() -> Path:
        return folder / expand_home((defaults | fields).get("cwd", "."))

    for key in sorted(given, key=lambda key: key not in ("env", "cwd")):
        with errors_in(f"{place} {key}"):
            value = given[key]
            environ = os.environ | {"PWD": str(here())} | defaults.get("env", {}) | fields.get("env", {})
            if key == "command":
                script = read_script(value, environ) if isinstance(value, str) else Script(words_of(value, environ))
                value = script.argv
            _check_value(key, value)
            fields[key] = convert(_normalise(key, value, environ), hints[key])
    with errors_in(f"{place} command"):
        fields["env"] = fields.get("env", {}) | convert(script.env, hints["env"])
        if "cwd" in fields or script.cwd:
            fields["cwd"] = str(here() / convert(str(script.cwd or "."), str))
    return fields


def build_unit(name: str, table: object, defaults: dict[str, Any], place: str, folder: Path) -> UnitSpec:
    fields = read_unit_keys(table, defaults, place, folder)
    kind = fields.get("kind") or defaults.get("kind", "llama")
    keys = ENGINES[kind].config_keys(fields, {"cwd": str(folder)} | defaults)
    aliases = dict.fromkeys((*keys.get("aliases", ()), *keys.get("alias_params", ())))
    keys |= {"kind": kind, "aliases": tuple(alias for alias in aliases if alias != name)}
    spec = UnitSpec(name, **keys | {"env": defaults.get("env", {}) | fields["env"]})
    with errors_in(place):
        if not name.strip() or not name.isprintable() or name == "all":
            raise ValueError('a unit needs a printable name, other than "all"')
        _check_command_and_url(spec)
        for key in ("idle", "stall", "start_timeout", "deadline"):
            if getattr(spec, key) == 0:
                raise ValueError(f'{key} = 0 is ambiguous; write "never", or a time such as "1s"')
        if spec.health not in (None, ANY_ANSWER) and not str(spec.health).startswith("/"):
            raise ValueError('health must be a path, such as "/health"')
        names = ["full", *(fallback.name for fallback in spec.fallbacks or ())]
        if len(set(names)) < len(names):
            raise ValueError('each of the fallbacks needs a name of its own, other than "full"')
    with errors_in(f"{place} command"):
        engine_for(spec)
    return spec


def _check_command_and_url(spec: UnitSpec) -> None:
    is_remote = ENGINES[spec.kind].is_remote
    if is_remote and (spec.command or not spec.url):
        raise ValueError('a remote unit needs the key "url", and has no "command"')
    if not is_remote and not (spec.command and spec.command[0]):
        hint = '; for another machine, add kind = "remote"' if spec.url else ""
        raise ValueError(f'the key "command" is missing or empty{hint}')
    url = spec.url.replace(PORT, "1") if spec.url and spec.command else spec.url
    if url and not (_URL.fullmatch(url) and urlsplit(url).port != 0):
        raise ValueError('url must look like "http://host:8080", with any key in api_key instead')
    if spec.api_key and not (spec.api_key.isascii() and spec.api_key.isprintable()):
        raise ValueError("api_key cannot be sent: it has a line break, or a character beyond ASCII")


def _normalise(key: str, value: Any, environ: dict[str, str]) -> Any:
    if key == "stop_command":
        return words_of(value, environ)
    if key == "env":
        if not all(name and name.isprintable() and "=" not in name for name in expect_table(value)):
            raise ValueError('write each variable as NAME = "value"')
        return {name: expand_home(_text(item)) for name, item in value.items()}
    if key == "fallbacks" and isinstance(value, list):
        for fallback in value:
            reject_unknown(expect_table(fallback), ("name", "args"))
        return [fallback | {"args": words_of(fallback.get("args", []), environ)} for fallback in value]
    return value


def _check_value(key: str, value: Any) -> None:
    """For what the key's type does not say."""
    if key == "kind":
        reject_unknown([_text(value)], list(ENGINES), "kind")
    if key in ("params", "alias_params"):
        for params in [value] if key == "params" else expect_table(value).values():
            _check_params(expect_table(params))
    if key == "capabilities":
        reject_unknown(expect_table(value), keys_of(CapabilitiesSpec))
    if key == "metadata":
        _check_that_json_carries(expect_table(value))


def _check_params(params: dict[str, Any]) -> None:
    reject_unknown(params, keys_of(Params))
    if any(isinstance(fields, dict | list) and "stream" in fields for fields in params.values()):
        raise ValueError('"stream" is the client\'s to choose, since it has to read the reply')


def _check_that_json_carries(value: object, key: str = "") -> None:
    if isinstance(value, dict):
        for inner, item in value.items():
            _check_that_json_carries(item, inner)
    elif isinstance(value, list):
        for item in value:
            _check_that_json_carries(item, key)
    elif not (isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))):
        raise ValueError(f'JSON has no dates, times, inf or nan; put the value of "{key}" in quotes')


def words_of(value: object, environ: dict[str, str]) -> list[str]:
    if isinstance(value, str):
        return read_words(value, environ)
    if not isinstance(value, list):
        raise ValueError("expected text in quotes, or a [list] of words")
    return [expand_home(_text(word)) for word in value]


def _text(value: object) -> str:
    if isinstance(value, dict | list):
        raise ValueError("expected text or a number, not a list or a table")
    return as_text(value)
