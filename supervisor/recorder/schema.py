"""The tables of recorder.sqlite. People query them by hand, so docs/history.md describes every column."""

import sqlite3
from contextlib import AbstractContextManager, closing
from pathlib import Path

FILE_NAME = "recorder.sqlite"

MIGRATIONS = (
    """
    CREATE TABLE requests (
        id INTEGER PRIMARY KEY,
        model TEXT, unit TEXT, route TEXT, status INTEGER, error TEXT, streamed INTEGER,
        profile TEXT, context INTEGER, flags TEXT, build TEXT, mtp_enabled INTEGER NOT NULL DEFAULT 0,
        start_time REAL NOT NULL, first_token_time REAL, end_time REAL,
        queued_seconds REAL, loading_seconds REAL, recovery_seconds REAL, prefill_seconds REAL, generation_seconds REAL,
        messages INTEGER, has_media INTEGER,
        prompt_tokens INTEGER, cached_tokens INTEGER, completion_tokens INTEGER,
        thinking_tokens INTEGER, answer_tokens INTEGER, draft_tokens INTEGER, draft_accepted INTEGER,
        stop_reason TEXT, replays INTEGER, peak_vram_bytes INTEGER
    );
    CREATE INDEX requests_by_time ON requests (start_time);
    CREATE TABLE events (id INTEGER PRIMARY KEY, time REAL NOT NULL, type TEXT NOT NULL, unit TEXT, data TEXT NOT NULL);
    CREATE INDEX events_by_time ON events (time);
    CREATE INDEX events_by_type ON events (type, time);
    CREATE TABLE gpu_samples (
        time REAL NOT NULL, gpu INTEGER NOT NULL, total_bytes INTEGER, free_bytes INTEGER,
        utilisation INTEGER, temperature INTEGER, power_watts REAL, throttled TEXT, holders TEXT
    );
    CREATE INDEX gpu_samples_by_time ON gpu_samples (time);
    """,
    # requests_by_kind covers the report's totals, which then need no sort and no read of the table.
    """
    CREATE INDEX requests_by_kind ON requests (
        model, unit, profile, flags, mtp_enabled, stop_reason, status, start_time,
        queued_seconds, loading_seconds, recovery_seconds, prefill_seconds, generation_seconds,
        prompt_tokens, cached_tokens, completion_tokens, thinking_tokens, answer_tokens, draft_tokens, draft_accepted
    );
    CREATE INDEX requests_by_duration ON requests (end_time - start_time, start_time, model, unit);
    """,
    """
    CREATE TABLE crash_output (
        unit TEXT NOT NULL PRIMARY KEY ON CONFLICT REPLACE,
        time REAL NOT NULL, cause TEXT NOT NULL, output TEXT NOT NULL
    );
    CREATE INDEX requests_by_end ON requests (end_time, unit);
    """,
    """
    ALTER TABLE requests ADD COLUMN client TEXT;
    ALTER TABLE requests ADD COLUMN priority TEXT;
    ALTER TABLE requests ADD COLUMN waited_for TEXT;
    ALTER TABLE requests ADD COLUMN pauses INTEGER;
    ALTER TABLE requests ADD COLUMN cache_seconds REAL;
    ALTER TABLE requests ADD COLUMN changed_message TEXT;
    ALTER TABLE requests ADD COLUMN reread_tokens INTEGER;
    DROP INDEX requests_by_kind;
    CREATE INDEX requests_by_kind ON requests (
        model, unit, profile, flags, mtp_enabled, client, stop_reason, status, start_time,
        queued_seconds, loading_seconds, recovery_seconds, prefill_seconds, generation_seconds, cache_seconds,
        prompt_tokens, cached_tokens, completion_tokens, thinking_tokens, answer_tokens, draft_tokens, draft_accepted
    );
    CREATE INDEX requests_with_changes ON requests (start_time) WHERE reread_tokens > 0;
    """,
)
"""The migration at index N takes the file from version N, in `PRAGMA user_version`, to N + 1. Only ever append."""


def reading(path: Path) -> AbstractContextManager[sqlite3.Connection]:
    """A file that is not there reads as an empty history. Blocks, and raises sqlite3.Error or OSError."""
    if path.exists():
        return closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True))
    empty = sqlite3.connect(":memory:")
    empty.executescript("".join(MIGRATIONS))
    return closing(empty)
