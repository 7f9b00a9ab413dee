"""The requests in the history, a page at a time."""

import sqlite3
from typing import Literal

from msgspec import Struct

from supervisor.core.error_codes import HAS_FAILED_SQL, describe_error, has_failed

Order = Literal["newest", "oldest", "longest", "slowest_first_token", "slowest_generation"]
Outcome = Literal["any", "failed", "succeeded"]

_SPEED = "iif(completion_tokens > 1 AND first_token_time IS NOT NULL, completion_tokens / generation_seconds, NULL)"
_ORDERS: dict[Order, str] = {
    "newest": "start_time DESC, id DESC",
    "oldest": "start_time, id",
    "longest": "end_time - start_time DESC, id",
    "slowest_first_token": "first_token_time - start_time DESC, id",
    "slowest_generation": f"{_SPEED} NULLS LAST, id",
}
_OUTCOMES: dict[Outcome, str] = {"any": "TRUE", "failed": HAS_FAILED_SQL, "succeeded": f"NOT {HAS_FAILED_SQL}"}


class PastRequest(Struct):
    """The fields are columns of the history's `requests` table, except `failure`, which says the cause in words."""

    id: int
    unit: str | None
    model: str | None
    client: str | None
    route: str | None
    status: int | None
    error: str | None
    stop_reason: str | None
    start_time: float
    first_token_time: float | None
    end_time: float | None
    queued_seconds: float | None
    waited_for: str | None
    loading_seconds: float | None
    recovery_seconds: float | None
    cache_seconds: float | None
    prefill_seconds: float | None
    generation_seconds: float | None
    prompt_tokens: int | None
    cached_tokens: int | None
    completion_tokens: int | None
    failure: str | None = None


class PastRequests(Struct):
    """`count` is of all pages together. Give `up_to` back with the next `offset`, and the pages do not shift."""

    requests: list[PastRequest]
    count: int
    up_to: int


class Page(Struct, frozen=True):
    start: float
    order: Order = "newest"
    outcome: Outcome = "any"
    unit: str | None = None
    up_to: int | None = None
    offset: int = 0
    limit: int = 50


_COLUMNS = ", ".join(PastRequest.__struct_fields__[:-1])


def read_requests(history: sqlite3.Connection, page: Page) -> PastRequests:
    """Blocks."""
    up_to = page.up_to or history.execute("SELECT coalesce(max(id), 0) FROM requests").fetchone()[0]
    values = {"start": page.start, "up_to": up_to, "unit": page.unit, "limit": page.limit, "offset": page.offset}
    # The plus keeps SQLite on an index by time, in place of reading the whole table by id.
    chosen = f"""
        FROM requests WHERE start_time >= :start AND +id <= :up_to AND {_OUTCOMES[page.outcome]}
        {"AND unit = :unit" if page.unit else ""}
    """
    query = f"SELECT {_COLUMNS} {chosen} ORDER BY {_ORDERS[page.order]} LIMIT :limit OFFSET :offset"
    requests = [PastRequest(*row) for row in history.execute(query, values)]
    for request in requests:
        if has_failed(request.status, request.stop_reason):
            request.failure = describe_error(request.error, request.status)
    return PastRequests(requests, history.execute(f"SELECT count(*) {chosen}", values).fetchone()[0], up_to)
