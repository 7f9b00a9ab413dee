"""Tells a server that is stuck from one that is slow. Its /health says 200 either way."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio
from anyio import current_time, to_thread

from supervisor.core.lifecycle import State
from supervisor.core.world import Unit
from supervisor.engines.base import Engine
from supervisor.host.process import Effort, effort_of
from supervisor.host.upstream import Upstream

LOOKS_PER_STALL = 8
LONGEST_PAUSE = 5.0
BUSY_SHARE = 0.1
"""Of a core. Answering our probes takes less."""
MOVED_BYTES = 64 << 10


@dataclass
class StallWatch:
    unit: Unit
    engine: Engine
    upstream: Upstream
    pid: int
    signs_of_life: Callable[[], int]
    """Rises with every reply byte and every log line that shows work."""

    async def until_stalled(self) -> None:
        while True:
            await anyio.sleep(self._short_pause)
            if self._has_work and not await self._shows_progress():
                return

    @property
    def _pause(self) -> float:
        return self.engine.stall / LOOKS_PER_STALL

    @property
    def _short_pause(self) -> float:
        """Between looks that cost the server nothing."""
        return min(self._pause, LONGEST_PAUSE)

    @property
    def _has_work(self) -> bool:
        if self.unit.state is State.STARTING:
            # A container downloads and loads where we cannot see it.
            return not (self.engine.traits.opaque and self.unit.spec.stop_command)
        return self.unit.working

    async def _shows_progress(self) -> bool:
        """Returns at the first sign of it, or when the time is up. The cheap signs get the first half of the time."""
        async with anyio.create_task_group() as tasks:
            found = anyio.Event()

            async def look_for(sign: Callable[[], Awaitable[None]]) -> None:
                await sign()
                found.set()
                tasks.cancel_scope.cancel()

            tasks.start_soon(look_for, self._output)
            await anyio.sleep(self.engine.stall / 2)
            loading = self.unit.state is State.STARTING
            tasks.start_soon(look_for, self._loading if loading else self._counters)
            before, began = await self._effort(), current_time()
            await anyio.sleep(self.engine.stall / 2)
            # One batch of a prefill is silent, and keeps the counters waiting too.
            is_computing = (await self._effort()).cpu_seconds - before.cpu_seconds > BUSY_SHARE * (
                current_time() - began
            )
            if not loading and (is_computing or self.engine.traits.opaque):
                await anyio.sleep(self.engine.longest_silence(self.unit.observed))
            tasks.cancel_scope.cancel()
        return found.is_set()

    async def _output(self) -> None:
        seen = self._cheap_signs()
        while self._has_work and seen == self._cheap_signs():
            await anyio.sleep(self._short_pause)

    def _cheap_signs(self) -> tuple[object, ...]:
        # With jobs, each answered look at the queue counts as use. Otherwise, so does a client that gives up.
        return self.signs_of_life(), self.unit.state, self.unit.has_jobs and self.unit.last_used

    async def _counters(self) -> None:
        first = await self.engine.work_done(self.upstream)
        while first != ():
            await anyio.sleep(self._pause)
            if (now := await self.engine.work_done(self.upstream)) is not None and now != first:
                return

    async def _loading(self) -> None:
        """A download, a read from a slow disk and the compiling of kernels all say nothing."""
        before, began = await self._effort(), current_time()
        while True:
            await anyio.sleep(self._pause)
            now = await self._effort()
            is_computing = now.cpu_seconds - before.cpu_seconds > 0.02 + BUSY_SHARE * (current_time() - began)
            if is_computing or abs(now.moved_bytes - before.moved_bytes) > MOVED_BYTES:
                return

    async def _effort(self) -> Effort:
        return await to_thread.run_sync(effort_of, self.pid)
