"""The configs for `llama-supervisor FOLDER` and `llama-supervisor -- COMMAND`, which have no file."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from supervisor.config.reader import check_server, check_tools, is_loopback, split_address
from supervisor.config.shell import Script, read_script
from supervisor.config.tables import ConfigError, errors_in
from supervisor.core.spec import PORT, Config, ServerSpec, UnitSpec
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.engine import NO_TUNNEL, LlamaEngine
from supervisor.host.paths import default_state_dir, is_used_by_another_daemon

OLD_DEFAULT_PORT = 8080
"""llama-server's default before 1.0. Also used for a script or a container, whose port is not known."""


def names_a_folder(word: str) -> bool:
    """As against the start of a command. Raises ValueError if it is neither. Blocks."""
    if os.path.isdir(word):  # noqa: PTH112  (never raises)
        return True
    if " " in word or "=" in word or shutil.which(word):
        return False
    if os.sep not in word or os.path.exists(word):  # noqa: PTH110  (never raises)
        raise ValueError(f"{word} is not a folder")
    return True  # its disk may be mounted later


def folders_config(folders: Sequence[str], listen: str | None = None) -> Config:
    """As a config that has only `models_dir`."""
    if any(word.startswith("-") for word in folders):
        raise ConfigError("a folder takes no flags; `supervisorctl init FOLDER` prints a config to add them to")
    listen = listen or ServerSpec().listen
    with errors_in("--listen"):
        if not is_loopback(split_address(listen)[0]):
            cure = "use a config file, with models_dir and api_keys in [server]"
            raise ValueError(f"{listen} can be reached from other machines; {cure}")
    server = ServerSpec(listen=listen, models_dir=tuple(str(Path(folder).absolute()) for folder in folders))
    return Config({}, server, defaults={"cwd": str(Path.cwd())})


def standalone_config(argv: Sequence[str], listen: str | None = None) -> Config:
    """One unit, served at the command's own address and with its keys."""
    with errors_in("the command"):
        script = read_script(argv[0], os.environ) if len(argv) == 1 and " " in argv[0] else _split_variables(argv)
        command, cwd = tuple(script.argv), str(Path.cwd() / (script.cwd or "."))
        engine = LlamaEngine(UnitSpec("", command=command, env=script.env, cwd=cwd))
        flags = engine.flags
        if flags.has(f.API_PREFIX) or any(host.endswith(".sock") for host in _hosts(engine)):
            raise ValueError("the supervisor cannot stand in for --api-prefix or for a --host that is a socket")
        if engine.launcher and flags.has(f.CONNECT):
            raise ValueError(NO_TUNNEL)
        names_its_port = bool(listen or (engine.launcher and flags.value(f.PORT) not in (None, PORT)))
        listen, *more_addresses = [listen] if listen else _addresses(engine)
        try:
            keys = tuple(engine.keys())
        except OSError as error:
            raise ConfigError(f"--api-key-file: {error}") from None
        server = ServerSpec(
            listen=listen,
            state_dir=str(_state_dir(split_address(listen)[1], is_named=names_its_port)),
            api_keys=keys,
            allow_open=True,
            tls_cert=flags.value(f.SSL_CERT),
            tls_key=flags.value(f.SSL_KEY),
        )
        check_tools(engine.spec, server, (listen, *more_addresses), key="--api-key")
    check_server(server, lambda _: "the command")
    model = flags.value(f.HF_REPO) or Path(flags.value(f.MODEL) or "model").name
    name, *aliases = [name.strip() for name in (flags.value(f.ALIAS) or "").split(",") if name.strip()] or [model]
    unit = UnitSpec(name, command=command, env=script.env, cwd=cwd, aliases=tuple(aliases), preload=True)
    return Config({name: unit}, server, standalone_unit=name, more_addresses=tuple(more_addresses))


def _hosts(engine: LlamaEngine) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, (engine.flags.value(f.HOST) or "").split(",")))))


def _addresses(engine: LlamaEngine) -> list[str]:
    """Where the bare server would listen."""
    if not engine.launcher:  # a container's --host 0.0.0.0 is an address inside it, and must not open ours
        return [f"127.0.0.1:{OLD_DEFAULT_PORT}"]
    port = engine.flags.port or engine.build().default_port
    return [f"{host}:{OLD_DEFAULT_PORT if port in (None, PORT) else port}" for host in _hosts(engine) or ["127.0.0.1"]]


def _state_dir(port: int, *, is_named: bool) -> Path:
    """One folder for each port. A command with no --port keeps its folder if a new build changes the default."""
    own, earlier = (default_state_dir() / f"port-{number}" for number in (port, OLD_DEFAULT_PORT))
    inherits = not (is_named or own.exists()) and earlier.is_dir() and not is_used_by_another_daemon(earlier)
    return earlier if inherits else own


def _split_variables(argv: Sequence[str]) -> Script:
    script = Script(list(argv))
    while script.argv and "=" in script.argv[0] and script.argv[0].partition("=")[0].isidentifier():
        name, _, value = script.argv.pop(0).partition("=")
        script.env[name] = value
    if not script.argv:
        raise ValueError("it names no program")
    return script
