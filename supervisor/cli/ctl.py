"""The entry point of `supervisorctl`."""

import os
import sys
from io import TextIOWrapper
from typing import cast

from supervisor.cli.client import KEY_VARIABLE, URL_VARIABLE, Client, DaemonError
from supervisor.cli.exits import fail
from supervisor.cli.status import show_status


def main() -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    try:
        _run(*_split_connection(sys.argv[1:]))
    except DaemonError as error:
        fail(str(error), error.exit_status)


def _run(connection: dict[str, str], args: list[str]) -> None:
    """Prompts and scripts poll `status`, and loading the parser would take three times as long as all the rest."""
    match [word for word in args if word != "--json"]:
        case ["status", *units] if args[0] == "status" and len(units) <= 1 and not "".join(units).startswith("-"):
            url = connection.get("--url", os.getenv(URL_VARIABLE))
            key = connection.get("--key", os.getenv(KEY_VARIABLE))
            show_status(Client(url or None, key), next(iter(units), None), as_json="--json" in args)
        case _:
            from supervisor.cli.app import app

            app([*(word for option in connection.items() for word in option), *args])


def _split_connection(args: list[str]) -> tuple[dict[str, str], list[str]]:
    """People put --url after the verb as often as before it."""
    connection: dict[str, str] = {}
    rest: list[str] = []
    words = iter(args)
    for word in words:
        option, equals, value = word.partition("=")
        if option in ("--url", "--key"):
            connection[option] = value if equals else next(words, "")
        else:
            rest += [word, *words] if word == "--" else [word]
    return connection, rest
