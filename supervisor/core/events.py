"""Everything worth knowing, as typed events. None of them holds a prompt or an answer."""

from typing import Literal

from msgspec import Struct

from supervisor.core.crash import Cause
from supervisor.core.lifecycle import Reason


class Event(Struct, kw_only=True, tag_field="type"):
    """The bus fills in `id` and `time`. `unit` is None for what concerns the whole daemon."""

    id: int = 0
    time: float = 0.0
    unit: str | None = None

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class StateEvent(Event, tag="state"):
    state: str
    previous: str
    why: str
    reason: Reason | None = None
    """None only in a history that an earlier release wrote."""

    @property
    def is_eviction(self) -> bool:
        is_evicted = self.reason is Reason.EVICTED if self.reason else self.why.startswith("making room for ")
        return self.state == "stopping" and is_evicted


class CrashEvent(Event, tag="crash"):
    cause: Cause
    exit: str | None
    evidence: tuple[str, ...]
    remedy: str
    backoff_seconds: float


class ProfileEvent(Event, tag="profile"):
    name: str
    context: int | None
    ubatch: int | None
    reduced: bool
    why: str


class RequestEvent(Event, tag="request", kw_only=True):
    """The fields are the columns of the history's `requests` table. What a reply did not tell is None."""

    model: str | None = None
    route: str
    status: int
    error: str | None = None
    streamed: bool = False
    client: str | None = None
    priority: str | None = None

    profile: str | None = None
    context: int | None = None
    flags: str | None = None
    build: str | None = None
    mtp_enabled: bool = False

    start_time: float
    first_token_time: float | None = None
    end_time: float
    queued_seconds: float = 0.0
    waited_for: str | None = None
    loading_seconds: float = 0.0
    recovery_seconds: float = 0.0
    cache_seconds: float = 0.0
    prefill_seconds: float | None = None
    generation_seconds: float | None = None

    messages: int | None = None
    has_media: bool = False
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    changed_message: str | None = None
    reread_tokens: int | None = None
    completion_tokens: int | None = None
    thinking_tokens: int | None = None
    answer_tokens: int | None = None
    draft_tokens: int | None = None
    draft_accepted: int | None = None

    stop_reason: str | None = None
    replays: int = 0
    pauses: int = 0
    peak_vram_bytes: int | None = None


class WarningEvent(Event, tag="warning"):
    code: str
    message: str


class PerfEvent(Event, tag="perf", kw_only=True):
    """The timings of one finished task. `prompt_tokens` leaves out those that were cached."""

    prompt_tokens: int
    prompt_ms: float
    prompt_tps: float | None
    completion_tokens: int
    completion_ms: float
    completion_tps: float | None
    draft_tokens: int | None = None
    draft_accepted: int | None = None
    unaccounted_ms: float | None = None


class ProgressEvent(Event, tag="progress", kw_only=True):
    phase: Literal["prefill", "generation"]
    tokens: int
    tps: float | None = None
    fraction: float | None = None


class BufferEvent(Event, tag="buffer"):
    kind: Literal["model", "kv", "compute", "output"]
    device: str
    size_bytes: int


class JobEvent(Event, tag="job", kw_only=True):
    """A render has ended, whether or not it succeeded."""

    seconds: float


class CacheEvent(Event, tag="cache"):
    action: str
    conversations: int
    tokens: int
    size_bytes: int
    seconds: float


class ReloadEvent(Event, tag="reload"):
    added: list[str]
    changed: list[str]
    removed: list[str]
    needs_restart: list[str]


class LeaseEvent(Event, tag="lease"):
    lease: str
    change: str
    gpu: int
    memory_bytes: int | None
    note: str
