"""The run of a server on this machine: start the process, read its log, watch it, and find out why it ended."""

import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from supervisor.core import facts
from supervisor.core.crash import Cause, Crash
from supervisor.core.diagnosis import is_unexplained
from supervisor.core.events import Event, JobEvent, WarningEvent
from supervisor.core.fleet import Tell
from supervisor.core.lifecycle import SERVING, State
from supervisor.core.quantities import format_duration
from supervisor.core.unit import JobState, Unit
from supervisor.engines.base import Engine, UpstreamError
from supervisor.engines.log import Log
from supervisor.engines.logline import strip_ansi
from supervisor.engines.plan import LaunchPlan
from supervisor.host.process import Child, describe_exit, spawn
from supervisor.host.upstream import Upstream
from supervisor.runtime.feed import Signal
from supervisor.runtime.jobs import keep_counting_jobs, release_memory_when_asked
from supervisor.runtime.launch import Surroundings, plan_launch
from supervisor.runtime.results import ResultCollector
from supervisor.runtime.run import Run
from supervisor.runtime.stalls import StallWatch, report_loading
from supervisor.runtime.unit_files import with_file_problems
from supervisor.runtime.workers import START_WITHIN, Workers

LINES_AT_A_TIME = 20
LOG_SETTLES = 0.05
DEATH_SHOWS_WITHIN = 3.0
FAULTS_WHEN_BROKEN = 2
ABORT_ENDS_WITHIN = 1.0
EXIT_FOLLOWS_WITHIN = 1.0
FORCED_STOP_COLLECTS_FOR = 1.0
FIRST_LISTENING_CHECK, SLOWEST_LISTENING_CHECK = 0.5, 8.0


class ProcessRun(Run):
    def __init__(self, unit: Unit, engine: Engine, tell: Tell, surroundings: Surroundings) -> None:
        super().__init__(unit, engine, tell)
        self._around = surroundings
        self._profile = unit.profile
        self._child: Child | None = None
        self._workers = Workers(engine.traits.workers)
        self._hung_in_abort = False
        self._faults = 0
        self._ending_since = math.inf
        self._collector: ResultCollector | None = None
        self._preparing, self._saving, self._collecting = anyio.CancelScope(), anyio.CancelScope(), anyio.CancelScope()
        self._logged, self._release_asked, self._restarting = Signal(), Signal(), Signal()

    def stop(self, *, save_cache: bool) -> None:
        super().stop(save_cache=save_cache)
        self._ending_since = min(self._ending_since, anyio.current_time())
        self._preparing.cancel()
        if not save_cache:
            self._saving.cancel()
            self._collecting.deadline = min(self._collecting.deadline, anyio.current_time() + FORCED_STOP_COLLECTS_FOR)

    def kill(self, reason: Crash) -> None:
        self.kill_reason = self.kill_reason or reason
        self._ending_since = min(self._ending_since, anyio.current_time())
        self._preparing.cancel()
        if self._child:
            self._child.kill()

    def note_reply(self, error: UpstreamError | None) -> None:
        self._faults = self._faults + 1 if error and error.fault else 0
        if error and error.fault and (error.is_fatal or self._faults >= FAULTS_WHEN_BROKEN):
            self.kill(error.fault)

    def release_memory(self) -> None:
        self._release_asked.fire()

    async def clean_up(self) -> None:
        await self.cache_keeper.close()

    async def _live(self) -> Crash:
        try:
            crash = await self._start_and_supervise()
        except (OSError, ValueError) as error:
            crash = Crash(Cause.CONFIG_ERROR, evidence=(str(error),))
        except ExceptionGroup:  # a bug of ours with one server must not end the others
            logging.getLogger(__name__).exception("supervising %s", self.unit.name)
            crash = Crash(Cause.CRASH_OTHER, evidence=("the supervisor failed it; the daemon's log has the details",))
        if crash.cause is Cause.CONFIG_ERROR and not self._told_to_stop.is_set():
            crash = await with_file_problems(crash, self.engine)
        if is_unexplained(crash) and not self._told_to_stop.is_set():
            await self._around.gpu_sampler.read()
        return crash

    async def _start_and_supervise(self) -> Crash:
        with self._preparing:
            plan = await plan_launch(self.unit, self.engine, self._around)
            if absent := await self._workers.absent(START_WITHIN):
                return absent
        if self._preparing.cancel_called:
            return self.kill_reason or Crash(Cause.KILLED)
        self.cache_keeper, self.capabilities, self.log = plan.cache_keeper, plan.capabilities, plan.log
        return await self._supervise(plan)

    async def _supervise(self, plan: LaunchPlan) -> Crash:
        log, self.upstream = plan.log, Upstream(plan.address, plan.key)
        try:
            async with spawn(plan.command, self._around.store.owner) as child, anyio.create_task_group() as tasks:
                self._child, self.pid = child, child.pid
                if self.kill_reason:
                    child.kill()
                tasks.start_soon(self._read_output, child, log)
                tasks.start_soon(self._flush_when_quiet, log)
                tasks.start_soon(self.cache_keeper.attend, lambda: self.unit.spec.save_after)
                if jobs := self.engine.jobs:
                    self._collector = ResultCollector(self.unit.name, jobs, self.upstream, self._around.results)
                    tasks.start_soon(self._collector.keep_collecting)
                status = await self._until_exit(child, plan)
                await child.drain_output()
                tasks.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await self.upstream.aclose()
        self._around.store.forget_port(self.unit.name)
        if child.is_alive:
            message = f"SIGKILL has not ended process {child.pid}; it is stuck on a disk or in the GPU's driver"
            self._around.bus.warn("process_stuck", f"{message}, and may hold its memory until a reboot", self.unit.name)
        self._report(log, log.close())
        if self.kill_reason or log.crashes.broken:
            self.cache_keeper.discard_saves_since(min(self._ending_since, anyio.current_time()))
        ending = describe_exit(status, through_wrapper=self.engine.traits.is_wrapped)
        crash = self._read_crash(log, "SIGABRT" if self._hung_in_abort else ending)
        if isinstance(plan.address, Path) and crash.cause is Cause.CONFIG_ERROR and str(plan.address) in str(crash):
            # The socket is of our choosing, and the next start makes its folder again.
            crash = replace(crash, cause=Cause.CRASH_OTHER)
        return crash if self._told_to_stop.is_set() else await self._workers.with_lost_worker(crash)

    def _read_crash(self, log: Log, ending: str) -> Crash:
        """If we killed the server, its log may know better than we did what was wrong, except about a worker."""
        if not self.kill_reason:
            return log.crashes.verdict(ending) or Crash(Cause.UNKNOWN, ending, ("it exited by itself",))
        own = log.crashes.verdict(None) if self.kill_reason.cause is not Cause.UNREACHABLE else None
        return replace(own if own and own.cause is not Cause.UNKNOWN else self.kill_reason, exit=ending)

    async def _until_exit(self, child: Child, plan: LaunchPlan) -> int:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._attend, child, plan, tasks)
            tasks.start_soon(self._kill_if_stalled, child, plan)
            tasks.start_soon(self._kill_if_abort_hangs, child, plan.log)
            tasks.start_soon(_cancel_on_exit, child, tasks)
            await self._told_to_stop.wait()
            tasks.cancel_scope.cancel()
        if self._told_to_stop.is_set():
            with self._saving:
                await self.cache_keeper.save_before_stop()
            if self._collector:
                with self._collecting:
                    is_delivered = await self.deliveries.finish(partial(self.engine.is_ready, self.upstream))
                    self.has_told_its_clients_all = is_delivered and self.unit.jobs is not JobState.HAS_JOBS
                    await self._collector.finish()
            # llama-server ignores SIGTERM for as long as a request is open.
            await self.upstream.aclose()
            await child.terminate()
        return await child.wait()

    async def _attend(self, child: Child, plan: LaunchPlan, tasks: TaskGroup) -> None:
        await self._become_ready(child, plan, tasks)
        if self.kill_reason:
            return
        tasks.start_soon(self._keep_checking_that_it_listens)
        tasks.start_soon(self._workers.watch, self.kill)
        if jobs := self.engine.jobs:
            tasks.start_soon(keep_counting_jobs, self.unit, jobs, self.upstream, self._tell)
            tasks.start_soon(release_memory_when_asked, self.unit, jobs, self.upstream, self._tell, self._release_asked)
        while True:
            await self._restarting.wait()
            await self._become_ready(child, plan, tasks)

    async def _become_ready(self, child: Child, plan: LaunchPlan, tasks: TaskGroup) -> None:
        tasks.start_soon(report_loading, self.unit, child, partial(self._tell, facts.load_advanced, self.unit))
        while not await self.engine.is_ready(self.upstream):
            # The delay that polling adds stays a small share of any load, without flooding a long one.
            await anyio.sleep(min(0.004 + (anyio.current_time() - self.launched_at) / 100, 0.25))
        child.read_output_now()
        self._report(plan.log, await self.engine.inspect(self.upstream, self._profile, plan.log.observed))
        await self.cache_keeper.open(self.upstream, lambda event: self._publish([event]), child.read_output_now)
        self._kill_if_its_log_says_so(plan.log)  # a quick load ends before its log has settled
        if self.kill_reason:
            return
        if self.unit.named_gpus != ():
            await self._around.gpu_sampler.read()
        called: list[Callable[[Run], Awaitable[None]]] = []
        while call := next((each for each in self._around.before_ready if each not in called), None):
            called.append(call)
            await call(self)
        self._tell(facts.process_ready, self.unit)
        tasks.start_soon(child.note_descendants)

    def _start_over(self) -> None:
        if self.unit.state in SERVING:
            self.launched_at = anyio.current_time()
            self._tell(facts.process_restarting, self.unit)
            self._restarting.fire()

    async def _kill_if_stalled(self, child: Child, plan: LaunchPlan) -> None:
        if (stall := self.engine.stall) < math.inf:
            await StallWatch(self, plan, child.pid).until_stalled()
            self.kill(Crash(Cause.STALLED, evidence=(f"no progress for {format_duration(stall)}",)))

    async def _kill_if_abort_hangs(self, child: Child, log: Log) -> None:
        """An aborting ggml program waits for a debugger. Ours ends at once, but a container has its own."""
        while self.engine.program:
            await self._logged.wait()
            if log.crashes.has_announced_its_abort:
                await anyio.sleep(ABORT_ENDS_WITHIN)
                if log.crashes.has_announced_its_abort:
                    self._hung_in_abort = True
                    child.kill()

    async def _keep_checking_that_it_listens(self) -> None:
        """Ever more rarely in a long silence, because a server that is busy may let the connections pile up."""
        pause = FIRST_LISTENING_CHECK
        while self.engine.accepts_while_busy:
            heard = self.reply_chunks
            await anyio.sleep(pause)
            is_silent = self.unit.is_working and self.reply_chunks == heard
            pause = min(2 * pause, SLOWEST_LISTENING_CHECK) if is_silent else FIRST_LISTENING_CHECK
            if is_silent:
                await self._kill_if_not_listening()

    @property
    def _should_listen(self) -> bool:
        return bool(self._child and self._child.is_alive) and not self.is_over and self.unit.state is not State.STARTING

    async def _kill_if_not_listening(self) -> None:
        """A busy llama-server that gets SIGTERM closes its socket, and then neither answers nor exits."""
        if await self.upstream.refuses_connections():
            with anyio.move_on_after(EXIT_FOLLOWS_WITHIN):  # one that is on its way out tells more by its own exit
                await self._ended.wait()
            if self._should_listen and await self.upstream.refuses_connections():
                self.kill(Crash(Cause.KILLED, evidence=("it stopped listening but did not exit, as after a SIGTERM",)))

    async def _read_output(self, child: Child, log: Log) -> None:
        async for lines in child.lines():
            for number, line in enumerate(lines, 1):
                self._around.output.append(strip_ansi(line))
                self._publish(log.feed(line))
                if self.engine.announces_restart(line):
                    self._start_over()
                if number % LINES_AT_A_TIME == 0:
                    await anyio.lowlevel.checkpoint()
            self._report(log, [])
            self._logged.fire()

    async def _flush_when_quiet(self, log: Log) -> None:
        while True:
            await self._logged.wait()
            seen = -1
            while seen != self._around.output.count and not self.engine.reason_to_kill(log):
                seen = self._around.output.count
                await anyio.sleep(LOG_SETTLES)
            self._publish(log.flush())
            self._kill_if_its_log_says_so(log)

    def _kill_if_its_log_says_so(self, log: Log) -> None:
        if reason := self.engine.reason_to_kill(log):
            self.kill(reason)

    def _report(self, log: Log, events: list[Event]) -> None:
        if log.observed != self.unit.observed:
            self._tell(facts.process_observed, self.unit, replace(log.observed))
        self._publish(events)

    def _publish(self, events: list[Event]) -> None:
        has_no_gpu = self.unit.named_gpus == () or self._profile.on_cpu
        for event in events:
            if self._collector and isinstance(event, JobEvent):
                self._collector.note_job_ended()
            if not (isinstance(event, WarningEvent) and event.code == "cpu_fallback" and has_no_gpu):
                self._around.bus.publish(event, self.unit.name)

    async def _check_for_death(self) -> None:
        with anyio.move_on_after(DEATH_SHOWS_WITHIN):
            while not self.is_over and not await self.engine.is_ready(self.upstream):
                await self._kill_if_not_listening()
                with anyio.move_on_after(0.1):
                    await self._ended.wait()

    def _is_for_want_of_a_peer(self, crash: Crash) -> bool:
        return bool(self._workers.addresses) and crash.cause is Cause.UNREACHABLE

    async def _peer_answers(self) -> bool:
        return not await self._workers.absent()


async def _cancel_on_exit(child: Child, tasks: TaskGroup) -> None:
    await child.wait()
    tasks.cancel_scope.cancel()
