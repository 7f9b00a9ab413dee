"""One start of a server: the command, how to reach it, what it can do, and the optional parts that attend it."""

import sys
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Container
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, Protocol

from supervisor.core.conversations import Chain
from supervisor.core.events import Event
from supervisor.core.sizes import Sizes
from supervisor.engines.log import Log
from supervisor.host.process import Command
from supervisor.host.upstream import Upstream


@dataclass(eq=False)
class Visit:
    """One attempt at a request, as the keeper of the server's cache sees it."""

    path: str
    takes_slots: bool
    chain: Chain | None = None
    """None unless it takes one slot, and can reuse what is in it."""
    named_slot: int | None = None
    sets_adapters: bool = False
    client: str | None = None
    is_stream: bool = False
    slot: int | None = None
    """Set by the keeper if the server is to be told which to use."""
    is_sent: bool = False
    after_task: int = sys.maxsize
    """The log's `tasks_begun` when it was sent."""


@dataclass(frozen=True)
class Aftermath:
    """What a visit left in its slot. A figure that the server has not given is None."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    answer_tokens: int = 0
    is_counted: bool = False
    """The reply ended, and the server counted its tokens."""
    was_refused: bool = False
    """It never reached a slot."""
    has_failed: bool = False


@dataclass(frozen=True)
class Capabilities:
    continues_answers: bool = False
    """The server has llama-server's routes, by which it can be asked to go on with a half-written answer."""
    has_own_grammar: bool | None = None
    """Whether it holds every answer to a grammar. None if a script may hide the flags that would say so."""
    answer_limit: int | None = None
    """The tokens that an answer gets if its request sets no limit."""
    uses_mtp: bool = False
    woken_by: tuple[str, ...] = ()
    """Passive routes that would nevertheless wake the server from a sleep of its own."""
    private_routes: tuple[str, ...] = ()
    """Patterns of the routes that are on only because the supervisor needs them."""

    def is_private(self, path: str) -> bool:
        return any(fnmatchcase(path, pattern) for pattern in self.private_routes)


class CacheKeeper:
    """Keeps a server's conversations, from one request to the next and from one process to the next.

    This one keeps nothing. The calls come in this order, and any may be the last before `close`.
    """

    async def attend(self, save_after: Callable[[], float]) -> None:
        """Does what can be done beside the requests, for as long as the process lives."""

    async def open(
        self, upstream: Upstream, publish: Callable[[Event], None], read_log_now: Callable[[], None]
    ) -> None:
        """Called before the server counts as ready."""

    async def begin(self, visit: Visit) -> None:
        """Called before each request is sent."""

    def end(self, visit: Visit, aftermath: Aftermath) -> None:
        """Called when that request has left the server, or will not be sent after all."""

    async def save_before_stop(self) -> None:
        """Called when the server has drained."""

    def discard_saves_since(self, fault_seen_at: float) -> None:
        """The server turned out to have been broken, so what it wrote last may be wrong."""

    async def close(self) -> None:
        """Called once the server is gone."""


class ResultPart(NamedTuple):
    name: str
    content: AsyncIterable[bytes]
    headers: dict[str, str]
    """To serve it with."""


class JobQueue(Protocol):
    """The queue of a server that, like ComfyUI, runs jobs with no request open."""

    async def count_jobs(self, upstream: Upstream) -> int | None: ...
    async def release_memory(self, upstream: Upstream) -> None: ...

    async def finished_jobs(self, upstream: Upstream, seen: Container[str]) -> dict[str, bytes]:
        """The server's record of each job since those that have been seen, the oldest first."""

    def result_parts(self, upstream: Upstream, job: str, record: bytes) -> AsyncGenerator[ResultPart, None]:
        """All that the job's client may ask for."""


class DryRun(Protocol):
    """Finds out what a unit would take on the GPUs, and takes nothing there."""

    async def sizes(self, owner: str) -> Sizes:
        """For all GPUs together. `owner` is as for `spawn`. Raises OSError, or ValueError if there are no figures."""


class ProgressProbe:
    """Signs of work beyond the log and the replies. This one is for a server that has none."""

    async def counters(self, upstream: Upstream) -> tuple[object, ...] | None:
        """Values that change as the server works: empty if it says that it has no work, None if it does not say."""
        return None

    def longest_silence(self) -> float:
        """How long the server may compute with no sign of it, in addition to `stall`."""
        return 0.0


@dataclass(frozen=True)
class LaunchPlan:
    command: Command
    address: Path | str
    port: int
    """What ${PORT} stands for in this start."""
    log: Log
    key: str | None = None
    capabilities: Capabilities = field(default_factory=Capabilities)
    cache_keeper: CacheKeeper = field(default_factory=CacheKeeper)
    progress: ProgressProbe = field(default_factory=ProgressProbe)
