"""The entry point of `supervisorctl`."""

import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated, Any, cast

import typer

from supervisor.cli.client import Client, DaemonError
from supervisor.cli.common import Version, command_line, fail

_VERBS_BY_MODULE = {
    "verbs": "status swap sleep start stop restart reset requests cancel reload logs events mcp",
    "top": "top",
    "lease": "lease",
    "cache": "cache",
    "report": "report",
    "doctor": "doctor",
    "plan": "plan",
    "connect": "connect",
    "trials": "bench tune",
    "offline": "check import init explain",
}

app = command_line("Watch and control llama-supervisor.")


@app.callback()
def choose_daemon(
    context: typer.Context,
    url: Annotated[
        str | None, typer.Option(envvar="LLAMA_SUPERVISOR_URL", help="http://HOST:PORT or unix:PATH of the daemon.")
    ] = None,
    key: Annotated[str | None, typer.Option(envvar="LLAMA_SUPERVISOR_KEY", help="One of its admin_keys.")] = None,
    version: Version = False,
) -> None:
    context.obj = Client(url, key)


def main() -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    connection, args = _split_connection(sys.argv[1:])
    # Scripts poll `status`, so only the verb's own module is loaded. Help, completion and a mistyped verb need all.
    needed = [module for module, verbs in _VERBS_BY_MODULE.items() if args and args[0] in verbs.split()]
    for module in needed or _VERBS_BY_MODULE:
        app.add_typer(import_module(f"supervisor.cli.{module}").app)
    parser: Any = typer.main.get_command(app)
    if args[:1] == ["status"]:
        context = typer.Context(parser, **parser.context_settings)
        for parameter in (*parser.get_params(context), *parser.commands["status"].get_params(context)):
            _accept_text_as_is(parameter)
    try:
        parser([*connection, *args])
    except DaemonError as error:
        fail(str(error), error.exit_status)


def _accept_text_as_is(parameter: Any) -> None:
    """Patches Typer's conversion out for text, since it imports pydantic, which would double `status`'s time.

    Typer converts every value but a bool, even an option that was not given, and has no setting to turn that off.
    """
    convert = parameter.process_value
    parameter.process_value = lambda context, value: value if isinstance(value, str | None) else convert(context, value)


def _split_connection(args: list[str]) -> tuple[list[str], list[str]]:
    """Separates --url and --key from the rest, since people put them after the verb as often as before it."""
    connection: list[str] = []
    rest: list[str] = []
    words = iter(args)
    for word in words:
        option, equals, value = word.partition("=")
        if option in ("--url", "--key"):
            connection += [option, value if equals else next(words, "")]
        else:
            rest += [word, *words] if word == "--" else [word]
    return connection, rest
