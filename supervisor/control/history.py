"""Reads the history off the event loop, one query at a time."""

import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import anyio

from supervisor.gateway.errors import ApiError
from supervisor.recorder.recorder import Recorder

T = TypeVar("T")


class HistoryReader:
    def __init__(self, recorder: Recorder) -> None:
        self._path, self._opened, self._one_at_a_time = recorder.path, recorder.opened, anyio.Lock()

    async def read(self, query: Callable[[Path], T]) -> T:
        await self._opened.wait()
        try:
            async with self._one_at_a_time:
                return await anyio.to_thread.run_sync(query, self._path)
        except sqlite3.Error as error:
            remedy = "try again, and if it lasts, close whatever holds the file or move it aside"
            raise ApiError(503, "history_unavailable", f"{self._path} cannot be read: {error}; {remedy}") from None
