"""A fleet with pretend processes and GPUs, driven by hand as the runtime and the gateway drive it. Sizes are in MiB."""

from collections import Counter
from unittest.mock import patch

from supervisor.core import commands, facts, recovery
from supervisor.core import decisions as do
from supervisor.core.claim import Claim
from supervisor.core.crash import Cause, Crash
from supervisor.core.diagnosis import is_unexplained
from supervisor.core.events import Event, WarningEvent
from supervisor.core.fleet import Fleet
from supervisor.core.ledger import Reading
from supervisor.core.lifecycle import State
from supervisor.core.profile import Traits
from supervisor.core.quantities import MIB
from supervisor.core.spec import GpuSpec, ServerSpec, UnitSpec
from supervisor.core.step import Refuse
from supervisor.core.unit import Blueprint, Definition, Learned
from supervisor.core.world import Lease, World

EPOCH = 1_800_000_000.0
"""The Unix time at which a rig is made."""
OUTSIDER = 1
OUR_NAMES = ("server", "llama-supervisor", "gamescope")
MOST_DECISIONS = 200
MOST_READINGS = 50
LLAMA = Traits(adjustable=True, context=16384, ubatch=512, loses_last_lines=True)
SERVER_DIED = recovery.BrokenReply("the connection was reset", server_died=True)


class Program:
    """A process outside the supervisor, with its own name and then its ancestors'."""

    def __init__(self, *names):
        self.names = names


class Rig:
    def __init__(self, *gpus, headroom=10, sizes=(), yield_to=(), **server):
        self.gpus = gpus
        gpu = GpuSpec(headroom * MIB, tuple(size * MIB for size in sizes), yield_to)
        self.world = World(ServerSpec(**server), gpu)
        self.fleet = Fleet(self.world, lambda: 0.5, lambda: EPOCH + self.now)
        self.now = 0.0
        self.true_size = {}
        self.holdings = {OUTSIDER: {}}
        """By unit, lease or outsider, and then by GPU."""
        self.identities = {}
        """By unit name: the fingerprint of its files as they are now."""
        self.stored = {}
        """By unit name: what state.json holds."""
        self.readable = self.shows_processes = True
        self.refusals = {}
        self.grants = Counter()
        self.launches = []
        self.events = []
        self._refused = []

    def tell(self, change, *args, **kwargs):
        """One call of `Supervisor.tell`. A reading that it asks for is not taken until the next `step`."""
        with patch("supervisor.core.fleet.MOST_DECISIONS", MOST_DECISIONS):
            effects = self.fleet.tell(self.now, lambda step: change(step, *args, **kwargs))
        for effect in effects:
            self.perform(effect)
        for name, unit in self.world.units.items():
            self.stored[name] = Blueprint(unit.latest.definition, unit.latest.learned, unit.is_stopped)

    def perform(self, effect):
        match effect:
            case WarningEvent(code="scheduler_loop"):
                raise AssertionError(effect.message)
            case do.Launch(unit):
                self.launches.append(unit.name)
            case do.Grant(_, claims):
                self.grants.update(claims)
            case Refuse(_, claims, refusal):
                for claim in claims:
                    self._refuse(claim, refusal)
            case Event():
                self.events.append(effect)

    def _refuse(self, claim, refusal):
        self.refusals[claim] = refusal
        self._refused.append(claim)

    def step(self, seconds=0.0):
        """Let time pass, end the requests that were refused, and read the GPUs for as long as the fleet asks."""
        self.now += seconds
        while self._refused:
            self.tell(facts.request_ended, self._refused.pop(0), failed=True)
        self.tell(facts.time_passed)
        for _ in range(MOST_READINGS):
            if not self.world.awaits_reading:
                return
            self.measure()
        raise AssertionError("the fleet asks for one reading after another")

    def act(self, change, *args, **kwargs):
        self.tell(change, *args, **kwargs)
        self.step()

    def add(self, name, size=100, *, known=False, traits=LLAMA, **spec):
        """Define a unit, or define it anew. With `known`, state.json has its footprint."""
        size = size if isinstance(size, dict) else {0: size}
        blueprint = self.blueprint(UnitSpec(name, **spec), traits)
        if known:
            footprint = {gpu: mib * MIB for gpu, mib in size.items() if mib}
            blueprint = Blueprint(blueprint.definition, Learned(footprints={"full": footprint}), blueprint.stopped)
        self.tell(commands.define, blueprint)
        unit = self.world.units[name]
        self.true_size[unit] = size
        return unit

    def blueprint(self, spec, traits):
        """As the store makes one: what was learned under another identity is left out."""
        definition = Definition(spec, traits, self.identities.get(spec.name, ""))
        stored = self.stored.get(spec.name, Blueprint(definition, Learned()))
        learned = stored.learned if stored.definition.identity == definition.identity else Learned()
        return Blueprint(definition, learned, stored.stopped)

    def used(self, gpu):
        return sum(holding.get(gpu, 0) for holding in self.holdings.values())

    def measure(self, began=None):
        readings = []
        for gpu, size in enumerate(self.gpus if self.readable else ()):
            shown = self.holdings.items() if self.shows_processes else ()
            processes = {id(holder): holding[gpu] * MIB for holder, holding in shown if holding.get(gpu)}
            listed = (holder for holder, holding in self.holdings.items() if holding.get(gpu))
            names = {id(holder): holder.names if isinstance(holder, Program) else OUR_NAMES for holder in listed}
            readings.append(Reading(gpu, "", "", size * MIB, max(size - self.used(gpu), 0) * MIB, processes, names))
        pids = {holder: frozenset({id(holder)}) for holder in self.holdings if not isinstance(holder, Program)}
        for unit in list(self.world.units.values()):
            if not unit.process and (unit.requests.waiting or unit.target.restart):
                self.tell(commands.define, self.blueprint(unit.spec, unit.traits))
        self.tell(facts.gpus_read, readings, pids, self.now if began is None else began)

    def ask(self, unit, **options):
        return self.send(Claim(unit.name, self.now, **options))

    def send(self, claim):
        self.tell(facts.request_arrived, claim)
        if claim.refusal and claim not in self.refusals:
            self._refuse(claim, claim.refusal)
        self.step(0.001)
        return claim

    def release(self, claim, *, failed=False):
        self.tell(facts.request_ended, claim, failed=failed)
        self.step(0.001)

    def lease(self, size, gpu=0, ttl=60):
        lease = Lease(f"L{self.now:.4f}", gpu, size and size * MIB, ttl, self.now)
        self.tell(commands.request_lease, lease)
        self.step(0.001)
        return lease

    def occupy(self, program, size, gpu=0):
        """The program comes, grows, or with no size goes, and the GPUs are read."""
        self.holdings[program] = {gpu: size}
        self.measure()
        self.step(0.001)
        return program

    def come_up(self, unit):
        self.holdings[unit] = {} if unit.has_released_memory else dict(self.true_size[unit])
        self.measure()
        self.act(facts.process_ready, unit)

    def end(self, unit, cause=Cause.KILLED, **details):
        """The process exits, and each request that it was running asks whether it is tried again."""
        crash, broken = Crash(cause, **details), sorted(unit.requests.running, key=lambda claim: claim.since)
        self.holdings.pop(unit, None)
        if is_unexplained(crash) and unit.state is not State.STOPPING:
            self.measure()
        self.tell(recovery.process_exited, unit, crash)
        for claim in broken:
            if (refusal := recovery.why_not_retry(claim, SERVER_DIED)) and claim not in self.refusals:
                self._refuse(claim, refusal)
        self.step()

    def settle(self):
        """Let every start and stop that is under way, or that follows from one, finish."""
        while unit := next((u for u in self.world.units.values() if u.state in (State.STARTING, State.STOPPING)), None):
            self.come_up(unit) if unit.state is State.STARTING else self.end(unit)

    def use(self, unit):
        claim = self.ask(unit)
        self.settle()
        assert claim in unit.requests.running
        self.release(claim)

    @property
    def loaded(self):
        return {name for name, unit in self.world.units.items() if unit.state is State.READY}
