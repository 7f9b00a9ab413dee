"""Joins the fleet to the real world: tells it what happened, and does what it decides."""

import logging
import math
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Concatenate, TypeVar

import anyio
from anyio import current_time
from anyio.abc import TaskGroup
from msgspec.structs import replace

from supervisor.core import commands, facts, fetching, recovery
from supervisor.core import decisions as do
from supervisor.core.claim import Claim, RefusedError
from supervisor.core.events import Event, PerfEvent, StateEvent
from supervisor.core.fleet import Fleet, P
from supervisor.core.lifecycle import SERVING, State
from supervisor.core.spec import Config, ServerSpec
from supervisor.core.state_log import StateLog
from supervisor.core.step import Effect, Refuse, Step
from supervisor.core.unit import Definition, Unit
from supervisor.core.world import Holder, World
from supervisor.engines.base import Engine
from supervisor.host.blocking import in_thread
from supervisor.host.cache_store import CacheStore
from supervisor.host.readahead import read_ahead
from supervisor.host.result_store import ResultStore
from supervisor.runtime.bus import Bus
from supervisor.runtime.estimates import Estimator
from supervisor.runtime.feed import Feed, Signal
from supervisor.runtime.fetch_run import FetchRun
from supervisor.runtime.gpu_sampler import GpuSampler
from supervisor.runtime.launch import Surroundings
from supervisor.runtime.process_run import ProcessRun
from supervisor.runtime.remote_run import RemoteRun
from supervisor.runtime.run import Run
from supervisor.runtime.store import Store
from supervisor.runtime.unit_files import Rechecker, examine_all

LINES_KEPT = 2000
FORCED_CLEAN_UP = 2.0
T = TypeVar("T")


class Supervisor:
    def __init__(
        self, config: Config, bus: Bus, store: Store, socket_folder: Callable[[], Path], tasks: TaskGroup
    ) -> None:
        """It has no units until `configure`. `socket_folder` makes a private folder if it is not there, and blocks."""
        self.config, self.bus, self.store, self.tasks = config, bus, store, tasks
        self.world = World(config.server, config.gpu)
        self.gpu_sampler = GpuSampler(self.world, bus, self._root_pids, self._recheck_files, self._gpus_read)
        self.engines: dict[str, Engine] = {}
        """By unit: the engine of its latest definition."""
        self.runs: dict[str, Run] = {}
        self.journal: Feed[str | Event] = Feed(LINES_KEPT)
        """Every unit's output and the events, as they came."""
        self.output: defaultdict[str, Feed[str]] = defaultdict(lambda: Feed(LINES_KEPT, self.journal.append))
        self.last_perf: dict[str | None, PerfEvent] = {}
        self.state_logs: defaultdict[str | None, StateLog] = defaultdict(StateLog)
        self.unfinished_actions = 0
        self.url = ""
        """Set once the daemon has its address."""
        self._fleet = Fleet(self.world, random.random, time.time)
        self.caches = CacheStore(_cache_folder(config.server, store), lambda: self.config.server, bus.warn)
        self.results = ResultStore(store.folder / "results", bus.warn)
        self._before_ready: defaultdict[str, list[Callable[[Run], Awaitable[None]]]] = defaultdict(list)
        self._unfinished_runs = 0
        self.rechecker = Rechecker(tasks, self._files_rechecked)
        self.estimator = Estimator(self.world, self.engines, store.owner, self.tell, tasks)
        self._is_reading_ahead = False
        self._socket_folder, self._run_numbers = socket_folder, count()
        self._claims: dict[Claim, Signal] = {}
        self._on_pause: dict[Claim, Callable[[], None] | None] = {}
        self._alarm = anyio.CancelScope()
        self._changed = Signal()
        bus.listen(self._note_speed)
        bus.listen(self._note_state)
        bus.listen(self.journal.append)
        tasks.start_soon(self.results.keep_within_limits)

    def tell(self, change: Callable[Concatenate[Step, P], None], *args: P.args, **kwargs: P.kwargs) -> None:
        """Give the fleet a fact or a command, with its arguments, and carry out all that follows from it."""
        for effect in self._fleet.tell(current_time(), lambda step: change(step, *args, **kwargs)):
            self._perform(effect)
        # Waking early is harmless, and cheaper than a new timer.
        if self._fleet.next_deadline < self._alarm.deadline:
            self._alarm.deadline = self._fleet.next_deadline
        self.store.update(self.world.units.values())
        self.gpu_sampler.reschedule()
        self._changed.fire()

    def _perform(self, effect: Effect) -> None:
        match effect:
            case do.Grant(_, claims) | Refuse(_, claims):
                for claim in claims:
                    self._claims[claim].fire()
            case do.Pause(_, claims):
                for pause in filter(None, map(self._on_pause.get, claims)):
                    pause()
            case do.Launch(unit) | fetching.Fetch(unit):
                self._unfinished_runs += 1
                self.runs[unit.name] = self._new_run(unit)
                self.tasks.start_soon(self._report_exit, self.runs[unit.name])
            case do.Terminate(unit):
                self.runs[unit.name].stop(save_cache=not unit.target.force)
            case do.GiveUpLoad(unit, crash):
                self.runs[unit.name].kill(crash)
            case do.ReleaseMemory(unit):
                self.runs[unit.name].release_memory()
            case Event():
                self.bus.publish(effect)
                if isinstance(effect, StateEvent) and effect.state in (State.DRAINING, State.STOPPING):
                    self._read_ahead()

    async def keep_time(self) -> None:
        """Runs for as long as the daemon does."""
        while True:
            with anyio.CancelScope() as self._alarm:
                self.tell(facts.time_passed)
                await anyio.sleep_forever()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    async def run_to_end(self, work: Callable[[], Awaitable[T]], *expected: type[Exception]) -> T:
        """Do the work in a task of the daemon's, because aiohttp cancels the handler of a client that hangs up."""
        outcome, ended = Future[T](), anyio.Event()

        async def run() -> None:
            try:
                outcome.set_result(await work())
            except Exception as error:
                outcome.set_exception(error)
                if not isinstance(error, expected):
                    logging.getLogger(__name__).exception("in work that outlives its caller")
            ended.set()

        self.tasks.start_soon(run)
        await ended.wait()
        return outcome.result()

    # Requests

    def find(self, name_or_alias: str) -> Unit | None:
        """The config decides, so a name that a reload has moved does not stay with a unit that is draining."""
        owners = (name for name, spec in self.config.units.items() if name_or_alias in (name, *spec.aliases))
        return self.world.units.get(next(owners, name_or_alias))

    @contextmanager
    def holding(self, claim: Claim, on_pause: Callable[[], None] | None = None) -> Iterator[Claim]:
        """Keeps the claim at its unit. Leaving does not await, so a cancelled handler cannot skip it.

        `on_pause` has to take the request from the server at once, and must not tell the fleet anything.
        """
        self._claims[claim], self._on_pause[claim], failed = Signal(), on_pause, True
        try:
            self.tell(facts.request_arrived, claim)
            yield claim
            failed = False
        finally:
            self.tell(facts.request_ended, claim, failed=failed)
            del self._claims[claim], self._on_pause[claim]

    def serving_run(self, unit: Unit) -> Run | None:
        return self.runs.get(unit.name) if unit.state in SERVING else None

    @contextmanager
    def before_each_start(self, unit: Unit, call: Callable[[Run], Awaitable[None]]) -> Iterator[None]:
        """Each process of the unit is ready only once `call` has returned, which must be soon and without an error."""
        self._before_ready[unit.name].append(call)
        try:
            yield
        finally:
            self._before_ready[unit.name].remove(call)

    async def end_after(self, claim: Claim, seconds: float) -> None:
        await anyio.sleep(seconds)
        self.tell(facts.request_ended, claim)

    async def run_for(self, claim: Claim) -> Run:
        """Waits until the claim is granted; after a crash, until it is granted again. Raises RefusedError."""
        while not claim.refusal:
            if (run := self.runs.get(claim.unit)) and claim in run.unit.requests.running and not run.is_over:
                return run
            await self._claims[claim].wait()
        raise RefusedError(claim.refusal)

    async def fetch_files(self, unit: Unit) -> None:
        """Waits until the unit has its files, for an operator who is about to make room for it. Raises RefusedError."""
        await self.rechecker.recheck([] if unit.process else [unit.spec])
        if unit.lacks_files:
            self.tell(commands.enable, unit)
            with self.holding(Claim(unit.name, current_time(), urgent=True)) as claim:
                await self.until(lambda: bool(claim.refusal) or not unit.lacks_files)
            if claim.refusal:
                raise RefusedError(claim.refusal)

    # Definitions

    async def configure(self, config: Config, untouched: Container[str] = ()) -> list[str]:
        """Returns the units that are new, or whose keys or files have changed so that they need a new process.

        The files of `untouched` units are not looked at. Each must have the very spec that it has now.
        """
        others = {name: spec for name, spec in config.units.items() if name not in untouched}
        examined = await examine_all(replace(config, units=others), self.store.identity)
        self.config, units = config, self.world.units
        self.engines |= {name: each.engine for name, each in examined.items()}
        blueprints = {name: self.store.blueprint(each.definition) for name, each in examined.items()}
        kept = {name for name, unit in units.items() if name in blueprints and unit.is_up_to_date(blueprints[name])}
        redefined = [name for name in blueprints if name not in kept]
        for name in redefined:
            for note in examined[name].notes:
                self.bus.warn("config", note, name)
        self.tell(commands.configure, config, list(blueprints.values()))
        for name in self.engines.keys() - units.keys():
            for table in (self.engines, self.output, self.last_perf, self.state_logs):
                table.pop(name, None)
        self.estimator.catch_up()
        return redefined

    async def _recheck_files(self) -> None:
        """Comes before each reading of the GPUs, for which every start and every status waits."""
        down = [unit for unit in self.world.units.values() if not unit.process]
        await self.rechecker.recheck(unit.spec for unit in down if unit.requests.waiting or unit.target.restart)
        await self.rechecker.look_for_missing(unit.spec for unit in down if unit.definition.file_problems)

    def _files_rechecked(self, engine: Engine, definition: Definition) -> None:
        if self.config.units.get(engine.spec.name) is engine.spec:  # or a reload has overtaken the check
            self.engines[engine.spec.name] = engine
            self.tell(commands.define, self.store.blueprint(definition))

    def _gpus_read(self, pids: dict[Holder, frozenset[int]], began: float) -> None:
        self.tell(facts.gpus_read, self.gpu_sampler.latest.readings, pids, began)
        self.estimator.catch_up()

    # Runs

    def _new_run(self, unit: Unit) -> Run:
        if (engine := self.engines[unit.name]).is_remote:
            return RemoteRun(unit, engine, self.tell)
        socket_name, output = f"{next(self._run_numbers)}.sock", self.output[unit.name]
        around = Surroundings(
            self.bus,
            self.store,
            self.gpu_sampler,
            output,
            lambda: self._socket_folder() / socket_name,
            self.caches,
            self.results,
            self._before_ready[unit.name],
        )
        if unit.is_fetching:
            return FetchRun(unit, engine, self.tell, around, list(self.runs.values()))
        return ProcessRun(unit, engine, self.tell, around)

    async def _report_exit(self, run: Run) -> None:
        crash = await run.until_gone()
        del self.runs[run.unit.name]
        if isinstance(run, FetchRun):
            self.tell(fetching.fetch_ended, run.unit, crash, run.downloaded)
        else:
            self.tell(recovery.process_exited, run.unit, crash)
        self.estimator.catch_up()
        await run.clean_up()
        self._unfinished_runs -= 1
        self._changed.fire()
        await run.wait_for_peer()

    async def shut_down(self, *, force: bool) -> None:
        self.tell(commands.shut_down, force=force)
        for run in self.runs.values() if force else ():
            run.stop(save_cache=False)
        await self.until(lambda: not (self.runs or (self._claims and not force)))
        with anyio.move_on_after(FORCED_CLEAN_UP if force else None):
            await self.until(lambda: not self._unfinished_runs)

    def _read_ahead(self) -> None:
        """While one unit leaves, the disk can already fetch the weights of the next."""

        def awaits_start(unit: Unit) -> bool:
            return bool(unit.requests.waiting) and not unit.process

        asking = filter(awaits_start, self.world.units.values())
        unit = min(asking, key=lambda unit: unit.requests.waiting[0].since, default=None)

        async def read(unit: Unit, files: list[Path]) -> None:
            with suppress(OSError):
                await in_thread("reading ahead", partial(read_ahead, files, partial(awaits_start, unit)), math.inf)
            self._is_reading_ahead = False

        if unit and not self._is_reading_ahead:
            self._is_reading_ahead = True
            self.tasks.start_soon(read, unit, self.engines[unit.name].model_files())

    def _note_speed(self, event: Event) -> None:
        if isinstance(event, PerfEvent) and event.completion_tokens > 1:
            self.last_perf[event.unit] = event

    def _note_state(self, event: Event) -> None:
        if isinstance(event, StateEvent):
            self.state_logs[event.unit].add(event.state, current_time())

    def _root_pids(self) -> dict[Holder, int]:
        pids: dict[Holder, int] = {run.unit: run.pid for run in self.runs.values() if run.pid}
        return pids | {lease: lease.pid for lease in self.world.leases.values() if lease.pid}


def _cache_folder(server: ServerSpec, store: Store) -> Path:
    """A `cache_dir` such as /dev/shm has other users, other daemons among them."""
    if server.cache_dir is None:
        return store.folder / "caches"
    return Path(server.cache_dir, f"llama-supervisor-{store.owner}")
