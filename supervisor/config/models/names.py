"""Gives each model a name, and the same one from then on: `names.json` in the state folder."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from supervisor.config.models.model import Model
from supervisor.host.paths import write_atomically

FILE_NAME = "names.json"
MOST_ABSENT = 1000


class _NamesFile(Struct):
    version: Literal[1]
    names: dict[str, str]
    """By each model's place."""


def give_names(models: Iterable[Model], remembered: Mapping[str, str]) -> dict[str, Model]:
    """The name of a model that is gone is free, so a file that is moved can have its name again."""
    by_place = {model.place: model for model in models}
    named = {name: by_place[place] for place, name in remembered.items() if place in by_place}
    have_names = {model.place for model in named.values()}
    wanted = Counter(model.short_name for model in by_place.values())
    for model in (model for place, model in by_place.items() if place not in have_names):
        name = stem = model.short_name if wanted[model.short_name] == 1 else model.long_name
        copy = 1
        while name in named or name == "all":
            name = f"{stem}-{(copy := copy + 1)}"
        named[name] = model
    names = {model.place: name for name, model in named.items()}
    return {names[place]: model for place, model in by_place.items()}


def to_remember(named: Mapping[str, Model], remembered: Mapping[str, str]) -> dict[str, str]:
    """Includes models that are gone, for as long as no other has their name."""
    absent = [(place, name) for place, name in remembered.items() if name not in named]
    return dict(absent[-MOST_ABSENT:]) | {model.place: name for name, model in named.items()}


def read_names(state_dir: Path) -> dict[str, str]:
    """Raises OSError or ValueError."""
    try:
        return msgspec.json.decode((state_dir / FILE_NAME).read_bytes(), type=_NamesFile).names
    except FileNotFoundError:
        return {}
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def write_names(state_dir: Path, names: dict[str, str]) -> None:
    write_atomically(state_dir / FILE_NAME, msgspec.json.encode(_NamesFile(1, names)))
