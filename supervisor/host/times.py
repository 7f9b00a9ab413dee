"""Points in time, as people write and read them, in this machine's time zone. The CLI needs this to import quickly."""

import time
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta

from supervisor.core.quantities import parse_duration

SINCE_FORMS = '"24h", "yesterday", "2026-03-01" or "2026-03-01T22:30"'
_DAYS_AGO = {"today": 0, "yesterday": 1}


def format_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def as_utc(moment: float) -> str:
    """For programs, as RFC 3339 has it."""
    return datetime.fromtimestamp(moment, UTC).isoformat().replace("+00:00", "Z")


def parse_since(value: object) -> float:
    """How many seconds ago, from a duration, the name of a day, or an ISO date with or without a time."""
    with suppress(ValueError):
        return parse_duration(value)
    if (seconds := time.time() - _parse_moment(value).timestamp()) < 0:
        raise ValueError(f"{value!r} is in the future; it is now {format_time(time.time())}")
    return seconds


def with_time_zone(since: str) -> str:
    """The same time, for a daemon that may be in another zone. Raises ValueError as `parse_since` does."""
    parse_since(since)
    with suppress(ValueError):
        parse_duration(since)
        return since
    return _parse_moment(since).isoformat()


def _parse_moment(value: object) -> datetime:
    text = str(value).strip()
    if (days := _DAYS_AGO.get(text.lower())) is not None:
        text = str(date.today() - timedelta(days))
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise ValueError(f"{value!r} is not a duration or a date; write it like {SINCE_FORMS}") from None
