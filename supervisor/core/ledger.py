"""From readings of the GPUs to who holds what, and from there to footprints."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from msgspec import Struct

from supervisor.core import room
from supervisor.core.lifecycle import RUNNING, SERVING, State
from supervisor.core.quantities import MIB
from supervisor.core.world import Gpu, Lease, PerGpu, Returning, Unit, World

RELEASE_TIME = 5.0
"""How long a driver gets to hand back the memory of a process that has gone."""
NOISE = 8 * MIB

Tenant = Unit | Lease


class Reading(Struct, frozen=True):
    index: int
    uuid: str
    name: str
    total: int
    free: int
    processes: dict[int, int] = {}
    """Bytes by pid, for those processes that have a figure and that this machine can see."""
    process_names: dict[int, str] = {}
    vendor: Literal["nvidia", "amd"] = "nvidia"
    utilisation: int | None = None
    temperature: int | None = None
    power_watts: float | None = None
    throttled: tuple[str, ...] = ()


class Ledger:
    def __init__(self, world: World) -> None:
        self._world = world
        self._previous: dict[int, Reading] = {}
        self._previous_at = -math.inf
        self._figures: dict[int, dict[Tenant, int]] = {}

    def record(
        self, readings: Sequence[Reading], pids: Mapping[Tenant, frozenset[int]], began: float, now: float
    ) -> None:
        """Take in a look at the GPUs; an empty one says that they cannot be read."""
        world = self._world
        world.reading_began, world.measured_at = began, now
        world.measuring, world.has_readings = False, bool(readings)
        declared = {index: Gpu(size, size) for index, size in enumerate(world.gpu.sizes)}
        ours = frozenset().union(*pids.values())
        world.gpus = {reading.index: _as_gpu(reading, ours) for reading in readings} or declared
        tenants: list[Tenant] = [unit for unit in world.units.values() if unit.state in RUNNING]
        tenants += world.leases.values()
        present = {reading.index for reading in readings}
        for tenant in tenants:
            tenant.held = {gpu: size for gpu, size in tenant.held.items() if gpu in present}
        for reading in readings:
            self._attribute(reading, tenants, pids)
        self._previous, self._previous_at = {reading.index: reading for reading in readings}, now
        world.returning = {
            gpu: owed
            for gpu, owed in world.returning.items()
            if readings and gpu in world.gpus and now < owed.until and world.gpus[gpu].free < owed.free - owed.slack
        }
        for tenant in tenants:
            if isinstance(tenant, Unit):
                tenant.peak_held = _larger(tenant.held, tenant.peak_held)
                self.learn(tenant)

    def _may_use(self, tenant: Tenant, gpu: int) -> bool:
        if isinstance(tenant, Lease):
            return tenant.gpu == gpu and tenant.expires is not None
        return gpu in room.allowed_gpus(self._world, tenant)

    def _has_figures(self, tenant: Tenant) -> bool:
        return any(tenant in figures for figures in self._figures.values())

    def _attribute(self, reading: Reading, tenants: list[Tenant], pids: Mapping[Tenant, frozenset[int]]) -> None:
        """By process where there are figures. Otherwise the GPU's change goes to the tenant likeliest to cause it."""
        gpu, earlier_figures = reading.index, self._figures.get(reading.index, {})
        figures = self._figures[gpu] = {
            tenant: sum(reading.processes[pid] for pid in own)
            for tenant in tenants
            if (own := pids.get(tenant, frozenset()) & reading.processes.keys())
        }
        for tenant in tenants:
            if tenant in figures or tenant in earlier_figures:
                _set_held(tenant, gpu, figures.get(tenant, 0))
        unseen = [tenant for tenant in tenants if tenant not in figures and tenant not in earlier_figures]
        unseen = [tenant for tenant in unseen if self._may_use(tenant, gpu) and not self._has_figures(tenant)]
        suspect = max(filter(self._activity, unseen), key=self._activity, default=None)
        previous = self._previous.get(gpu)
        if suspect is None or previous is None or gpu in self._world.returning:
            return
        if isinstance(suspect, Lease) or suspect.traits.opaque:
            explained = sum(figures.values()) - sum(earlier_figures.values())
        else:
            explained = sum(reading.processes.values()) - sum(previous.processes.values())
        change = previous.free - reading.free - explained
        if isinstance(suspect, Unit) and suspect.state is State.STARTING:
            change = self._share_growth(change, gpu, unseen, since=suspect.launched_at)
        _set_held(suspect, gpu, suspect.held.get(gpu, 0) + change)

    def _share_growth(self, growth: int, gpu: int, unseen: list[Tenant], since: float) -> int:
        """Units that load side by side each get what is expected of them first. Returns what is left."""
        for unit in unseen:
            if isinstance(unit, Unit) and (unit.state is State.STARTING or unit.last_used >= since):
                held = unit.held.get(gpu, 0)
                expected = room.footprint(self._world, unit, parked=unit.parked) or {}
                share = max(min(growth, expected.get(gpu, 0) - held), 0)
                _set_held(unit, gpu, held + share)
                growth -= share
        return growth

    def _activity(self, tenant: Tenant) -> int:
        if isinstance(tenant, Lease):
            return 1
        if tenant.state is State.STARTING:
            return 3
        return (
            2
            if tenant.working or tenant.parking or tenant.last_used > self._previous_at
            else int(tenant.observed.self_sleeping)
        )

    def learn(self, unit: Unit) -> None:
        if not self._world.has_readings or unit.state not in SERVING or unit.cramped:
            return
        held = {gpu: size for gpu, size in unit.held.items() if size >= NOISE}
        known = unit.learned.footprints.get(unit.profile.name)
        if not unit.traits.elastic:
            unit.learned.footprints[unit.profile.name] = _larger(held, known or {})
        elif unit.parked and (known is None or sum(held.values()) < sum(known.values())):
            unit.learned.footprints[unit.profile.name] = held

    def vacate(self, tenant: Tenant, gone_at: float | None = None) -> None:
        """Expect the tenant's memory back. Its last reading is the measure, so memory that is free already counts."""
        world = self._world
        for gpu, size in tenant.held.items():
            owed = world.returning.get(gpu) or Returning(world.gpus[gpu].free, 0, math.inf)
            world.returning[gpu] = Returning(owed.free + size, owed.slack + size // 10, math.inf)
        tenant.held = {}
        if not any(other.state is State.STOPPING for other in world.units.values()):
            until = (self._previous_at if gone_at is None else gone_at) + RELEASE_TIME
            world.returning = {
                gpu: replace(owed, until=min(owed.until, until)) for gpu, owed in world.returning.items()
            }
        world.measured_at = -math.inf


def _as_gpu(reading: Reading, our_pids: frozenset[int]) -> Gpu:
    outsiders = {
        f"{reading.process_names.get(pid, 'a program')} (pid {pid})": size
        for pid, size in reading.processes.items()
        if pid not in our_pids
    }
    return Gpu(reading.total, reading.free, reading.uuid, outsiders)


def _larger(one: PerGpu, other: PerGpu) -> PerGpu:
    return {gpu: max(one.get(gpu, 0), other.get(gpu, 0)) for gpu in {*one, *other}}


def _set_held(tenant: Tenant, gpu: int, size: int) -> None:
    if size > 0:
        tenant.held[gpu] = size
    else:
        tenant.held.pop(gpu, None)
