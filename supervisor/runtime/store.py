"""What the daemon remembers across its own restarts: `state.json` in the state folder."""

import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from supervisor.core.spec import UnitSpec
from supervisor.core.unit import Blueprint, Definition, Learned, Unit
from supervisor.host.blocking import in_thread
from supervisor.host.paths import write_atomically
from supervisor.host.stamps import fingerprint
from supervisor.runtime.bus import Bus
from supervisor.runtime.feed import Signal

FILE_NAME = "state.json"
MOST_UNITS = 1000
WRITE_TIMEOUT = 10.0


class UnitRecord(Struct):
    identity: str
    learned: Learned
    stopped: bool = False


class StateFile(Struct, omit_defaults=True):
    version: Literal[1]
    units: dict[str, UnitRecord]
    ports: dict[str, int] = {}
    """By unit: the ${PORT} of its running server, if its `stop_command` needs that."""

    def blueprint(self, definition: Definition) -> Blueprint:
        """What was learned under another identity is left out."""
        record = self.units.get(definition.spec.name, UnitRecord("", Learned()))
        learned = record.learned if record.identity == definition.identity else Learned()
        return Blueprint(definition, learned, record.stopped)

    def identity(self, spec: UnitSpec) -> str:
        return record.identity if (record := self.units.get(spec.name)) else ""


def read_state(state_dir: Path) -> StateFile:
    """For a program other than the daemon. A file that cannot be read is left alone, and counts as empty."""
    with suppress(OSError, ValueError, RecursionError):
        return msgspec.json.decode((state_dir / FILE_NAME).read_bytes(), type=StateFile)
    return StateFile(1, {})


class Store:
    def __init__(self, state_dir: Path, bus: Bus) -> None:
        self.folder = state_dir
        self.owner = fingerprint(str(state_dir))
        """Names the daemons that use this folder, of which only one runs at a time."""
        self._path = state_dir / FILE_NAME
        self._bus = bus
        self._state = self._load()
        self._written = msgspec.json.encode(self._state)
        self._failing = False
        self._touched = Signal()
        self._writing = anyio.Lock()

    def blueprint(self, definition: Definition) -> Blueprint:
        return self._state.blueprint(definition)

    def identity(self, spec: UnitSpec) -> str:
        return self._state.identity(spec)

    def last_port(self, unit: str) -> int | None:
        return self._state.ports.get(unit)

    async def save_port(self, unit: str, port: int) -> None:
        self._state.ports[unit] = port
        await self.save()

    def forget_port(self, unit: str) -> None:
        """Another program may have it by the time that the next daemon runs the `stop_command`."""
        if self._state.ports.pop(unit, None):
            self._touched.fire()

    def update(self, units: Iterable[Unit]) -> None:
        records = self._state.units
        for unit in units:
            record = UnitRecord(unit.latest.definition.identity, unit.latest.learned, unit.is_stopped)
            if unit.latest.definition.file_problems and (earlier := records.get(unit.name)):
                record = replace(earlier, stopped=unit.is_stopped)  # its disk may come back
            if record != records.get(unit.name):
                records.pop(unit.name, None)  # so that the oldest record comes first
                records[unit.name] = record
                self._touched.fire()
        while len(records) > MOST_UNITS:
            del records[oldest := next(iter(records))]
            self._state.ports.pop(oldest, None)

    async def keep_saved(self) -> None:
        while True:
            await self.save()
            await self._touched.wait()

    async def save(self) -> None:
        async with self._writing:
            while (content := msgspec.json.encode(self._state)) != self._written:
                try:
                    write = partial(write_atomically, self._path, content)
                    await in_thread(f"the disk with {self._path}", write, WRITE_TIMEOUT)
                except OSError as error:
                    if not self._failing:
                        message = f"{self._path} cannot be written: {error}; units are measured again after a restart"
                        self._bus.warn("state_not_saved", message)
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
            message = f"{self._path} cannot be read ({error}), so units are measured again; it is kept as {aside.name}"
            self._bus.warn("state_unreadable", message)
        return StateFile(1, {})
