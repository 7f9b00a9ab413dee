"""A stderr that never blocks and never raises, whether its reader is slow, stuck or gone."""

import atexit
import io
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

DESCRIPTOR = 2
MOST_WAITING_WRITES = 2000
FLUSH_AT_EXIT = 1.0


class Stderr(io.TextIOBase):
    """A thread does the writing. Lines that it cannot keep up with, or cannot write, are dropped and counted."""

    def __init__(self) -> None:
        # Unlike Queue it is reentrant, and a finalizer may log at any moment.
        self._waiting: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        self._not_queued = self._not_written = 0

    @property
    def dropped_lines(self) -> int:
        return self._not_queued + self._not_written

    def install(self, describe_gap: Callable[[int], str]) -> None:
        """Takes the place of sys.stderr. `describe_gap` makes the line that tells the reader how many it has missed."""
        # A standard descriptor that was closed would go to the next socket or file, and the log with it.
        while (spare := os.open(os.devnull, os.O_RDWR)) <= DESCRIPTOR:
            pass
        os.close(spare)
        sys.stderr = self
        threading.Thread(target=self._keep_writing, args=(describe_gap,), name="stderr", daemon=True).start()
        atexit.register(self._wait_until_written)

    def write(self, text: str) -> int:
        if self._waiting.qsize() < MOST_WAITING_WRITES:
            self._waiting.put(text)
        else:
            self._not_queued += text.count("\n")
        return len(text)

    def _keep_writing(self, describe_gap: Callable[[int], str]) -> None:
        described = 0
        while True:
            item = self._waiting.get()
            if isinstance(item, threading.Event):
                item.set()
            elif not _written(item):
                self._not_written += item.count("\n")
            missed = self.dropped_lines - described
            if missed and self._waiting.empty() and _written(describe_gap(missed)):
                described += missed

    def _wait_until_written(self) -> None:
        self._waiting.put(reached := threading.Event())
        reached.wait(FLUSH_AT_EXIT)


def _written(text: str) -> bool:
    data = text.encode(errors="backslashreplace")
    with suppress(OSError):
        while data:
            data = data[os.write(DESCRIPTOR, data) :]
    return not data


def is_the_journal() -> bool:
    """Whether stderr goes to systemd's journal. A process that was given another stderr still inherits the variable."""
    stream = os.fstat(DESCRIPTOR)
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


STDERR = Stderr()
