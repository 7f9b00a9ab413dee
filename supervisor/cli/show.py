"""Text for a terminal: the daemon's answers, and the progress of a slow verb."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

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


def printable(text: str) -> str:
    """Replaces control characters, so that a server's output cannot control the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() or c == "\t" else "?" for c in text)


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


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[printable("-" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def units_table(units: list[Json]) -> str:
    header = ("UNIT", "STATE", "PROFILE", "CONTEXT", "MEMORY", "FOOTPRINT", "SPEED", "WHY")
    errors = [printable(f"{unit['name']}: last error: {unit['last_error']}") for unit in units if unit["last_error"]]
    return "\n".join([table([header, *map(_unit_row, units)]), *([""] if errors else []), *errors])


def _unit_row(unit: Json) -> Sequence[object]:
    profile, speed = unit["profile"], unit["tokens_per_second"]
    facts = (
        f"{unit['why']}, {format_duration(unit['seconds_in_state'])} ago",
        unit["in_flight"] and f"{unit['in_flight']} running",
        unit["queued"] and f"{unit['queued']} waiting" + (f" for {unit['waiting_for']}" if unit["waiting_for"] else ""),
        unit["hold_seconds"] and f"held for {format_duration(unit['hold_seconds'])}",
    )
    return (
        unit["name"],
        unit["state"],
        profile["name"] + (" (reduced)" if profile["reduced"] else ""),
        profile["context"],
        format_size(unit["memory_bytes"]) if unit["memory_bytes"] else None,
        _footprint_text(unit),
        speed and f"{speed:.1f} t/s",
        "; ".join(filter(None, facts)),
    )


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
    lines = []
    for gpu in report["gpus"]:
        holders = ", ".join(map(_holder_text, gpu["holders"]))
        free = f"{format_size(gpu['free_bytes'])} of {format_size(gpu['total_bytes'])} free"
        lines.append(f"GPU {gpu['index']} ({gpu['name']}): {free}" + (f"; {holders}" if holders else ""))
    for lease in report["leases"]:
        size = format_size(lease["memory_bytes"]) if lease["memory_bytes"] is not None else "all"
        lines.append(f"lease {lease['id']} {lease['state']}: {size} of GPU {lease['gpu']} {lease['note']}".rstrip())
    reminder = CONFIG_CHANGED if report.get("config_changed") else ""
    return "\n\n".join(filter(None, [units_table(report["units"]), "\n".join(map(printable, lines)), reminder]))


def _holder_text(holder: Json) -> str:
    outside = f" (outside, pid {holder['pid']})" if holder["kind"] == "outside" else ""
    return f"{holder['name']}{outside} {format_size(holder['memory_bytes'])}"


def log_lines(reply: Json) -> list[str]:
    if not (crash := reply.get("last_crash")):
        return list(map(printable, reply["lines"]))
    heading = f"--- the output before the last crash, at {format_time(crash['time'])} ({crash['cause']}) ---"
    return list(map(printable, [heading, *crash["lines"], "--- the end of that output ---", *reply["lines"]]))
