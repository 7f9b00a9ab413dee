"""How many requests failed, for each model, status and cause."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct

from supervisor.core.error_codes import describe_error

MOST_ERRORS = 100


class ErrorCount(Struct):
    """`error` is the code in the history's `requests` table, and `cause` says the same in words."""

    model: str | None
    status: int | None
    error: str | None
    cause: str
    requests: int
    last_time: float
    """When the latest of them began."""


def count_errors(
    history: sqlite3.Connection, columns: Sequence[str], kinds: Iterable[sqlite3.Row], start: float
) -> list[ErrorCount]:
    """The most frequent first. Blocks.

    No index has `error`. Each of the failed `kinds` gives values for the `columns` with which requests_by_kind begins,
    so only the rows of failed requests are read from the table.
    """
    query = f"""
        SELECT error, count(*), max(start_time) FROM requests INDEXED BY requests_by_kind
        WHERE {" AND ".join(f"{name} IS :{name}" for name in columns)} AND start_time >= :start GROUP BY error
    """
    counts = Counter[tuple[str | None, int | None, str | None]]()
    latest: dict[object, float] = {}
    for kind in kinds:
        for error, count, last_time in history.execute(query, {**kind, "start": start}):
            key = kind["model"], kind["status"], error
            counts[key] += count
            latest[key] = max(last_time, latest.get(key, last_time))
    return [
        ErrorCount(model, status, error, describe_error(error, status), count, latest[model, status, error])
        for (model, status, error), count in counts.most_common(MOST_ERRORS)
    ]
