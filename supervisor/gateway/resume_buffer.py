"""The bytes of a resumable stream, kept for a client that comes back for the rest."""

import time
from collections.abc import AsyncIterator

from supervisor.host.upstream import Upstream
from supervisor.runtime.feed import Signal

LARGEST_BUFFER = 4 << 20


class OffsetLostError(Exception):
    """The reader is further behind than the buffer reaches back."""


class ResumeBuffer:
    """Offsets count from the first byte of the reply's body, keep-alive comments included."""

    def __init__(self) -> None:
        self.is_resumable = False
        """True once the unit's server is known to offer resumable streams. Until then the work ends with its client."""
        self.started_at = time.time()
        self.ended_at: float | None = None
        self.oldest = 0
        """The offset of the first byte that is still kept."""
        self._data = bytearray()
        self._changed = Signal()

    @property
    def size(self) -> int:
        return self.oldest + len(self._data)

    async def check_resumable(self, upstream: Upstream) -> None:
        if not self.is_resumable:
            status, _ = await upstream.ask("/v1/streams/lookup", {"conversation_ids": []})
            self.is_resumable = status == 200

    def append(self, data: bytes) -> None:
        self._data += data
        if (excess := len(self._data) - LARGEST_BUFFER) > 0:
            del self._data[:excess]
            self.oldest += excess
        self._changed.fire()

    def end(self) -> None:
        self.ended_at = time.time()
        self._changed.fire()

    async def follow(self, offset: int) -> AsyncIterator[bytes]:
        while offset < self.size or self.ended_at is None:
            if offset < self.oldest:
                raise OffsetLostError
            if offset >= self.size:
                await self._changed.wait()
            else:
                data, offset = bytes(self._data[offset - self.oldest :]), self.size
                yield data
