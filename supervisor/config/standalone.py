"""The config that one llama-server command implies, so that the supervisor can stand exactly where it stood."""

import os
from collections.abc import Sequence
from pathlib import Path

from supervisor.config.reader import check_server, split_address
from supervisor.config.shell import Script, read_script
from supervisor.config.tables import ConfigError, blaming
from supervisor.core.spec import PORT, Config, ServerSpec, UnitSpec
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.engine import LlamaEngine
from supervisor.host.paths import default_state_dir


def standalone_config(argv: Sequence[str], listen: str | None = None) -> Config:
    with blaming("the command"):
        script = read_script(argv[0], os.environ) if len(argv) == 1 and " " in argv[0] else _split_variables(argv)
        command, cwd = tuple(script.argv), str(Path.cwd() / (script.cwd or "."))
        engine = LlamaEngine(UnitSpec("", command=command, env=script.env, cwd=cwd))
        flags = engine.flags
        if flags.has(f.API_PREFIX) or (flags.value(f.HOST) or "").endswith(".sock"):
            raise ValueError("the supervisor cannot stand in for --api-prefix or for a --host that is a socket")
        # A container's --host 0.0.0.0 is an address inside it, and must not open ours to the network.
        host, port = (flags.value(f.HOST), flags.value(f.PORT)) if engine.launcher else (None, None)
        listen = listen or f"{host or '127.0.0.1'}:{8080 if port in (None, PORT) else port}"
        try:
            keys = tuple(engine.keys())
        except OSError as error:
            raise ConfigError(f"--api-key-file: {error}") from None
        server = ServerSpec(
            listen=listen,
            # Each port is a daemon of its own, and two cannot share their state.
            state_dir=str(default_state_dir() / f"port-{split_address(listen)[1]}"),
            api_keys=keys,
            allow_open=True,
            tls_cert=flags.value(f.SSL_CERT),
            tls_key=flags.value(f.SSL_KEY),
        )
    check_server(server, lambda _: "the command")
    model = flags.value(f.HF_REPO) or Path(flags.value(f.MODEL) or "model").name
    name, *aliases = [name.strip() for name in (flags.value(f.ALIAS) or "").split(",") if name.strip()] or [model]
    unit = UnitSpec(name, command=command, env=script.env, cwd=cwd, aliases=tuple(aliases), preload=True)
    return Config({name: unit}, server, stands_in_for=name)


def _split_variables(argv: Sequence[str]) -> Script:
    script = Script(list(argv))
    while script.argv and "=" in script.argv[0] and script.argv[0].partition("=")[0].isidentifier():
        name, _, value = script.argv.pop(0).partition("=")
        script.env[name] = value
    if not script.argv:
        raise ValueError("it names no program")
    return script
