"""Tells a server that is stuck from one that is slow. /health says 200 either way."""

from collections.abc import Awaitable, Callable

import anyio
from anyio import current_time

from supervisor.core.lifecycle import State
from supervisor.core.quantities import MIB
from supervisor.core.unit import JobState, Unit
from supervisor.engines.plan import LaunchPlan
from supervisor.host.effort import Effort, effort_of
from supervisor.host.process import Child
from supervisor.runtime.run import Run

CHECKS_PER_STALL = 8
LONGEST_PAUSE = 5.0
BUSY_SHARE = 0.1
"""The share of a core that counts as computing. Answering our probes takes less."""
MOVED_BYTES = 64 << 10
LOADED_BYTES = 4 * MIB
"""More than a server's memory drifts by while it fails to get ready."""
CHECK_LOAD_EVERY = 0.5


class StallWatch:
    def __init__(self, run: Run, plan: LaunchPlan, pid: int) -> None:
        self._run, self._unit, self._plan, self._pid = run, run.unit, plan, pid
        self._stall = run.engine.stall
        self._pause = self._stall / CHECKS_PER_STALL
        self._short_pause = min(self._pause, LONGEST_PAUSE)
        """Between checks that cost the server nothing."""
        self._owes_an_answer = False
        """To a question of ours, or to work that its counters show."""

    async def until_stalled(self) -> None:
        while True:
            seen = self._cheap_signs()
            had_work = await self._pause_and_see_if_it_had_work()
            if had_work and (self._has_work or seen == self._cheap_signs()) and not await self._shows_progress():
                return

    @property
    def _has_work(self) -> bool:
        if self._unit.state is State.STARTING:
            # A container downloads and loads where we cannot see it.
            return not (self._unit.traits.is_wrapped and self._unit.spec.stop_command)
        return self._unit.is_working

    @property
    def _has_session(self) -> bool:
        """Its slot stands still for as long as its client is silent."""
        return any(claim.is_session for claim in self._unit.requests.running)

    async def _pause_and_see_if_it_had_work(self) -> bool:
        """A request counts although its client gave up before the pause was over."""
        last_used = self._unit.requests.last_used
        await anyio.sleep(self._short_pause)
        has_ended_a_request = self._unit.requests.last_used != last_used and self._unit.state is not State.STARTING
        return self._has_work or has_ended_a_request

    async def _keep_waiting(self, seconds: float) -> None:
        """The clock stands still while nobody waits for the server, and goes on when a client comes back."""
        while seconds > 0:
            if await self._pause_and_see_if_it_had_work() or self._owes_an_answer:
                seconds -= self._short_pause

    async def _shows_progress(self) -> bool:
        """Returns at the first sign, or when the time is up. The cheap signs get the first half of the time."""
        found, loading, self._owes_an_answer = anyio.Event(), self._unit.state is State.STARTING, False

        async def look_for(sign: Callable[[], Awaitable[None]]) -> None:
            await sign()
            found.set()
            tasks.cancel_scope.cancel()

        async def ask_later() -> None:
            await anyio.sleep(self._stall / 2)
            await (self._until_load_advances() if loading else self._until_counters_change())

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(look_for, self._until_output)
            tasks.start_soon(look_for, ask_later)
            await self._keep_waiting(self._stall / 2)
            before, began = await effort_of(self._pid), current_time()
            await self._keep_waiting(self._stall / 2)
            # One batch of a prefill is silent, and keeps the counters waiting too.
            now = await effort_of(self._pid)
            is_computing = now.cpu_seconds - before.cpu_seconds > BUSY_SHARE * (current_time() - began)
            if not loading and (is_computing or self._is_out_of_sight(now)):
                await anyio.sleep(self._plan.progress.longest_silence())
            tasks.cancel_scope.cancel()
        return found.is_set()

    def _is_out_of_sight(self, effort: Effort) -> bool:
        """A script's server is usually its descendant. A container's is not, and may be computing for all we know."""
        return self._unit.traits.is_wrapped and effort.process_names.isdisjoint(self._run.engine.command.process_names)

    async def _until_output(self) -> None:
        seen = self._cheap_signs()
        while seen == self._cheap_signs():
            await anyio.sleep(self._short_pause)

    def _cheap_signs(self) -> tuple[object, ...]:
        # With jobs, each answered count of the queue moves `last_used`. Without, so would a client that gives up.
        last_counted = self._unit.jobs is JobState.HAS_JOBS and self._unit.requests.last_used
        return self._plan.log.progress, self._run.model_chunks, self._unit.state, last_counted

    async def _until_counters_change(self) -> None:
        """A server that has no counters is believed if it gives any reply, or is healthy long after its last client."""
        first, replies = await self._ask_for_counters(), self._run.reply_chunks
        while first != ():
            await anyio.sleep(self._pause)
            if (now := await self._ask_for_counters()) is not None and (now != first or self._has_session):
                return
            if now is None and (self._run.reply_chunks != replies or await self._ask_for_health_if_unused()):
                return

    async def _ask_for_counters(self) -> tuple[object, ...] | None:
        self._owes_an_answer = True
        counters = await self._plan.progress.counters(self._run.upstream)
        self._owes_an_answer = counters is not None
        return counters

    async def _ask_for_health_if_unused(self) -> bool:
        self._owes_an_answer = not self._has_work and current_time() >= self._unit.requests.last_used + self._stall
        return self._owes_an_answer and await self._run.engine.is_ready(self._run.upstream)

    async def _until_load_advances(self) -> None:
        """A download, a read from a slow disk and the compiling of kernels all log nothing."""
        before, began = await effort_of(self._pid), current_time()
        while True:
            await anyio.sleep(self._pause)
            now = await effort_of(self._pid)
            is_computing = now.cpu_seconds - before.cpu_seconds > 0.02 + BUSY_SHARE * (current_time() - began)
            if is_computing or abs(now.moved_bytes - before.moved_bytes) > MOVED_BYTES:
                return


async def report_loading(unit: Unit, child: Child, on_data: Callable[[], None]) -> None:
    """While the unit starts, calls `on_data` whenever more has been downloaded, read or taken into memory."""
    most = 0
    await anyio.sleep(CHECK_LOAD_EVERY)
    while unit.state is State.STARTING:
        moved = (await effort_of(child.pid)).moved_bytes - child.output_characters + sum(unit.held.values())
        if moved >= most + LOADED_BYTES:
            most = moved
            on_data()
        await anyio.sleep(CHECK_LOAD_EVERY)
