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
    """The tokens of prompt and answer; 0 if the reply did not end."""
    cached_tokens: int | None = None
    sets_adapters: bool = False


class CacheKeeper:
    """This one keeps nothing. The calls come in this order, and any may be the last before `close`."""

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
