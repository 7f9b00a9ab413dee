"""Reads the GPUs, as often as their memory may be changing. Only `keep_reading` ever calls the driver."""

import math
import os
from collections.abc import Awaitable, Callable

import anyio
from anyio import current_time

from supervisor.core.unit import JobState
from supervisor.core.world import Holder, World
from supervisor.host.gpu.sensor import Sample, Sensor
from supervisor.runtime.bus import Bus
from supervisor.runtime.feed import Signal

WHILE_MEMORY_MOVES = 0.05
WHILE_IN_USE = 1.0
WHILE_WAITING_FOR_ROOM = 3.0
WHILE_UNREADABLE = 10.0
KEPT_OPEN = 3.0
FRESH_ENOUGH_TO_SHOW = 0.05


class GpuSampler:
    def __init__(
        self,
        world: World,
        bus: Bus,
        root_pids: Callable[[], dict[Holder, int]],
        before_reading: Callable[[], Awaitable[None]],
        on_reading: Callable[[dict[Holder, frozenset[int]], float], None],
    ) -> None:
        """`root_pids` gives the process from which each holder's descend. `on_reading` gets all of their pids."""
        self.latest = Sample()
        self.sampled = Signal()
        self.holder_of_pid: dict[int, Holder] = {}
        self._world, self._bus, self._root_pids, self._on_reading = world, bus, root_pids, on_reading
        self._before_reading = before_reading
        self._sensor = Sensor()
        self._wanted_since = -math.inf
        self._is_open = False
        self._warned: set[str] = set()
        self._alarm = anyio.CancelScope()

    async def read(self, max_age: float = 0.0) -> None:
        """Waits for a reading that began no more than `max_age` before this call."""
        since = current_time() - max_age
        self._wanted_since = max(self._wanted_since, since)
        self.reschedule()
        while self._world.reading_began < since:
            await self.sampled.wait()

    def reschedule(self) -> None:
        if (due := self._next_turn()) != self._alarm.deadline:
            self._alarm.deadline = due

    async def keep_reading(self) -> None:
        while True:
            with anyio.CancelScope(deadline=self._next_turn()) as self._alarm:
                await anyio.sleep_forever()
            if self._is_open and self._interval() == math.inf:
                await self._sensor.release()
                self._is_open = False
            else:
                began, self._is_open = current_time(), True
                await self._before_reading()
                self._report(await self._sensor.sample(), began)

    def _next_turn(self) -> float:
        began = self._world.reading_began
        if (interval := self._interval()) < math.inf:
            return began + interval
        return began + KEPT_OPEN if self._is_open else math.inf

    def _interval(self) -> float:
        world = self._world
        if world.awaits_reading or world.reading_began < self._wanted_since:
            return 0.0
        units = [unit for unit in world.units.values() if unit.process or unit.requests.waiting or unit.target.restart]
        units = [unit for unit in units if unit.named_gpus != ()]
        if not (units or world.leases):
            return math.inf
        if not world.has_readings:
            return WHILE_UNREADABLE
        if world.pending_releases or any(unit.jobs is JobState.RELEASING_MEMORY for unit in units):
            return WHILE_MEMORY_MOVES
        has_jobs = any(not lease.is_unasked for lease in world.leases.values())
        in_use = has_jobs or any(unit.process or unit.requests.waiting for unit in units)
        return WHILE_IN_USE if in_use else WHILE_WAITING_FOR_ROOM

    def _report(self, sample: Sample, began: float) -> None:
        self.latest = sample
        for code in sample.problems.keys() - self._warned:
            self._warned.add(code)
            self._bus.warn(code, sample.problems[code])
        pids = {
            holder: frozenset(pid for pid, process in sample.processes.items() if root in process.lineage)
            for holder, root in self._root_pids().items()
        }
        self.holder_of_pid = {pid: holder for holder, own in pids.items() for pid in own}
        # Nothing that we started may pass for a program in `yield_to`, even once its unit's run is over.
        for pid, process in sample.processes.items():
            if os.getpid() in process.lineage and pid not in self.holder_of_pid:
                for reading in sample.readings:
                    reading.process_names.pop(pid, None)
        self._on_reading(pids, began)
        self.sampled.fire()
