"""Tells a server that is stuck from one that is slow. /health says 200 either way."""

from collections.abc import Awaitable, Callable

import anyio
from anyio import current_time, to_thread

from supervisor.core.lifecycle import State
from supervisor.core.unit import JobState
from supervisor.engines.plan import LaunchPlan
from supervisor.host.process import Effort, effort_of
from supervisor.runtime.run import Run

CHECKS_PER_STALL = 8
LONGEST_PAUSE = 5.0
BUSY_SHARE = 0.1
"""The share of a core that counts as computing. Answering our probes takes less."""
MOVED_BYTES = 64 << 10


class StallWatch:
    def __init__(self, run: Run, plan: LaunchPlan, pid: int) -> None:
        self._run, self._unit, self._plan, self._pid = run, run.unit, plan, pid
        self._stall = run.engine.stall
        self._pause = self._stall / CHECKS_PER_STALL
        self._short_pause = min(self._pause, LONGEST_PAUSE)
        """Between checks that cost the server nothing."""

    async def until_stalled(self) -> None:
        while True:
            await anyio.sleep(self._short_pause)
            if self._has_work and not await self._shows_progress():
                return

    @property
    def _has_work(self) -> bool:
        if self._unit.state is State.STARTING:
            # A container downloads and loads where we cannot see it.
            return not (self._unit.traits.is_wrapped and self._unit.spec.stop_command)
        return self._unit.is_working

    async def _shows_progress(self) -> bool:
        """Returns at the first sign, or when the time is up. The cheap signs get the first half of the time."""
        async with anyio.create_task_group() as tasks:
            found = anyio.Event()

            async def look_for(sign: Callable[[], Awaitable[None]]) -> None:
                await sign()
                found.set()
                tasks.cancel_scope.cancel()

            tasks.start_soon(look_for, self._until_output)
            await anyio.sleep(self._stall / 2)
            loading = self._unit.state is State.STARTING
            tasks.start_soon(look_for, self._until_load_advances if loading else self._until_counters_change)
            before, began = await self._effort(), current_time()
            await anyio.sleep(self._stall / 2)
            # One batch of a prefill is silent, and keeps the counters waiting too.
            cpu_seconds = (await self._effort()).cpu_seconds - before.cpu_seconds
            is_computing = cpu_seconds > BUSY_SHARE * (current_time() - began)
            if not loading and (is_computing or self._unit.traits.is_wrapped):
                await anyio.sleep(self._plan.progress.longest_silence())
            tasks.cancel_scope.cancel()
        return found.is_set()

    async def _until_output(self) -> None:
        seen = self._cheap_signs()
        while self._has_work and seen == self._cheap_signs():
            await anyio.sleep(self._short_pause)

    def _cheap_signs(self) -> tuple[object, ...]:
        # With jobs, each answered count of the queue moves `last_used`. Without, so would a client that gives up.
        last_counted = self._unit.jobs is JobState.HAS_JOBS and self._unit.requests.last_used
        return self._plan.log.progress, self._run.reply_chunks, self._unit.state, last_counted

    async def _until_counters_change(self) -> None:
        first = await self._plan.progress.counters(self._run.upstream)
        while first != ():
            await anyio.sleep(self._pause)
            if (now := await self._plan.progress.counters(self._run.upstream)) is not None and now != first:
                return

    async def _until_load_advances(self) -> None:
        """A download, a read from a slow disk and the compiling of kernels all log nothing."""
        before, began = await self._effort(), current_time()
        while True:
            await anyio.sleep(self._pause)
            now = await self._effort()
            is_computing = now.cpu_seconds - before.cpu_seconds > 0.02 + BUSY_SHARE * (current_time() - began)
            if is_computing or abs(now.moved_bytes - before.moved_bytes) > MOVED_BYTES:
                return

    async def _effort(self) -> Effort:
        return await to_thread.run_sync(effort_of, self._pid)
