"""Joins the fleet to the real world: tells it what happened, and does what it decides."""

import random
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import anyio
from anyio import current_time
from anyio.abc import TaskGroup

from supervisor.core import decisions as do
from supervisor.core.crash import Crash
from supervisor.core.events import Event, PerfEvent, StateEvent
from supervisor.core.fallback import Needs
from supervisor.core.fleet import Effect, Fleet
from supervisor.core.ledger import Tenant
from supervisor.core.lifecycle import DOWN, State
from supervisor.core.profile import Observed
from supervisor.core.spec import Config, ServerSpec, UnitSpec
from supervisor.core.world import Claim, Unit, World
from supervisor.engines.registry import engine_for
from supervisor.host.cache_dir import CacheDir
from supervisor.host.readahead import read_ahead
from supervisor.host.stamps import fingerprint
from supervisor.runtime.bus import Bus
from supervisor.runtime.feed import Feed, Signal
from supervisor.runtime.gpu_sampler import GpuSampler
from supervisor.runtime.link import Link
from supervisor.runtime.run import Run
from supervisor.runtime.store import Store
from supervisor.runtime.ticket import RefusedError, Ticket

LINES_KEPT = 2000


class Supervisor:
    def __init__(self, config: Config, bus: Bus, store: Store, sockets: Path, tasks: TaskGroup) -> None:
        self.config = config
        self.bus = bus
        self.store = store
        self.world = World(config.server, config.gpu)
        self.fleet = Fleet(self.world, random.random)
        self.gpu_sampler = GpuSampler(self.fleet, bus, self._roots, self._measured)
        self.runs: dict[str, Run] = {}
        self.journal: Feed[str | Event] = Feed(LINES_KEPT)
        """Every unit's output and the events, as they came."""
        self.output: defaultdict[str, Feed[str]] = defaultdict(lambda: Feed(LINES_KEPT, self.journal.append))
        self.last_perf: dict[str | None, PerfEvent] = {}
        self._tasks = tasks
        self._caches = _cache_folder(config.server, store.folder)
        self._lives = 0
        """Runs that have a process, or are still putting their caches away."""
        self._reading_ahead = anyio.CapacityLimiter(1)
        self._socket_paths = (sockets / f"{number}.sock" for number in count())
        self._tickets: dict[Claim, Ticket] = {}
        self._alarm = anyio.CancelScope()
        self._changed = Signal()
        bus.listen(self._note_speed)
        bus.listen(self.journal.append)
        for spec in config.units.values():
            self.define(spec)

    def define(self, spec: UnitSpec, *, afresh: bool = False, force: bool = False) -> None:
        engine = engine_for(spec)
        identity = fingerprint(engine.identity(), spec.min_context, spec.min_ubatch, spec.offload)
        record = self.store.record(spec.name, identity, afresh=afresh)
        unit = Unit(spec, engine.traits, record.learned)
        if record.stopped:
            unit.state, unit.why = State.STOPPED, "stopped by an operator"
        self.fleet.define(unit, current_time(), force=force)
        for note in engine.notes() + ([] if self.config.stands_in_for else engine.overruled()):
            self.bus.warn("config", note, spec.name)

    def forget_the_departed(self) -> None:
        for name in self.output.keys() - self.world.units.keys():
            del self.output[name]
            self.last_perf.pop(name, None)

    def find(self, name_or_alias: str) -> Unit | None:
        """The config decides, so a name that a reload has moved does not stay with a unit that is draining."""
        owners = (name for name, spec in self.config.units.items() if name_or_alias in (name, *spec.aliases))
        return self.world.units.get(next(owners, name_or_alias))

    async def keep_time(self) -> None:
        """Runs for as long as the daemon does."""
        while True:
            with anyio.CancelScope() as self._alarm:
                self.step()
                await anyio.sleep_forever()

    def step(self) -> None:
        """Call after every change to the fleet."""
        for effect in self.fleet.advance(current_time()):
            self._perform(effect)
        if self.fleet.next_deadline < self._alarm.deadline:  # waking early is harmless, and cheaper than a new timer
            self._alarm.deadline = self.fleet.next_deadline
        self.gpu_sampler.reschedule()
        self._changed.fire()

    def start_task(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        """For work that must outlive the request that asked for it. An exception in it would end the daemon."""
        self._tasks.start_soon(work)

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    @contextmanager
    def claim(
        self, unit: str, needs: Callable[[], Needs] = Needs, *, urgent: bool = False, visit: bool = False
    ) -> Iterator[Ticket]:
        """Raises RefusedError. The release does not await, because a client that leaves cancels straight through."""
        claim = Claim(unit, current_time(), needs, urgent=urgent, visit=visit)
        if refusal := self.fleet.admit(claim):
            raise RefusedError(refusal)
        ticket = self._tickets[claim] = Ticket(claim)
        try:
            self.step()
            yield ticket
        finally:
            del self._tickets[claim]
            self.fleet.release(claim, current_time())
            self.step()

    async def shut_down(self, *, force: bool) -> None:
        self.fleet.close(force=force)
        self.step()
        for run in self.runs.values() if force else ():
            run.halt(save=False)
        await self.until(lambda: not (self._lives or (self._tickets and not force)))

    def observing(self, run: Run, observed: Observed) -> None:
        self.fleet.observe(run.unit, observed)

    def jobs_seen(self, unit: Unit, *, any_left: bool) -> None:
        self.fleet.report_jobs(unit, current_time(), any_left=any_left)
        self.step()

    def parked(self, unit: Unit) -> None:
        self.fleet.parked(unit)
        self.step()

    async def came_up(self, run: Run) -> None:
        if run.unit.named_gpus != ():
            await self.gpu_sampler.refresh()
        self.fleet.came_up(run.unit, current_time())
        self.step()

    async def read_gpus(self) -> None:
        await self.gpu_sampler.refresh()

    def ended(self, run: Run, crash: Crash) -> Crash:
        """Returns the crash as the fleet has judged it."""
        del self.runs[run.unit.name]
        crash = self.fleet.ended(run.unit, crash, current_time())
        self.step()
        return crash

    def _perform(self, effect: Effect) -> None:
        match effect:
            case do.Grant(unit, claims):
                for claim in claims:
                    self._tickets[claim].decide(self.runs[unit.name])
            case do.Refuse(_, claims, refusal):
                for claim in claims:
                    self._tickets[claim].decide(refusal)
            case do.Launch(unit):
                self._launch(unit)
            case do.Halt(unit):
                self.runs[unit.name].halt(save=not unit.forced)
            case Event():
                self.bus.publish(effect)
                self.store.touch()
                if isinstance(effect, StateEvent) and effect.state in (State.DRAINING, State.STOPPING):
                    self._read_ahead()

    def _launch(self, unit: Unit) -> None:
        engine = engine_for(unit.spec)
        engine.env |= self.gpu_sampler.pinning(unit) | unit.spec.env
        kind = Link if unit.spec.kind == "remote" else Run
        run = self.runs[unit.name] = kind(unit, engine, self.output[unit.name], self)
        cache_dir = CacheDir(self._caches / fingerprint(unit.name), self.config.server.cache_size)
        self._lives += 1
        self._tasks.start_soon(self._see_through, run, cache_dir)

    async def _see_through(self, run: Run, cache_dir: CacheDir) -> None:
        await run.live(next(self._socket_paths), cache_dir)
        self._lives -= 1
        self._changed.fire()
        if await run.recovers():
            self.fleet.retry(run.unit, current_time())
            self.step()

    def _read_ahead(self) -> None:
        """While one unit leaves, the disk can already fetch the weights of the next."""
        asking = (unit for unit in self.world.units.values() if unit.waiting and unit.state in DOWN)
        unit = min(asking, key=lambda unit: unit.waiting[0].since, default=None)
        if unit and not self._reading_ahead.borrowed_tokens:
            files = engine_for(unit.spec).model_files()
            read = partial(read_ahead, files, lambda: bool(unit.waiting) and unit.state in DOWN)
            self._tasks.start_soon(partial(anyio.to_thread.run_sync, read, limiter=self._reading_ahead))

    def _note_speed(self, event: Event) -> None:
        if isinstance(event, PerfEvent) and event.completion_tokens > 1:
            self.last_perf[event.unit] = event

    def _roots(self) -> dict[Tenant, int]:
        pids: dict[Tenant, int] = {run.unit: run.pid for run in self.runs.values() if run.pid}
        return pids | {lease: lease.pid for lease in self.world.leases.values() if lease.pid}

    def _measured(self) -> None:
        self.store.touch()
        self.step()


def _cache_folder(server: ServerSpec, state_dir: Path) -> Path:
    """A `cache_dir` such as /dev/shm has other users, other daemons among them."""
    if server.cache_dir is None:
        return state_dir / "caches"
    return Path(server.cache_dir, f"llama-supervisor-{fingerprint(str(state_dir))}")
