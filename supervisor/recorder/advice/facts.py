"""The input and the output of the doctor's rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from supervisor.core.events import RequestEvent, StateEvent, WarningEvent
from supervisor.core.ledger import Reading
from supervisor.core.plan import Plan
from supervisor.core.profile import Traits
from supervisor.core.spec import ServerSpec
from supervisor.engines.llama.build import Build
from supervisor.engines.llama.flags import LlamaFlags


class Advice(NamedTuple):
    message: str
    evidence: str
    fix: str


class Model(Struct, frozen=True):
    """A figure that is not known is 0."""

    size: int = 0
    layers: int = 0
    vocabulary: int = 0
    width: int = 0
    feed_forward: int = 0
    has_experts: bool = False
    i_quant: str | None = None


class GpuSample(Struct, frozen=True):
    time: float
    gpu: int
    total_bytes: int
    free_bytes: int
    temperature: int | None = None
    throttled: tuple[str, ...] = ()
    holders: tuple[str, ...] = ()


@dataclass(frozen=True)
class Facts:
    """About one unit, or the machine. Every sequence has its oldest entry first."""

    cores: int | None = None
    gpus: Sequence[Reading] = ()
    """The GPUs that the unit may use."""
    flags: LlamaFlags = field(default_factory=lambda: LlamaFlags([]))
    build: Build | None = None
    model: Model = field(default_factory=Model)

    version: tuple[str | None, str | None] = (None, None)
    """The fingerprints of the current flags and binary."""
    all_requests: Sequence[RequestEvent] = ()
    events: Sequence[StateEvent | WarningEvent] = ()
    load_warnings: Sequence[WarningEvent] = ()
    """From the latest start, if it used the current command."""
    samples: Sequence[GpuSample] = ()
    """For a unit, only the samples since that start in which it held memory."""

    unit: str = ""
    plan: Plan | None = None
    max_wait: float = ServerSpec().max_wait

    @cached_property
    def traits(self) -> Traits:
        return self.flags.traits(Traits())

    @cached_property
    def earlier_requests(self) -> list[RequestEvent]:
        return [request for request in self.all_requests if (request.flags, request.build) != self.version]

    @cached_property
    def current_requests(self) -> list[RequestEvent]:
        """Requests to the current flags and binary, failed ones included."""
        return [request for request in self.all_requests if (request.flags, request.build) == self.version]

    @cached_property
    def requests(self) -> list[RequestEvent]:
        """The successful ones among `current_requests`."""
        return [request for request in self.current_requests if request.status == 200]

    @cached_property
    def events_since_change(self) -> list[StateEvent | WarningEvent]:
        changed_at = max((request.end_time for request in self.earlier_requests), default=0.0)
        first = next((each.start_time for each in self.current_requests if each.start_time >= changed_at), None)
        return [] if first is None else [event for event in self.events if event.time >= first]

    def load_warning(self, code: str) -> str | None:
        return next((warning.message for warning in self.load_warnings if warning.code == code), None)
