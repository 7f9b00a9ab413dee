"""A fleet with pretend processes and GPUs, driven by hand. Sizes are in MiB."""

from unittest.mock import patch

from supervisor.core import decisions as do
from supervisor.core.crash import Cause, Crash
from supervisor.core.events import Event
from supervisor.core.fleet import Fleet
from supervisor.core.ledger import Reading
from supervisor.core.lifecycle import State
from supervisor.core.profile import Traits
from supervisor.core.quantities import MIB
from supervisor.core.scheduler import decide
from supervisor.core.spec import GpuSpec, ServerSpec, UnitSpec
from supervisor.core.world import Claim, Lease, Unit, World

OUTSIDER = 1
MOST_DECISIONS = 200


def bounded_decide():
    """Turns an `advance` that would never return into a failure."""
    taken = []

    def watched(world, now):
        assert len(taken) < MOST_DECISIONS, f"it goes round in circles: {[type(d).__name__ for d in taken[-8:]]}"
        taken.append(decide(world, now))
        return taken[-1]

    return watched


class Rig:
    def __init__(self, *gpus, headroom=10, sizes=(), **server):
        self.gpus = gpus
        gpu = GpuSpec(headroom * MIB, tuple(size * MIB for size in sizes))
        self.world = World(ServerSpec(**server), gpu)
        self.fleet = Fleet(self.world, lambda: 0.5)
        self.now = 0.0
        self.true_size = {}
        self.holdings = {OUTSIDER: {}}
        """By unit, lease or outsider, and then by GPU."""
        self.readable = self.shows_processes = True
        self.refusals = {}
        self.launches = []
        self.events = []

    def add(self, name, size=100, *, known=False, traits=None, **spec):
        unit = Unit(UnitSpec(name, **spec), traits or Traits(adjustable=True, context=16384, ubatch=512))
        self.true_size[unit] = size if isinstance(size, dict) else {0: size}
        if known:
            unit.learned.footprints["full"] = {gpu: mib * MIB for gpu, mib in self.true_size[unit].items() if mib}
        self.fleet.define(unit, self.now)
        return unit

    def used(self, gpu):
        return sum(holding.get(gpu, 0) for holding in self.holdings.values())

    def measure(self, began=None):
        readings = []
        for gpu, size in enumerate(self.gpus if self.readable else ()):
            shown = self.holdings.items() if self.shows_processes else ()
            processes = {id(holder): holding[gpu] * MIB for holder, holding in shown if holding.get(gpu)}
            readings.append(Reading(gpu, "", "", size * MIB, max(size - self.used(gpu), 0) * MIB, processes))
        pids = {holder: frozenset({id(holder)}) for holder in self.holdings}
        self.fleet.ledger.record(readings, pids, self.now if began is None else began, self.now)

    def step(self, seconds=0.0):
        self.now += seconds
        while True:
            with patch("supervisor.core.fleet.decide", bounded_decide()):
                effects = self.fleet.advance(self.now)
            for effect in effects:
                self.perform(effect)
            if not self.world.measuring:
                return
            self.measure()

    def perform(self, effect):
        match effect:
            case do.Launch(unit):
                self.launches.append(unit.name)
            case do.Refuse(_, claims, refusal):
                self.refusals |= dict.fromkeys(claims, refusal)
            case Event():
                self.events.append(effect)

    def ask(self, unit, **options):
        claim = Claim(unit.name, self.now, **options)
        if refusal := self.fleet.admit(claim):
            self.refusals[claim] = refusal
        self.step(0.001)
        return claim

    def release(self, claim):
        self.fleet.release(claim, self.now)
        self.step(0.001)

    def lease(self, size, gpu=0, ttl=60):
        lease = Lease(f"L{self.now:.4f}", gpu, size and size * MIB, ttl, self.now)
        self.fleet.lease(lease)
        self.step(0.001)
        return lease

    def come_up(self, unit):
        self.holdings[unit] = {} if unit.parked else dict(self.true_size[unit])
        self.measure()
        self.fleet.came_up(unit, self.now)
        self.step()

    def end(self, unit, cause=Cause.KILLED, **details):
        self.holdings.pop(unit, None)
        self.fleet.ended(unit, Crash(cause, **details), self.now)
        self.step()

    def settle(self):
        """Let every start and stop that is under way, or that follows from one, finish."""
        while unit := next((u for u in self.world.units.values() if u.state in (State.STARTING, State.STOPPING)), None):
            self.come_up(unit) if unit.state is State.STARTING else self.end(unit)

    def use(self, unit):
        claim = self.ask(unit)
        self.settle()
        assert claim in unit.running
        self.release(claim)

    @property
    def loaded(self):
        return {name for name, unit in self.world.units.items() if unit.state is State.READY}
