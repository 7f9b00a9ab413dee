"""What the commands share: exit codes, options and arguments."""

import sys
from typing import Annotated, NoReturn

import typer

from supervisor.cli.layout import print_message

FAILED, USAGE, UNIT_FAILED, NOT_FOUND = 1, 2, 3, 4


def command_line(description: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def fail(message: str, status: int) -> NoReturn:
    print_message(f"error: {message}", sys.stderr)
    raise SystemExit(status)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("llama-supervisor"))
        raise SystemExit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
UnitName = Annotated[str, typer.Argument(metavar="UNIT")]
