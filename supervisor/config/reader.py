"""Loads a TOML file, or a folder of them."""

import ipaddress
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import tomli
from msgspec.structs import replace

from supervisor.config.env_file import secrets_file
from supervisor.config.notify import read_notify
from supervisor.config.pools import build_pool, check_default_model
from supervisor.config.secrets import problem_with_keys
from supervisor.config.shell_expansion import expand_home
from supervisor.config.tables import (
    ConfigError,
    UnsetVariableError,
    convert,
    errors_in,
    expect_table,
    keys_of,
    reject_unknown,
)
from supervisor.config.units import build_unit, read_unit_keys
from supervisor.core.spec import Config, GpuSpec, NotifySpec, ServerSpec, UnitSpec
from supervisor.engines.llama.engine import LlamaEngine

LARGEST_FILE = 4 << 20
_SETTINGS: dict[str, type] = {"server": ServerSpec, "gpu": GpuSpec}
_NAMED_TABLES = ("units", "pools")
_PATH_KEYS = ("socket", "state_dir", "cache_dir", "tls_cert", "tls_key")
_PASTED_BY_MISTAKE = {
    "\N{NO-BREAK SPACE}": "; that is a no-break space, as web pages have; type a plain one",
    "`": "; leave out the ``` lines of a pasted example",
}


def config_files(path: Path) -> list[Path]:
    return sorted(file for file in path.glob("*.toml") if not file.name.startswith(".")) if path.is_dir() else [path]


def load_config(path: Path, listen: str | None = None) -> Config:
    """Without the units of `models_dir`. Raises ConfigError, which names the file, the table and the key."""
    try:
        return _load(path, listen)
    except ConfigError as error:
        if not isinstance(unset := error.__cause__, UnsetVariableError):
            raise
        where = f"export it, or give {secrets_file(path)} a line that starts with {unset.name}="
        raise ConfigError(f"{error}; {where} (systemd reads that file when the service starts)") from unset


def _load(path: Path, listen: str | None) -> Config:
    tables: dict[str, dict[str, Any]] = {"server": {}, "gpu": {}, "defaults": {}, "units": {}, "pools": {}}
    origins: dict[tuple[str, str], Path] = {}
    notify: list[NotifySpec] = []
    for file in config_files(path):
        with errors_in(str(file)):
            document = _parse(file)
            _check_headers(document, (*tables, "notify"))
        notify += read_notify(document.get("notify", []), file)
        for header, entries in _read_tables(document, file).items():
            for key, value in entries.items():
                if key in tables[header] and (header in _NAMED_TABLES or tables[header][key] != value):
                    raise ConfigError(f'{file}: [{header}] "{key}" is also set in {origins[header, key]}')
                tables[header][key], origins[header, key] = value, file
    server = ServerSpec(**tables["server"])
    more_may_come = bool(server.models_dir)
    if not (tables["units"] or more_may_come):
        cure = "add a table such as [units.chat], with a command, or set models_dir in [server]"
        raise ConfigError(f"{path}: there is no unit; {cure}")
    units, places = {}, {}
    for name, table in tables["units"].items():
        file = origins["units", name]
        places[name] = _place(file, "units", name)
        units[name] = build_unit(name, table, tables["defaults"], places[name], file.absolute().parent)
    _check_aliases(units, places)
    pools = {
        name: build_pool(name, table, units, _place(origins["pools", name], "pools", name), more_may_come=more_may_come)
        for name, table in tables["pools"].items()
    }
    if server.default_model:
        with errors_in(f"{origins['server', 'default_model']}: [server] default_model"):
            check_default_model(server.default_model, units, pools, more_may_come=more_may_come)
    if "max_buffered" not in tables["server"]:
        server = replace(server, max_buffered=max(server.max_buffered, server.max_body))
    if listen:
        server = replace(server, listen=listen)
        with errors_in("--listen"):
            _check_address(listen, server)
    check_server(server, lambda key: f"{origins.get(('server', key), path)}: [server] {key}")
    for name, unit in units.items():
        if unit.listen is not None:
            with errors_in(f"{places[name]} listen"):
                _check_address(unit.listen, server)
        with errors_in(places[name]):
            check_tools(unit, server, filter(None, (server.listen, unit.listen)))
    defaults = {"cwd": str(origins.get(("server", "models_dir"), path).absolute().parent)} | tables["defaults"]
    return Config(units, server, GpuSpec(**tables["gpu"]), tuple(notify), pools, defaults)


def _check_headers(document: dict[str, Any], valid: Iterable[str]) -> None:
    if misplaced := next((key for key in document if key in keys_of(ServerSpec)), None):
        raise ValueError(f'"{misplaced}" belongs under a line [server]')
    reject_unknown(document, valid, "table")


def check_tools(unit: UnitSpec, server: ServerSpec, addresses: Iterable[str], key: str = "[server] api_keys") -> None:
    """Raises ValueError if tools are exposed with no key. llama-server's own check sees only its private socket."""
    exposed = next((address for address in addresses if not is_loopback(split_address(address)[0])), None)
    names_llama = re.search("llama[-_ ]serve", " ".join(unit.command))
    runs_llama = unit.kind == "llama" or (unit.kind == "generic" and names_llama)
    if exposed and not server.has_keys and runs_llama and LlamaEngine(unit).offers_unguarded_tools():
        raise ValueError(
            f"its tools (--agent, --tools or MCP) can run commands, and {exposed} can be reached from other machines "
            f"with no key; set {key}, listen on 127.0.0.1, or add --allow-unauthenticated-tools on a trusted network"
        )


def check_server(server: ServerSpec, place_of: Callable[[str], str]) -> None:
    with errors_in(place_of("listen")):
        _check_address(server.listen, server)
    if bool(server.tls_cert) != bool(server.tls_key):
        given = "tls_cert" if server.tls_cert else "tls_key"
        raise ConfigError(f"{place_of(given)}: TLS needs a certificate and a key")
    for key in ("max_body", "max_buffered"):
        if not getattr(server, key):
            raise ConfigError(f'{place_of(key)}: 0 would refuse every request; write a size such as "64MiB"')
    if not server.keep_alive:
        raise ConfigError(f'{place_of("keep_alive")}: 0 is ambiguous; write "never", or a time such as "15s"')
    for name, keys in (("api_keys", server.api_keys), ("admin_keys", server.admin_keys)):
        if problem := problem_with_keys(keys):
            raise ConfigError(f"{place_of(name)}: {problem}")


def _check_address(address: str, server: ServerSpec) -> None:
    if not (is_loopback(split_address(address)[0]) or server.has_keys or server.allow_open):
        raise ValueError(f"{address} can be reached from other machines; set api_keys, or allow_open = true")


def split_address(address: str) -> tuple[str, int]:
    """An empty host means every interface."""
    host, colon, port = address.strip().rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and int(port) < 65536) or "/" in host:
        raise ValueError(f'{address!r} is not an address; write it like "127.0.0.1:8080"')
    return host.strip("[]") or "0.0.0.0", int(port)


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _read_tables(document: dict[str, Any], file: Path) -> dict[str, dict[str, Any]]:
    """Returns each table's typed keys. [units] and [pools] stay raw, since they depend on other files' tables."""
    folder = file.absolute().parent
    tables = {name: _read_settings(document.get(name, {}), f"{file}: [{name}]", name, folder) for name in _SETTINGS}
    defaults = read_unit_keys(document.get("defaults", {}), {}, f"{file}: [defaults]", folder)
    tables["defaults"] = {key: value for key, value in defaults.items() if value != {}}
    for header in _NAMED_TABLES:
        with errors_in(f"{file}: [{header}]"):
            tables[header] = expect_table(document.get(header, {}))
    return tables


def _parse(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > LARGEST_FILE:
            raise ValueError(f"it is larger than {LARGEST_FILE >> 20} MiB, so it is not a config file")
        return tomli.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise ValueError("its lists or tables are nested too deeply") from None
    except tomli.TOMLDecodeError as error:
        if file.suffix in (".yaml", ".yml", ".ini"):
            raise ValueError(
                "it is not TOML; `supervisorctl import` converts llama-swap's YAML and router presets"
            ) from None
        raise ValueError(f"{error}{_syntax_hint(error)}") from None


def _syntax_hint(error: tomli.TOMLDecodeError) -> str:
    if "\\" in error.msg:
        return "; put a command with backslashes between '''triple single quotes'''"
    return _PASTED_BY_MISTAKE.get(error.doc[error.pos : error.pos + 1], "")


def _read_settings(table: object, place: str, name: str, folder: Path) -> dict[str, Any]:
    hints = keys_of(_SETTINGS[name])
    with errors_in(place):
        given = expect_table(table)
        reject_unknown(given, hints)
    fields = {}
    for key, value in given.items():
        with errors_in(f"{place} {key}"):
            typed = convert([value] if key == "models_dir" and isinstance(value, str) else value, hints[key])
            if key == "models_dir":
                typed = tuple(str(folder / expand_home(each)) for each in typed)
            if key == "yield_to":
                _check_program_names(typed)
            fields[key] = str(folder / expand_home(typed)) if key in _PATH_KEYS else typed
    return fields


def _check_program_names(patterns: Iterable[str]) -> None:
    for pattern in patterns:
        if "/" in pattern or "\\" in pattern:
            raise ValueError(f'"{pattern}" would match nothing; give the name of the program without its folder')


def _check_aliases(units: dict[str, UnitSpec], places: dict[str, str]) -> None:
    owners = {name: name for name in units}
    for unit in units.values():
        for alias in unit.aliases:
            if owners.setdefault(alias, unit.name) != unit.name:
                raise ConfigError(f'{places[unit.name]} aliases: "{alias}" already names the unit {owners[alias]}')


def _place(file: Path, header: str, name: str) -> str:
    is_bare = name.replace("-", "_").isidentifier()
    return f"{file}: [{header}.{name}]" if is_bare else f'{file}: [{header}."{name}"]'
