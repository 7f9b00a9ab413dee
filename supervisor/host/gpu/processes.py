"""What the processes that a driver lists are called, and whom they descend from. Every call here blocks."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

LONGEST_COMM = 15
"""Bytes. The kernel cuts a process's name there."""
LONGEST_NAME = 200


@dataclass(frozen=True)
class GpuProcess:
    names: tuple[str, ...]
    """Its own first, and then its ancestors'."""
    lineage: frozenset[int]
    """The process's pid, its ancestors' and its group's."""

    @property
    def name(self) -> str:
        return self.names[0]


def identify(pids: Iterable[int]) -> dict[int, GpuProcess]:
    """Leaves out a process that has gone, or that cannot be seen from here."""
    return {pid: process for pid in pids if (process := _identify(pid))}


def _identify(pid: int) -> GpuProcess | None:
    names: list[str] = []
    groups: dict[int, int] = {}
    member = pid
    with suppress(OSError, ValueError):  # an ancestor may have gone, or be hidden
        while member and member not in groups:
            comm, _, rest = Path(f"/proc/{member}/stat").read_bytes().partition(b"(")[2].rpartition(b")")
            _, parent, group, *later = rest.split()
            names += _names(member, later[16], comm)
            groups[member], member = int(group), int(parent)
    return GpuProcess(tuple(names), frozenset({*groups, groups[pid]})) if groups else None


@lru_cache(maxsize=1024)
def _names(pid: int, _started_at: bytes, comm: bytes) -> tuple[str, ...]:
    """The kernel's name for it, and its program's: a game under Wine can be "GameThread" and "Z:\\games\\Game.exe".

    Remembered, because reading a command line waits for a lock that a busy process may hold for long.
    """
    words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    files = [re.split(rb"[/\\]", word)[-1] for word in words[:3]]  # a script follows its interpreter and one option
    if len(comm) == LONGEST_COMM:
        comm = next((file for file in files if file.startswith(comm)), comm)
    return tuple(name.decode(errors="replace")[:LONGEST_NAME] for name in dict.fromkeys((comm, files[0] or comm)))
