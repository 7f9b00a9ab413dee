"""One mapping of llama-swap's YAML. Reading a key removes it, so that unread keys can be reported."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from supervisor.config.swap.document import ExpansionBudget
from supervisor.config.tables import as_text

LONGEST_COMMAND = 64 << 10
_REFERENCE = re.compile(r"\$\{([\w-]+)\}")
_RUNTIME_MACROS = ("PORT", "PID")
_COMMENT_LINE = re.compile(r"^[ \t]*#.*\n?", re.MULTILINE)
_CONTINUATION = re.compile(r"\\[ \t]*$", re.MULTILINE)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Macros:
    values: dict[str, Any]
    budget: ExpansionBudget

    def expand(self, value: Any, within: tuple[str, ...] = ()) -> Any:
        """A value that is nothing but a macro keeps that macro's type. `${env.X}` is left as it is."""
        self.budget.spend(value)
        if isinstance(value, dict):
            return {as_text(self.expand(key, within)): self.expand(item, within) for key, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item, within) for item in value]
        if not isinstance(value, str):
            return value
        if whole := _REFERENCE.fullmatch(value):
            return self._value(whole[1], within)
        return _REFERENCE.sub(lambda found: as_text(self._value(found[1], within)), value)

    def _value(self, name: str, within: tuple[str, ...]) -> Any:
        if name in _RUNTIME_MACROS:
            return f"${{{name}}}"
        if name in within:
            raise ValueError(f"its macros form a cycle: {' -> '.join((*within, name))}")
        if name not in self.values:
            raise ValueError(f"there is no macro {name}; a variable of the environment is written ${{env.{name}}}")
        if isinstance(value := self.values[name], dict | list):
            raise ValueError(f"the macro {name} has to be text, a number, true or false")
        if isinstance(value, str) and "\n" in value:
            self.budget.spend(value)
            value = _COMMENT_LINE.sub("", value)
        return self.expand(value, (*within, name))


class Section:
    def __init__(self, entries: object, place: str, macros: Macros) -> None:
        if not isinstance(entries, dict | None):
            raise ValueError(f"{place}: expected keys with values")
        self.place, self.macros = place, macros
        self._entries: dict[str, Any] = dict(entries or {})
        self._parts: list[Section] = []

    def __contains__(self, key: str) -> bool:
        return bool(self._entries.get(key))

    def names(self) -> list[str]:
        return list(self._entries)

    def section(self, key: str) -> "Section":
        self._parts.append(Section(self._entries.pop(key, None), self._place_of(key), self.macros))
        return self._parts[-1]

    def sections(self, key: str) -> dict[str, "Section"]:
        outer = self.section(key)
        return {name: outer.section(name) for name in outer.names()}

    def define_macros(self, **built_in: str) -> None:
        own = Section(self._entries.pop("macros", None), self._place_of("macros"), self.macros)
        self.macros = Macros(self.macros.values | own._entries | built_in, self.macros.budget)

    def mapping(self, key: str) -> dict[str, Any]:
        return dict(self._take(key, dict, "keys with values") or {})

    def text(self, key: str) -> str:
        return as_text(self._take(key, str | int | float, "text"))

    def texts(self, key: str) -> list[str]:
        items = self._take(key, list, "a list") or []
        if any(isinstance(item, dict | list) for item in items):
            raise ValueError(f"{self._place_of(key)}: expected a list of texts; put one with a colon in quotes")
        return [text for item in items if (text := as_text(item))]

    def number(self, key: str, default: int = 0) -> int:
        if (text := self.text(key)) and not re.fullmatch(r"-?[0-9]{1,12}", text):
            raise ValueError(f"{self._place_of(key)}: expected a whole number")
        return int(text or default)

    def flag(self, key: str, *, default: bool = False) -> bool:
        if (text := self.text(key).lower()) and text not in _BOOLEANS:
            raise ValueError(f"{self._place_of(key)}: expected true or false")
        return _BOOLEANS.get(text, default)

    def words(self, key: str) -> list[str]:
        if isinstance(source := self._entries.get(key), str):
            self._entries[key] = _COMMENT_LINE.sub("", source)
        if len(text := self.text(key)) > LONGEST_COMMAND:
            raise ValueError(f"{self._place_of(key)}: it is longer than {LONGEST_COMMAND >> 10} KiB")
        try:
            return shlex.split(_CONTINUATION.sub(" ", text.replace("\N{NO-BREAK SPACE}", " ")))
        except ValueError:
            raise ValueError(f"{self._place_of(key)}: a quote is never closed") from None

    def unread_keys(self) -> Iterator[tuple[str, str]]:
        """Yields each key's dotted path and its name."""
        yield from ((self._place_of(key), key) for key in self._entries)
        for part in self._parts:
            yield from part.unread_keys()

    def _take(self, key: str, expected: Any, in_words: str) -> Any:
        try:
            value = self.macros.expand(self._entries.pop(key, None))
            if value is not None and not isinstance(value, expected):
                raise ValueError(f"expected {in_words}")
        except ValueError as error:
            raise ValueError(f"{self._place_of(key)}: {error}") from None
        except RecursionError:
            raise ValueError(f"{self._place_of(key)}: it is nested too deeply, or its macros are") from None
        return value

    def _place_of(self, key: str) -> str:
        return f"{self.place}.{key}" if self.place else key
