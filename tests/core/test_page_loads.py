"""Requests that are no work: for a server's web page, which evicts nothing, and light use such as a save."""

import pytest

from supervisor.core import commands, facts
from supervisor.core.claim import Purpose
from supervisor.core.crash import Cause
from supervisor.core.lifecycle import State
from supervisor.core.profile import Traits
from supervisor.core.unit import JobState
from tests.core.rig import Rig

ELASTIC = Traits(elastic=True)


@pytest.mark.parametrize("start_crashes", [False, True])
@pytest.mark.parametrize(
    ("command", "force", "answer", "final_state"),
    [
        (commands.sleep, False, "served", State.ASLEEP),
        (commands.sleep, True, "served", State.READY),
        (commands.stop, False, "served", State.STOPPED),
        (commands.stop, True, "stopped", State.STOPPED),
        (commands.shut_down, False, "served", State.ASLEEP),
        (commands.shut_down, True, "shutting_down", State.ASLEEP),
    ],
)
def test_a_page_load_is_answered_although_its_unit_is_sent_away_while_it_starts(
    command, force, answer, final_state, start_crashes
):
    rig = Rig(1000)
    unit = rig.add("images", traits=ELASTIC)
    claim = rig.ask(unit, purpose=Purpose.PAGE_LOAD)
    assert unit.state is State.STARTING
    rig.act(command, *(() if command is commands.shut_down else (unit,)), force=force)
    if start_crashes:
        rig.end(unit)
        rig.step(1)
        # The crash carries the command out. The page load then finds a stopped unit, or wakes a sleeping one.
        answer = "stopped" if command is commands.stop else answer
        final_state = State.READY if command is commands.sleep else final_state
    rig.settle()
    if answer == "served":
        assert (rig.grants[claim], claim.refusal, unit.requests.running) == (1, None, {claim})
        assert unit.state in (State.READY, State.DRAINING)
        rig.release(claim)
        rig.settle()
    else:
        assert (rig.grants[claim], rig.refusals[claim].code) == (0, answer)
    assert (unit.state, unit.requests.claims, unit.target.state) == (final_state, (), None)


def test_a_page_load_evicts_nothing():
    rig = Rig(1000)
    rig.use(rig.add("llm", 900))
    claim = rig.ask(rig.add("my images", 200, known=True, traits=ELASTIC), purpose=Purpose.PAGE_LOAD)
    assert (rig.refusals[claim].code, rig.loaded) == ("no_room", {"llm"})
    assert rig.refusals[claim].message.endswith("`supervisorctl swap 'my images'`")


def test_a_page_load_resets_no_idle_timer():
    rig = Rig(1000)
    unit = rig.add("m", idle=10)
    rig.use(unit)
    rig.step(9)
    rig.release(rig.ask(unit, purpose=Purpose.PAGE_LOAD))
    rig.step(1)
    assert unit.state is State.STOPPING


def test_light_use_resets_the_idle_timer_and_is_no_job():
    rig = Rig(1000)
    unit = rig.add("images", idle=10, traits=ELASTIC)
    for _ in range(3):
        claim = rig.ask(unit, purpose=Purpose.LIGHT_USE)
        rig.settle()
        rig.release(claim)
        rig.step(9)
        assert (unit.state, unit.jobs) == (State.READY, JobState.MEMORY_RELEASED)
    rig.step(1)
    assert unit.state is State.STOPPING


@pytest.mark.parametrize(("model", "loaded"), [(500, {"llm", "images"}), (900, {"images"})])
def test_light_use_evicts_only_if_the_bare_process_does_not_fit(model, loaded):
    rig = Rig(1000)
    rig.use(rig.add("llm", model))
    claim = rig.ask(rig.add("images", 200, known=True, traits=ELASTIC), purpose=Purpose.LIGHT_USE)
    rig.settle()
    assert (rig.grants[claim], rig.loaded) == (1, loaded)


def test_light_use_reaches_a_render_that_is_being_drained_but_does_not_prolong_the_drain():
    rig = Rig(1000, max_wait=0)
    images = rig.add("images", 700, traits=ELASTIC)
    rig.use(images)
    rig.ask(rig.add("llm", 600, known=True))
    interrupt = rig.ask(images, purpose=Purpose.LIGHT_USE)
    rig.act(facts.jobs_counted, images, 0)
    claims = [interrupt]
    for _ in range(2):
        rig.step(2)
        claims.append(rig.ask(images, purpose=Purpose.LIGHT_USE))
        rig.release(claims[-2])
    assert [rig.grants[claim] for claim in claims] == [1, 1, 0]


def test_a_render_that_holds_up_a_shutdown_can_still_be_interrupted():
    rig = Rig(1000)
    rig.use(images := rig.add("images", traits=ELASTIC))
    rig.act(commands.shut_down, force=False)
    assert rig.grants[rig.ask(images, purpose=Purpose.LIGHT_USE)] == 1
    assert rig.ask(images).refusal.code == "shutting_down"


def crash_again(rig, unit):
    rig.settle()
    rig.end(unit, Cause.CRASH_OTHER)
    rig.step(1)


def test_page_loads_that_crash_the_server_together_are_not_tried_for_ever():
    rig = Rig(1000)
    unit = rig.add("images", traits=ELASTIC)
    claims = {rig.ask(unit, purpose=Purpose.PAGE_LOAD), rig.ask(unit, purpose=Purpose.PAGE_LOAD)}
    for _ in range(2):
        crash_again(rig, unit)
    assert rig.refusals.keys() == claims


def test_page_loads_do_not_shield_a_request_that_crashes_the_server():
    rig = Rig(1000)
    unit = rig.add("m")
    culprit = rig.ask(unit)
    for _ in range(2):
        rig.settle()
        page_load = rig.ask(unit, purpose=Purpose.PAGE_LOAD)
        assert unit.requests.running == {culprit, page_load}
        crash_again(rig, unit)
        rig.release(page_load, failed=True)
    assert rig.refusals[culprit].code == "crash_other"
