"""Gives GPUs up to outside programs that have not asked for them.

A program named in `yield_to` holds a lease. Any other gets only the headroom, and only from idle units that it has
crowded since they started. This module follows the programs and says who is in their way; sharing.py evicts.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from supervisor.core import commands, room, sentences
from supervisor.core.claim import Refusal
from supervisor.core.events import WarningEvent
from supervisor.core.footprints import gpus_of
from supervisor.core.ledger import NOISE, Reading
from supervisor.core.lifecycle import RUNNING, SERVING, State
from supervisor.core.quantities import format_size
from supervisor.core.step import Step
from supervisor.core.unit import JobState, Unit
from supervisor.core.workers import units_on_worker
from supervisor.core.world import Holder, Lease, OutsideAtStart, OutsideUse, World

UNSEEN_TTL = 30.0
"""Seconds that a program keeps its lease on a GPU that can no longer be read."""


def follow_programs(step: Step, readings: Sequence[Reading], pids: Mapping[Holder, frozenset[int]]) -> None:
    """Comes after the ledger has recorded the same readings."""
    world, before = step.world, step.world.outside
    for lease in _program_leases(world):
        lease.held = {}  # its memory stays that of an outside program, whatever the ledger guessed
    world.outside = {each.index: _outside_use(world, each, before.get(each.index), pids) for each in readings}
    _note_starts(world, before)
    _update_leases(step, readings, pids)
    _warn_of_units_that_stay(step)


# What outside programs hold


def _outside_use(
    world: World, reading: Reading, before: OutsideUse | None, pids: Mapping[Holder, frozenset[int]]
) -> OutsideUse:
    holders: list[Holder] = [*world.units.values(), *world.leases.values()]
    unexplained = reading.total - reading.free - sum(holder.held.get(reading.index, 0) for holder in holders)
    listed = frozenset(reading.process_names)
    if before is None:
        return OutsideUse(unexplained, unexplained, reading.free, listed, {})
    # What a server leaves behind for a moment is unexplained too, but does not make the free memory fall.
    growth = max(min(unexplained - before.unexplained, before.free - reading.free), 0)
    contained = _in_containers(world, reading, before, pids)
    return OutsideUse(min(before.held + growth, unexplained), unexplained, reading.free, listed, contained)


def _in_containers(
    world: World, reading: Reading, before: OutsideUse, pids: Mapping[Holder, frozenset[int]]
) -> dict[int, Unit]:
    """A server in a container does not descend from its unit's process. It is known by appearing during the start."""
    unseen = [unit for unit in room.units_on(world, (reading.index,)) if unit.traits.is_wrapped and not pids.get(unit)]
    starting = next((unit for unit in unseen if unit.state is State.STARTING), None)
    owners = {pid: before.contained.get(pid) if pid in before.listed else starting for pid in reading.process_names}
    return {pid: unit for pid, unit in owners.items() if unit and unit in unseen}


def _note_starts(world: World, before: Mapping[int, OutsideUse]) -> None:
    """A unit is launched on a fresh reading, so the one before this has what it found."""
    starts = world.outside_at_start = {u: s for u, s in world.outside_at_start.items() if world.units.get(u.name) is u}
    for unit in world.units.values():
        if unit.process and (unit not in starts or starts[unit].launched_at != unit.process.launched_at):
            starts[unit] = OutsideAtStart(unit.process.launched_at, {gpu: use.held for gpu, use in before.items()})
    for start in starts.values():
        start.held = {gpu: start.held.get(gpu, use.held) for gpu, use in world.outside.items()}


# Programs that are named in `yield_to`


def leases_against(world: World, unit: Unit) -> list[Lease]:
    """The leases of the named programs that are on the unit's GPUs."""
    return [lease for lease in _program_leases(world) if lease.gpu in gpus_of(world, unit)]


def _program_leases(world: World) -> list[Lease]:
    return [lease for lease in world.leases.values() if lease.is_unasked]


def _update_leases(step: Step, readings: Sequence[Reading], pids: Mapping[Holder, frozenset[int]]) -> None:
    world, ours = step.world, frozenset().union(*pids.values())
    listed = {lease.id: lease for reading in readings for lease in _leases_due(world, reading, ours, step.now)}
    for lease in _program_leases(world):
        if due := listed.pop(lease.id, None):
            lease.program_bytes, lease.expires = due.program_bytes, due.expires
        elif lease.gpu in world.outside:
            commands.end_lease(step, lease, Refusal("released", f"{lease.note} has left GPU {lease.gpu}"))
        elif lease.expires == math.inf:
            lease.expires = step.now + UNSEEN_TTL
    world.leases |= listed
    step.effects += (lease.event("granted") for lease in listed.values())


def _leases_due(world: World, reading: Reading, ours: frozenset[int], now: float) -> Iterator[Lease]:
    gpu, programs = reading.index, Counter[str]()
    for pid in sorted(reading.process_names.keys() - ours - world.outside[gpu].contained.keys()):
        if name := named_program(reading.process_names[pid], world.gpu_spec.yield_to):
            programs[name] += reading.processes.get(pid, 0)
    for name, size in programs.items():
        lease_id = f"{zlib.crc32(f'{gpu} {name}'.encode()):08x}"
        yield Lease(lease_id, gpu, None, UNSEEN_TTL, now, name, expires=math.inf, program_bytes=size)


def named_program(names: Sequence[str], patterns: Sequence[str]) -> str | None:
    """The furthest ancestor that matches, so that all the processes of one game are one program."""
    matches = (name for name in reversed(names) for each in patterns if fnmatchcase(name.casefold(), each.casefold()))
    return next(matches, None)


# Programs that are not


def next_to_give_way(world: World, gpu: int, now: float) -> Unit | None:
    """The idle unit that is to free memory for outside programs. One goes at a time, so that no more go than must."""
    if gpu in world.pending_releases:
        return None
    lacking = world.gpu_spec.headroom - world.gpus[gpu].free

    def order(unit: Unit) -> tuple[bool, int, int, float]:
        is_at_it = unit.jobs is JobState.RELEASING_MEMORY
        return not is_at_it, unit.spec.priority, -min(unit.held[gpu], lacking), unit.requests.last_used

    idle = (unit for unit in _crowded_units(world, gpu) if not (unit.is_working or unit.requests.waiting))
    return min((unit for unit in idle if not reason_to_stay(world, unit, now)), key=order, default=None)


def would_be_crowded(world: World, unit: Unit, demand: room.Demand) -> bool:
    """Whether a unit that starts unasked would take back the headroom that it owes since its last start."""
    previous = unit.previous_process
    memory = demand.memory if demand.memory is not None else previous.peak_held if previous else {}
    return any(
        _is_crowded(world, unit, gpu, room.available(world, gpu, room.units_on(world, (gpu,))) - memory[gpu])
        for gpu in memory.keys() & world.outside.keys()
    )


def _crowded_units(world: World, gpu: int) -> list[Unit]:
    holding = (unit for unit in world.units.values() if unit.state in SERVING and gpu in unit.held)
    return [unit for unit in holding if _is_crowded(world, unit, gpu, world.gpus[gpu].free)]


def _is_crowded(world: World, unit: Unit, gpu: int, free: int) -> bool:
    """A desktop's use wavers, so growth counts from an eighth of the headroom, or from half of what was left."""
    headroom = world.gpu_spec.headroom
    return max(free, 0) < headroom and _growth(world, unit, gpu) >= max(NOISE, min(headroom // 8, free))


def _growth(world: World, unit: Unit, gpu: int) -> int:
    """Of outside programs, since the unit last started."""
    start = world.outside_at_start.get(unit)
    if not start or (unit.process and unit.process.launched_at != start.launched_at):
        return 0
    return world.outside[gpu].held - start.held[gpu]


# Units that stay


def reason_to_stay(world: World, unit: Unit, now: float) -> str | None:
    if protection := room.protection(unit, now):
        return protection
    return f"the RPC worker {unit.name}, which is in use" if units_on_worker(world, unit) else None


def _warn_of_units_that_stay(step: Step) -> None:
    """Once for each unit and occasion. An occasion lasts until the GPU is well clear of its shortage."""
    world = step.world
    for unit, start in world.outside_at_start.items():
        if unit.state not in RUNNING or not (reason := reason_to_stay(world, unit, step.now)):
            continue
        if not (rival := _rival(world, unit, step.now)):
            is_short = (_is_crowded(world, unit, gpu, world.gpus[gpu].free // 2) for gpu in unit.held)
            start.has_warned &= any(is_short)
        elif not start.has_warned:
            start.has_warned = True
            message = f"{rival}, because of {reason}; {sentences.command('sleep', unit.name)} frees its memory"
            step.effects.append(WarningEvent("gpu_not_yielded", message, unit=unit.name))


def _rival(world: World, unit: Unit, now: float) -> str | None:
    for lease in leases_against(world, unit):
        return f"{lease.note} does not get all of GPU {lease.gpu}"
    for gpu in unit.held.keys() - world.pending_releases.keys():
        if unit in _crowded_units(world, gpu) and not next_to_give_way(world, gpu, now):
            return f"outside programs have grown, and GPU {gpu} is left with {format_size(world.gpus[gpu].free)} free"
    return None
