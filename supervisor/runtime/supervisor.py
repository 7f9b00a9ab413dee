"""Joins the fleet to the real world: tells it what happened, and does what it decides."""

import logging
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Concatenate, TypeVar

import anyio
from anyio import current_time
from anyio.abc import TaskGroup

from supervisor.core import commands, facts, recovery
from supervisor.core import decisions as do
from supervisor.core.claim import Claim, RefusedError
from supervisor.core.events import Event, PerfEvent, StateEvent
from supervisor.core.fleet import Fleet, P
from supervisor.core.lifecycle import State
from supervisor.core.spec import Config, ServerSpec, UnitSpec
from supervisor.core.step import Effect, Refuse, Step
from supervisor.core.unit import Blueprint, Unit
from supervisor.core.world import Holder, World
from supervisor.engines.base import Engine
from supervisor.engines.registry import engine_for
from supervisor.host.cache_dir import CacheDir
from supervisor.host.readahead import read_ahead
from supervisor.host.stamps import fingerprint
from supervisor.runtime.bus import Bus
from supervisor.runtime.feed import Feed, Signal
from supervisor.runtime.gpu_sampler import GpuSampler
from supervisor.runtime.process_run import ProcessRun, Surroundings
from supervisor.runtime.remote_run import RemoteRun
from supervisor.runtime.run import Run
from supervisor.runtime.store import Store

LINES_KEPT = 2000
T = TypeVar("T")


class Supervisor:
    def __init__(self, config: Config, bus: Bus, store: Store, sockets: Path, tasks: TaskGroup) -> None:
        self.bus, self.store, self.tasks = bus, store, tasks
        self.world = World(config.server, config.gpu)
        self.gpu_sampler = GpuSampler(self.world, bus, self._root_pids, self._gpus_read)
        self.engines: dict[str, Engine] = {}
        """By unit: the engine of its latest definition."""
        self.runs: dict[str, Run] = {}
        self.journal: Feed[str | Event] = Feed(LINES_KEPT)
        """Every unit's output and the events, as they came."""
        self.output: defaultdict[str, Feed[str]] = defaultdict(lambda: Feed(LINES_KEPT, self.journal.append))
        self.last_perf: dict[str | None, PerfEvent] = {}
        self.unfinished_actions = 0
        self._fleet = Fleet(self.world, random.random)
        self._caches = _cache_folder(config.server, store.folder)
        self._unfinished_runs = 0
        self._reading_ahead = anyio.CapacityLimiter(1)
        self._socket_paths = (sockets / f"{number}.sock" for number in count())
        self._claims: dict[Claim, Signal] = {}
        self._alarm = anyio.CancelScope()
        self._changed = Signal()
        bus.listen(self._note_speed)
        bus.listen(self.journal.append)
        self.configure(config)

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
            case do.Launch(unit):
                self._unfinished_runs += 1
                self.runs[unit.name] = self._new_run(unit)
                self.tasks.start_soon(self._report_exit, self.runs[unit.name])
            case do.Terminate(unit):
                self.runs[unit.name].stop(save_cache=not unit.target.force)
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
    def holding(self, claim: Claim) -> Iterator[Claim]:
        """Keeps the claim at its unit. Leaving does not await, so a cancelled handler cannot skip it."""
        self._claims[claim], failed = Signal(), True
        try:
            self.tell(facts.request_arrived, claim)
            yield claim
            failed = False
        finally:
            self.tell(facts.request_ended, claim, failed=failed)
            del self._claims[claim]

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

    # Definitions

    def configure(self, config: Config) -> list[str]:
        """Returns the units that are new, or whose keys or files have changed so that they need a new process."""
        self.config, units = config, self.world.units
        blueprints = {name: self.blueprint(spec) for name, spec in config.units.items()}
        kept = {name for name, unit in units.items() if name in blueprints and unit.is_up_to_date(blueprints[name])}
        redefined = [name for name in blueprints if name not in kept]
        for name in redefined:
            for note in self.engines[name].notes(has_config_file=not config.standalone_unit):
                self.bus.warn("config", note, name)
        self.tell(commands.configure, config, list(blueprints.values()))
        for name in self.engines.keys() - units.keys():
            for table in (self.engines, self.output, self.last_perf):
                table.pop(name, None)
        return redefined

    def blueprint(self, spec: UnitSpec) -> Blueprint:
        """Looks at the unit's files afresh."""
        self.engines[spec.name] = engine_for(spec)
        return self.store.blueprint(self.engines[spec.name].definition())

    def _gpus_read(self, pids: dict[Holder, frozenset[int]], began: float) -> None:
        """Every start waits for a reading. So files that are checked here cannot start with an outdated profile."""
        for unit in list(self.world.units.values()):
            if not unit.process and (unit.requests.waiting or unit.target.restart):
                self.tell(commands.define, self.blueprint(unit.spec))
        self.tell(facts.gpus_read, self.gpu_sampler.latest.readings, pids, began)

    # Runs

    def _new_run(self, unit: Unit) -> Run:
        if (engine := self.engines[unit.name]).is_remote:
            return RemoteRun(unit, engine, self.tell)
        cache_dir = CacheDir(self._caches / fingerprint(unit.name), self.config.server.cache_size)
        around = Surroundings(self.bus, self.gpu_sampler, self.output[unit.name], next(self._socket_paths), cache_dir)
        return ProcessRun(unit, engine, self.tell, around)

    async def _report_exit(self, run: Run) -> None:
        crash = await run.until_gone()
        del self.runs[run.unit.name]
        self.tell(recovery.process_exited, run.unit, crash)
        await run.clean_up()
        self._unfinished_runs -= 1
        self._changed.fire()
        await run.wait_for_peer()

    async def shut_down(self, *, force: bool) -> None:
        self.tell(commands.shut_down, force=force)
        for run in self.runs.values() if force else ():
            run.stop(save_cache=False)
        await self.until(lambda: not (self._unfinished_runs or (self._claims and not force)))

    def _read_ahead(self) -> None:
        """While one unit leaves, the disk can already fetch the weights of the next."""

        def awaits_start(unit: Unit) -> bool:
            return bool(unit.requests.waiting) and not unit.process

        asking = filter(awaits_start, self.world.units.values())
        unit = min(asking, key=lambda unit: unit.requests.waiting[0].since, default=None)
        if unit and not self._reading_ahead.borrowed_tokens:
            read = partial(read_ahead, self.engines[unit.name].model_files(), partial(awaits_start, unit))
            self.tasks.start_soon(partial(anyio.to_thread.run_sync, read, limiter=self._reading_ahead))

    def _note_speed(self, event: Event) -> None:
        if isinstance(event, PerfEvent) and event.completion_tokens > 1:
            self.last_perf[event.unit] = event

    def _root_pids(self) -> dict[Holder, int]:
        pids: dict[Holder, int] = {run.unit: run.pid for run in self.runs.values() if run.pid}
        return pids | {lease: lease.pid for lease in self.world.leases.values() if lease.pid}


def _cache_folder(server: ServerSpec, state_dir: Path) -> Path:
    """A `cache_dir` such as /dev/shm has other users, other daemons among them."""
    if server.cache_dir is None:
        return state_dir / "caches"
    return Path(server.cache_dir, f"llama-supervisor-{fingerprint(str(state_dir))}")
