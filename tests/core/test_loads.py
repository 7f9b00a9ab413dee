"""A load keeps the GPU only while somebody wants it and it may still get ready."""

import pytest

from supervisor.core import facts
from supervisor.core.crash import Cause
from supervisor.core.lifecycle import State
from supervisor.core.loads import START_TIMEOUT, UNWANTED_AFTER
from tests.core.rig import Rig


def rivals(**spec):
    rig = Rig(150, queue_timeout=600, max_wait=30)
    return rig, rig.add("slow", known=True, **spec), rig.add("other", known=True)


def test_a_load_that_nobody_wants_gives_way_once_its_client_has_had_time_to_come_back():
    rig, slow, other = rivals()
    claim = rig.ask(slow)
    rig.step(20)
    rig.release(claim)
    rig.ask(other)
    assert slow.state is State.STARTING
    assert rig.fleet.next_deadline == pytest.approx(rig.now + UNWANTED_AFTER, abs=0.01)
    rig.step(UNWANTED_AFTER)
    assert slow.state is State.STOPPING
    rig.settle()
    assert (rig.loaded, slow.crashes.count) == ({"other"}, 0)


def test_a_load_goes_on_if_its_client_comes_back_or_nobody_needs_the_room():
    rig, slow, other = rivals()
    rig.release(rig.ask(slow))
    rig.step(60)
    rig.ask(slow)
    rig.ask(other)
    rig.step(60)
    assert slow.state is State.STARTING


def test_the_config_wants_a_preload():
    rig, slow, other = rivals(preload=True)
    rig.step(10)
    rig.ask(other)
    rig.step(60)
    assert slow.state is State.STARTING


@pytest.mark.parametrize("rival", ["unit", "lease"])
def test_a_load_that_never_gets_ready_fails_before_its_rival_times_out(rival):
    rig, slow, other = rivals()
    own = rig.ask(slow)
    waiting = rig.ask(other) if rival == "unit" else rig.lease(100)
    rig.step(299)
    assert not slow.process.is_given_up
    rig.now = rig.fleet.next_deadline
    rig.step()
    assert slow.process.is_given_up
    rig.end(slow, Cause.STALLED)
    rig.settle()
    assert (slow.state, rig.refusals[own].code) == (State.FAILED, "stalled")
    assert waiting in other.requests.running if rival == "unit" else waiting.expires


@pytest.mark.parametrize("has_run", [False, True])
def test_the_next_try_of_such_a_load_holds_up_a_rival_only_for_max_wait_unless_it_has_run_before(has_run):
    rig = Rig(150, max_wait=30)
    slow, other = rig.add("slow", known=has_run), rig.add("other")
    rig.ask(slow)
    rig.step(START_TIMEOUT - 1)
    assert not slow.process.is_given_up
    rig.step(1)
    rig.end(slow, Cause.STALLED)
    rig.step(1)
    rig.ask(slow)
    rig.ask(other)
    rig.step(30)
    assert slow.process.is_given_up is not has_run


def test_a_load_that_keeps_loading_data_is_never_given_up():
    rig, slow, other = rivals()
    rig.ask(slow)
    for _ in range(50):
        rig.ask(other)
        rig.step(200)
        rig.act(facts.load_advanced, slow)
    assert not slow.process.is_given_up


def test_start_timeout_holds_whoever_waits():
    rig, slow, other = rivals(start_timeout=500)
    rig.ask(slow)
    rig.ask(other)
    rig.step(499)
    assert not slow.process.is_given_up
    rig.step(1)
    assert slow.process.is_given_up
