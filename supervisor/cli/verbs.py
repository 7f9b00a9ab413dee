"""The verbs that watch and control a running daemon."""

import json
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import typer

from supervisor.cli.client import Client, DaemonError, unit_path
from supervisor.cli.common import AsJson, UnitName
from supervisor.cli.exits import FAILED, UNIT_FAILED
from supervisor.cli.show import (
    Json,
    activity,
    event_line,
    print_json,
    print_result,
    printable,
    progress_line,
    table,
    units_table,
)
from supervisor.cli.status import units_named

app = typer.Typer()

Force = Annotated[bool, typer.Option("--force", help="Do not wait for running requests, which then fail.")]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines.")]
LineCount = Annotated[int, typer.Option("--lines", "-n", min=0, help="How many past lines to print.")]

_ACTIONS = {
    "sleep": "End the process of a unit, or of `all`. The next request wakes the unit.",
    "start": "Start a unit, even one that is stopped or has failed.",
    "stop": "End the process of a unit, or of `all`, and refuse requests until `start`.",
    "restart": "End a unit's process and start it again.",
    "reset": "Forget a unit's reduced profile, footprint and failures.",
}


@app.command()
def swap(
    context: typer.Context,
    unit: UnitName,
    hold: Annotated[str | None, typer.Option(metavar="TIME", help="Prevent eviction this long, as in 30m.")] = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Load a unit in place of the others on its GPUs, and wait until it is ready."""
    _act(context.obj, unit, "swap", {"force": force, "hold": hold}, as_json)


def _action(context: typer.Context, unit: UnitName, force: Force = False, as_json: AsJson = False) -> None:
    _act(context.obj, unit, str(context.info_name), {"force": force}, as_json)


for _name, _description in _ACTIONS.items():
    app.command(_name, help=_description)(_action)


@app.command()
def requests(context: typer.Context, as_json: AsJson = False) -> None:
    """List the requests that are running or waiting."""
    print_result(context.obj.get("/control/requests"), _requests_table, as_json=as_json)


def _requests_table(result: Json) -> str:
    columns = ("id", "unit", "route", "state", "seconds", "tokens")
    return table([[name.upper() for name in columns], *([row[name] for name in columns] for row in result["requests"])])


@app.command()
def cancel(
    context: typer.Context, request: Annotated[int, typer.Argument(metavar="ID")], as_json: AsJson = False
) -> None:
    """End a request. Its client gets an error."""
    result = context.obj.call("DELETE", f"/control/requests/{request}")
    print_result(result, "cancelled request {id} to {unit}".format_map, as_json=as_json)


@app.command()
def reload(context: typer.Context, as_json: AsJson = False) -> None:
    """Apply the changed config. Unchanged units keep their process."""
    print_result(context.obj.call("POST", "/control/reload"), _changes, as_json=as_json)


def _changes(result: Json) -> str:
    lines = [f"{kind.replace('_', ' a ')}: {', '.join(names)}" for kind, names in result.items() if names]
    return "\n".join(lines) or "no unit changed"


@app.command()
def logs(
    context: typer.Context, unit: UnitName, follow: Follow = False, lines: LineCount = 200, as_json: AsJson = False
) -> None:
    """Print a unit's recent output."""
    path = unit_path(unit, "logs")
    if follow:
        for line in context.obj.follow(path, lines=lines, follow="true"):
            print(json.dumps({"line": line}) if as_json else printable(line), flush=True)
    elif as_json:
        print_json(context.obj.get(path, lines=lines))
    else:
        for line in context.obj.get(path, lines=lines)["lines"]:
            print(printable(line))


@app.command()
def events(
    context: typer.Context,
    follow: Follow = False,
    kinds: Annotated[list[str] | None, typer.Option("--type", help="Only these types, such as crash,perf.")] = None,
    unit: Annotated[str | None, typer.Option(help="Only this unit's events.")] = None,
    lines: LineCount = 200,
    as_json: AsJson = False,
) -> None:
    """Print what has happened: state changes, crashes, profiles, requests, timings and warnings."""
    query = {"type": ",".join(kinds) if kinds else None, "unit": unit, "limit": lines}
    if follow:
        for line in context.obj.follow("/control/events", **query):
            if line.startswith("data: "):
                data = line.removeprefix("data: ")
                print(data if as_json else event_line(json.loads(data)), flush=True)
    elif as_json:
        print_json(context.obj.get("/control/events", **query))
    else:
        for event in context.obj.get("/control/events", **query)["events"]:
            print(event_line(event))


def _act(client: Client, unit: str, action: str, options: dict[str, object], as_json: bool) -> None:
    try:
        with _live_line(client, unit):
            result = client.call("POST", unit_path(unit, action), options)
    except DaemonError as error:
        if error.exit_status == FAILED and any(each["state"] == "failed" for each in _units_now(client, unit)):
            error.exit_status = UNIT_FAILED
        raise
    print_result(result, lambda reply: units_table(reply.get("units", [reply])), as_json=as_json)


def _units_now(client: Client, unit: str) -> list[Json]:
    with suppress(DaemonError):
        return units_named(client.get("/control/status"), unit)
    return []


@contextmanager
def _live_line(client: Client, unit: str) -> Iterator[None]:
    """On a terminal, keeps one line saying what the unit is doing."""
    if not sys.stderr.isatty():
        yield
        return
    done = threading.Event()
    with progress_line() as show:
        show(unit)

        def refresh() -> None:
            while not done.wait(0.2):
                for now in _units_now(client, unit):
                    show(f"{unit}: {now['state']} {now['seconds_in_state']:.0f} s, {activity(now)}")

        threading.Thread(target=refresh, daemon=True).start()
        try:
            yield
        finally:
            done.set()
