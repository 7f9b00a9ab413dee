"""A request as the scheduler sees it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from msgspec import Struct

from supervisor.core.crash import Crash
from supervisor.core.fallback import PromptSize


class Refusal(Struct, frozen=True):
    """Why a request, a lease or an operator's action is not carried out."""

    code: str
    message: str
    retry_after: float = 1.0


class RefusedError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.refusal = refusal


SHUTTING_DOWN = Refusal("shutting_down", "the supervisor is shutting down", 5)


def unit_removed(name: str) -> Refusal:
    return Refusal("model_not_found", f"{name} was removed from the config")


class Interruption(Struct, frozen=True):
    """A crash of the server while it ran a request."""

    crash: Crash
    remedy: str
    next_start_differs: bool
    ran_alone: bool
    backoff: float


class Priority(IntEnum):
    LOW = -1
    NORMAL = 0
    HIGH = 1


class Place(NamedTuple):
    """In a queue, for a slot or for a GPU. The lesser goes first: by priority, and then by age."""

    rank: int
    since: float

    @classmethod
    def of(cls, priority: Priority, since: float) -> "Place":
        return cls(-priority, since)

    @property
    def priority(self) -> Priority:
        return Priority(-self.rank)


class Purpose(Enum):
    WORK = auto()
    LIGHT_USE = auto()
    """Such as saving a workflow: needs the process, and evicts for that, but needs no room for a job and no turn."""
    PAGE_LOAD = auto()
    """Opens the server's web page: as `LIGHT_USE`, but evicts nothing and resets no idle timer."""


ALL_SLOTS = 1 << 30


@dataclass(eq=False)
class Claim:
    """One request's place at a unit. Until the request ends, its claim is always waiting, running or refused."""

    unit: str
    since: float
    prompt_size: Callable[[], PromptSize] = PromptSize
    """Called only after a crash, because it reads the whole request."""
    urgent: bool = False
    """Made by an operator, and so does not wait out `max_wait`."""
    is_session: bool = False
    """Over a WebSocket, where the server may be waiting for its client."""
    purpose: Purpose = Purpose.WORK
    priority: Priority = Priority.NORMAL
    slots: int = 0
    """How many of the server's slots it takes. With more than there are, it takes all."""
    named_slot: int | None = None
    """The one that its client asks for."""
    known_tokens: int = 0
    """The least that its prompt has, going by the conversation's earlier turn."""
    can_pause: Callable[[], bool] = lambda: False
    """Whether it could be stopped now, and go on later with its client none the wiser."""
    alternatives: Callable[[], Sequence[str]] = lambda: ()
    """The other units of its pool that it may still go to."""

    waiting_since: float = 0.0
    waits: Counter[str] = field(default_factory=Counter)
    """Milliseconds, by what it waited for."""
    pauses: int = 0
    is_paused: bool = False
    interruptions: tuple[Interruption, ...] = ()
    refusal: Refusal | None = None

    @property
    def is_work(self) -> bool:
        return self.purpose is Purpose.WORK

    @property
    def is_page_load(self) -> bool:
        return self.purpose is Purpose.PAGE_LOAD

    @property
    def place(self) -> Place:
        return Place.of(self.priority, self.since)

    @property
    def is_suspect(self) -> bool:
        """Whether it may be the request that crashes the server. Suspects run alone, so that only the culprit fails."""
        return any(not (each.next_start_differs or each.ran_alone) for each in self.interruptions)
