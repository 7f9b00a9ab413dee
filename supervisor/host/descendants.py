"""Finds a server's processes wherever they went: `timeout` and `set -m` leave its group, and `setsid` its session.

Every call blocks. A lifeline runs this file by itself if the daemon dies, so it imports only the standard library.
"""

import io
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MARK = "LLAMA_SUPERVISOR_RUN"
"""A variable that every server gets with a value of its own, and that its processes inherit."""
GONE_WITHIN = 2.0


class _Process(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int
    started: int

    @property
    def identity(self) -> tuple[int, int]:
        return self.pid, self.started


class Descendants:
    """The processes whose mark starts with `mark`, those in the leader's session, and the children of either."""

    def __init__(self, mark: str, leader: int | None = None, older_pid: int = 1) -> None:
        """They all began after `older_pid`. Earlier processes are not read, as one that is stuck hangs its reader."""
        self._variable, self._leader, self._older_pid = f"\0{MARK}={mark}".encode(), leader, older_pid
        self._seen: set[tuple[int, int]] = set()

    def find(self) -> list[_Process]:
        """One that was found once stays found, although it has no mark and loses its parent."""
        everyone = [process for name in os.listdir("/proc") if name.isdigit() and (process := _read(name))]  # noqa: PTH208
        earliest = next((process.started for process in everyone if process.pid == self._older_pid), 0)
        others = [process for process in everyone if process.started >= earliest and process.pid != os.getpid()]
        found = {process.pid: process for process in others if self._is_ours(process)}
        while children := {each.pid: each for each in others if each.parent in found and each.pid not in found}:
            found |= children
        self._seen = {process.identity for process in found.values()}
        return list(found.values())

    def terminate_strays(self) -> None:
        """Sends SIGTERM to those that a signal to the leader's group does not reach."""
        for process in self.find():
            if process.group != self._leader:
                _send(process, signal.SIGTERM)

    def kill(self) -> int:
        """Returns how many there were, once they are gone or have had `GONE_WITHIN` to go."""
        killed: set[_Process] = set()
        deadline = time.monotonic() + GONE_WITHIN
        while time.monotonic() < deadline and (alive := [each for each in self.find() if _send(each, signal.SIGKILL)]):
            killed.update(alive)
            time.sleep(0.01)
        return len({process.identity for process in killed})

    def _is_ours(self, process: _Process) -> bool:
        if process.session == self._leader or process.identity in self._seen:
            return True
        with suppress(OSError):
            return self._variable in b"\0" + Path(f"/proc/{process.pid}/environ").read_bytes()
        return False


def _read(name: str) -> _Process | None:
    """None for a process that has ended. proc_pid_stat(5) lists the fields."""
    with suppress(OSError, IndexError):
        # Every swap waits for this, once for each process of the machine, and a Path's read_bytes is much slower.
        with io.FileIO(f"/proc/{name}/stat") as stat:
            fields = stat.read(1024).rpartition(b") ")[2].split(maxsplit=20)
        if fields[0] not in b"ZX":
            return _Process(int(name), int(fields[1]), int(fields[2]), int(fields[3]), int(fields[19]))
    return None


def _send(process: _Process, number: signal.Signals) -> bool:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(process.pid, number)
        return True
    return False


if __name__ == "__main__":
    signal.alarm(int(2 * GONE_WITHIN))  # the lifeline has more to do, even if this hangs
    Descendants(sys.argv[1], int(sys.argv[2]) if sys.argv[2] else None, older_pid=os.getppid()).kill()
