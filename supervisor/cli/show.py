"""Text for a terminal: the daemon's answers, and the progress of a slow verb."""

import json
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from supervisor.cli.layout import NARROWEST_TEXT, WIDTH, printable, table, wrapped
from supervisor.core.quantities import format_duration, format_size
from supervisor.host.times import format_time

Json = dict[str, Any]
CONFIG_CHANGED = "The config has changed on disk; `supervisorctl reload` applies it."


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def print_result(result: Json, as_text: Callable[[Json], str], *, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        print(as_text(result))


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Yields a function that shows a text on stderr: in one updating line on a terminal, else as a new line."""
    if not sys.stderr.isatty():
        yield lambda text: print(printable(text), file=sys.stderr)
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as line:
        yield lambda text: line.update(Text(printable(text), no_wrap=True, overflow="ellipsis"))


def units_table(units: list[Json]) -> str:
    """The table, and below it each unit's notices. With too little room beside a row, its WHY goes below it."""
    header = ("UNIT", "STATE", "PROFILE", "CONTEXT", "MEMORY", "FOOTPRINT", "SPEED", "SINCE")
    rows = table([header, *map(_unit_row, units)]).split("\n")
    column = max(map(len, rows)) + 2
    if WIDTH - column >= NARROWEST_TEXT:
        whys = zip(rows, ["WHY", *map(_why, units)], strict=True)
        lines = [line for row, why in whys for line in wrapped(why, row.ljust(column), " " * column)]
    else:
        whys = zip(rows[1:], map(_why, units), strict=True)
        lines = [rows[0], *(line for row, why in whys for line in (row, *wrapped(why, "  ")))]
    told = [line for unit in units for notice in unit.get("notices", ()) for line in _notice_lines(unit, notice)]
    return "\n".join([*lines, *([""] if told else []), *told])


def _unit_row(unit: Json) -> Sequence[object]:
    profile, speed = unit["profile"], unit["tokens_per_second"]
    return (
        unit["name"],
        unit["state"],
        "reduced" if profile["reduced"] else "full",
        profile["context"],
        format_size(unit["memory_bytes"]) if unit["memory_bytes"] else None,
        _footprint_text(unit),
        speed and f"{speed:.1f} t/s",
        f"{format_duration(round(unit['seconds_in_state']))} ago",
    )


def _why(unit: Json) -> str:
    facts = (
        unit["why"],
        unit["in_flight"] and f"{unit['in_flight']} running",
        unit["queued"] and f"{unit['queued']} waiting" + (f" for {unit['waiting_for']}" if unit["waiting_for"] else ""),
        unit["hold_seconds"] and f"held for {format_duration(unit['hold_seconds'])}",
    )
    return "; ".join(filter(None, facts))


def _notice_lines(unit: Json, notice: Json) -> list[str]:
    """The server's lines are shown only where they are the explanation: in an error that is no lack of memory."""
    when = f" ({format_time(notice['time'])})" if notice["time"] else ""
    is_explained_by_them = notice["severity"] == "error" and not (notice["cause"] or "").startswith("oom_")
    evidence = notice["evidence"] if is_explained_by_them else []
    logs = f"`supervisorctl logs {shlex.quote(unit['name'])}`"
    points_to_logs = notice["evidence"] and not evidence and logs not in (notice["advice"] or "")
    sentences = (notice["advice"], points_to_logs and f"{logs} shows the server's own lines")
    return [
        *wrapped(f"{unit['name']}{when}: {notice['text']}."),
        *(line for quoted in evidence for line in wrapped(quoted, "  > ", "    ")),
        *(line for sentence in sentences if sentence for line in wrapped(f"{sentence}.", "  ")),
    ]


def _footprint_text(unit: Json) -> str | None:
    about = "~" if unit.get("footprint_source") == "estimated" else ""
    return about + format_size(unit["footprint_bytes"]) if unit["footprint_bytes"] else None


def activity(unit: Json) -> str:
    return f"waiting for {unit['waiting_for']}" if unit["waiting_for"] else unit["last_line"] or unit["why"]


def request_activity(request: Json) -> str:
    """What a request in the daemon's list waits for, or how far it is."""
    fraction, priority = request.get("prefill_fraction"), request.get("priority", "normal")
    facts = (
        request.get("waiting_for") and f"{'paused; ' * bool(request['pauses'])}waits for {request['waiting_for']}",
        "" if fraction is None else f"has read {fraction:.0%} of its prompt",
        "" if priority == "normal" else f"{priority} priority",
    )
    return "; ".join(filter(None, facts))


def status_text(report: Json) -> str:
    sentences = [*map(_gpu_text, report["gpus"]), *map(_lease_text, report["leases"])]
    machine = "\n".join(line for sentence in sentences for line in wrapped(sentence))
    reminder = CONFIG_CHANGED if report.get("config_changed") else ""
    return "\n\n".join(filter(None, [units_table(report["units"]), machine, reminder]))


def _gpu_text(gpu: Json) -> str:
    holders = ", ".join(map(_holder_text, gpu["holders"]))
    free = f"{format_size(gpu['free_bytes'])} of {format_size(gpu['total_bytes'])} free"
    return f"GPU {gpu['index']} ({gpu['name']}): {free}" + (f"; {holders}" if holders else "")


def _lease_text(lease: Json) -> str:
    room = f"{'all' if lease['memory_bytes'] is None else format_size(lease['memory_bytes'])} of GPU {lease['gpu']}"
    if lease.get("program"):
        return f"{lease['program']} has {room} for as long as it runs, as `yield_to` in the config says"
    name = f"Lease {lease['id']}" + (f" ({lease['note']})" if lease["note"] else "")
    if lease["state"] == "waiting":
        return f"{name} asks for {room}, and waits for {lease.get('waiting_for') or 'its turn'}"
    left = lease["expires_in_seconds"]
    ending = "" if left is None else f"; it ends in {format_duration(max(round(left), 0))} unless it is renewed"
    return f"{name} reserves {room}{ending}"


def _holder_text(holder: Json) -> str:
    outside = f" (another program, pid {holder['pid']})" if holder["kind"] == "outside" else ""
    return f"{holder['name']}{outside} holds {format_size(holder['memory_bytes'])}"


def log_lines(reply: Json) -> list[str]:
    if not (crash := reply.get("last_crash")):
        return list(map(printable, reply["lines"]))
    heading = f"--- the output before the last crash, at {format_time(crash['time'])} ({crash['cause']}) ---"
    return list(map(printable, [heading, *crash["lines"], "--- the end of that output ---", *reply["lines"]]))
