"""Keeps the fleet's picture of the GPUs fresh while it matters, and leaves them alone when it does not."""

import math
from collections.abc import Callable

import anyio
from anyio import current_time

from supervisor.core.fleet import Fleet
from supervisor.core.ledger import Tenant
from supervisor.core.lifecycle import ALIVE
from supervisor.core.world import Unit
from supervisor.host.gpu.sensor import Sample, Sensor
from supervisor.host.gpu.visible import VISIBLE_DEVICES
from supervisor.runtime.bus import Bus
from supervisor.runtime.feed import Signal

WHILE_MEMORY_MOVES = 0.05
WHILE_IN_USE = 1.0
WHILE_WAITING_FOR_ROOM = 3.0
WHILE_UNREADABLE = 10.0
KEPT_OPEN = 3.0


class GpuSampler:
    def __init__(
        self, fleet: Fleet, bus: Bus, roots: Callable[[], dict[Tenant, int]], step: Callable[[], None]
    ) -> None:
        """`roots` gives the pid that each tenant's processes descend from."""
        self.latest = Sample()
        self.sampled = Signal()
        self.owners: dict[int, Tenant] = {}
        self._fleet, self._world, self._bus, self._roots, self._step = fleet, fleet.world, bus, roots, step
        self._sensor = Sensor()
        self._reading = anyio.Lock()
        self._is_open = False
        self._warned: set[str] = set()
        self._alarm = anyio.CancelScope()

    async def refresh(self, tolerance: float = 0.0) -> None:
        """Returns with a reading that began no more than `tolerance` before this call."""
        asked_at = current_time()
        async with self._reading:
            if self._world.reading_began >= asked_at - tolerance:
                return
            began = current_time()
            sample = await self._sensor.sample()
            self._is_open = True
            self._take_in(sample, began)

    async def look(self) -> None:
        await self.refresh(WHILE_MEMORY_MOVES)

    def reschedule(self) -> None:
        if (due := self._next_turn()) != self._alarm.deadline:
            self._alarm.deadline = due

    async def keep_reading(self) -> None:
        while True:
            with anyio.CancelScope(deadline=self._next_turn()) as self._alarm:
                await anyio.sleep_forever()
            if self._interval() < math.inf:
                await self.refresh()
            else:
                async with self._reading:
                    await self._sensor.release()
                    self._is_open = False

    def _next_turn(self) -> float:
        began = self._world.reading_began
        if (interval := self._interval()) < math.inf:
            return began + interval
        return began + KEPT_OPEN if self._is_open else math.inf

    def _interval(self) -> float:
        world = self._world
        if world.measuring:
            return 0.0
        units = [unit for unit in world.units.values() if unit.state in ALIVE or unit.waiting or unit.comeback]
        units = [unit for unit in units if unit.named_gpus != ()]
        if not (units or world.leases):
            return math.inf
        if not world.has_readings:
            return WHILE_UNREADABLE
        if world.returning or any(unit.parking for unit in units):
            return WHILE_MEMORY_MOVES
        in_use = world.leases or any(unit.state in ALIVE or unit.waiting for unit in units)
        return WHILE_IN_USE if in_use else WHILE_WAITING_FOR_ROOM

    def _take_in(self, sample: Sample, began: float) -> None:
        self.latest = sample
        for code in sample.problems.keys() - self._warned:
            self._warned.add(code)
            self._bus.warn(code, sample.problems[code])
        roots = self._roots()
        pids = {
            tenant: frozenset(pid for pid, holder in sample.holders.items() if root in holder.lineage)
            for tenant, root in roots.items()
        }
        self.owners = {pid: tenant for tenant, own in pids.items() for pid in own}
        self._fleet.ledger.record(sample.readings, pids, began, current_time())
        self._step()
        self.sampled.fire()

    def pinning(self, unit: Unit) -> dict[str, str]:
        """The variables that confine a unit to its `gpus`. By UUID, since CUDA numbers GPUs differently from NVML."""
        if not unit.spec.gpus:
            return {}
        known = {reading.index: reading for reading in self.latest.readings}
        if known and (missing := set(unit.spec.gpus) - known.keys()):
            self._bus.warn("gpu_missing", f"gpus names GPU {min(missing)}, which is not there", unit.name)
        names = ",".join((gpu in known and known[gpu].uuid) or str(gpu) for gpu in unit.spec.gpus)
        if any(reading.vendor == "amd" for reading in known.values()):
            return {"ROCR_VISIBLE_DEVICES": names}
        return {VISIBLE_DEVICES: names, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
