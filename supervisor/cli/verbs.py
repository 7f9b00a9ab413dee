"""The verbs that watch and control a running daemon."""

import json
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from typing import Annotated

import typer

from supervisor.cli import show
from supervisor.cli.client import Client, DaemonError, unit_path
from supervisor.cli.common import FAILED, NOT_FOUND, UNIT_FAILED, AsJson, UnitName, fail
from supervisor.cli.event_text import NOTABLE_TYPES, event_paragraph
from supervisor.cli.follow import follow_stream
from supervisor.cli.layout import print_message, printable, table
from supervisor.cli.show import Json
from supervisor.cli.since import Since

app = typer.Typer()

Force = Annotated[bool, typer.Option("--force", help="Do not wait for running requests, which then fail.")]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines, also after a restart.")]
LineCount = Annotated[int, typer.Option("--lines", "-n", min=0, help="How many past lines to print.")]

_ACTIONS = {
    "sleep": "End the process of a unit, or of `all`. The next request wakes the unit.",
    "start": "Start a unit, even one that is stopped or has failed.",
    "stop": "End the process of a unit, or of `all`, and refuse requests until `start`.",
    "restart": "End a unit's process and start it again.",
    "reset": "Forget a unit's reduced profile, footprint and failures.",
}


@app.command()
def status(
    context: typer.Context, unit: Annotated[str | None, typer.Argument()] = None, as_json: AsJson = False
) -> None:
    """Show each unit's state, profile, memory and speed, and why."""
    report = context.obj.get("/control/status")
    if unit is not None and unit != "all":
        names = [each["name"] for each in report["units"]]
        report["units"] = _units_named(report, unit)
        if not report["units"]:
            fail(f"there is no unit {unit!r}; the units are: {', '.join(names)}", NOT_FOUND)
    show.print_result(report, show.status_text, as_json=as_json)
    if any(each["state"] == "failed" for each in report["units"]):
        raise SystemExit(UNIT_FAILED)


def _units_named(report: Json, name: str) -> list[Json]:
    return [each for each in report["units"] if name in (each["name"], *each["aliases"])]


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
    show.print_result(context.obj.get("/control/requests"), _requests_table, as_json=as_json)


def _requests_table(result: Json) -> str:
    columns = ("id", "unit", "route", "state", "seconds", "tokens")
    rows = ([*map(each.get, (*columns, "client")), show.request_activity(each)] for each in result["requests"])
    return table([[*map(str.upper, columns), "CLIENT", "DOING"], *rows])


@app.command()
def cancel(
    context: typer.Context, request: Annotated[int, typer.Argument(metavar="ID")], as_json: AsJson = False
) -> None:
    """End a request. Its client gets an error."""
    result = context.obj.call("DELETE", f"/control/requests/{request}")
    show.print_result(result, "cancelled request {id} to {unit}".format_map, as_json=as_json)


@app.command()
def reload(context: typer.Context, as_json: AsJson = False) -> None:
    """Apply the changed config. Unchanged units keep their process."""
    show.print_result(context.obj.call("POST", "/control/reload"), _changes, as_json=as_json)


def _changes(result: Json) -> str:
    lines = [f"{kind.replace('_', ' a ')}: {', '.join(names)}" for kind, names in result.items() if names]
    return "\n".join(lines) or "no unit changed"


@app.command()
def logs(
    context: typer.Context, unit: UnitName, follow: Follow = False, lines: LineCount = 200, as_json: AsJson = False
) -> None:
    """Print a unit's recent output, after that of its last crash."""
    path = unit_path(unit, "logs")
    if follow:
        for record in follow_stream(context.obj, path, lines=lines, follow="true"):
            if (line := record.get("line")) is not None:
                print(json.dumps({"line": line}) if as_json else printable(line), flush=True)
    elif as_json:
        show.print_json(context.obj.get(path, lines=lines))
    else:
        for line in show.log_lines(context.obj.get(path, lines=lines)):
            print(line)


@app.command()
def events(
    context: typer.Context,
    follow: Follow = False,
    kinds: Annotated[list[str] | None, typer.Option("--type", help="Only these types, such as crash,perf.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Also buffer, progress and perf events, and the server's lines for a crash.")
    ] = False,
    unit: Annotated[str | None, typer.Option(help="Only this unit's events.")] = None,
    since: Since = None,
    lines: LineCount = 200,
    as_json: AsJson = False,
) -> None:
    """Print what has happened: starts, sleeps, crashes, requests, leases and warnings."""
    types = ",".join(kinds) if kinds else None if everything or as_json else NOTABLE_TYPES
    query = {"type": types, "unit": unit, "since": since, "limit": lines}
    as_text = partial(event_paragraph, with_evidence=everything or bool(kinds))
    if follow:
        is_complete_wanted = since is not None
        for record in follow_stream(context.obj, "/control/events", **query):
            if is_complete_wanted:
                _say_what_was_left_out(record)
            is_complete_wanted |= "cursor" in record  # -n applies only to the past at the first connection
            if event := record.get("event"):
                print(_compact_json(event) if as_json else as_text(event), flush=True)
        return
    reply = context.obj.get("/control/events", **query)
    if as_json:
        show.print_json(reply)
    else:
        for event in reply["events"]:
            print(as_text(event))
        if not (everything or kinds) and any(event.get("evidence") for event in reply["events"]):
            _say("`supervisorctl events --type crash` adds the server's own lines to each crash")
    if since or "crash" in reply.get("left_out", ()):
        _say_what_was_left_out(reply)


def _compact_json(content: Json) -> str:
    return json.dumps(content, ensure_ascii=False, separators=(",", ":"))


def _say_what_was_left_out(reply: Json) -> None:
    if left_out := reply.get("left_out"):
        kinds = sorted(left_out, key=lambda kind: (kind != "crash", kind))
        counts = ", ".join(f"{left_out[kind]} {kind}" for kind in kinds)
        _say(f"older events were left out ({counts}); raise -n, or choose as in --type {kinds[0]}")


def _say(note: str) -> None:
    sys.stdout.flush()
    print_message(note, sys.stderr)


def _act(client: Client, unit: str, action: str, options: dict[str, object], as_json: bool) -> None:
    try:
        with _live_line(client, unit):
            result = client.call("POST", unit_path(unit, action), options)
    except DaemonError as error:
        if error.exit_status == FAILED and any(each["state"] == "failed" for each in _units_now(client, unit)):
            error.exit_status = UNIT_FAILED
        raise
    show.print_result(result, lambda reply: show.units_table(reply.get("units", [reply])), as_json=as_json)


def _units_now(client: Client, unit: str) -> list[Json]:
    with suppress(DaemonError):
        return _units_named(client.get("/control/status"), unit)
    return []


@contextmanager
def _live_line(client: Client, unit: str) -> Iterator[None]:
    """On a terminal, keeps one line saying what the unit is doing."""
    if not sys.stderr.isatty():
        yield
        return
    done = threading.Event()
    with show.progress_line() as update:
        update(unit)

        def refresh() -> None:
            while not done.wait(0.2):
                for now in _units_now(client, unit):
                    update(f"{unit}: {now['state']} {now['seconds_in_state']:.0f} s, {show.activity(now)}")

        threading.Thread(target=refresh, daemon=True).start()
        try:
            yield
        finally:
            done.set()


@app.command()
def mcp(
    context: typer.Context,
    read_only: Annotated[bool, typer.Option("--read-only", help="Leave out the tools that change anything.")] = False,
) -> None:
    """Serve status, plan, swap, sleep, leases, events, report and advice to an MCP client, on stdin and stdout."""
    if not find_spec("mcp"):
        fail("this needs the MCP SDK; install llama-supervisor with its extra, as llama-supervisor[mcp]", FAILED)
    from supervisor.cli.mcp_tools import server

    server(context.obj, read_only=read_only).run()
