"""Loads a config in the CLI's own process, with the variables that the service would have."""

import os
import re
from pathlib import Path

import tomli

from supervisor.config.env_file import read_env_file, secrets_file
from supervisor.config.models.units import with_models_dir
from supervisor.config.reader import config_files, load_config
from supervisor.config.shell import detaches
from supervisor.config.tables import ConfigError, UnsetVariableError
from supervisor.core.spec import Config

STAND_IN = "40404"
"""For a secret that cannot be read. It passes as a key, a host, a port, a count and a time."""
_STAND_IN_AT_START_OF = {"url": f"http://{STAND_IN}", "listen": f"127.0.0.1:{STAND_IN}"}


def load_with_secrets(path: Path, *, allow_stand_ins: bool = False) -> tuple[Config, list[str]]:
    """Adds secrets.env to this process's environment. Also returns the variables that were given stand-ins."""
    file = secrets_file(path)
    try:
        os.environ.update(read_env_file(file))
    except OSError as error:
        return _load_without_secrets(path, f"{file} cannot be read ({error.strerror})", allow_stand_ins)
    return with_models_dir(load_config(path)), []


def secrets_beside(path: Path) -> list[tuple[str, str]]:
    """Each value in secrets.env, and its name. A short one could be any other word of a command by chance."""
    return [(value, name) for name, value in _readable_secrets(path).items() if len(value) >= 8]


def notes_on_secrets(path: Path, unchecked: list[str]) -> list[str]:
    file = secrets_file(path)
    if unchecked:
        return [f"{file} cannot be read, so these were not checked: {', '.join(unchecked)}"]
    commented = (name for name, value in _readable_secrets(path).items() if re.search(r"\s#|#\s", value))
    return [f"{file}: systemd takes the # after {name} as part of its value" for name in commented]


def notes_on_commands(path: Path) -> dict[str, list[str]]:
    """What was left out of each unit's command as written. For a config that has loaded."""
    note = "its redirection or & is left out: the supervisor runs it, and keeps its output (`supervisorctl logs`)"
    documents = (tomli.loads(file.read_text(encoding="utf-8-sig")) for file in config_files(path) if file.is_file())
    commands = {name: keys.get("command") for each in documents for name, keys in each.get("units", {}).items()}
    return {name: [note] for name, command in commands.items() if isinstance(command, str) and detaches(command)}


def _readable_secrets(path: Path) -> dict[str, str]:
    try:
        return read_env_file(secrets_file(path))
    except OSError:
        return {}


def _load_without_secrets(path: Path, why: str, allow_stand_ins: bool) -> tuple[Config, list[str]]:
    unchecked: list[str] = []
    while True:
        try:
            return with_models_dir(load_config(path)), unchecked
        except ConfigError as error:
            if not isinstance(unset := error.__cause__, UnsetVariableError) or not unset.name.isidentifier():
                doubt = f" ({why}, so {STAND_IN} stood in for {', '.join(unchecked)})" if unchecked else ""
                raise ConfigError(f"{error}{doubt}") from None
            if not allow_stand_ins or unset.name in unchecked:
                raise ConfigError(f"{unset.place}: {unset}, and {why}; export it, or use sudo") from None
            key = unset.place.split()[-1] if unset.starts_value else ""
            os.environ[unset.name] = _STAND_IN_AT_START_OF.get(key, STAND_IN)
            unchecked.append(unset.name)
