"""A unit, and the parts of its state. Each part is frozen, and only `Fleet.tell` replaces one.

Times are monotonic seconds. A `unix_time` is for people to read, and the scheduler never uses one.
"""

import math
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from supervisor.core.claim import Claim, Place, Priority
from supervisor.core.crash import Cause, Crash
from supervisor.core.lifecycle import DOWN, SERVING, Reason, State, Why
from supervisor.core.profile import FULL, Observed, Profile, Traits
from supervisor.core.sizes import Sizes
from supervisor.core.spec import PROCESS_KEYS, UnitSpec

PerGpu = dict[int, int]
"""Bytes, by GPU index."""


class Definition(Struct, frozen=True):
    spec: UnitSpec
    traits: Traits
    identity: str = ""
    """A fingerprint of the command, the program and the model's files."""
    version: tuple[str, str] = ("", "")
    """Fingerprints of the flags and of the build, by which the history tells one set-up from another."""
    file_problems: tuple[str, ...] = ()
    """Why its program, folder or model cannot be used."""
    downloads: str = ""
    """What its server downloads before it loads, such as the name of a repository."""
    downloaded: str = ""
    """A fingerprint of as much of that as is on the disk."""


class Pressure(Struct, frozen=True):
    """The GPU memory that was free when a larger profile failed, and how much more makes the full one worth a try."""

    free: int
    margin: int


class Reduction(Struct, frozen=True):
    """Why a unit has a smaller profile. `cause`, `unix_time` and `evidence` are of the last crash that shrank it."""

    reasons: tuple[str, ...]
    """What happened in each of those crashes, such as "ran out of GPU memory", with no repeats."""
    cause: Cause
    unix_time: float
    evidence: tuple[str, ...]
    context: int | None
    """This and `ubatch` are what it had before the first."""
    ubatch: int | None


class Learned(Struct, frozen=True):
    """What has been measured under one `Definition.identity`. Stored in state.json; tables are by profile name."""

    profile: Profile = FULL
    pressure: Pressure | None = None
    footprints: dict[str, PerGpu] = {}
    served_context: dict[str, int] = {}
    trained_context: int | None = None
    downloaded: str | UnsetType = UNSET
    """`Definition.downloaded` as it was when a download had last run to its end."""
    takes_images: bool | UnsetType = UNSET
    largest_batch: dict[str, int] = {}
    """The most tokens that a micro-batch had held when the footprint was measured."""
    estimate: Sizes | UnsetType = UNSET
    """From a dry run of the command as it is written."""
    seen_on: tuple[int, ...] | UnsetType = UNSET
    """The GPUs on which the driver has listed its processes."""
    reduction: Reduction | UnsetType = UNSET

    @property
    def sizing(self) -> "Sizing":
        return Sizing(self.profile, self.pressure, reduction=self.reduction or None)


class FailedEstimate(Struct, frozen=True):
    """A dry run that gave no figures. It is not tried again for that definition, unless a plan is asked for."""

    definition: Definition
    why: str


class Status(Struct, frozen=True):
    state: State
    since: float
    why: Why

    @property
    def explanation(self) -> str:
        return (self.state in DOWN and self.why.afterwards) or self.why.text


class TargetState(IntEnum):
    """If several are asked for, the last in this list wins."""

    ASLEEP = auto()
    STOPPED = auto()


class RestartPolicy(Enum):
    """When a unit starts although no request waits for it. Neither policy evicts another unit."""

    NOW = auto()
    WHEN_IT_FITS = auto()


class Blueprint(Struct, frozen=True):
    """What a unit is made from: its definition, and what state.json holds for that."""

    definition: Definition
    learned: Learned
    stopped: bool = False


class Target(Struct, frozen=True):
    """What is to become of a unit."""

    state: TargetState | None = None
    """Where it goes once its running work has ended, or at once with `force`."""
    why: Why = Why(Reason.OPERATOR, "")
    force: bool = False
    removed: bool = False
    """It has left the config, and is forgotten when the process is gone."""
    blueprint: Blueprint | None = None
    """Takes effect when the process is gone."""
    restart: RestartPolicy | None = None
    held_until: float = -math.inf
    swapped_in: bool = False
    """An operator gave it its GPUs, so preloaded units stay away while it runs."""

    @property
    def is_final(self) -> bool:
        """Whether no process like this one will follow, to go on with a request that was paused."""
        return self.state is TargetState.STOPPED or self.removed or self.blueprint is not None

    def without_hold(self) -> "Target":
        return replace(self, held_until=-math.inf, swapped_in=False)


class Sizing(Struct, frozen=True):
    """How large the unit runs, now or at its next start."""

    profile: Profile = FULL
    pressure: Pressure | None = None
    needs_empty_gpu: bool = False
    """It ran out of memory beside other units, which stay away until it has replayed its requests."""
    reduction: Reduction | None = None
    """None at full size, and for a profile that an earlier release stored."""


class JobState(Enum):
    """An elastic server, such as ComfyUI, runs jobs with no request open. Any other server is always NO_JOBS."""

    NO_JOBS = auto()
    HAS_JOBS = auto()
    RELEASING_MEMORY = auto()
    MEMORY_RELEASED = auto()
    """The process runs, but needs room on the GPU before its next job."""


class Download(Struct, frozen=True):
    source: str
    done: int = 0
    total: int | None = None


class Process(Struct, frozen=True):
    launched_at: float
    free_at_launch: int | None
    started_beside_others: bool
    jobs: JobState
    observed: Observed
    advanced_at: float
    """When its start last loaded any data."""
    is_given_up: bool = False
    """Its start took too long, and it is being killed."""
    ready_at: float = math.inf
    ready_unix_time: float | None = None
    held: PerGpu = {}
    peak_held: PerGpu = {}
    download: Download | None = None
    """Set if the process only fetches the unit's files, and sees no GPU."""


class Requests(Struct, frozen=True):
    waiting: tuple[Claim, ...] = ()
    """In the order of their places."""
    running: frozenset[Claim] = frozenset()
    waiting_for: str = ""
    explained_at: float = 0.0
    """When `waiting_for` last changed."""
    last_asked: float = -math.inf
    last_used: float = 0.0
    last_priority: Priority = Priority.NORMAL
    """That of the request which ended last."""
    gaps: tuple[float, ...] = ()
    """Seconds from the end of all its work to the next request, for the last few times."""
    gpu_wait_began: float = -math.inf
    """When those that had waited for a slot last came to wait for the GPU instead, as the unit began to leave."""
    rival: Place | None = None
    """While it drains: the place of the request or the lease that it makes room for, if it does."""

    @property
    def first(self) -> Claim:
        """The waiting request that speaks for the unit in the queue for a GPU."""
        return next((claim for claim in self.waiting if not claim.is_page_load), self.waiting[0])

    @property
    def claims(self) -> tuple[Claim, ...]:
        return (*self.running, *self.waiting)


class CrashHistory(Struct, frozen=True):
    count: int = 0
    in_a_row: int = 0
    """Crashes with no new remedy since the last healthy run. These set the backoff."""
    failed_starts: int = 0
    """Starts in a row that died with no new remedy."""
    while_serving: tuple[float, ...] = ()
    """When the latest few crashes of a ready server were, of those that led to no new remedy."""
    recovering_since: float | None = None
    last: Crash | None = None
    remedy: str = ""
    unix_time: float | None = None
    """Of the last crash."""
    ended_at: float = -math.inf
    """When the last crash was, or the recovery from it if there has been one."""
    retry_at: float = 0.0

    @property
    def last_error(self) -> str | None:
        return f"{self.last}; {self.remedy}" if self.last else None


@dataclass(eq=False)
class Unit:
    definition: Definition
    learned: Learned
    status: Status
    sizing: Sizing
    target: Target = field(default_factory=Target)
    requests: Requests = field(default_factory=Requests)
    crashes: CrashHistory = field(default_factory=CrashHistory)
    process: Process | None = None
    previous_process: Process | None = None
    failed_estimate: FailedEstimate | None = None

    @property
    def spec(self) -> UnitSpec:
        return self.definition.spec

    @property
    def name(self) -> str:
        return self.definition.spec.name

    @property
    def traits(self) -> Traits:
        return self.definition.traits

    @property
    def state(self) -> State:
        return self.status.state

    @property
    def profile(self) -> Profile:
        return self.sizing.profile

    @property
    def latest(self) -> "Unit | Blueprint":
        """Has the `definition` and `learned` that the next process will start with."""
        return self.target.blueprint or self

    def is_up_to_date(self, blueprint: Blueprint) -> bool:
        """Whether the blueprint can be taken up with no new process."""
        old, new = self.latest.definition, blueprint.definition
        same_keys = all(getattr(old.spec, key) == getattr(new.spec, key) for key in PROCESS_KEYS)
        return same_keys and old.identity == new.identity and not self.target.removed

    def take_estimate(self, outcome: Sizes | str) -> None:
        """`outcome` is what its dry run found, or why that found nothing."""
        if isinstance(outcome, str):
            self.failed_estimate = FailedEstimate(self.definition, outcome)
        else:
            self.learned = replace(self.learned, estimate=outcome)

    @property
    def observed(self) -> Observed:
        process = self.process or self.previous_process
        return process.observed if process else Observed()

    @property
    def context(self) -> int | None:
        """The tokens that one request gets now, or will get after the next start."""
        running = self.observed.served_context if self.state in SERVING else None
        return running or self.context_in(self.profile)

    def context_in(self, profile: Profile) -> int | None:
        limits = filter(None, (profile.context or self.traits.context, self.learned.trained_context))
        return self.learned.served_context.get(profile.name) or min(limits, default=None)

    @property
    def held(self) -> PerGpu:
        return self.process.held if self.process else {}

    @property
    def jobs(self) -> JobState:
        return self.process.jobs if self.process else JobState.NO_JOBS

    @property
    def is_fetching(self) -> bool:
        return bool(self.process and self.process.download)

    @property
    def lacks_files(self) -> bool:
        """Whether it has to fetch, or is fetching, before it can have any use for a GPU."""
        if self.process:
            return self.is_fetching
        definition = self.definition
        must_download = definition.downloads and definition.downloaded != self.learned.downloaded
        return bool(definition.file_problems or must_download)

    @property
    def named_gpus(self) -> tuple[int | str, ...] | None:
        if self.is_fetching:
            return ()
        return self.traits.gpus if self.spec.gpus is None else self.spec.gpus

    @property
    def uses_no_gpu(self) -> bool:
        return self.named_gpus == () or self.profile.on_cpu

    @property
    def restart_after_eviction(self) -> RestartPolicy | None:
        return RestartPolicy.WHEN_IT_FITS if self.spec.preload else None

    @property
    def is_working(self) -> bool:
        return bool(self.requests.running) or self.jobs is JobState.HAS_JOBS

    @property
    def is_stopped(self) -> bool:
        """By an operator, although its process may still be draining."""
        return self.state is State.STOPPED or self.target.state is TargetState.STOPPED

    @property
    def has_released_memory(self) -> bool:
        return self.jobs in (JobState.RELEASING_MEMORY, JobState.MEMORY_RELEASED)

    @property
    def is_fit_reduced(self) -> bool:
        """Whether the server's own --fit made it smaller because others held memory when it started."""
        return bool(self.process and self.process.started_beside_others and self.process.observed.fit_reduced)

    @property
    def is_reduced(self) -> bool:
        return self.profile != FULL or self.is_fit_reduced

    @property
    def profile_name(self) -> str:
        return "squeezed" if self.is_fit_reduced and self.profile == FULL else self.profile.name
