"""Keeps a server that is to stop until its clients have what it was still sending them."""

import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import anyio

LONGEST_WAIT = 30.0
QUIET_FOR = 0.05


class Deliveries:
    def __init__(self) -> None:
        self._count, self._last_ended = 0, -math.inf

    @contextmanager
    def under_way(self) -> Iterator[None]:
        self._count += 1
        try:
            yield
        finally:
            self._count, self._last_ended = self._count - 1, anyio.current_time()

    async def finish(self, ask_the_server: Callable[[], Awaitable[object]]) -> bool:
        """Whether they ended in time. A server that is encoding its next message is silent, but answers nothing."""
        quiet_since = -math.inf
        with anyio.move_on_after(LONGEST_WAIT) as patience:
            while self._count or self._last_ended > quiet_since:
                quiet_since = anyio.current_time()
                for _ in range(2):  # one answer can overtake the end of a message
                    await ask_the_server()
                    await anyio.sleep(QUIET_FOR)
        return not patience.cancelled_caught
