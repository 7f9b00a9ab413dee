"""`supervisorctl report`: how fast the requests were, and where their time went."""

import csv
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from supervisor.cli.common import USAGE, AsJson, fail
from supervisor.cli.show import Json, print_json, printable, table
from supervisor.cli.since import Since
from supervisor.core.quantities import format_duration
from supervisor.host.times import format_time

app = typer.Typer()

_PHASES = {
    "queued": "QUEUE",
    "loading": "LOAD",
    "recovery": "CRASH",
    "cache": "CACHE",
    "prefill": "PREFILL",
    "generation": "GENERATE",
}


@app.command()
def report(
    context: typer.Context,
    since: Since = None,
    unit: Annotated[str | None, typer.Option(help="Only this unit, or this alias.")] = None,
    by: Annotated[str, typer.Option(metavar="model|profile|flags|mtp|client", help="What to compare.")] = "model",
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the groups as CSV.")] = False,
) -> None:
    """Show how fast the requests were, where their time went, and what crashed."""
    if as_json and as_csv:
        fail("give either --json or --csv", USAGE)
    answer = context.obj.get("/control/report", since=since, unit=unit, by=by)
    if as_json:
        print_json(answer)
    elif as_csv:
        _print_csv(answer["groups"])
    else:
        print(_text(answer) if answer["requests"] else "No requests are on record for that time.")
        if incidents := answer.get("incidents"):
            print("\nCrashes, failures and reductions", *map(_incident_text, incidents), sep="\n")


def _incident_text(incident: Json) -> str:
    count, first, last = incident["crashes"], format_time(incident["first_time"]), format_time(incident["last_time"])
    ending = f" (exit {incident['exit']})" if incident["exit"] else ""
    lines = [
        f"{last}  {incident['unit']}  {incident['cause']}{ending}" + (f", {count} times since {first}" * (count > 1)),
        *(f"  evidence: {line}" for line in incident["evidence"]),
        f"  remedy: {incident['remedy']}",
    ]
    outcomes = {
        "reduced_time": f"reduced to {incident['reduced_to']}",
        "failed_time": "failed",
        "ready_time": "ready again",
    }
    moments = sorted((incident[key], text) for key, text in outcomes.items() if incident[key])
    return "\n".join(map(printable, lines + [f"  {text} at {format_time(moment)}" for moment, text in moments]))


def _text(answer: Json) -> str:
    groups, by = answer["groups"], answer["by"]
    heading = "MODEL" if by == "model" else f"MODEL, {by.upper()}"
    speed = (heading, "REQUESTS", "ERRORS", "FIRST p50", "p95", "STDEV", "TOKENS/S p50", "p95", "STDEV")
    speed_rows = [(_name(group, by), *_speed_cells(group)) for group in groups]
    time_rows = [(_name(group, by), *_time_cells(group), _stop_reasons(group)) for group in groups]
    slowest = ("STARTED", "MODEL", "TOTAL", *_PHASES.values(), "PROMPT", "CACHED", "OUTPUT", "MOSTLY")
    parts = [
        "Time to the first token, and speed\n" + table([(*speed, "CACHED", "THINK", "DRAFT"), *speed_rows]),
        "Where the time went\n" + table([(heading, *_PHASES.values(), "STOP REASONS"), *time_rows]),
        "The slowest requests\n" + table([slowest, *map(_slow_row, answer["slowest"])]),
    ]
    if changes := answer.get("early_changes"):
        parts.append("Read again, because a client changed an early message\n" + _changes_table(changes))
    if any(group["sampled"] for group in groups):
        parts.append("~ p50, p95 and STDEV are estimated from a sample of these requests. The rest is exact.")
    return "\n\n".join(parts)


def _name(group: Json, by: str) -> str:
    model = group["model"] or "-"
    return model if by == "model" else f"{model}, {group['key'] or '-'}"


def _formatted(value: float | None, form: str) -> str | None:
    return None if value is None else format(value, form)


def _duration(seconds: float | None) -> str | None:
    return None if seconds is None else format_duration(round(seconds, 3))


def _speed_cells(group: Json) -> Sequence[object]:
    return (
        f"{group['requests']}{' ~' * group['sampled']}",
        group["errors"],
        *map(_duration, group["first_token_seconds"].values()),
        *(_formatted(speed, ".1f") for speed in group["tokens_per_second"].values()),
        _formatted(group["cache_hit_rate"], ".0%"),
        _formatted(group["thinking_to_answer"], ".2f"),
        _formatted(group["draft_acceptance"], ".0%"),
    )


def _time_cells(entry: Json) -> Sequence[object]:
    return [_duration(entry["seconds"].get(phase) or None) for phase in _PHASES]


def _stop_reasons(group: Json) -> str:
    return ", ".join(f"{reason} {count}" for reason, count in group["stop_reasons"].items())


def _slow_row(request: Json) -> Sequence[object]:
    return (
        format_time(request["start_time"]),
        request["model"],
        _duration(request["total_seconds"]),
        *_time_cells(request),
        request["prompt_tokens"],
        request["cached_tokens"],
        request["completion_tokens"],
        _mostly(request),
    )


def _mostly(request: Json) -> str:
    if request["mostly"] == "queued" and request.get("waited_for"):
        return f"waiting for {request['waited_for']}"
    return _PHASES.get(request["mostly"], "other").lower()


def _changes_table(changes: list[Json]) -> str:
    columns = ("unit", "client", "message", "requests", "tokens")
    rows = [(*(each[name] for name in columns), _duration(each["seconds"])) for each in changes]
    return table([(*map(str.upper, columns), "COST"), *rows])


def _print_csv(groups: list[Json]) -> None:
    rows = [_flattened(group | {"stop_reasons": _stop_reasons(group)}) for group in groups]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows(rows[:1])
    writer.writerows(map(_escape_spreadsheet_formula, row.values()) for row in rows)


def _flattened(group: Json) -> Json:
    cells: Json = {}
    for name, value in group.items():
        cells |= {f"{name}_{part}": each for part, each in value.items()} if isinstance(value, dict) else {name: value}
    return cells


def _escape_spreadsheet_formula(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    return printable(f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell)
