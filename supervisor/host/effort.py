"""How much a server has computed and moved, which shows that it works when it says nothing."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import psutil

from supervisor.host.blocking import PROC_TIMEOUT, HungError, in_thread


class Effort(NamedTuple):
    cpu_seconds: float
    moved_bytes: int
    """Read, written, or taken into memory."""
    process_names: set[str]
    """The names of the processes that these totals cover."""


async def effort_of(pid: int) -> Effort:
    """The totals of a process and its descendants; nothing for one that is so stuck that it cannot be read."""
    with suppress(HungError):
        return await in_thread(f"the process {pid}", partial(_totals, pid), PROC_TIMEOUT)
    return Effort(0, 0, set())


def _totals(pid: int) -> Effort:
    seconds, moved, names = 0.0, 0, set()
    with suppress(psutil.Error, AttributeError):  # only Linux counts I/O
        leader = psutil.Process(pid)
        for process in (leader, *leader.children(recursive=True)):
            seconds += sum(process.cpu_times()[:4])
            names.add(process.name())
            moved += process.memory_info().rss
            moved += (io := process.io_counters()).read_bytes + io.write_chars
    return Effort(seconds, moved, names)
