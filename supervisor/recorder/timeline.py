"""A time range of the history, downsampled for the dashboard's charts."""

import sqlite3
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from supervisor.core.error_codes import describe_crash
from supervisor.recorder.schema import reading

STEPS = 360
SHORTEST_SECONDS = 30
MOST_MARKS = 200
MOST_REQUESTS = 50


class Share(Struct):
    name: str
    kind: str
    memory_bytes: int


class MemoryPoint(Struct):
    time: float
    total_bytes: int
    free_bytes: int
    holders: list[Share]


class GpuHistory(Struct):
    index: int
    points: list[MemoryPoint]
    """Each step's fullest sample and its last one, so that a short peak is neither lost nor prolonged."""


class Mark(Struct):
    """`text` is the cause of a crash or the reason for a swap. `description` says it in words that follow `unit`."""

    time: float
    kind: Literal["crash", "swap"]
    unit: str
    text: str
    description: str


class SpeedPoint(Struct):
    time: float
    unit: str
    tokens_per_second: float


class RequestRow(Struct):
    id: int
    unit: str | None
    route: str | None
    status: int | None
    stop_reason: str | None
    start_time: float
    end_time: float | None
    queued_seconds: float | None
    loading_seconds: float | None
    recovery_seconds: float | None
    prefill_seconds: float | None
    generation_seconds: float | None
    prompt_tokens: int | None
    cached_tokens: int | None
    completion_tokens: int | None


class Timeline(Struct):
    start: float
    end: float
    step: float
    gpus: list[GpuHistory] = []
    marks: list[Mark] = []
    speeds: list[SpeedPoint] = []
    requests: list[RequestRow] = []
    request_count: int = 0


# Steps count from the epoch, so that a chart keeps its shape as the window slides.
# Beside min() or max(), SQLite takes the other columns from the row that has that value.
_MEMORY = """
    SELECT gpu, time, total_bytes, min(free_bytes), coalesce(holders, '[]') FROM gpu_samples
    WHERE time BETWEEN :start AND :end GROUP BY gpu, CAST(time / :step AS INTEGER)
    UNION
    SELECT gpu, max(time), total_bytes, free_bytes, coalesce(holders, '[]') FROM gpu_samples
    WHERE time BETWEEN :start AND :end GROUP BY gpu, CAST(time / :step AS INTEGER)
    ORDER BY gpu, time
"""
# Rows that the first release wrote have no `reason`, and only their sentence tells an eviction.
_MARKS = f"""
    SELECT time, 'crash', unit, json_extract(data, '$.cause'), json_extract(data, '$.remedy') FROM events
    WHERE type = 'crash' AND time BETWEEN :start AND :end
    UNION ALL
    SELECT time, 'swap', unit, json_extract(data, '$.why') AS why, NULL FROM events
    WHERE type = 'state' AND time BETWEEN :start AND :end
        AND json_extract(data, '$.state') = 'stopping'
        AND coalesce(json_extract(data, '$.reason') = 'evicted', why LIKE 'making room for %')
    ORDER BY time DESC LIMIT {MOST_MARKS}
"""
_SPEEDS = """
    SELECT avg(start_time) AS time, unit, sum(completion_tokens) / sum(generation_seconds) FROM requests
    WHERE start_time BETWEEN :start AND :end AND completion_tokens > 1 AND generation_seconds > 0
        AND first_token_time IS NOT NULL
    GROUP BY unit, CAST(start_time / :step AS INTEGER) ORDER BY time
"""
_REQUESTS = f"""
    SELECT {", ".join(RequestRow.__struct_fields__)} FROM requests
    WHERE start_time BETWEEN :start AND :end ORDER BY start_time DESC LIMIT {MOST_REQUESTS}
"""
_FIRST_RECORD = """
    SELECT min(time) FROM (
        SELECT min(time) AS time FROM events
        UNION ALL SELECT min(time) FROM gpu_samples
        UNION ALL SELECT min(start_time) FROM requests
    )
"""
_COUNT = "SELECT count(*) FROM requests WHERE start_time BETWEEN :start AND :end"


def read_timeline(path: Path, start: float, end: float) -> Timeline:
    """Starts no earlier than the history does. Blocks, so call it on a worker thread. Raises sqlite3.Error."""
    if not path.exists():
        return Timeline(start, end, (end - start) / STEPS)
    with reading(path) as history:
        (first,) = history.execute(_FIRST_RECORD).fetchone()
        start = max(start, min(first or start, end - SHORTEST_SECONDS))
        window = {"start": start, "end": end, "step": (end - start) / STEPS}
        return Timeline(
            start,
            end,
            window["step"],
            gpus=_memory(history.execute(_MEMORY, window)),
            marks=[_mark(*row) for row in history.execute(_MARKS, window)],
            speeds=[SpeedPoint(*row) for row in history.execute(_SPEEDS, window)],
            requests=[RequestRow(*row) for row in history.execute(_REQUESTS, window)],
            request_count=history.execute(_COUNT, window).fetchone()[0],
        )


def _mark(time: float, kind: Literal["crash", "swap"], unit: str, text: str, remedy: str | None) -> Mark:
    description = f"{describe_crash(text)}; {remedy}" if kind == "crash" else f"went to sleep, {text}"
    return Mark(time, kind, unit, text, description)


def _memory(rows: sqlite3.Cursor) -> list[GpuHistory]:
    shares = msgspec.json.Decoder(list[Share]).decode
    return [
        GpuHistory(gpu, [MemoryPoint(time, total, free, shares(holders)) for _, time, total, free, holders in samples])
        for gpu, samples in groupby(rows, itemgetter(0))
    ]
