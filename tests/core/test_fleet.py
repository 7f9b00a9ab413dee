"""The lifecycle and the replay rules, with no processes."""

from itertools import product

import pytest

from supervisor.core.crash import Cause
from supervisor.core.lifecycle import MOVES, Move, State, after, backoff
from supervisor.core.world import Wish
from tests.core.rig import Rig


@pytest.mark.parametrize(("state", "move"), list(product(State, Move)))
def test_every_move_either_has_an_answer_or_names_itself(state, move):
    if state in MOVES[move][0]:
        assert after(state, move) in State
    else:
        with pytest.raises(ValueError, match=f"{state} cannot {move.name}"):
            after(state, move)


def test_the_backoff_doubles_to_a_minute_with_a_fifth_of_jitter():
    assert [backoff(n, 0.5) for n in (1, 2, 3, 9, 10_000)] == pytest.approx([0.25, 0.5, 1, 60, 60])
    assert (backoff(3, 0), backoff(3, 1)) == pytest.approx((0.8, 1.2))


def crash(rig, unit, cause, **details):
    """Returns the wait before the next try, and lets it pass."""
    rig.end(unit, cause, **details)
    wait = unit.retry_at - rig.now
    if unit.state is State.BACKOFF:
        rig.step(wait + 1e-9)
    return wait


def test_a_healthy_minute_resets_the_backoff_and_a_new_remedy_does_not_lengthen_it():
    rig = Rig()
    unit, waits = rig.add("m"), []
    rig.use(unit)
    for cause, uptime in ((Cause.KILLED, 1), (Cause.KILLED, 1), (Cause.OOM_RUNTIME, 1), (Cause.KILLED, 61)):
        rig.step(uptime)
        waits.append(crash(rig, unit, cause))
        rig.come_up(unit)
    assert waits == pytest.approx([0.25, 0.5, 0.5, 0.25])


@pytest.mark.parametrize(("cause", "starts"), [(Cause.CONFIG_ERROR, 1), (Cause.CRASH_OTHER, 2), (Cause.UNKNOWN, 4)])
def test_a_unit_that_cannot_start_fails_its_requests_with_the_cause(cause, starts):
    rig = Rig()
    unit = rig.add("m")
    claim = rig.ask(unit)
    while unit.state is State.STARTING:
        crash(rig, unit, cause)
    assert (unit.state, len(rig.launches), rig.refusals[claim].code) == (State.FAILED, starts, cause)
    late = rig.ask(unit)
    assert rig.refusals[late].code == cause
    rig.step(60)
    assert rig.ask(unit) not in rig.refusals
    assert unit.state is State.STARTING


@pytest.mark.parametrize(("cause", "replays"), [(Cause.KILLED, 1), (Cause.UNKNOWN, 3)])
def test_a_request_is_replayed_a_bounded_number_of_times_and_the_unit_lives_on(cause, replays):
    rig = Rig()
    unit = rig.add("m")
    claim = rig.ask(unit)
    while claim not in rig.refusals:
        rig.come_up(unit)
        crash(rig, unit, cause)
    assert (claim.replays, rig.refusals[claim].code, unit.state) == (replays, cause, State.STARTING)


def test_a_request_is_replayed_for_as_long_as_there_is_a_new_remedy():
    rig = Rig()
    unit = rig.add("m")
    claim = rig.ask(unit)
    for _ in range(5):
        rig.come_up(unit)
        crash(rig, unit, Cause.OOM_RUNTIME)
    assert claim in unit.waiting


def test_requests_that_crashed_together_are_replayed_one_at_a_time():
    rig = Rig()
    unit = rig.add("m")
    culprit, bystander = rig.ask(unit), rig.ask(unit)
    for running in ({culprit, bystander}, {culprit}):
        rig.come_up(unit)
        assert unit.running == running
        crash(rig, unit, Cause.CRASH_OTHER)
    rig.come_up(unit)
    assert (list(rig.refusals), unit.running) == ([culprit], {bystander})


def test_a_loading_unit_serves_those_who_waited_before_it_gives_way():
    rig = Rig(max_wait=0)
    a, b = rig.add("a"), rig.add("b")
    first, second = rig.ask(a), rig.ask(b)
    assert a.state is State.STARTING
    rig.come_up(a)
    assert (a.state, a.running) == (State.DRAINING, {first})
    rig.release(first)
    rig.settle()
    assert b.running == {second}


def test_a_drain_ends_when_whoever_wanted_the_room_leaves():
    rig = Rig(max_wait=0)
    a, b = rig.add("a"), rig.add("b")
    rig.ask(a)
    rig.settle()
    rig.release(rig.ask(b))
    assert a.state is State.READY


def test_a_stopped_unit_refuses_requests_until_it_is_started():
    rig = Rig()
    unit = rig.add("m")
    rig.fleet.wish(unit, Wish.STOP)
    rig.step()
    refused = rig.ask(unit)
    assert rig.refusals[refused].code == "stopped"
    rig.fleet.enable(unit, rig.now)
    rig.use(unit)
