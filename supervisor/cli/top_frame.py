"""Lays out one screen of `top`."""

from collections.abc import Sequence
from itertools import cycle

from supervisor.cli.event_text import event_line
from supervisor.cli.layout import elided, table
from supervisor.cli.show import CONFIG_CHANGED, Json, activity, request_activity
from supervisor.core.quantities import format_duration, format_size

Line = list[tuple[str, str]]
"""Pieces of text, each with its style."""

MIN_EVENT_LINES = 4
NAME_WIDTH = 20
STATE_STYLES = {"ready": "green", "asleep": "dim", "stopped": "dim", "failed": "red", "backoff": "red"}
NOTICE_STYLES = {"error": "red", "warning": "yellow", "info": "dim"}
"""The most severe first."""
EVENT_STYLES = {"crash": "red", "warning": "yellow"}
HOLDER_MARKS = (("█", "cyan"), ("▓", "magenta"), ("▒", "green"), ("#", "yellow"), ("=", "blue"), ("+", "red"))
"""The marks differ in shape too, for terminals without colour."""


def frame(data: Json, width: int, height: int | None = None) -> list[Line]:
    """Shortens the longest sections until all fit `height`. Events get the remaining lines."""
    gpus = [line for gpu in data["gpus"] for line in _gpu(gpu, width)]
    reminder = [[(CONFIG_CHANGED, "yellow")]] if data.get("config_changed") else []
    every = (reminder, _units(data["units"]), _notices(data["units"]), gpus, _requests(data["requests"]))
    sections = [section for section in every if section]
    events = [[(event_line(event), EVENT_STYLES.get(event["type"], ""))] for event in reversed(data["events"])]
    if height is not None:
        room = height - len(sections) - 1
        sizes = [len(section) for section in sections]
        while sum(sizes) > room - min(len(events), MIN_EVENT_LINES) and max(sizes) > 2:
            sizes[sizes.index(max(sizes))] -= 1
        sections = list(map(_shortened, sections, sizes))
        events = events[: max(room - sum(sizes), 0)]
    return [*(line for section in sections for line in (*section, [])), [("EVENTS", "bold")], *events][:height]


def _shortened(lines: list[Line], size: int) -> list[Line]:
    return lines if len(lines) <= size else [*lines[: size - 1], [(f"… {len(lines) - size + 1} more", "dim")]]


def _elide_middle(name: str) -> str:
    return elided(name, NAME_WIDTH)


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], styles: Sequence[str]) -> list[Line]:
    return [[piece] for piece in zip(table([header, *rows]).split("\n"), ["bold", *styles], strict=True)]


def _units(units: list[Json]) -> list[Line]:
    units = sorted(units, key=lambda unit: unit["state"] in ("asleep", "stopped") and not unit["queued"])
    rows = [
        (
            _elide_middle(unit["name"]),
            unit["state"],
            unit["in_flight"],
            unit["queued"],
            unit["tokens_per_second"] and f"{unit['tokens_per_second']:.1f}",
            format_size(unit["memory_bytes"]) if unit["memory_bytes"] else None,
            activity(unit),
        )
        for unit in units
    ]
    styles = [STATE_STYLES.get(unit["state"], "yellow") for unit in units]
    return _table(("UNIT", "STATE", "RUN", "WAIT", "TOK/S", "MEMORY", "WHY"), rows, styles)


def _notices(units: list[Json]) -> list[Line]:
    return [
        [(f"{_elide_middle(unit['name'])}: {notice['text']}", style)]
        for severity, style in NOTICE_STYLES.items()
        for unit in units
        for notice in unit.get("notices", ())
        if notice["severity"] == severity
    ]


def _requests(requests: list[Json]) -> list[Line]:
    shown = (each | {"unit": _elide_middle(each["unit"]), "for": format_duration(each["seconds"])} for each in requests)
    keys, header = (
        ("id", "unit", "state", "for", "tokens"),
        ("REQUEST", "UNIT", "STATE", "FOR", "TOKENS", "DOING", "ROUTE"),
    )
    rows = [[*(each[key] for key in keys), request_activity(each) or None, each["route"]] for each in shown]
    return _table(header, rows, [""] * len(rows)) if rows else []


def _gpu(gpu: Json, width: int) -> list[Line]:
    total, used = gpu["total_bytes"], gpu["total_bytes"] - gpu["free_bytes"]
    facts = (
        f"{format_size(used)} of {format_size(total)}",
        None if gpu["utilisation"] is None else f"{gpu['utilisation']}% busy",
        gpu["temperature"] and f"{gpu['temperature']} °C",
        gpu["throttled"] and "throttled",
        gpu["name"],
    )
    holders = sorted(gpu["holders"], key=lambda holder: -holder["memory_bytes"])
    shares = [(each["name"], each["memory_bytes"], mark) for each, mark in zip(holders, cycle(HOLDER_MARKS))]
    if (rest := used - sum(holder["memory_bytes"] for holder in holders)) > total / width:
        shares.append(("other", rest, ("░", "")))
    bar: Line = []
    legend: Line = []
    held = drawn = 0
    for name, size, (mark, style) in shares:
        held += size
        edge = min(round(width * held / max(total, 1)), width)
        bar.append((mark * (edge - drawn), style))
        legend += [(mark, style), (f" {_elide_middle(name)} {format_size(size)}  ", "")]
        drawn = edge
    title = [(f"GPU {gpu['index']}  ", "bold"), (", ".join(filter(None, facts)), "")]
    return [title, [*bar, ("·" * (width - drawn), "dim")], *([legend] if legend else [])]
