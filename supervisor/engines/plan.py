"""One start of a server: the command, how to reach it, what it can do, and the optional parts that attend it."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol

from supervisor.core.events import Event
from supervisor.core.sizes import Sizes
from supervisor.engines.log import Log
from supervisor.host.process import Command
from supervisor.host.upstream import Upstream


@dataclass(frozen=True)
class CachedRequest:
    """A request that left something in the cache. It is held in memory only."""

    conversation: int
    path: str
    body: bytes
    tokens: int
    """The tokens of prompt and answer; 0 if the reply did not end."""
    cached_tokens: int | None = None
    sets_adapters: bool = False


@dataclass(frozen=True)
class Capabilities:
    continues_answers: bool = False
    """The server has llama-server's routes, by which it can be asked to go on with a half-written answer."""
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
    """Carries a prompt cache from one process to the next. This one keeps nothing.

    The calls come in this order, and any may be the last before `close`.
    """

    async def open(self) -> list[Event]:
        """Called while the server loads."""
        return []

    async def restore(self, upstream: Upstream) -> list[Event]:
        """Called before the server counts as ready."""
        return []

    def note(self, request: CachedRequest) -> list[Event]:
        return []

    async def save(self, upstream: Upstream) -> list[Event]:
        """Called when the server has drained, before it is stopped."""
        return []

    def discard_save(self) -> None:
        """The server turned out to have been broken, so what `save` got from it may be wrong."""

    async def close(self) -> list[Event]:
        """Called once the server is gone."""
        return []


class JobQueue(Protocol):
    """The queue of a server that, like ComfyUI, runs jobs with no request open."""

    async def count_jobs(self, upstream: Upstream) -> int | None: ...
    async def release_memory(self, upstream: Upstream) -> None: ...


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
