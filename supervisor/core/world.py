"""The state that decisions are made from. Only the fleet changes it. Times are monotonic seconds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec import UNSET, Struct, UnsetType

from supervisor.core.crash import Crash
from supervisor.core.fallback import Needs
from supervisor.core.lifecycle import State
from supervisor.core.profile import FULL, Observed, Profile, Traits
from supervisor.core.spec import GpuSpec, ServerSpec, UnitSpec

PerGpu = dict[int, int]
"""Bytes, by GPU index."""


class Refusal(Struct, frozen=True):
    code: str
    message: str
    retry_after: float = 1.0


class Wish(Enum):
    """What is to become of a unit once its running work has ended."""

    SLEEP = auto()
    STOP = auto()
    REMOVE = auto()


class Comeback(Enum):
    """When a unit that nobody is waiting for starts again. Neither kind evicts anything."""

    NOW = auto()
    WHEN_IT_FITS = auto()


@dataclass(eq=False)
class Claim:
    """One request's hold on a unit, from its arrival to its last byte, across any crashes in between."""

    unit: str
    since: float
    needs: Callable[[], Needs] = Needs
    """Worked out only after a crash, since that takes a look at the whole request."""
    urgent: bool = False
    """An operator's: it does not wait out `max_wait`."""
    visit: bool = False
    """Opens a page: may start the unit, but evicts nothing and does not count as work."""
    queued_at: float = 0.0
    replays: int = 0
    strikes: int = 0
    alone: bool = False
    """It was running beside others in a crash, and now runs by itself, so that only the culprit fails."""


@dataclass(eq=False)
class Lease:
    id: str
    gpu: int
    memory: int | None
    """None for the whole GPU."""
    ttl: float
    since: float
    note: str = ""
    pid: int | None = None
    """What this process and its descendants hold is the job's own use."""
    expires: float | None = None
    """None until it is granted."""
    held: PerGpu = field(default_factory=dict)
    waiting_for: str = ""
    ended: Refusal | None = None

    def __str__(self) -> str:
        return f"lease {self.id} ({self.note})" if self.note else f"lease {self.id}"


class Pressure(Struct, frozen=True):
    """How much was free when a larger profile failed, and how much more makes the full one worth a try."""

    free: int
    margin: int


class Learned(Struct):
    """What is known of one command, binary and model. It outlasts the daemon."""

    profile: Profile = FULL
    pressure: Pressure | None = None
    footprints: dict[str, PerGpu] = {}
    """The peak, by profile name."""
    served_context: dict[str, int] = {}
    """By profile name."""
    trained_context: int | None = None
    takes_images: bool | UnsetType = UNSET


@dataclass(eq=False)
class Unit:
    spec: UnitSpec
    traits: Traits
    learned: Learned = field(default_factory=Learned)
    successor: "Unit | None" = None
    """A new definition, which takes over once the process is gone."""

    state: State = State.ASLEEP
    since: float = 0.0
    why: str = "not asked for yet"
    wish: Wish | None = None
    forced: bool = False
    comeback: Comeback | None = None

    waiting: list[Claim] = field(default_factory=list)
    running: set[Claim] = field(default_factory=set)
    waiting_for: str = ""
    has_jobs: bool = False
    """The server has work of its own queued, with no request open."""
    last_used: float = 0.0
    held_until: float = -math.inf
    swapped_in: bool = False

    profile: Profile = FULL
    pressure: Pressure | None = None
    observed: Observed = field(default_factory=Observed)
    launches: int = 0
    launched_at: float = 0.0
    free_at_launch: int | None = None
    crowded: bool = False
    """Others held memory on its GPUs when it started."""
    wants_empty_gpu: bool = False
    """It ran out of memory beside others. They stay away until it has started and replayed what it was running."""

    held: PerGpu = field(default_factory=dict)
    peak_held: PerGpu = field(default_factory=dict)
    """The most that its latest process was seen to hold."""
    parked: bool = False
    """An elastic unit that runs, but has given its memory back and needs room before its next job."""
    parking: bool = False
    """Parked, and still being asked to give more back."""

    crashes: int = 0
    failures: int = 0
    """Crashes in a row, as the backoff counts them."""
    futile_starts: int = 0
    trouble_since: float | None = None
    """When the crashes began that it has yet to come up from."""
    last_crash: Crash | None = None
    last_error: str | None = None
    retry_at: float = 0.0

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def named_gpus(self) -> tuple[int | str, ...] | None:
        return self.traits.gpus if self.spec.gpus is None else self.spec.gpus

    @property
    def working(self) -> bool:
        return bool(self.running) or self.has_jobs

    @property
    def is_replaying(self) -> bool:
        return any(claim.replays for claim in (*self.running, *self.waiting))

    @property
    def cramped(self) -> bool:
        """It fitted itself into less than it wants, because of others."""
        return self.crowded and self.observed.fit_reduced

    @property
    def awaits_room(self) -> bool:
        """It runs in less memory than it wants, and is restarted when others have made room."""
        return self.cramped or self.profile.on_cpu

    @property
    def reduced(self) -> bool:
        return self.profile != FULL or self.cramped


@dataclass(frozen=True)
class Gpu:
    total: int
    free: int
    uuid: str = ""
    outsiders: Mapping[str, int] = field(default_factory=dict)
    """Bytes held by programs outside the supervisor, by a description such as "blender (pid 812)"."""


@dataclass(frozen=True)
class Returning:
    """Memory that a stopped process held, and that the driver has yet to hand back."""

    free: int
    """What will be free once it has."""
    slack: int
    until: float


@dataclass
class World:
    server: ServerSpec
    gpu: GpuSpec
    units: dict[str, Unit] = field(default_factory=dict)
    leases: dict[str, Lease] = field(default_factory=dict)
    closing: bool = False

    gpus: dict[int, Gpu] = field(default_factory=dict)
    has_readings: bool = False
    """False when `gpus` is empty or holds only the sizes that the config declares."""
    measured_at: float = -math.inf
    reading_began: float = -math.inf
    """The last reading may miss whatever has happened since."""
    measuring: bool = False
    returning: dict[int, Returning] = field(default_factory=dict)
