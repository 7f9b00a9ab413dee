"""The newest rows of recorder.sqlite, decoded for the doctor's rules."""

import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from supervisor.core.events import RequestEvent, StateEvent, WarningEvent
from supervisor.recorder.advice.facts import GpuSample
from supervisor.recorder.incidents import Incident, read_incidents
from supervisor.recorder.past_events import event_fields

MAX_ROWS = 3000
ROWS_SEARCHED = 100_000
"""How many requests of all units are scanned for those of one unit."""

_REQUESTS = f"""
    SELECT * FROM (SELECT * FROM requests WHERE start_time >= ? ORDER BY start_time DESC LIMIT {ROWS_SEARCHED})
    WHERE unit = ? AND flags IS NOT NULL LIMIT {MAX_ROWS}"""
_EVENTS = f"SELECT time, unit, data FROM events WHERE type = ? ORDER BY time DESC LIMIT {MAX_ROWS}"
_SAMPLES = f"SELECT * FROM gpu_samples WHERE time >= ? AND total_bytes > 0 ORDER BY time DESC LIMIT {MAX_ROWS}"


@dataclass(frozen=True)
class History:
    """Every list has its oldest entry first."""

    requests: dict[str, list[RequestEvent]] = field(default_factory=dict)
    events: list[StateEvent | WarningEvent] = field(default_factory=list)
    """Includes events before `since`: a unit that has run for weeks still runs as it was loaded."""
    samples: list[GpuSample] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    """Unlike the others, the latest first."""


def read_history(database: sqlite3.Connection, units: Iterable[str], since: float) -> History:
    """Blocks. Raises sqlite3.Error, or msgspec's errors for rows that were changed by hand."""
    database.row_factory = sqlite3.Row

    def rows(query: str, *values: object) -> list[dict[str, Any]]:
        found = database.execute(query, values).fetchall()
        return [{key: value for key, value in dict(row).items() if value is not None} for row in reversed(found)]

    events = [_event(row, kind) for kind in ("state", "warning") for row in rows(_EVENTS, kind)]
    return History(
        {unit: msgspec.convert(rows(_REQUESTS, since, unit), list[RequestEvent], strict=False) for unit in units},
        sorted(events, key=lambda event: event.time),
        [_sample(row) for row in rows(_SAMPLES, since)],
        read_incidents(database, since),
    )


def _event(row: dict[str, Any], kind: str) -> StateEvent | WarningEvent:
    fields = event_fields(row["data"]) | row | {"type": kind}
    event: StateEvent | WarningEvent = msgspec.convert(fields, StateEvent | WarningEvent)
    return event


def _sample(row: dict[str, Any]) -> GpuSample:
    holders = msgspec.json.decode(row.get("holders", "[]"), type=list[dict[str, Any]])
    names = [holder.get("name", "") for holder in holders]
    return msgspec.convert(row | {"holders": names, "throttled": row.get("throttled", "").split(",")}, GpuSample)
