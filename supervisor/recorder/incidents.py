"""Crashes, with the failures and reductions that they led to. A crash loop is one incident."""

import sqlite3

from msgspec import Struct

from supervisor.core import sentences
from supervisor.recorder.past_events import event_fields

MOST_INCIDENTS = 100

_CRASHES = f"""
    SELECT unit, cause, crashes, first_time, time, data FROM (
        SELECT max(id) AS id, json_extract(data, '$.cause') AS cause, count(*) AS crashes, min(time) AS first_time
        FROM events WHERE type = 'crash' AND time >= :start AND (:unit IS NULL OR unit = :unit) GROUP BY unit, cause
    ) JOIN events USING (id) ORDER BY time DESC LIMIT {MOST_INCIDENTS}
"""
# The `why` of what follows from a crash is "cause: remedy". Beside max(), SQLite takes the rest from that row.
_OUTCOMES = """
    SELECT unit, substr(json_extract(data, '$.why'), 1, instr(json_extract(data, '$.why'), ':') - 1) AS cause,
        type, count(*), max(time), json_extract(data, '$.name')
    FROM events WHERE time >= :start AND (
        type = 'state' AND json_extract(data, '$.state') = 'failed'
        OR type = 'profile' AND json_extract(data, '$.reduced')
    ) AND type IN ('state', 'profile') GROUP BY unit, cause, type
"""
_RAN_REDUCED = """
    SELECT unit, count(*), min(time), max(time) FROM events
    WHERE type = 'warning' AND time >= :start AND (:unit IS NULL OR unit = :unit)
        AND json_extract(data, '$.code') = 'reduced' GROUP BY unit
"""
_MESSAGE = "SELECT json_extract(data, '$.message') FROM events WHERE type = 'warning' AND time = ? AND unit = ?"
_NEXT_READY = """
    SELECT time FROM events
    WHERE type = 'state' AND time >= ? AND unit = ? AND json_extract(data, '$.state') = 'ready' ORDER BY time LIMIT 1
"""


class Incident(Struct):
    """The crashes of one unit that had one cause. `exit`, `evidence` and `remedy` are those of the last.

    A unit that ran reduced with no crash in that time has an incident too, with the cause "reduced" and 0 crashes.
    """

    unit: str
    cause: str
    crashes: int
    first_time: float
    last_time: float
    exit: str | None
    evidence: list[str]
    remedy: str
    failures: int = 0
    failed_time: float | None = None
    reductions: int = 0
    reduced_time: float | None = None
    reduced_to: str | None = None
    ready_time: float | None = None
    """When the unit was next ready, after the last crash."""


def read_incidents(history: sqlite3.Connection, start: float, unit: str | None = None) -> list[Incident]:
    """The latest first. Blocks."""
    chosen, incidents = {"start": start, "unit": unit}, {}
    for name, cause, crashes, first, last, data in history.execute(_CRASHES, chosen).fetchall():
        crash = event_fields(data)
        ready = history.execute(_NEXT_READY, (last, name)).fetchone()
        details = crash.get("exit"), crash.get("evidence", []), crash.get("remedy", "")
        incidents[name, cause] = Incident(name, cause, crashes, first, last, *details, ready_time=ready and ready[0])
    for name, cause, kind, count, latest, profile in history.execute(_OUTCOMES, chosen) if incidents else ():
        if not (incident := incidents.get((name, cause))):
            continue
        if kind == "state":
            incident.failures, incident.failed_time = count, latest
        else:
            incident.reductions, incident.reduced_time, incident.reduced_to = count, latest, profile
    explained = {incident.unit for incident in incidents.values() if incident.reductions}
    reduced = [row for row in history.execute(_RAN_REDUCED, chosen).fetchall() if row[0] not in explained]
    every = [*incidents.values(), *(_ran_reduced(history, *row) for row in reduced)]
    return sorted(every, key=lambda incident: -incident.last_time)


def _ran_reduced(history: sqlite3.Connection, unit: str, starts: int, first: float, last: float) -> Incident:
    (message,) = history.execute(_MESSAGE, (last, unit)).fetchone()
    remedy = f"free some memory, then run {sentences.command('reset', unit)}"
    return Incident(unit, "reduced", 0, first, last, None, [message], remedy, reductions=starts)
