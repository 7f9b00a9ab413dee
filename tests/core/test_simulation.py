"""The fleet against a pretend machine where everything takes time and anything may go wrong. Sizes are in MiB.

The clock moves only to the machine's next event or to `fleet.next_deadline`, so a forgotten wake-up is a hang.
"""

import heapq
import math
import os
import sys
from itertools import count

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import replace

from supervisor.core import commands, facts
from supervisor.core import decisions as do
from supervisor.core.claim import Claim, Priority, Purpose, Refusal
from supervisor.core.crash import Cause
from supervisor.core.events import LeaseEvent, WarningEvent
from supervisor.core.lifecycle import RUNNING, SERVING, State
from supervisor.core.profile import FULL, Observed, Traits
from supervisor.core.quantities import MIB
from supervisor.core.step import Refuse
from supervisor.core.unit import JobState, Learned, RestartPolicy
from supervisor.core.world import Lease
from tests.core.rig import OUTSIDER, Program, Rig

GPU = 1000
ELASTIC = "elastic"
SELF_FITTING = "fitting"
AFTER_FREE = 50
PAGE_LOAD_TIME = 0.3
MOST_EVENTS = 3000
QUEUE_TIMEOUT = 3000
"""Longer than all the requests of one run can take, one after another."""
HEADROOM = 10
YIELD_TO = ("*.exe", "gamescope")
PROGRAMS = {("Game.EXE", "steam"): "Game.EXE", ("quake", "gamescope"): "gamescope", ("browser", "init"): None}
"""By the names of a process and its ancestors: the name under which it holds a lease."""


class Machine(Rig):
    """Keeps its own account of processes and work, and checks each of the fleet's effects against that."""

    def __init__(self, gpus, sight, pace, **server):
        sizes = [GPU] * gpus if sight == "declared" else ()
        super().__init__(*[GPU] * gpus, headroom=HEADROOM, sizes=sizes, yield_to=YIELD_TO, **server)
        self.readable = sight in ("processes", "totals")
        self.shows_processes = sight == "processes"
        self.knows_who_holds_what = True
        self.load_time, self.stop_time, self.release_time, self.work_time, self.free_works = pace
        self.gpu_count, self.sizes, self.agenda, self.order = gpus, {}, [], count()
        self.processes, self.work, self.claims, self.served = {}, {}, [], set()
        self.programs = {}
        """The GPU of each outside program that is on one."""
        self.warned = set()
        self.in_tool_call = set()
        """The claims that cannot be paused."""
        self.attempts, self.work_left = {}, {}
        """By claim: a mark of its latest attempt, and the seconds of work that a pause has left it with."""
        self.crashes_server = {}
        """By claim: the cause of the crash that ends each attempt at it."""

    def define(self, name, size, gpu, known, declared, **spec):
        gpu %= self.gpu_count
        size, gpu = self.sizes.setdefault(name, (size, gpu))
        if name == ELASTIC:
            self.add(name, traits=Traits(elastic=True), gpus=(gpu,), **spec | {"pinned": False})
        else:
            memory = size * MIB if declared else None
            self.add(name, {gpu: size}, known=known, gpus=(gpu,) if size else (), memory=memory, **spec)

    def later(self, delay, action, unit=None):
        """With a unit, only if its present process is still there."""
        heapq.heappush(self.agenda, (self.now + delay, next(self.order), action, unit, self.processes.get(unit)))

    def run(self, until):
        for _ in range(MOST_EVENTS):
            due = min(self.agenda[0][0] if self.agenda else math.inf, self.fleet.next_deadline)
            if due > until or due == math.inf:
                return
            self.now = max(self.now, due)
            if self.agenda and self.agenda[0][0] <= self.now:
                *_, action, unit, process = heapq.heappop(self.agenda)
                if self.processes.get(unit) is process:
                    action()
                    self.measure()
            self.step()
            self.check_yielding()
            self.check_turns()
        raise AssertionError(f"it never comes to rest; the last starts were {self.launches[-6:]}")

    def perform(self, effect):
        super().perform(effect)
        # A process may have died without the fleet having heard of it yet.
        if not isinstance(effect, do.Pause | do.Terminate) or effect.unit in self.processes:
            self.carry_out(effect)

    def carry_out(self, effect):
        match effect:
            case do.Launch(unit):
                self.check_start(unit, effect.without_jobs)
                outside = self.outside(self.gpu_of(unit))
                self.processes[unit] = {"size": self.size_of(unit), "rendering": 0, "outside": outside}
                self.processes[unit]["unfreed"] = self.unfreed(self.gpu_of(unit))
                self.later(self.load_time, lambda: self.load(unit), unit)
            case do.Terminate(unit, why):
                if "outside programs" in why.text and self.knows_who_holds_what:
                    assert self.is_crowded(unit), f"{unit.name} gave way to nothing"
                    assert not (self.is_protected(unit))
                    assert not (unit.requests.waiting)
                busy = self.processes[unit]["rendering"] or unit in self.work.values()
                assert unit.target.force or not busy, f"{unit.name} was stopped under running work"
                self.processes[unit] = self.processes[unit] | {"rendering": 0}
                self.later(self.stop_time, lambda: self.die(unit, Cause.KILLED), unit)
            case do.ReleaseMemory(unit):
                self.later(0.5, lambda: self.free(unit), unit)
            case do.Grant(unit, claims) | do.Pause(unit, claims):
                for claim in claims:
                    (self.take_up if isinstance(effect, do.Grant) else self.pause)(unit, claim)
            case WarningEvent(code="gpu_not_yielded"):
                self.warned.add(effect.unit)
            case LeaseEvent(change="granted", note=""):
                self.later(0.5, lambda lease=self.world.leases[effect.lease]: self.run_job(lease))
            case LeaseEvent():
                for lease in [holder for holder in self.holdings if isinstance(holder, Lease) and holder.ended]:
                    self.linger(lease)
            case Refuse(_, claims):
                self.work = {claim: unit for claim, unit in self.work.items() if claim not in claims}

    def size_of(self, unit):
        size = AFTER_FREE if unit.traits.elastic else self.sizes[unit.name][0]
        return size if unit.profile == FULL else 0 if unit.profile.on_cpu else size // 2

    def gpu_of(self, unit):
        return self.sizes[unit.name][1]

    def neighbours(self, unit):
        return [
            u for u, p in self.processes.items() if u is not unit and p["size"] and self.gpu_of(u) == self.gpu_of(unit)
        ]

    def outside(self, gpu):
        return sum(self.holdings[holder].get(gpu, 0) for holder in (OUTSIDER, *self.programs))

    def unfreed(self, gpu):
        """What dead processes still hold. The driver lists them, so at a start they pass for outside programs."""
        return sum(holding.get(gpu, 0) for holder, holding in self.holdings.items() if type(holder) is object)

    def named_programs(self, gpu):
        """Those that the fleet can know of."""
        names = {PROGRAMS[program.names] for program, on in self.programs.items() if on == gpu and self.readable}
        return names - {None}

    def is_protected(self, unit):
        return unit.spec.pinned or unit.target.held_until > self.now

    def is_crowded(self, unit, by=1):
        gpu = self.gpu_of(unit)
        return self.used(gpu) > GPU - HEADROOM and self.outside(gpu) >= self.processes[unit]["outside"] + by

    def take_from_outside(self, holder, gpu, size):
        holding = self.holdings.setdefault(holder, {})
        holding[gpu] = min(size, holding.get(gpu, 0) + GPU - self.used(gpu))
        # Without per-process figures, an outsider's change cannot be told from a unit's, nor from a leased job's.
        jobs = (lease for lease in self.world.leases.values() if not lease.note)
        has_figures = self.shows_processes and all(job in self.holdings for job in jobs)
        self.knows_who_holds_what &= has_figures or not self.readable

    def start_program(self, names, gpu, sizes, lasts):
        """It takes each of the sizes in turn, a second apart, as far as there is room."""
        if self.used(gpu) >= GPU:
            return
        self.programs[program := Program(*names)] = gpu
        self.take_from_outside(program, gpu, sizes[0])
        for second, size in enumerate(sizes[1:], 1):
            self.later(second, lambda size=size: self.take_from_outside(program, gpu, size))
        self.later(len(sizes) + lasts, lambda: self.end_program(program))

    def end_program(self, program):
        self.take_from_outside(program, self.programs.pop(program), 0)

    def check_yielding(self):
        leases = {(lease.gpu, lease.note) for lease in self.world.leases.values() if lease.note}
        assert leases == {(gpu, name) for gpu in range(self.gpu_count) for name in self.named_programs(gpu)}
        for unit, process in self.processes.items():
            if unit.state is State.STOPPING or not process["size"] or not self.knows_who_holds_what:
                continue
            if self.named_programs(self.gpu_of(unit)) and not self.is_protected(unit):
                assert unit.state is State.DRAINING, f"{unit.name} is {unit.state} beside a named program"
                assert unit.traits.elastic or unit in self.work.values(), f"{unit.name} lingers with no work"

    def measure(self, began=None):
        super().measure(began)
        if self.shows_processes and self.knows_who_holds_what:
            self.check_reading_was_acted_on()

    def check_reading_was_acted_on(self):
        """Unless memory is on its way already, a unit in a program's way is busy, or else protected and warned of."""
        if self.world.pending_releases or any(u.state in (State.DRAINING, State.STOPPING) for u in self.processes):
            return
        for unit, process in self.processes.items():
            if unit.state is not State.READY or not process["size"] or self.world.awaits_reading:
                continue
            if self.named_programs(self.gpu_of(unit)) or self.is_crowded(unit, by=HEADROOM + process["unfreed"]):
                is_excused = unit.name in self.warned if self.is_protected(unit) else unit.is_working
                assert is_excused or unit.requests.waiting, f"{unit.name} keeps its memory from outside programs"

    def check_start(self, unit, without_jobs):
        assert unit not in self.processes
        if self.size_of(unit) and self.knows_who_holds_what:
            assert not self.named_programs(self.gpu_of(unit)), f"{unit.name} starts beside a named program"
        assert not any(unit.spec.group and other.spec.group == unit.spec.group for other in self.processes)
        gpu, neighbours = self.gpu_of(unit), self.neighbours(unit)
        leases = [lease for lease in self.world.leases.values() if lease.gpu == gpu and lease.expires]
        evictable = [other for other in neighbours if not other.spec.pinned]
        if without_jobs or not self.size_of(unit) or not self.knows_who_holds_what or not (leases or evictable):
            return
        taken = sum(max(self.processes[u]["size"], self.holdings.get(u, {}).get(gpu, 0)) for u in neighbours)
        taken += sum(lease.memory // MIB if lease.memory else GPU for lease in leases)
        taken += self.outside(gpu) * self.readable
        assert taken + self.size_of(unit) <= GPU, f"{unit.name} overcommits GPU {gpu}"
        assert not any(self.processes[other]["rendering"] for other in neighbours), f"{unit.name} crowds a render"

    def load(self, unit):
        gpu, size = self.gpu_of(unit), self.processes[unit]["size"]
        if unit.name == SELF_FITTING and size > GPU - self.used(gpu) >= 100:
            size = self.processes[unit]["size"] = GPU - self.used(gpu)
            self.tell(facts.process_observed, unit, Observed(fit_reduced=True))
        if size and self.used(gpu) + size > GPU:
            self.die(unit, Cause.OOM_WEIGHTS)
        else:
            self.holdings[unit] = {gpu: size}
            self.measure()
            self.tell(facts.process_ready, unit)

    def start_over(self, unit):
        """The same process runs its program afresh, which ends all that it was doing."""
        self.processes[unit] = self.processes[unit] | {"rendering": 0}
        self.work = {claim: worker for claim, worker in self.work.items() if worker is not unit}
        self.holdings.pop(unit, None)
        self.tell(facts.process_restarting, unit)
        self.later(self.load_time, lambda: self.load(unit), unit)

    def die(self, unit, cause):
        del self.processes[unit]
        self.work = {claim: worker for claim, worker in self.work.items() if worker is not unit}
        self.linger(unit)
        self.end(unit, cause)

    def linger(self, holder):
        remains = object()
        self.holdings[remains] = self.holdings.pop(holder, {})
        self.later(self.release_time, lambda: self.holdings.pop(remains))

    def run_job(self, lease):
        if not lease.ended:
            self.holdings[lease] = {lease.gpu: min(250, GPU - self.used(lease.gpu))}

    def take_up(self, unit, claim):
        assert claim not in self.work, "a request runs twice at once"
        assert claim not in self.served, "a request is answered twice"
        taken = sum(other.slots for other, worker in self.work.items() if worker is unit)
        assert not (claim.slots and taken) or taken + claim.slots <= (unit.spec.parallel or math.inf), "too few slots"
        self.work[claim] = unit
        duration = PAGE_LOAD_TIME if not claim.is_work else 0.01 if unit.traits.elastic else self.work_time
        duration = self.work_left.get(claim, duration)
        self.attempts[claim] = attempt = {"ends_at": self.now + duration}
        self.later(duration, lambda: self.attempts[claim] is attempt and self.finish(unit, claim), unit)

    def new_claim(self, unit, priority=Priority.NORMAL, slots=1, purpose=Purpose.WORK):
        claim = Claim(unit.name, self.now, purpose=purpose if unit.traits.elastic else Purpose.WORK, priority=priority)
        claim.slots = slots if claim.is_work else 0
        claim.can_pause = lambda: not (unit.traits.elastic or claim in self.in_tool_call)
        return claim

    def pause(self, unit, claim):
        assert self.work.pop(claim) is unit
        assert claim.priority < Priority.HIGH
        assert claim.can_pause()
        assert any(other.priority is Priority.HIGH for other in self.claims if other not in self.served)
        self.work_left[claim] = self.attempts[claim]["ends_at"] - self.now

    def check_turns(self):
        """No request is lost, no slot is idle while one waits, and no high one waits for work that could be paused."""
        claims = {claim for unit in self.world.units.values() for claim in unit.requests.claims}
        assert claims.issuperset(self.unanswered)
        for unit in self.processes:
            at_work = [claim for claim, worker in self.work.items() if worker is unit]
            if unit.state is State.READY and unit.requests.waiting and not unit.traits.elastic:
                assert at_work, f"{unit.name} is idle while requests wait for it"
                if unit.requests.first.priority is Priority.HIGH:
                    assert any(claim.priority is Priority.HIGH or not claim.can_pause() for claim in at_work)

    def finish(self, unit, claim):
        if not self.work.pop(claim, None):
            return
        if cause := self.crashes_server.get(claim):
            self.die(unit, cause)
            return
        self.served.add(claim)
        if unit.traits.elastic and claim.is_work:
            gpu = self.gpu_of(unit)
            self.holdings[unit][gpu] += max(min(GPU - self.used(gpu), 700 - self.holdings[unit][gpu]), 0)
            self.processes[unit]["rendering"] += 1
            self.later(self.work_time, lambda: self.rendered(unit), unit)
        self.tell(facts.request_ended, claim)

    def rendered(self, unit):
        self.processes[unit]["rendering"] -= 1
        self.tell(facts.jobs_counted, unit, self.processes[unit]["rendering"])

    def free(self, unit):
        if self.free_works and unit.jobs is JobState.RELEASING_MEMORY:
            self.holdings[unit] = {self.gpu_of(unit): AFTER_FREE}
        self.measure()
        self.tell(facts.memory_released, unit)

    def cancel(self, claim):
        self.claims.remove(claim)
        unit = self.work.pop(claim, None)
        if unit and unit.traits.elastic and claim.is_work:
            self.processes[unit]["rendering"] += 1
            self.later(0.1, lambda: self.rendered(unit), unit)
        self.tell(facts.request_ended, claim, failed=True)

    @property
    def unanswered(self):
        return [claim for claim in self.claims if claim not in self.served and claim not in self.refusals]


NAMES = ("a", "b", SELF_FITTING, ELASTIC)
VERBS = ("sleep", "stop", "remove", "swap", "hold", "start", "restart", "reset")
names = st.sampled_from(NAMES)
rarely = st.sampled_from([False, False, False, True])
purposes = st.sampled_from([Purpose.WORK, *Purpose])
picks = st.integers(0, 5)
definitions = st.fixed_dictionaries(
    {
        "size": st.sampled_from([300, 600, 200, 450, 900, 0]),
        "gpu": st.integers(0, 1),
        "known": st.booleans(),
        "declared": rarely,
        "preload": rarely,
        "pinned": rarely,
        "priority": st.integers(0, 1),
        "parallel": st.sampled_from([None, 1, 2]),
        "group": st.sampled_from([None, None, "g"]),
        "idle": st.sampled_from([math.inf, 20]),
    }
)
paces = st.tuples(*map(st.sampled_from, ([0.1, 4], [0.1, 2], [0, 1], [1, 15], [True, False])))


class Simulation(RuleBasedStateMachine):
    machine = None

    @initialize(
        gpus=st.sampled_from([1, 1, 2]),
        sight=st.sampled_from(["processes", "processes", "totals", "declared", "nothing"]),
        pace=paces,
        max_wait=st.sampled_from([0, 5]),
        units=st.tuples(*[definitions] * len(NAMES)),
    )
    def boot(self, gpus, sight, pace, max_wait, units):
        self.machine = Machine(gpus, sight, pace, max_wait=max_wait, queue_timeout=QUEUE_TIMEOUT)
        for name, definition in zip(NAMES, units, strict=True):
            self.machine.define(name, **definition)
        self.machine.step()

    @rule(asked=st.lists(names, min_size=1, max_size=3), purpose=purposes, then=st.sampled_from([0, 1, 6]))
    def request(self, asked, purpose, then):
        machine = self.machine
        for unit in filter(None, map(machine.world.units.get, asked)):
            machine.claims.append(machine.send(machine.new_claim(unit, purpose=purpose)))
        self.wait(then)

    @rule(
        name=names,
        priority=st.sampled_from([Priority.HIGH, Priority.HIGH, Priority.LOW]),
        slots=st.sampled_from([1, 1, 0, 3]),
        then=st.sampled_from([0, 0.5, 6]),
    )
    def request_with_a_priority(self, name, priority, slots, then):
        machine = self.machine
        if unit := machine.world.units.get(name):
            machine.claims.append(claim := machine.new_claim(unit, priority, slots))
            machine.send(claim)
        self.wait(then)

    @rule(name=names, others=st.integers(1, 3), high=names, then=st.sampled_from([0, 6]))
    def high_request_meets_lower_work(self, name, others, high, then):
        machine = self.machine
        self.request([name], purpose=Purpose.WORK, then=machine.load_time + 0.1)
        self.request([name] * others, purpose=Purpose.WORK, then=0)
        self.request_with_a_priority(name if others == 2 else high, Priority.HIGH, slots=1, then=then)

    @rule(pick=picks)
    def tool_call_begins(self, pick):
        if claims := list(self.machine.work):
            self.machine.in_tool_call.add(claims[pick % len(claims)])

    @rule(pick=picks)
    def shared_cache_overflows(self, pick):
        machine = self.machine
        units = [unit for unit in machine.processes if unit.spec.parallel == 2 and not unit.traits.elastic]
        for claim, unit in list(machine.work.items()) if units else ():
            if unit is units[pick % len(units)] and claim.slots == 1 and machine.work.pop(claim, None):
                machine.tell(facts.request_overflowed, unit, claim)
        machine.step()

    @rule(seconds=st.sampled_from([0.2, 1, 5, 30]))
    def wait(self, seconds):
        until = self.machine.now + seconds
        self.machine.run(until)
        self.machine.now = until

    @rule(pick=picks)
    def cancel(self, pick):
        if claims := self.machine.unanswered:
            self.machine.cancel(claims[pick % len(claims)])
            self.machine.step()

    @rule(pick=picks, cause=st.sampled_from(Cause))
    def crash(self, pick, cause):
        if units := [unit for unit in self.machine.processes if unit.state in RUNNING]:
            self.machine.die(units[pick % len(units)], cause)

    @rule(rival=names, purpose=purposes, after=st.sampled_from([0, 0.3, 6]))
    def server_restarts_itself(self, rival, purpose, after):
        machine = self.machine
        self.request([ELASTIC], purpose, then=machine.load_time + 0.1)
        self.request([rival], purpose, then=after)
        if (unit := machine.world.units.get(ELASTIC)) and unit.state in SERVING:
            machine.start_over(unit)
            machine.measure()
            machine.step()

    # A long line of these, each with its restarts, would rightly use up the `queue_timeout` of those behind it.
    @precondition(lambda self: len(self.machine.crashes_server) < 3)
    @rule(name=names, purpose=purposes, cause=st.sampled_from([Cause.CRASH_OTHER, Cause.UNKNOWN, Cause.OOM_KV]))
    def request_that_crashes_its_server(self, name, purpose, cause):
        machine = self.machine
        if unit := machine.world.units.get(name):
            claim = machine.new_claim(unit, purpose=purpose)
            machine.crashes_server[claim] = cause
            machine.claims.append(machine.send(claim))
        self.wait(1)

    @rule(size=st.sampled_from([300, 700, None]), gpu=st.integers(0, 1), ttl=st.sampled_from([3, 40]))
    def lease(self, size, gpu, ttl):
        self.machine.lease(size, gpu % self.machine.gpu_count, ttl)

    @rule()
    def end_leases(self):
        for lease in [lease for lease in self.machine.world.leases.values() if not lease.is_unasked]:
            self.machine.tell(commands.end_lease, lease, Refusal("released", ""))
        self.machine.step()

    @rule(name=names, verb=st.sampled_from(VERBS), force=rarely)
    def operate(self, name, verb, force):
        machine = self.machine
        if not (unit := machine.world.units.get(name)):
            return
        if verb == "start":
            machine.tell(commands.enable, unit)
        elif verb == "restart":
            machine.tell(commands.restart, unit)
        elif verb == "remove":
            machine.tell(commands.remove, unit)
        elif verb == "reset":
            blueprint = machine.blueprint(unit.latest.definition.spec, unit.traits)
            machine.tell(commands.redefine, unit, replace(blueprint, learned=Learned()), force=force)
        elif verb in ("swap", "hold"):
            machine.tell(commands.enable, unit)
            machine.claims.append(machine.ask(unit, urgent=True))
            machine.tell(commands.swap, unit, 25 * (verb == "hold"), force=force)
        else:
            machine.tell(getattr(commands, verb), unit, force=force)
        machine.step()

    @rule(name=names, definition=definitions, same_files=rarely)
    def redefine(self, name, definition, same_files):
        if not same_files:
            self.machine.identities[name] = str(next(self.machine.order))
        self.machine.define(name, **definition)
        self.machine.step()

    @rule(gpu=st.integers(0, 1), size=st.sampled_from([0, 250, 600, GPU - 5]))
    def press_from_outside(self, gpu, size):
        machine = self.machine
        machine.take_from_outside(OUTSIDER, gpu % machine.gpu_count, size)
        machine.measure()
        machine.step()

    @rule(
        program=st.sampled_from(list(PROGRAMS)),
        gpu=st.integers(0, 1),
        sizes=st.lists(st.sampled_from([20, 300, GPU]), min_size=1, max_size=3),
        lasts=st.sampled_from([0.5, 8, 40]),
    )
    def program_comes_grows_and_goes(self, program, gpu, sizes, lasts):
        machine = self.machine
        machine.start_program(program, gpu % machine.gpu_count, sizes, lasts)
        machine.measure()
        machine.step()

    @invariant()
    def named_programs_have_their_gpus(self):
        self.machine.check_yielding()

    @invariant()
    def requests_take_their_turns(self):
        self.machine.check_turns()

    def teardown(self):
        """Faults and urgent work stop. Everything comes to rest, with every request answered and no wait timed out."""
        if not (machine := self.machine) or sys.exception():  # a second failure would hide the first
            return
        machine.run(math.inf)
        machine.holdings[OUTSIDER] = {}
        machine.measure()
        machine.step()
        machine.run(math.inf)
        assert not machine.unanswered
        assert not machine.world.leases
        for claim, refusal in machine.refusals.items():
            assert refusal.code != "queue_timeout" or "pinned" in refusal.message, (claim, refusal)
        unsettled = (State.STARTING, State.DRAINING, State.STOPPING, State.BACKOFF)
        units = machine.world.units.values()
        assert not [(u.name, u.state) for u in units if u.state in unsettled or u.target.state or u.requests.claims]
        if not machine.processes and machine.knows_who_holds_what:
            assert not [unit.name for unit in units if unit.target.restart is RestartPolicy.WHEN_IT_FITS]


TestSimulation = Simulation.TestCase
TestSimulation.settings = settings(
    max_examples=int(os.environ.get("SIMULATION_EXAMPLES", "300")),
    stateful_step_count=30,
    derandomize=True,
    database=None,
    phases=[Phase.generate, Phase.shrink] if "SIMULATION_EXAMPLES" in os.environ else [Phase.generate],
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)


def test_two_units_that_a_program_drove_to_the_cpu_do_not_take_each_others_failure_for_room():
    machine = Machine(1, "processes", (4, 0.1, 0, 1, True), max_wait=0)
    machine.take_from_outside(OUTSIDER, 0, 945)
    for name in "ab":
        machine.define(name, 300, 0, known=False, declared=False, idle=math.inf)
        machine.ask(machine.world.units[name])
    machine.run(math.inf)
    assert [unit.profile.on_cpu for unit in machine.processes] == [True, True]
