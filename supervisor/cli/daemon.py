"""`llama-supervisor`: from a command line to a config, and from that to the daemon."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn

import anyio
import typer
from msgspec.structs import replace

from supervisor.cli.common import FAILED, USAGE, Version, command_line, fail
from supervisor.cli.log import journal_prefix, set_up_log
from supervisor.cli.serve import serve
from supervisor.config.reader import load_config
from supervisor.config.standalone import folders_config, names_a_folder, standalone_config
from supervisor.config.tables import ConfigError
from supervisor.core.spec import Config
from supervisor.host.blocking import SLOW_DISK, HungError, in_thread
from supervisor.host.heap import use_one_heap
from supervisor.runtime.reloader import ConfigSource

main = command_line()


@main.command(no_args_is_help=True)
def run(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FOLDER... | -- COMMAND...]",
            help="With no config: folders of models, or one llama-server command.",
        ),
    ] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file, or a folder of them.")] = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Overrides the configured address.")] = None,
    state_dir: Annotated[Path | None, typer.Option(help="Overrides the configured state folder.")] = None,
    allow_origin: Annotated[list[str] | None, typer.Option(metavar="ORIGIN", help="Adds to allowed_origins.")] = None,
    allow_host: Annotated[list[str] | None, typer.Option(metavar="HOST", help="Adds to allowed_hosts.")] = None,
    version: Version = False,
) -> None:
    """Keep llama.cpp servers answering through crashes, swaps and sleeps."""
    if bool(words) == bool(config):
        fail("give one of these: --config PATH, a folder of models, or a command after --", USAGE)
    without_file = folders_config if words and _are_folders(words) else standalone_config

    def load() -> Config:
        loaded = load_config(config, listen) if config else without_file(words or (), listen)
        server = replace(
            loaded.server,
            state_dir=os.fspath(state_dir.absolute()) if state_dir else loaded.server.state_dir,
            allowed_origins=(*loaded.server.allowed_origins, *(allow_origin or ())),
            allowed_hosts=(*loaded.server.allowed_hosts, *(allow_host or ())),
        )
        return replace(loaded, server=server)

    use_one_heap()
    set_up_log()
    try:
        anyio.run(serve, ConfigSource(load, config))
    except* ConfigError as errors:
        _fail_in_the_log(errors, USAGE)
    except* OSError as errors:
        _fail_in_the_log(errors, FAILED)


def _are_folders(words: list[str]) -> bool:
    """A command that has no flags can do without the --."""
    if sys.argv[-len(words) - 1 :] == ["--", *words]:
        return False
    try:
        return anyio.run(in_thread, words[0], partial(names_a_folder, words[0]), SLOW_DISK)
    except HungError:
        return "--" not in sys.argv
    except ValueError as error:
        fail(f"{error}; give a folder of models, --config PATH, or a command after --", USAGE)


def _fail_in_the_log(errors: ExceptionGroup[Exception], status: int) -> NoReturn:
    print(journal_prefix("error"), end="", file=sys.stderr)
    fail(str(errors.exceptions[0]), status)
