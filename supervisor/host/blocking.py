"""Makes calls that can hang for ever, as on a lost mount or in a GPU driver, without holding up the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypeVar

import anyio

from supervisor.core.quantities import format_duration

DISK_TIMEOUT = 30.0
"""Seconds. A disk that has spun down, or a share that is mounted on demand, can take half of this."""
PROC_TIMEOUT = 5.0
"""Seconds, for /proc, where the files of a process that is stuck in the kernel can hang too."""
T = TypeVar("T")


class HungError(OSError):
    pass


class _Call(Generic[T]):
    def __init__(self, subject: str, function: Callable[[], T], time_limit: float) -> None:
        self.outcome: Future[T] = Future()
        self.outcome.set_running_or_notify_cancel()
        self._message = f"{subject} has not answered for {format_duration(time_limit)}"
        self._deadline = anyio.current_time() + time_limit
        # Not a pool's thread: the interpreter waits for those at exit, and this one may never return.
        threading.Thread(target=self._run, args=(function,), daemon=True).start()

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self.outcome.set_result(function())
        except Exception as error:
            self.outcome.set_exception(error)

    async def wait(self) -> None:
        if anyio.current_time() < self._deadline:
            with anyio.CancelScope(deadline=self._deadline), suppress(Exception):
                await asyncio.wrap_future(self.outcome)
        if not self.outcome.done():
            raise HungError(self._message)


_latest: dict[str, _Call[Any]] = {}


async def in_thread(subject: str, function: Callable[[], T], time_limit: float = DISK_TIMEOUT) -> T:
    """Returns what the function returns or raises. Past the time limit, or cancelled, it leaves the thread behind.

    `subject` names what may hang, as in "the disk with /srv/models". Calls about one subject take turns, so it never
    has more than one thread. While that thread is overdue, every further call raises HungError at once.
    """
    while (earlier := _latest.get(subject)) and not earlier.outcome.done():
        await earlier.wait()
    call = _Call(subject, function, time_limit)
    _latest[subject] = call
    try:
        await call.wait()
    finally:
        if call.outcome.done() and _latest.get(subject) is call:
            del _latest[subject]
    return call.outcome.result()
