"""A unit whose model is partly on an RPC worker."""

from supervisor.core import commands, facts
from supervisor.core.crash import Cause
from supervisor.core.lifecycle import Reason, State
from supervisor.core.profile import Traits
from tests.core.rig import Rig

SPLIT = Traits(adjustable=True, context=16384, loses_last_lines=True, workers=("localhost:50052",))
WORKER = Traits(worker_address="0.0.0.0:50052")


def test_a_full_worker_evicts_nobody_and_its_return_brings_the_full_profile_back():
    rig = Rig(1000)
    near, unit = rig.add("near", known=True), rig.add("m", known=True, traits=SPLIT, memory=100 << 20)
    rig.use(near)
    rig.ask(unit)
    rig.end(unit, Cause.OOM_KV, device="RPC0[localhost:50052]")
    rig.step(1)
    rig.settle()
    assert (rig.loaded, unit.profile.name) == ({"near", "m"}, "c8192")
    rig.end(unit, Cause.UNREACHABLE)
    assert unit.profile.name == "full"


def test_nothing_is_evicted_while_the_worker_is_known_to_be_away():
    rig = Rig(1000)
    near, unit = rig.add("near", 900, known=True), rig.add("m", 900, known=True, traits=SPLIT)
    rig.ask(unit)
    rig.end(unit, Cause.UNREACHABLE)
    rig.use(near)
    rig.step(100)
    assert rig.refusals[rig.ask(unit)].code == "unreachable"
    assert near.state is State.READY
    rig.act(facts.peer_returned, unit)
    rig.use(unit)


def test_a_local_worker_wakes_for_its_unit_is_not_evicted_for_it_and_outlasts_its_work():
    rig = Rig(1000)
    worker, unit = rig.add("w", known=True, traits=WORKER), rig.add("m", traits=SPLIT)
    claim = rig.ask(unit)
    rig.settle()
    assert rig.loaded == {"w", "m"}
    rig.act(commands.shut_down, force=False)
    assert worker.state is State.READY
    rig.release(claim)
    assert (unit.state, worker.state) == (State.STOPPING, State.READY)
    rig.settle()
    assert worker.state is State.ASLEEP


def test_a_worker_that_is_put_to_sleep_goes_after_its_unit():
    rig = Rig(1000)
    worker, unit = rig.add("w", known=True, traits=WORKER), rig.add("m", traits=SPLIT)
    rig.use(unit)
    rig.act(commands.sleep, worker)
    assert (unit.state, worker.state) == (State.STOPPING, State.DRAINING)
    rig.settle()
    assert (unit.state, worker.state, unit.crashes.count) == (State.ASLEEP, State.ASLEEP, 0)


def test_a_unit_that_goes_because_a_swap_evicts_its_worker_says_for_whom():
    rig = Rig(1000, 1000)
    unit, worker = rig.add("m", {1: 100}, traits=SPLIT, gpus=(1,)), rig.add("w", known=True, traits=WORKER)
    rig.use(unit)
    rig.act(commands.swap, rig.add("new", gpus=(0,)), hold=0)
    rig.settle()
    for evicted in (worker, unit):
        assert (evicted.state, evicted.status.explanation) == (State.ASLEEP, "made room for new")
        assert evicted.status.why.reason is Reason.EVICTED


def test_a_unit_that_goes_because_its_worker_is_stopped_names_the_worker():
    rig = Rig(1000)
    worker, unit = rig.add("w", known=True, traits=WORKER), rig.add("m", traits=SPLIT)
    rig.use(unit)
    rig.act(commands.stop, worker)
    rig.settle()
    assert (unit.state, unit.status.why.reason) == (State.ASLEEP, Reason.OPERATOR)
    assert unit.status.explanation == "its worker w: stopped by an operator"
