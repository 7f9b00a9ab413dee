"""Adds the models that were found to a config, as units."""

import os
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from supervisor.config.models.folder import ModelFolder
from supervisor.config.models.model import Model
from supervisor.config.models.names import give_names, read_names
from supervisor.config.pools import with_present_members
from supervisor.config.reader import check_tools
from supervisor.config.tables import ConfigError, errors_in, printable
from supervisor.config.units import build_unit
from supervisor.core.spec import Config, UnitSpec
from supervisor.engines.command import ServerCommand
from supervisor.engines.llama.engine import LlamaEngine
from supervisor.engines.registry import engine_for
from supervisor.host.paths import default_state_dir

MOST_FOUND_UNITS = 500
_NOT_INHERITED = ("kind", "aliases", "alias_params", "listen")
"""The file decides the kind, and no two units can share a name or an address."""


def with_models_dir(config: Config) -> Config:
    """For a program other than the daemon. It gives the daemon's names, if this user may read its state. Blocks."""
    if not config.server.models_dir:
        return config
    remembered = {}
    with suppress(OSError, ValueError):
        remembered = read_names(Path(config.server.state_dir or default_state_dir()))
    listings = [ModelFolder(Path(folder)).look() for folder in config.server.models_dir]
    named = give_names((model for listing in listings for model in listing.models), remembered)
    used = {file for spec in config.units.values() for file in files_used_by(spec)}
    return with_found_units(config, named, used, (note for listing in listings for note in listing.notes))


def files_used_by(spec: UnitSpec) -> set[Path]:
    """Their real paths. That of a script's model is known if the command names it. Blocks."""
    engine = engine_for(spec)
    named = (engine.command.resolve(word) for word in spec.command if word.endswith((".gguf", ".bin")))
    downloaded = engine.downloads.main_model() if isinstance(engine, LlamaEngine) else None
    return {Path(os.path.realpath(file)) for file in (*engine.model_files(), *named, downloaded) if file}


def with_found_units(config: Config, named: Mapping[str, Model], used: Container[Path], notes: Iterable[str]) -> Config:
    """`used` has the files of the config's own units. Blocks."""
    taken = {*config.pools, *(name for spec in config.units.values() for name in (spec.name, *spec.aliases))}
    found: dict[str, UnitSpec] = {}
    notes = list(notes)
    for name, model in named.items():
        if model.file.real_path in used:
            continue
        if len(found) == MOST_FOUND_UNITS:
            notes.append(f"left out all but the first {MOST_FOUND_UNITS} models; name folders with fewer")
            break
        try:
            found[name] = _unit_for(name, model, config, taken)
        except ConfigError as error:
            notes.append(str(error))
    notes += _missing_programs(found.values())
    return with_present_members(replace(config, units=config.units | found, notes=tuple(map(printable, notes))))


def _unit_for(name: str, model: Model, config: Config, taken: Container[str]) -> UnitSpec:
    place = f"left out {model.file.path}"
    if name in taken:
        raise ConfigError(f'{place}: the config gives its name, "{name}", to something else')
    defaults = {key: value for key, value in config.defaults.items() if key not in _NOT_INHERITED}
    spec = build_unit(name, model.unit_keys(), defaults, place, Path(defaults["cwd"]))
    with errors_in(place):
        check_tools(spec, config.server, [config.server.listen])
    return spec


def _missing_programs(specs: Iterable[UnitSpec]) -> Iterator[str]:
    for program, spec in {spec.command[0]: spec for spec in specs}.items():
        if not ServerCommand(spec, program).locate(program):
            cure = "add its folder to PATH, or set env.PATH in [defaults]"
            yield f"{program} is not on PATH, so the models that were found for it cannot start; {cure}"
