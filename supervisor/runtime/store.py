"""What the daemon remembers across its own restarts: `state.json` in the state folder."""

import time
from pathlib import Path
from typing import Literal

import anyio
import msgspec
from msgspec import Struct

from supervisor.core.world import Learned
from supervisor.host.paths import write_atomically
from supervisor.runtime.bus import Bus
from supervisor.runtime.feed import Signal

MOST_UNITS = 1000


class UnitRecord(Struct):
    identity: str
    learned: Learned
    stopped: bool = False


class StateFile(Struct):
    version: Literal[1]
    units: dict[str, UnitRecord]


class Store:
    """The records are live objects, which the fleet goes on changing; `touch` says that it may have."""

    def __init__(self, state_dir: Path, bus: Bus) -> None:
        self.folder = state_dir
        self._path = state_dir / "state.json"
        self._bus = bus
        self._state = self._load()
        self._written = msgspec.json.encode(self._state)
        self._failing = False
        self._touched = Signal()
        self._writing = anyio.Lock()

    def record(self, name: str, identity: str, *, afresh: bool = False) -> UnitRecord:
        units = self._state.units
        record = units[name] = units.pop(name, UnitRecord(identity, Learned()))
        if afresh or record.identity != identity:
            record.identity, record.learned = identity, Learned()
        while len(units) > MOST_UNITS:
            del units[next(iter(units))]
        return record

    def mark_stopped(self, name: str, *, stopped: bool) -> None:
        if record := self._state.units.get(name):
            record.stopped = stopped
        self.touch()

    def touch(self) -> None:
        self._touched.fire()

    async def keep_saved(self) -> None:
        while True:
            await self.save()
            await self._touched.wait()

    async def save(self) -> None:
        async with self._writing:
            while (content := msgspec.json.encode(self._state)) != self._written:
                try:
                    await anyio.to_thread.run_sync(write_atomically, self._path, content)
                except OSError as error:
                    if not self._failing:
                        self._bus.warn("state_not_saved", f"{self._path} cannot be written: {error}")
                    self._failing = True
                    return
                self._written, self._failing = content, False

    def _load(self) -> StateFile:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=StateFile)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, RecursionError) as error:
            aside = self._path.rename(self._path.with_name(f"state.json.unreadable-{time.time_ns()}"))
            self._bus.warn("state_unreadable", f"{self._path} cannot be read ({error}); it is kept as {aside.name}")
        return StateFile(1, {})
