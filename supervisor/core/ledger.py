"""From readings of the GPUs to who holds what, and from there to footprints."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from supervisor.core import cards
from supervisor.core.events import WarningEvent
from supervisor.core.footprints import footprint
from supervisor.core.lifecycle import RUNNING, SERVING, State
from supervisor.core.profile import ubatch_in_use
from supervisor.core.quantities import MIB
from supervisor.core.unit import JobState, PerGpu, Process, Unit
from supervisor.core.world import Gpu, Holder, Lease, PendingRelease, World

RELEASE_TIME = 5.0
"""How long a driver gets to hand back the memory of a process that has gone."""
NOISE = 8 * MIB


class Reading(Struct, frozen=True):
    index: int
    uuid: str
    name: str
    total: int
    free: int
    processes: dict[int, int] = {}
    """Bytes by pid, for those processes that have a figure and that this machine can see."""
    process_names: dict[int, tuple[str, ...]] = {}
    """By pid, also for a process with no figure: what it is called, its own name first and then its ancestors'."""
    vendor: Literal["nvidia", "amd"] = "nvidia"
    is_integrated: bool = False
    utilisation: int | None = None
    temperature: int | None = None
    power_watts: float | None = None
    throttled: tuple[str, ...] = ()


class Ledger:
    """Used only inside `Fleet.tell`."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._previous: dict[int, Reading] = {}
        self._previous_at = -math.inf
        self._figures: dict[int, dict[Holder, int]] = {}
        """By GPU: the bytes that the driver lists for each holder's processes."""

    def record(
        self, readings: Sequence[Reading], pids: Mapping[Holder, frozenset[int]], began: float, now: float
    ) -> list[WarningEvent]:
        world = self._world
        world.reading_began, world.reading_ended = began, now
        world.awaits_reading, world.has_readings = False, bool(readings)
        declared = {index: Gpu(size, size) for index, size in enumerate(world.gpu_spec.sizes)}
        ours = frozenset().union(*pids.values())
        world.gpus = {reading.index: _as_gpu(reading, ours) for reading in readings} or declared
        holders: list[Holder] = [unit for unit in world.units.values() if unit.state in RUNNING]
        holders += world.leases.values()
        shares = {reading.index: self._attribute(reading, holders, pids) for reading in readings}
        self._previous, self._previous_at = {reading.index: reading for reading in readings}, now
        world.pending_releases = {
            gpu: release
            for gpu, release in world.pending_releases.items()
            if gpu in shares and now < release.give_up_at
            if world.gpus[gpu].free < release.free_after - release.tolerance
        }
        warnings = []
        for holder in holders:
            held = {gpu: share[holder] for gpu, share in shares.items() if share[holder] > 0}
            if isinstance(holder, Lease):
                holder.held = held
            elif process := holder.process:
                holder.process = replace(process, held=held, peak_held=_larger(held, process.peak_held))
                warnings.append(self._learn_gpus(holder, holder.process))
                self.learn_footprint(holder)
        return list(filter(None, warnings))

    def _attribute(
        self, reading: Reading, holders: list[Holder], pids: Mapping[Holder, frozenset[int]]
    ) -> dict[Holder, int]:
        """What each holds on one GPU. Without figures by process, the GPU's change goes to the likeliest cause."""
        gpu, earlier = reading.index, self._figures.get(reading.index, {})
        figures = self._figures[gpu] = {
            holder: sum(reading.processes[pid] for pid in own)
            for holder in holders
            if (own := pids.get(holder, frozenset()) & reading.processes.keys())
        }
        held = {holder: 0 if holder in earlier else holder.held.get(gpu, 0) for holder in holders} | figures
        listed = {holder for each in (earlier, *self._figures.values()) for holder in each}
        unlisted = [holder for holder in holders if holder not in listed and self._may_use(holder, gpu)]
        suspect = max(filter(self._activity, unlisted), key=self._activity, default=None)
        previous = self._previous.get(gpu)
        if suspect is None or previous is None or gpu in self._world.pending_releases:
            return held
        if isinstance(suspect, Lease) or suspect.traits.is_wrapped:
            explained = sum(figures.values()) - sum(earlier.values())
        else:
            explained = sum(reading.processes.values()) - sum(previous.processes.values())
        growth = previous.free - reading.free - explained
        if isinstance(suspect, Unit) and suspect.state is State.STARTING:
            # Units that load side by side each get what is expected of them first.
            for unit in (holder for holder in unlisted if isinstance(holder, Unit)):
                if unit.state is State.STARTING or unit.requests.last_used >= suspect.status.since:
                    share = max(min(growth, (footprint(self._world, unit) or {}).get(gpu, 0) - held[unit]), 0)
                    held[unit], growth = held[unit] + share, growth - share
        return held | {suspect: held[suspect] + growth}

    def _may_use(self, holder: Holder, gpu: int) -> bool:
        if isinstance(holder, Lease):
            return holder.gpu == gpu and holder.expires is not None
        return gpu in cards.allowed_gpus(self._world, holder)

    def _activity(self, holder: Holder) -> int:
        """How likely the holder is to have allocated or freed memory since the last reading, from 0 to 3."""
        if isinstance(holder, Lease):
            return 1
        if holder.state is State.STARTING:
            return 3
        was_used = holder.is_working or holder.requests.last_used > self._previous_at
        return 2 if was_used or holder.jobs is JobState.RELEASING_MEMORY else int(holder.observed.self_sleeping)

    def _learn_gpus(self, unit: Unit, process: Process) -> WarningEvent | None:
        """Early in a load, a process may have no more than a context, and that on a GPU which it only looks at."""
        world, peak = self._world, process.peak_held
        is_listed = any(unit in figures for figures in self._figures.values())
        if not (is_listed and peak) or unit.uses_no_gpu or cards.has_lost_its_split(unit):
            return None
        if world.reading_began < process.ready_at and max(peak.values()) <= cards.MORE_THAN_A_CONTEXT:
            return None
        seen, learned = cards.sighted_on(world, unit, peak), unit.learned
        if seen == frozenset(learned.seen_on or ()):
            return None
        warning = cards.wrong_gpu_warning(world, unit, seen)
        if warning and (pressure := unit.sizing.pressure):
            # It was reduced by the figures of a GPU that it does not use, so the full profile is worth another try.
            unit.sizing = replace(unit.sizing, pressure=replace(pressure, free=0))
            learned = replace(learned, pressure=unit.sizing.pressure)
        footprints = {name: kept for name, each in learned.footprints.items() if (kept := _on(seen, each)) or not each}
        unit.learned = replace(learned, seen_on=tuple(sorted(seen)), footprints=footprints)
        return warning

    def learn_footprint(self, unit: Unit) -> None:
        """A footprint is a unit's peak. For an elastic unit it is the least that it keeps after releasing memory.

        A bare context on another GPU is left out, or units on different GPUs would evict each other.
        """
        if not self._world.has_readings or unit.state not in SERVING or unit.is_fit_reduced:
            return
        gpus = cards.allowed_gpus(self._world, unit)
        held = {gpu: size for gpu, size in unit.held.items() if size >= NOISE and gpu in gpus}
        footprint = known = unit.learned.footprints.get(unit.profile.name)
        if not unit.traits.elastic:
            footprint = _larger(held, known or {})
        elif unit.has_released_memory and (known is None or sum(held.values()) < sum(known.values())):
            footprint = held
        if footprint != known:
            unit.learned = replace(unit.learned, footprints=unit.learned.footprints | {unit.profile.name: footprint})
        batch = min(unit.observed.longest_prefill, ubatch_in_use(unit.profile, unit.observed, unit.traits))
        if batch > (batches := unit.learned.largest_batch).get(unit.profile.name, 0):
            unit.learned = replace(unit.learned, largest_batch=batches | {unit.profile.name: batch})

    def expect_release(self, held: PerGpu, gone_at: float | None = None) -> None:
        """Expect this memory to come free. The last reading is the measure, so memory that is free already counts."""
        world, releases = self._world, self._world.pending_releases
        for gpu, size in held.items():
            earlier = releases.get(gpu) or PendingRelease(world.gpus[gpu].free, 0, math.inf)
            releases[gpu] = PendingRelease(earlier.free_after + size, earlier.tolerance + size // 10, math.inf)
        if not any(other.state is State.STOPPING for other in world.units.values()):
            latest = (self._previous_at if gone_at is None else gone_at) + RELEASE_TIME
            releases |= {gpu: replace(each, give_up_at=min(each.give_up_at, latest)) for gpu, each in releases.items()}
        world.reading_ended = -math.inf


def _as_gpu(reading: Reading, our_pids: frozenset[int]) -> Gpu:
    outsiders = {
        f"{reading.process_names.get(pid, ['a program'])[0]} (pid {pid})": size
        for pid, size in reading.processes.items()
        if pid not in our_pids
    }
    return Gpu(reading.total, reading.free, reading.uuid, outsiders, reading.is_integrated)


def _on(gpus: frozenset[int], memory: PerGpu) -> PerGpu:
    return {gpu: size for gpu, size in memory.items() if gpu in gpus}


def _larger(one: PerGpu, other: PerGpu) -> PerGpu:
    return {gpu: max(one.get(gpu, 0), other.get(gpu, 0)) for gpu in {*one, *other}}
