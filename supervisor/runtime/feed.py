"""A bounded history that any number of readers can follow. The writer never waits for them."""

from collections import deque
from collections.abc import AsyncIterator, Callable
from itertools import islice
from typing import Generic, TypeVar

import anyio

T = TypeVar("T")


class Signal:
    """Wakes whoever is waiting at that moment."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def fire(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()


class Feed(Generic[T]):
    """Items are numbered from 1."""

    def __init__(self, size: int, copy_to: Callable[[T], None] | None = None) -> None:
        self._items: deque[T] = deque(maxlen=size)
        self._grew = Signal()
        self._copy_to = copy_to
        self.count = 0

    def append(self, item: T) -> None:
        self._items.append(item)
        self.count += 1
        self._grew.fire()
        if self._copy_to:
            self._copy_to(item)

    def after(self, number: int) -> list[T]:
        return list(islice(reversed(self._items), max(self.count - number, 0)))[::-1]

    async def follow(self, after: int) -> AsyncIterator[tuple[int, list[T]]]:
        """Batches, each with the number of items that this reader was too slow for."""
        after = max(after, self.count - len(self._items))
        while True:
            while after >= self.count:
                await self._grew.wait()
            batch = self.after(after)
            missed, after = self.count - after - len(batch), self.count
            yield missed, batch
