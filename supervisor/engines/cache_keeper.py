"""Carrying a server's prompt cache from one process to the next."""

from dataclasses import dataclass

from supervisor.core.events import Event
from supervisor.host.upstream import Upstream


@dataclass(frozen=True)
class CachedRequest:
    """A request that left something in the cache. It is held in memory only."""

    conversation: int
    path: str
    body: bytes
    tokens: int
    """Of prompt and answer; 0 if the reply did not end."""
    cached_tokens: int | None = None
    sets_adapters: bool = False


class CacheKeeper:
    """For a server that has nothing to carry. The calls come in this order, and any may be the last before `close`."""

    async def open(self) -> list[Event]:
        """While the server loads."""
        return []

    async def restore(self, upstream: Upstream) -> list[Event]:
        """Before it counts as ready."""
        return []

    def note(self, turn: CachedRequest) -> list[Event]:
        return []

    async def save(self, upstream: Upstream) -> list[Event]:
        """When it has drained, before it is stopped."""
        return []

    def discard_save(self) -> None:
        """The server turned out to have been broken, so what `save` got from it may be wrong."""

    async def close(self) -> list[Event]:
        """Once it is gone, and holds nobody up."""
        return []
