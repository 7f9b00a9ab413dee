"""For the verbs that read a config themselves, in place of asking a daemon."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from supervisor.cli.exits import NOT_FOUND, fail
from supervisor.cli.show import print_json, printable
from supervisor.config.reader import load_config
from supervisor.config.tables import ConfigError
from supervisor.core.spec import Config, UnitSpec


@contextmanager
def exit_on_config_error(status: int, *, as_json: bool = False) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        if as_json:
            print_json({"ok": False, "error": str(error)})
        fail(printable(str(error)), status)


def load_or_fail(path: Path, status: int, *, as_json: bool = False) -> Config:
    with exit_on_config_error(status, as_json=as_json):
        return load_config(path)


def spec_named(config: Config, name: str) -> UnitSpec:
    if not (named := [spec for spec in config.units.values() if name in (spec.name, *spec.aliases)]):
        fail(f"there is no unit {name!r}; the units are: {', '.join(config.units)}", NOT_FOUND)
    return named[0]
