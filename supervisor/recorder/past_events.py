"""The history's rows as events again, for the time that the daemon's memory does not reach back to."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from supervisor.core.events import Event, RequestEvent

EVENT_CLASSES = {str(kind.__struct_config__.tag): kind for kind in Event.__subclasses__()}

_OF_UNIT = "(:unit IS NULL OR unit = :unit)"
_EVENTS = f"""FROM events
    WHERE type IN (SELECT value FROM json_each(:types)) AND time > :start AND time < :end AND {_OF_UNIT}"""
_REQUESTS = f"FROM requests WHERE end_time > :start AND end_time < :requests_end AND {_OF_UNIT}"


@dataclass(frozen=True)
class Selection:
    types: Sequence[str]
    unit: str | None

    def of(self, events: Iterable[Event]) -> list[Event]:
        return [event for event in events if event.type in self.types and self.unit in (None, event.unit)]


@dataclass
class PastEvents:
    events: list[Event] = field(default_factory=list)
    """Oldest first."""
    left_out: Counter[str] = field(default_factory=Counter)
    """How many older ones there are, by type."""

    def newest(self, limit: int) -> "PastEvents":
        cut = max(len(self.events) - limit, 0)
        return PastEvents(self.events[cut:], self.left_out + Counter(event.type for event in self.events[:cut]))


@dataclass(frozen=True)
class Period:
    """Neither end is included."""

    start: float
    end: float
    requests_end: float
    """The history has the time at which a request ended, which is a little before that of its event."""

    @classmethod
    def before(cls, in_memory: Sequence[Event], start: float, now: float) -> "Period":
        end = in_memory[0].time if in_memory else now
        first_request = next((event.end_time for event in in_memory if isinstance(event, RequestEvent)), end)
        return cls(start, end, min(first_request, end))


def read_events(history: sqlite3.Connection, wanted: Selection, period: Period, limit: int) -> PastEvents:
    """The newest `limit` of them. Blocks."""
    history.row_factory = sqlite3.Row
    history.execute("BEGIN")
    chosen = vars(period) | {"types": json.dumps(wanted.types), "unit": wanted.unit, "limit": limit}
    totals = Counter(dict(history.execute(f"SELECT type, count(*) {_EVENTS} GROUP BY type", chosen)))
    rows = history.execute(f"SELECT time, type, unit, data {_EVENTS} ORDER BY time DESC, id DESC LIMIT :limit", chosen)
    events = [_event(event_fields(row["data"]) | dict(row)) for row in rows][::-1]
    if "request" in wanted.types:
        (totals["request"],) = history.execute(f"SELECT count(*) {_REQUESTS}", chosen).fetchone()
        rows = history.execute(f"SELECT * {_REQUESTS} ORDER BY end_time DESC LIMIT :limit", chosen)
        events += map(_request, rows)
    events.sort(key=lambda event: event.time)
    return PastEvents(events, totals - Counter(event.type for event in events)).newest(limit)


def has_unit(history: sqlite3.Connection, unit: str) -> bool:
    return history.execute("SELECT 1 FROM events WHERE unit = ? LIMIT 1", (unit,)).fetchone() is not None


def event_fields(data: str) -> dict[str, Any]:
    """From the `data` column, where a path that is not Unicode has escapes that no reply may carry."""
    return msgspec.json.decode(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"), type=dict)


def _event(fields: dict[str, Any]) -> Event:
    return msgspec.convert(fields, EVENT_CLASSES[fields["type"]], strict=False)


def _request(row: sqlite3.Row) -> Event:
    known = {name: value for name, value in dict(row).items() if value is not None}
    return _event(known | {"type": "request", "id": 0, "time": row["end_time"]})
