"""Writes units as readable TOML."""

import math
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import msgspec
import tomli_w

from supervisor.config.secrets import secrets_of, with_references
from supervisor.config.tables import keys_of, map_strings
from supervisor.core.quantities import MIB, Duration, Size
from supervisor.core.spec import UnitSpec
from supervisor.engines.command import ASSIGNMENT

LINE_WIDTH = 100
_NEEDS_NO_QUOTES = re.compile(r"(?:[\w@%+=:,./-]|\$\{(?:PORT|PROFILE_ARGS|env\.\w+)\})+", re.ASCII)


def unit_as_toml(spec: UnitSpec, more_secrets: Iterable[tuple[str, str]] = ()) -> str:
    """A secret becomes a reference to the environment, because this text gets pasted into forums."""
    hints, plain = keys_of(UnitSpec), UnitSpec(spec.name)
    changed = {key: getattr(spec, key) for key in hints if getattr(spec, key) != getattr(plain, key)}
    secrets = dict(more_secrets) | dict(secrets_of(spec))
    keys = {key: _as_written(value, hints[key]) for key, value in changed.items()}
    text = table_as_toml(("units", spec.name), map_strings(partial(with_references, secrets), keys))
    unset = sorted({name for name in secrets.values() if name not in os.environ and f"${{env.{name}}}" in text})
    return text + (f"# Secrets are left out: set {', '.join(unset)} in the environment.\n" if unset else "")


def table_as_toml(path: Sequence[str], keys: dict[str, Any]) -> str:
    """Writes each key inline, so that the table can be pasted whole. `command` must be a list of words."""
    lines = [f"[{'.'.join(map(_key, path))}]"]
    lines += [f"{_key(key)} = {_command(value) if key == 'command' else _inline(value)}" for key, value in keys.items()]
    return "\n".join(lines) + "\n"


def _as_written(value: object, hint: object) -> Any:
    if isinstance(value, float) and hint in (Duration, Duration | None):
        return "never" if value == math.inf else f"{value:.15g}s"
    if isinstance(value, int) and hint in (Size, Size | None):
        return f"{value // MIB}MiB"
    return msgspec.to_builtins(value)


def _command(words: Sequence[str]) -> str:
    lines = [""]
    for word in words:
        quoted = _quoted(word)
        if word.startswith("-") and len(lines[-1]) + len(quoted) > LINE_WIDTH - 20:
            lines.append(" ")
        lines[-1] += f" {quoted}" if lines[-1] else quoted
    script = " \\\n".join(lines)
    if "'''" in script or not all(word.isprintable() for word in words):
        return _inline(list(words))
    return f"'''\n{script}\n'''"


def _quoted(word: str) -> str:
    """In NAME=value the name stays outside the quotes, or the word would no longer set a variable."""
    name = found[0] if (found := ASSIGNMENT.match(word)) else ""
    return word if _NEEDS_NO_QUOTES.fullmatch(word) else name + shlex.quote(word.removeprefix(name))


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        entries = (f"{_key(key)} = {_inline(item)}" for key, item in value.items() if item is not None)
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list | tuple):
        items = list(map(_inline, value))
        if sum(map(len, items)) < LINE_WIDTH:
            return f"[{', '.join(items)}]"
        return "[\n" + "".join(f"  {item},\n" for item in items) + "]"
    return tomli_w.dumps({"_": value}).removeprefix("_ = ").rstrip("\n")


def _key(name: str) -> str:
    return tomli_w.dumps({name: 0}).removesuffix(" = 0\n")
