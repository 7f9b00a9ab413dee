"""All the state that decisions are made from. Only `Fleet.tell` changes it. Times are monotonic seconds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from supervisor.core.claim import Refusal
from supervisor.core.events import LeaseEvent
from supervisor.core.spec import GpuSpec, ServerSpec
from supervisor.core.unit import PerGpu, Unit


@dataclass(eq=False)
class Lease:
    """GPU memory that is set aside for a job outside the supervisor."""

    id: str
    gpu: int
    memory: int | None
    """None for the whole GPU."""
    ttl: float
    since: float
    note: str = ""
    pid: int | None = None
    """The job is this process and its descendants."""
    expires: float | None = None
    """None until the lease is granted."""
    held: PerGpu = field(default_factory=dict)
    waiting_for: str = ""
    ended: Refusal | None = None
    program_bytes: int | None = None
    """What the program that `note` names has on this GPU, if it holds the lease through `yield_to`."""

    @property
    def is_unasked(self) -> bool:
        """Such a lease is granted from the start, before units have left, and ends when its program leaves the GPU."""
        return self.program_bytes is not None

    @property
    def how_to_end(self) -> str:
        return f"take {self.note} out of [gpu] yield_to and reload" if self.is_unasked else "end it"

    def event(self, change: str) -> LeaseEvent:
        return LeaseEvent(self.id, change, self.gpu, self.memory, self.note)

    def __str__(self) -> str:
        return f"lease {self.id} ({self.note})" if self.note else f"lease {self.id}"


Holder = Unit | Lease


class Gpu(Struct, frozen=True):
    total: int
    free: int
    uuid: str = ""
    outsiders: Mapping[str, int] = {}
    """Bytes held by programs outside the supervisor, by a description such as "blender (pid 812)"."""
    is_integrated: bool = False
    """Beside a card, a server uses it only if told to."""


class OutsideUse(Struct, frozen=True):
    """What programs outside the supervisor had of one GPU at a reading."""

    held: int
    unexplained: int
    """Bytes in use that no unit or lease holds: `held`, and what the driver has yet to free."""
    free: int
    listed: frozenset[int]
    """Every pid that the driver listed."""
    contained: Mapping[int, Unit]
    """Those of them that only seem to be outside, being a unit's server in a container."""


@dataclass
class OutsideAtStart:
    """What outside programs held when a unit last started."""

    launched_at: float
    held: PerGpu
    has_warned: bool = False
    """That the unit stays although they now need its memory."""


class PendingRelease(Struct, frozen=True):
    """Memory that a stopped process held, and that the driver has yet to free."""

    free_after: int
    tolerance: int
    give_up_at: float


@dataclass
class World:
    server: ServerSpec
    gpu_spec: GpuSpec
    units: dict[str, Unit] = field(default_factory=dict)
    leases: dict[str, Lease] = field(default_factory=dict)
    closing: bool = False
    expects_high_priority: bool = False
    """A pool gives that priority, or a request has had it."""
    has_leftovers: bool = False
    """What an earlier daemon left running is still being ended, so nothing may start yet."""

    gpus: dict[int, Gpu] = field(default_factory=dict)
    pending_releases: dict[int, PendingRelease] = field(default_factory=dict)
    outside: dict[int, OutsideUse] = field(default_factory=dict)
    """For the GPUs that can be read."""
    outside_at_start: dict[Unit, OutsideAtStart] = field(default_factory=dict)
    has_readings: bool = False
    """False when `gpus` is empty or holds only the sizes that the config declares."""
    reading_began: float = -math.inf
    reading_ended: float = -math.inf
    """Set back to minus infinity by a change that makes the last reading out of date."""
    awaits_reading: bool = False
