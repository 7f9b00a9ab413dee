"""Makes calls that can hang for ever, as on a lost mount or in a GPU driver, without holding up the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import anyio

from supervisor.core.quantities import format_duration

DISK_TIMEOUT = 30.0
"""Seconds. A disk that has spun down, or a share that is mounted on demand, can take half of this."""
SLOW_DISK = 2.0
"""Seconds for which one unit's disk may hold up the others."""
PROC_TIMEOUT = 5.0
"""Seconds, for /proc, where the files of a process that is stuck in the kernel can hang too."""
T = TypeVar("T")


class HungError(OSError):
    pass


class _Call(NamedTuple):
    outcome: Future[Any]
    deadline: float
    overdue: str


_unfinished: dict[str, _Call] = {}


async def in_thread(subject: str, function: Callable[[], T], time_limit: float = DISK_TIMEOUT) -> T:
    """Returns what the function returns or raises. Past the time limit, or cancelled, it leaves the thread behind.

    `subject` names what may hang, as in "the disk with /srv/models". Calls about one subject take turns, so it never
    has more than one thread. While that thread is overdue, every further call raises HungError at once.
    """
    outcome, overdue = Future[T](), f"{subject} has not answered for {format_duration(time_limit)}"
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            end = partial(outcome.set_result, function())
        except Exception as error:
            end = partial(outcome.set_exception, error)
        del _unfinished[subject]
        end()

    while True:
        call = _Call(outcome, monotonic() + time_limit, overdue)
        # setdefault is atomic, which matters since another thread may have an event loop of its own.
        if (earlier := _unfinished.setdefault(subject, call)) is call:
            break
        await _wait_for(earlier)
    try:
        # Not a pool's thread: the interpreter waits for those at exit, and this one may never return.
        threading.Thread(target=run, daemon=True).start()
    except RuntimeError as error:
        del _unfinished[subject]
        raise HungError(f"{subject} cannot be asked: {error}") from None
    await _wait_for(call)
    return outcome.result()


async def _wait_for(call: _Call) -> None:
    if (left := call.deadline - monotonic()) > 0:
        with anyio.move_on_after(left), suppress(Exception):
            await asyncio.wrap_future(call.outcome)
    if not call.outcome.done():
        raise HungError(call.overdue)
