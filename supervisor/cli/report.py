"""`supervisorctl report`: how fast the requests were, and where their time went."""

import csv
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated

import typer

from supervisor.cli.common import USAGE, AsJson, fail
from supervisor.cli.layout import elided, fitted_table, paragraph, printable
from supervisor.cli.show import Json, print_json
from supervisor.cli.since import Since
from supervisor.core.error_codes import describe_crash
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
_SPEED_LEGEND = {
    "ERRORS": "Requests that failed, were cancelled, or whose client hung up",
    "FIRST p50": "Time from a request's arrival to its first token, waiting included. p50 is the median",
    "TOKENS/S p50": "Tokens generated in a second",
    "p95": "95% of the requests are at or below this, for the column on its left",
    "STDEV": "The standard deviation of the same",
    "CACHED": "The share of prompt tokens that came from the cache, and were not read again",
    "THINK": "Thinking tokens for each token of the answer",
    "DRAFT": "The share of the draft model's guesses that were accepted, in speculative decoding",
}
_TIME_LEGEND = {
    "QUEUE": "Waiting for a free slot, or for room on the GPU",
    "LOAD": "Waiting for the model to load",
    "CRASH": "Lost to crashes, failed starts, and work that had to be done again",
    "CACHE": "Waiting for conversations to be saved and restored",
    "PREFILL": "Reading the prompt",
    "GENERATE": "Making the reply. If the server gives no timings, as with Whisper, all of its work",
    "STOP REASONS": "Why the replies ended: stop is by themselves, and length is at the limit on tokens",
}
_SLOWEST_LEGEND = {
    "PROMPT": "Tokens in the prompt",
    "CACHED": "Those of them that came from the cache",
    "OUTPUT": "Tokens generated",
    "MOSTLY": "What took longest; other is time outside these phases, such as tokenizing",
}
_CHANGES_LEGEND = {"TOKENS": "Prompt tokens that were read again", "COST": "The time that this took"}


@app.command()
def report(
    context: typer.Context,
    since: Since = None,
    unit: Annotated[str | None, typer.Option(help="Only this unit, or this alias.")] = None,
    by: Annotated[str, typer.Option(metavar="model|profile|flags|mtp|client", help="What to compare.")] = "model",
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the groups as CSV.")] = False,
) -> None:
    """Show how fast the requests were, where their time went, and what failed or crashed."""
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
            print("\n`supervisorctl logs UNIT` has what the server printed before its last crash.")


def _incident_text(incident: Json) -> str:
    count, first, last = incident["crashes"], format_time(incident["first_time"]), format_time(incident["last_time"])
    unit, cause = incident["unit"], incident["cause"]
    ending = f", exit {incident['exit']}" if incident["exit"] else ""
    what = f"{describe_crash(cause)} ({cause}{ending})" if count else "ran reduced"
    lines = [
        f"{last}  {unit} {what}" + (f", {count} times since {first}" * (count > 1)),
        *(f"  evidence: {line}" for line in incident["evidence"] if not cause.startswith("oom_")),
        f"  remedy: {incident['remedy']}",
    ]
    outcomes = {
        "reduced_time": f"reduced to {incident['reduced_to']}",
        "failed_time": "failed",
        "ready_time": "ready again",
    }
    moments = sorted((incident[key], text) for key, text in outcomes.items() if incident[key])
    lines += [f"  {text} at {format_time(moment)}" for moment, text in moments]
    return "\n".join(paragraph(line, indent=4) for line in lines)


def _text(answer: Json) -> str:
    return "\n\n".join(_sections(answer))


def _sections(answer: Json) -> Iterator[str]:
    groups, by = answer["groups"], answer["by"]
    name = "MODEL" if by == "model" else f"MODEL, {by.upper()}"
    spread = ("p95", "STDEV")
    yield _section(
        "Time to the first token, and speed",
        (name, "REQUESTS", "ERRORS", "FIRST p50", *spread, "TOKENS/S p50", *spread, "CACHED", "THINK", "DRAFT"),
        [(_name(group, by), *_speed_cells(group)) for group in groups],
        _SPEED_LEGEND,
    )
    if any(group["sampled"] for group in groups):
        yield "~ p50, p95 and STDEV are estimated from a sample of these requests. The rest is exact."
    if errors := answer.get("errors"):
        yield _section("Errors", ("MODEL", "REQUESTS", "STATUS", "LATEST", "CAUSE"), map(_error_row, errors), {})
    yield _section(
        "Where the time went",
        (name, *_PHASES.values(), "STOP REASONS"),
        [(_name(group, by), *_time_cells(group), _stop_reasons(group) or None) for group in groups],
        _TIME_LEGEND,
    )
    yield _section(
        "The slowest requests",
        ("STARTED", "MODEL", "TOTAL", *_PHASES.values(), "PROMPT", "CACHED", "OUTPUT", "MOSTLY"),
        map(_slow_row, answer["slowest"]),
        _SLOWEST_LEGEND,
        keys=2,
    )
    if changes := answer.get("early_changes"):
        yield _section(
            "Read again, because a client changed an early message",
            ("UNIT", "CLIENT", "MESSAGE", "REQUESTS", "TOKENS", "COST"),
            map(_change_row, changes),
            _CHANGES_LEGEND,
        )


def _section(
    title: str, header: Sequence[str], rows: Iterable[Sequence[object]], legend: Mapping[str, str], keys: int = 1
) -> str:
    """A column with nothing in it is left out, and so is its line of the legend."""
    columns = [column for column in zip(header, *rows, strict=True) if any(cell is not None for cell in column[1:])]
    shown, *cells = zip(*columns, strict=True)
    explained = [heading for heading in legend if heading in shown]
    width = max(map(len, explained), default=0)
    notes = [f"  {heading:<{width}}  {legend[heading]}" for heading in explained]
    return "\n".join([title, fitted_table(shown, cells, keys), *[""] * bool(notes), *notes])


def _name(group: Json, by: str) -> str:
    return _model(group) if by == "model" else f"{_model(group)}, {elided(group['key'] or '-')}"


def _model(entry: Json) -> str:
    return elided(entry["model"] or "-")


def _error_row(errors: Json) -> Sequence[object]:
    cause = errors["cause"] + (f" ({errors['error']})" if errors["error"] else "")
    return _model(errors), errors["requests"], errors["status"], format_time(errors["last_time"]), cause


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
        _formatted(group["thinking_to_answer"] or None, ".2f"),
        _formatted(group["draft_acceptance"], ".0%"),
    )


def _time_cells(entry: Json) -> Sequence[object]:
    return [_duration(entry["seconds"].get(phase) or None) for phase in _PHASES]


def _stop_reasons(group: Json) -> str:
    return ", ".join(f"{reason} {count}" for reason, count in group["stop_reasons"].items())


def _slow_row(request: Json) -> Sequence[object]:
    return (
        format_time(request["start_time"]),
        _model(request),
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


def _change_row(change: Json) -> Sequence[object]:
    unit, client = (elided(change[key] or "-") for key in ("unit", "client"))
    return unit, client, change["message"], change["requests"], change["tokens"], _duration(change["seconds"])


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
