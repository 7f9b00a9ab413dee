"""What it cost that clients changed a message early in a conversation, so that all after it was read again."""

import sqlite3

from msgspec import Struct

MOST_LISTED = 10
_CHANGES = f"""
    SELECT unit, client, changed_message, count(*), sum(reread_tokens),
        total(prefill_seconds * reread_tokens / max(prompt_tokens - cached_tokens, 1)) AS seconds
    FROM requests INDEXED BY requests_with_changes
    WHERE reread_tokens > 0 AND start_time >= :start AND (:name IS NULL OR :name IN (unit, model))
    GROUP BY unit, client, changed_message ORDER BY seconds DESC LIMIT {MOST_LISTED}
"""


class EarlyChanges(Struct):
    """In so many `requests`, `client` changed that `message`, and so many `tokens` were read again in `seconds`."""

    unit: str | None
    client: str | None
    message: str | None
    requests: int
    tokens: int
    seconds: float


def read_early_changes(history: sqlite3.Connection, start: float, name: str | None) -> list[EarlyChanges]:
    """The costliest first. With `name`, only of the requests to that unit, alias or pool. Blocks."""
    rows = history.execute(_CHANGES, {"start": start, "name": name})
    return [
        EarlyChanges(unit, client, message, count, tokens, round(s, 3))
        for unit, client, message, count, tokens, s in rows
    ]
