"""The state of everything, as it is shown to people and programs."""

import math
from collections import Counter
from typing import Literal

from anyio import current_time
from msgspec import Struct

from supervisor.core import footprints, turns
from supervisor.core.ledger import Reading
from supervisor.core.lifecycle import SERVING, State
from supervisor.core.notices import Notice, notices
from supervisor.core.profile import FULL
from supervisor.core.spec import PoolSpec
from supervisor.core.unit import Download, Unit
from supervisor.core.world import Holder, Lease
from supervisor.runtime.supervisor import Supervisor


class ProfileStatus(Struct):
    """`context` is the tokens that one request gets. It may be under `full_context` while the unit is `reduced`."""

    name: str
    context: int | None
    ubatch: int | None
    reduced: bool
    full_context: int | None


class UnitStatus(Struct):
    """One server. Its `name` or an alias is the `model` of a request.

    A request wakes one that is `asleep`; one that is `stopped` needs a start. `why` explains the `state`, and
    `waiting_for` what holds up the `queued` requests. `memory_bytes` is the GPU memory that it holds now, and
    `footprint_bytes` the most that it is expected to, as `footprint_source` knows. Nothing evicts it for
    `hold_seconds`. `restarts` counts crashes. It runs `slots` requests at once; null is no limit, or not yet known.
    """

    name: str
    aliases: tuple[str, ...]
    kind: str
    state: State
    why: str
    seconds_in_state: float
    pid: int | None
    profile: ProfileStatus
    slots: int | None
    in_flight: int
    queued: int
    waiting_for: str | None
    restarts: int
    memory_bytes: int | None
    footprint_bytes: int | None
    footprint_source: footprints.Source
    tokens_per_second: float | None
    hold_seconds: float | None
    last_error: str | None
    last_line: str | None
    """The server's latest output, while it loads."""
    download: Download | None
    notices: list[Notice]
    """What an owner should know of it, the most severe first."""


class Holding(Struct):
    """Memory in use on a GPU. The supervisor cannot free that of an `outside` process."""

    name: str
    kind: Literal["unit", "lease", "outside"]
    memory_bytes: int
    pid: int | None = None


class GpuStatus(Struct):
    """A GPU. `utilisation` is in percent, `temperature` in Celsius, and `throttled` lists why it is slowed down."""

    index: int
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    utilisation: int | None
    temperature: int | None
    power_watts: float | None
    throttled: tuple[str, ...]
    holders: list[Holding]


class LeaseStatus(Struct):
    """Room for a job outside the supervisor. It lapses in `expires_in_seconds` unless it is renewed.

    `memory_bytes` is null for the whole GPU. `gpu_uuid` is what to put in the job's CUDA_VISIBLE_DEVICES.
    A `program` that the config's `yield_to` names has its lease renewed for as long as it is seen on the GPU.
    """

    id: str
    state: Literal["waiting", "granted", "ended"]
    gpu: int
    gpu_uuid: str | None
    memory_bytes: int | None
    used_bytes: int
    ttl_seconds: float
    expires_in_seconds: float | None
    note: str
    program: str | None
    waiting_for: str | None


class Status(Struct):
    """`gpus` is empty where no GPU can be read. `config_changed` means that an edit of the config awaits a reload."""

    units: list[UnitStatus]
    gpus: list[GpuStatus]
    leases: list[LeaseStatus]
    config_changed: bool
    url: str
    """Where clients on the daemon's own machine reach it."""
    needs_key: bool
    default_model: str | None
    pools: list[PoolSpec]


def profile_status(unit: Unit) -> ProfileStatus:
    running = unit.observed if unit.state in SERVING else None
    return ProfileStatus(
        name=unit.profile_name,
        context=unit.context,
        ubatch=(running and running.ubatch) or unit.profile.ubatch or unit.traits.ubatch,
        reduced=unit.is_reduced,
        full_context=unit.context_in(FULL),
    )


def unit_status(supervisor: Supervisor, unit: Unit) -> UnitStatus:
    now, run = current_time(), supervisor.runs.get(unit.name)
    perf, output = supervisor.last_perf.get(unit.name), supervisor.output[unit.name]
    footprint = footprints.footprint(supervisor.world, unit)
    is_loading = unit.state is State.STARTING and not unit.is_fetching
    return UnitStatus(
        name=unit.name,
        aliases=unit.spec.aliases,
        kind=unit.spec.kind,
        state=unit.state,
        why=unit.status.explanation,
        seconds_in_state=round(now - unit.status.since, 1),
        pid=run.pid if run else None,
        profile=profile_status(unit),
        slots=None if (slots := turns.slots_of(unit)) == math.inf else int(slots),
        in_flight=len(unit.requests.running),
        queued=len(unit.requests.waiting),
        waiting_for=unit.requests.waiting_for or None,
        restarts=unit.crashes.count,
        memory_bytes=sum(unit.held.values()) if supervisor.world.has_readings else None,
        footprint_bytes=None if footprint is None else sum(footprint.values()),
        footprint_source=footprints.need(supervisor.world, unit, unit.profile).source,
        tokens_per_second=perf.completion_tps if perf else None,
        hold_seconds=round(min(hold, 1e9), 1) if (hold := unit.target.held_until - now) > 0 else None,
        last_error=unit.crashes.last_error,
        last_line="".join(output.after(output.count - 1)) if is_loading else None,
        download=unit.process.download if unit.process else None,
        notices=notices(unit, now),
    )


def lease_status(supervisor: Supervisor, lease: Lease) -> LeaseStatus:
    gpu = supervisor.world.gpus.get(lease.gpu)
    expires = math.inf if lease.expires is None or lease.ended else lease.expires
    return LeaseStatus(
        id=lease.id,
        state="ended" if lease.ended else "waiting" if lease.expires is None else "granted",
        gpu=lease.gpu,
        gpu_uuid=(gpu and gpu.uuid) or None,
        memory_bytes=lease.memory,
        used_bytes=lease.held.get(lease.gpu, 0) + (lease.program_bytes or 0),
        ttl_seconds=lease.ttl,
        expires_in_seconds=None if expires == math.inf else round(expires - current_time(), 1),
        note=lease.note,
        program=lease.note if lease.is_unasked else None,
        waiting_for=(lease.waiting_for or None) if lease.expires is None and not lease.ended else None,
    )


def gpu_status(supervisor: Supervisor, reading: Reading) -> GpuStatus:
    world, sampler, gpu = supervisor.world, supervisor.gpu_sampler, reading.index
    holders: list[Holder] = [*world.units.values(), *world.leases.values()]
    held = Counter({holder: holder.held[gpu] for holder in holders if gpu in holder.held})
    outsiders = []
    for pid, size in reading.processes.items():
        if (holder := sampler.holder_of_pid.get(pid)) is None:
            outsiders.append(Holding(sampler.latest.processes[pid].name, "outside", size, pid))
        elif gpu not in holder.held:  # on its way out, and so no longer on the ledger
            held[holder] += size
    ours = [
        Holding(holder.name, "unit", size) if isinstance(holder, Unit) else Holding(str(holder), "lease", size)
        for holder, size in held.items()
    ]
    telemetry = reading.utilisation, reading.temperature, reading.power_watts, reading.throttled
    return GpuStatus(gpu, reading.uuid, reading.name, reading.total, reading.free, *telemetry, ours + outsiders)


def status(supervisor: Supervisor, *, config_changed: bool = False) -> Status:
    return Status(
        [unit_status(supervisor, unit) for unit in supervisor.world.units.values()],
        [gpu_status(supervisor, reading) for reading in supervisor.gpu_sampler.latest.readings],
        [lease_status(supervisor, lease) for lease in supervisor.world.leases.values()],
        config_changed,
        supervisor.url,
        supervisor.config.server.has_keys,
        supervisor.config.server.default_model,
        list(supervisor.config.pools.values()),
    )
