"""The writer's side of recorder.sqlite. Everything here blocks, and raises sqlite3.Error or OSError."""

import sqlite3
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from supervisor.recorder.schema import MIGRATIONS

TIME_COLUMNS = {"requests": "start_time", "events": "time", "gpu_samples": "time", "crash_output": "time"}
LOCK_TIMEOUT = 0.25
PRUNED_AT_ONCE = 5000
WAL_SHARE_OF_SIZE = 1 / 8
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
Row = tuple[str, dict[str, object]]
"""A table, and the values of one new row by column."""


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._wal = Path(f"{path}-wal")
        self._connection: sqlite3.Connection | None = None

    def write(self, rows: Sequence[Row], oldest: float, size: int) -> str | None:
        """If the file is corrupt, starts a new one and returns the name that the old one was moved to."""
        try:
            self._insert_and_prune(rows, oldest, size)
            return None
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _CORRUPTION_CODES:
                raise
        self.close()
        # This overwrites the previous corrupt file, so that a bad disk does not fill up with them.
        aside = self._path.replace(f"{self._path}.corrupt")
        for suffix in ("-wal", "-shm"):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        self._insert_and_prune(rows, oldest, size)
        return aside.name

    def _insert_and_prune(self, rows: Sequence[Row], oldest: float, size: int) -> None:
        """In one transaction, inserts the rows and deletes old ones: before `oldest`, or beyond `size` bytes."""
        if not self._path.exists():
            self.close()
        connection = self._connection = self._connection or self._open()
        self._truncate_wal(connection, size)
        with connection:
            for table, values in rows:
                names, places = ", ".join(values), ", ".join("?" * len(values))
                connection.execute(f"INSERT INTO {table} ({names}) VALUES ({places})", tuple(values.values()))
            for table, column in TIME_COLUMNS.items():
                connection.execute(f"DELETE FROM {table} WHERE {column} < ?", (oldest,))
            _shrink(connection, size * (1 - WAL_SHARE_OF_SIZE))

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _open(self) -> sqlite3.Connection:
        if not self._path.exists():
            self._path.touch(mode=0o600)
        with ExitStack() as on_failure:
            connection = sqlite3.connect(self._path, LOCK_TIMEOUT, check_same_thread=False)
            on_failure.callback(connection.close)
            _migrate(connection)
            on_failure.pop_all()
        return connection

    def _truncate_wal(self, connection: sqlite3.Connection, size: int) -> None:
        if self._wal.stat().st_size > size * WAL_SHARE_OF_SIZE:
            blocked = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            if blocked and self._wal.stat().st_size > size:
                raise sqlite3.OperationalError("another program is keeping a transaction open")


def _number(connection: sqlite3.Connection, query: str) -> int:
    return int(connection.execute(query).fetchone()[0])


def _migrate(connection: sqlite3.Connection) -> None:
    version = _number(connection, "PRAGMA user_version")
    if version > len(MIGRATIONS):
        raise sqlite3.NotSupportedError(f"it has version {version}, from a newer llama-supervisor, and is left alone")
    if not _number(connection, "PRAGMA auto_vacuum"):
        connection.executescript("PRAGMA auto_vacuum = FULL; VACUUM")
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        connection.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT")
    connection.execute("SELECT count(*) FROM sqlite_schema").fetchone()  # the first read creates the WAL


def _shrink(connection: sqlite3.Connection, size: float) -> None:
    """Deletes from the longest table, so that a sample every second does not push out the requests."""
    used = """SELECT (page_count - freelist_count) * page_size
        FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
    if _number(connection, used) <= size:
        return
    counts = {table: _number(connection, f"SELECT count(*) FROM {table}") for table in TIME_COLUMNS}
    while any(counts.values()) and _number(connection, used) > size:
        table = max(counts, key=counts.__getitem__)
        oldest = f"SELECT rowid FROM {table} ORDER BY {TIME_COLUMNS[table]} LIMIT ?"
        dropped = min(counts[table] // 20 + 1, PRUNED_AT_ONCE)
        connection.execute(f"DELETE FROM {table} WHERE rowid IN ({oldest})", (dropped,))
        counts[table] -= dropped
