"""The config that `supervisorctl init` and `supervisorctl import` build up and print."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli

from supervisor.config.tables import VARIABLE, ConfigError, printable
from supervisor.config.units import build_unit
from supervisor.config.writer import table_as_toml
from supervisor.core.spec import UnitSpec
from supervisor.engines.registry import engine_for

Keys = dict[str, Any]
MOST_PLACES = 3


@dataclass
class GeneratedConfig:
    server: Keys = field(default_factory=dict)
    units: dict[str, Keys] = field(default_factory=dict)
    commented_out: dict[str, Keys] = field(default_factory=dict)
    _places: dict[tuple[str, str], dict[str, None]] = field(default_factory=dict)
    """Where each warning applies, by its key and message."""

    def warn(self, message: str, place: str = "") -> None:
        """`place` is a dotted path. The same message about the same key of several models becomes one warning."""
        self._places.setdefault((place.rpartition(".")[2], message), {})[place] = None

    @property
    def warnings(self) -> list[str]:
        return [
            printable(": ".join(filter(None, (_first_few(list(places)), message))))
            for (_, message), places in self._places.items()
        ]

    def resolve_aliases(self) -> dict[str, Keys]:
        """Maps every name and alias to its unit's keys. If two units have the same alias, the first keeps it."""
        unit_of = {name: name for name in self.units}
        for name, keys in self.units.items():
            claimed = (*keys.get("aliases", ()), *keys.get("alias_params", ()))
            for alias in claimed:
                if unit_of.setdefault(alias, name) != name:
                    self.warn(f"{name}: left out the alias {alias}, which already names {unit_of[alias]}")
            if aliases := [alias for alias in keys.pop("aliases", ()) if unit_of[alias] == name]:
                keys["aliases"] = aliases
            params = {alias: item for alias, item in keys.pop("alias_params", {}).items() if unit_of[alias] == name}
            if params:
                keys["alias_params"] = params
        return {alias: self.units[name] for alias, name in unit_of.items()}

    def comment_out_invalid_units(self) -> None:
        """Leaves only the units that pass `supervisorctl check`. Raises ValueError if none does."""
        problems = []
        for name, keys in list(self.units.items()):
            try:
                if engine_for(_read_back(name, keys)).takes_our_address:
                    keys.pop("url", None)
            except ConfigError as error:
                self.commented_out[name] = self.units.pop(name)
                problems.append(str(error))
                self.warn(f"{error}; the unit is commented out")
        if not self.units:
            raise ValueError("; ".join(["it gives no unit that could run", *problems[:5]]))

    def as_toml(self) -> str:
        blocks = [_comment(f"Warning: {warning}" for warning in self.warnings)]
        blocks += [table_as_toml(["server"], self.server)] if self.server else []
        blocks += [table_as_toml(["units", name], keys) for name, keys in self.units.items()]
        blocks += [_comment(table_as_toml(["units", n], keys).splitlines()) for n, keys in self.commented_out.items()]
        return "\n".join(filter(None, blocks))


def _read_back(name: str, keys: Keys) -> UnitSpec:
    """Parses the unit as the daemon would. `${env.X}` gets a dummy value, as X may be set only for the daemon."""
    dummies = {"url": "http://host", "health": "/"}
    keys = keys | {key: value for key, value in dummies.items() if VARIABLE.search(keys.get(key, ""))}
    table = tomli.loads(VARIABLE.sub("value", table_as_toml(["unit"], keys)))["unit"]
    return build_unit(name, table, {}, name, Path())


def _first_few(places: list[str]) -> str:
    more = len(places) - MOST_PLACES
    return ", ".join(places[:MOST_PLACES]) + (f" and {more} more" if more > 0 else "")


def _comment(lines: Iterable[str]) -> str:
    return "".join(f"# {printable(line)}\n" for line in lines)
