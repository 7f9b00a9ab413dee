"""From one TOML table to the typed fields of a spec, with errors that name the key and the problem."""

import difflib
import functools
import os
import re
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from supervisor.core.quantities import Duration, Size, parse_duration, parse_size

VARIABLE = re.compile(r"\$\{env\.\w+\}")
_ENV_REFERENCE = re.compile(r"\$\{env\.([^}]*)\}")
_SYNONYMS = {
    "cmd": "command", "ttl": "idle", "models": "units", "port": "listen", "host": "listen",
    "in": "input", "out": "output", "includeAliasesInList": "list_aliases",
}  # fmt: skip
_TOML_WORDS = {"str": "text in quotes", "int": "a whole number", "bool": "true or false", "object": "a table"}


class ConfigError(Exception):
    pass


class UnsetVariableError(ValueError):
    """The `__cause__` of a ConfigError that a variable would mend."""

    place = ""

    def __init__(self, message: str, name: str, *, starts_value: bool = False) -> None:
        super().__init__(message)
        self.name, self.starts_value = name, starts_value


@contextmanager
def errors_in(place: str) -> Iterator[None]:
    """Turns a ValueError or OSError into a ConfigError that starts with `place`, such as a file and a key."""
    try:
        yield
    except UnsetVariableError as unset:
        unset.place = place
        raise ConfigError(f"{place}: {unset}") from unset
    except (ValueError, OSError) as error:
        raise ConfigError(f"{place}: {getattr(error, 'strerror', None) or error}") from None


def reject_unknown(keys: Iterable[str], valid: Iterable[str], what: str = "key") -> None:
    names = list(valid)
    for key in keys:
        if key not in names:
            familiar = [_SYNONYMS[key]] if _SYNONYMS.get(key) in names else []
            nearest = familiar or difflib.get_close_matches(key.lower(), names, n=1, cutoff=0)
            raise ValueError(f'unknown {what} "{key}"; the nearest valid one is "{nearest[0]}"')


def expect_table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("this must be a table, with its keys on the lines after a [header]")
    return value


def as_text(value: object) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


@functools.cache
def keys_of(spec: type) -> dict[str, Any]:
    return {key: hint for key, hint in typing.get_type_hints(spec, include_extras=True).items() if key != "name"}


def convert(value: object, hint: Any) -> Any:
    value = map_strings(_with_environment, value)
    if hint in (Duration, Duration | None):
        return parse_duration(value)
    if hint in (Size, Size | None):
        return parse_size(value)
    if hint == tuple[Size, ...] and isinstance(value, list):
        return tuple(map(parse_size, value))
    if typing.get_origin(hint) is typing.Literal:
        reject_unknown([str(value)], typing.get_args(hint), "value")
    try:
        return msgspec.convert(value, hint, strict=False)
    except msgspec.ValidationError as error:
        expected, _, rest = str(error).replace(" | null", "").replace("`array`", "a [list]").partition(", got")
        expected = re.sub(r"`(\w+)`", lambda word: _TOML_WORDS.get(word[1], word[1]), expected)
        raise ValueError(expected[0].lower() + expected[1:] + "".join(rest.partition(" - at")[1:])) from None


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Applies `change` to every string in nested lists and tables, but not to their keys."""
    if isinstance(value, list | tuple):
        return [map_strings(change, item) for item in value]
    if isinstance(value, dict):
        return {key: map_strings(change, item) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value


def _with_environment(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a NUL character")
    return _ENV_REFERENCE.sub(_from_environment, text)


def _from_environment(reference: re.Match[str]) -> str:
    if (name := reference[1]) not in os.environ:
        raise UnsetVariableError(
            f"the environment variable {name} is not set", name, starts_value=not reference.start()
        )
    return os.environ[name]


def printable(text: str) -> str:
    """For a message or a comment that quotes a name, which may hold a line break or a terminal's control codes."""
    return "".join(character if character.isprintable() else "?" for character in text)
