"""Slots, priorities, pauses and lingering, as decisions."""

import pytest

from supervisor.core import commands, facts
from supervisor.core.claim import Priority
from supervisor.core.crash import Cause
from supervisor.core.lifecycle import State
from supervisor.core.profile import Observed
from supervisor.core.turns import A_SLOT, ROOM_IN_THE_CACHE
from tests.core.rig import Program, Rig

HIGH, LOW = Priority.HIGH, Priority.LOW


def ask(rig, unit, priority=Priority.NORMAL, pausable=True, slots=1, **options):
    return rig.ask(unit, priority=priority, slots=slots, can_pause=lambda: pausable, **options)


def loaded(rig, name="a", parallel=1, **spec):
    unit = rig.add(name, 600, known=True, parallel=parallel, **spec)
    rig.use(unit)
    return unit


def running(unit):
    return set(unit.requests.running)


@pytest.fixture
def rig():
    return Rig(1000, max_wait=30, queue_timeout=100, yield_to=("game",))


def test_as_many_run_as_the_server_has_slots_unless_parallel_says_otherwise(rig):
    unit = loaded(rig, parallel=None)
    rig.act(facts.process_observed, unit, Observed(slots=2))
    first, second, third = (ask(rig, unit) for _ in range(3))
    assert (running(unit), unit.requests.waiting_for) == ({first, second}, A_SLOT)
    rig.add("a", 600, known=True, parallel=3)
    assert running(unit) == {first, second, third}


def test_a_request_that_needs_no_slot_passes_the_queue(rig):
    unit = loaded(rig)
    first, _, counting = ask(rig, unit), ask(rig, unit), ask(rig, unit, slots=0)
    assert running(unit) == {first, counting}


def test_the_queue_goes_by_priority_and_then_by_age(rig):
    unit = loaded(rig)
    current = ask(rig, unit, pausable=False)
    low, older, newer, high = (ask(rig, unit, priority) for priority in (LOW, Priority.NORMAL, Priority.NORMAL, HIGH))
    for expected in (high, older, newer, low):
        rig.release(current)
        (current,) = running(unit)
        assert current is expected


def test_one_that_needs_several_slots_is_not_overtaken_and_takes_at_most_all(rig):
    unit = loaded(rig, parallel=2)
    first, batch, later = ask(rig, unit), ask(rig, unit, slots=5), ask(rig, unit)
    assert running(unit) == {first}
    rig.release(first)
    assert running(unit) == {batch}
    rig.release(batch)
    assert running(unit) == {later}


def test_a_request_for_a_slot_that_is_taken_holds_up_nobody(rig):
    unit = loaded(rig, parallel=2)
    first, _, other = ask(rig, unit, named_slot=0), ask(rig, unit, named_slot=0), ask(rig, unit)
    assert running(unit) == {first, other}


def test_conversations_that_are_known_not_to_fit_a_shared_cache_together_take_turns(rig):
    unit = loaded(rig, parallel=4)
    rig.act(facts.process_observed, unit, Observed(shared_cells=1000))
    first, _ = ask(rig, unit, known_tokens=600), ask(rig, unit, known_tokens=600)
    assert (running(unit), unit.requests.waiting_for) == ({first}, ROOM_IN_THE_CACHE)


def test_requests_that_overflowed_run_again_one_at_a_time(rig):
    unit = loaded(rig, parallel=4)
    first, second = ask(rig, unit), ask(rig, unit)
    for claim in (second, first):
        rig.act(facts.request_overflowed, unit, claim)
    assert running(unit) == {first}
    rig.release(first)
    assert running(unit) == {second}


def test_a_wait_for_a_slot_has_no_limit_and_is_counted(rig):
    unit = loaded(rig)
    first, second = ask(rig, unit), ask(rig, unit)
    rig.step(1000)
    rig.release(first)
    assert running(unit) == {second}
    assert second.waits == {A_SLOT: pytest.approx(1_000_000, abs=5)}


def test_the_limit_on_a_wait_for_the_gpu_counts_from_when_the_unit_lost_it(rig):
    unit = loaded(rig)
    first, second = ask(rig, unit), ask(rig, unit)
    rig.step(1000)
    rig.act(commands.sleep, unit, force=True)
    rig.lease(None, ttl=1000)
    rig.occupy(Program("game"), 100)
    rig.settle()
    rig.step(90)
    assert first.refusal.code == "interrupted"
    assert not second.refusal
    rig.step(20)
    assert second.refusal.code == "queue_timeout"


def test_an_operators_stop_lets_those_finish_that_waited_for_a_slot(rig):
    unit = loaded(rig)
    first, queued = ask(rig, unit), ask(rig, unit)
    rig.act(commands.stop, unit)
    late = ask(rig, unit, HIGH)
    rig.release(first)
    assert running(unit) == {queued}
    rig.release(queued)
    rig.settle()
    assert late.refusal.code == "stopped"


def test_a_high_request_pauses_only_the_least_urgent_and_that_goes_on_first(rig):
    unit = loaded(rig, parallel=2)
    low, normal = ask(rig, unit, LOW), ask(rig, unit)
    newer_low, high = ask(rig, unit, LOW), ask(rig, unit, HIGH)
    assert (running(unit), low.pauses, normal.pauses) == ({normal, high}, 1, 0)
    rig.release(high)
    assert (running(unit), unit.requests.waiting) == ({normal, low}, (newer_low,))


@pytest.mark.parametrize(("theirs", "pausable", "ours"), [(HIGH, True, HIGH), (LOW, False, HIGH), (LOW, True, 0)])
def test_only_high_pauses_and_only_lower_work_that_can_go_on(rig, theirs, pausable, ours):
    unit = loaded(rig)
    first = ask(rig, unit, theirs, pausable)
    ask(rig, unit, Priority(ours))
    assert running(unit) == {first}


def test_nothing_is_paused_if_that_would_not_be_enough(rig):
    unit = loaded(rig, parallel=2)
    both = {ask(rig, unit), ask(rig, unit, pausable=False)}
    ask(rig, unit, HIGH, slots=2)
    assert running(unit) == both


def test_a_high_request_for_another_unit_takes_one_swap_and_the_paused_one_waits_without_limit(rig):
    a, b = loaded(rig), rig.add("b", 600, known=True)
    paused, queued, high = ask(rig, a), ask(rig, a), ask(rig, b, HIGH)
    assert a.state is State.STOPPING
    rig.settle()
    assert running(b) == {high}
    rig.step(1000)
    assert (paused.refusal, queued.refusal.code) == (None, "queue_timeout")
    rig.release(high)
    rig.settle()
    assert running(a) == {paused}


def test_a_high_request_waits_for_work_that_cannot_be_paused_but_not_for_the_queue_behind_it(rig):
    a, b = loaded(rig), rig.add("b", 600, known=True)
    tool_call, _, high = ask(rig, a, pausable=False), ask(rig, a), ask(rig, b, HIGH)
    assert (a.state, running(a)) == (State.DRAINING, {tool_call})
    rig.release(tool_call)
    rig.settle()
    assert running(b) == {high}


def test_a_high_request_does_not_wait_for_the_load_of_a_unit_that_would_then_have_to_go(rig):
    a, b = rig.add("a", 600, known=True), rig.add("b", 600, known=True)
    normal, high = ask(rig, a), ask(rig, b, HIGH)
    assert a.state is State.STOPPING
    rig.settle()
    rig.release(high)
    rig.settle()
    assert (running(a), rig.launches) == ({normal}, ["a", "b", "a"])


def test_a_unit_that_drains_for_another_serves_those_that_came_first_and_high_ones(rig):
    a, b = loaded(rig), rig.add("b", 600, known=True)
    first, earlier, rival, later = ask(rig, a, pausable=False), ask(rig, a), ask(rig, b), ask(rig, a)
    rig.step(30)
    high = ask(rig, a, HIGH)
    for ended, expected in ((first, high), (high, earlier)):
        rig.release(ended)
        assert (a.state, running(a)) == (State.DRAINING, {expected})
    rig.release(earlier)
    rig.settle()
    assert (running(b), b.state, a.requests.waiting) == ({rival}, State.READY, (later,))


def test_a_low_request_takes_the_gpu_only_from_a_unit_that_has_been_idle_for_max_wait(rig):
    a, b = loaded(rig), rig.add("b", 600, known=True)
    work, low = ask(rig, a), ask(rig, b, LOW)
    rig.step(50)
    rig.release(work)
    rig.step(29)
    assert a.state is State.READY
    rig.step(1.1)
    rig.settle()
    assert running(b) == {low}


def test_a_normal_request_does_not_wait_out_max_wait_for_low_work(rig):
    a, b = loaded(rig), rig.add("b", 600, known=True)
    first, _, normal = ask(rig, a, LOW), ask(rig, a, LOW), ask(rig, b)
    rig.release(first)
    rig.settle()
    assert running(b) == {normal}


def test_two_long_queues_take_one_turn_each(rig):
    a, b = (rig.add(name, 600, known=True, parallel=1) for name in "ab")
    claims = [ask(rig, unit) for _ in range(3) for unit in (a, b)]
    for _ in claims:
        rig.settle()
        rig.step(31)
        rig.release(*running(a), *running(b))
    assert rig.launches == ["a", "b"]


@pytest.mark.parametrize("command", [commands.stop, commands.remove])
def test_nothing_is_paused_on_a_unit_that_will_not_come_back(rig, command):
    a, b = loaded(rig), rig.add("b", 600, known=True)
    work = ask(rig, a)
    rig.act(command, a)
    ask(rig, b, HIGH)
    assert running(a) == {work}


def test_a_long_wait_for_a_slot_does_not_count_once_a_high_request_takes_the_gpu(rig):
    a, b = loaded(rig), rig.add("b", 600, known=True)
    _, queued = ask(rig, a, pausable=False), ask(rig, a)
    rig.act(commands.sleep, a)
    rig.step(1000)
    ask(rig, b, HIGH)
    assert not queued.refusal


def test_a_unit_does_not_linger_for_a_low_agent(rig):
    a, b = rig.add("a", 600, known=True), rig.add("b", 600, known=True)
    work = ask(rig, a, LOW)
    rig.step(5)
    rig.settle()
    for _ in range(3):
        rig.release(work)
        work = ask(rig, a, LOW)
    rig.release(work)
    ask(rig, b)
    assert a.state is State.STOPPING


def test_a_paused_request_does_not_wait_for_ever_behind_a_pinned_unit_of_its_group(rig):
    a, b = loaded(rig, group="g"), rig.add("b", 100, known=True, group="g", pinned=True)
    paused = ask(rig, a)
    ask(rig, b, HIGH)
    rig.settle()
    rig.step(101)
    assert "pinned" in paused.refusal.message


def test_a_paused_request_is_not_a_crash(rig):
    unit = loaded(rig)
    paused, high = ask(rig, unit), ask(rig, unit, HIGH)
    rig.end(unit, Cause.CRASH_OTHER)
    assert (len(high.interruptions), paused.interruptions) == (1, ())


def run_loops(rig, loops, load, seconds=200):
    """Each loop asks its units in turn, for 1 s each, with its pause between. Returns the longest wait."""
    due, claims, turns, longest = dict.fromkeys(loops, 0.0), {}, dict.fromkeys(loops, 0), 0.0
    while rig.now < seconds:
        for loop in loops:
            units, pause = loop
            if loop not in claims and rig.now >= due[loop]:
                claims[loop], due[loop] = ask(rig, units[turns[loop] % len(units)]), None
            elif loop in claims and due[loop] is None and rig.grants[claims[loop]]:
                due[loop], longest = rig.now + 1, max(longest, rig.now - claims[loop].since)
            elif loop in claims and due[loop] is not None and rig.now >= due[loop]:
                rig.release(claims.pop(loop))
                due[loop], turns[loop] = rig.now + pause, turns[loop] + 1
        for unit in rig.world.units.values():
            if unit.state is State.STOPPING:
                rig.end(unit)
            elif unit.state is State.STARTING and rig.now >= unit.status.since + load:
                rig.come_up(unit)
        rig.step(0.1)
    return longest


def test_two_agents_with_short_pauses_swap_once_in_max_wait(rig):
    a, b = rig.add("a", 600, known=True), rig.add("b", 600, known=True)
    longest_wait = run_loops(rig, [((a,), 0.5), ((b,), 0.7)], load=3)
    assert 200 / 35 < len(rig.launches) <= 200 / 30 + 3
    assert longest_wait < 30 + 1 + 3 + 1


def test_work_on_a_third_unit_does_not_make_two_agents_swap(rig):
    a, b, embedder = rig.add("a", 600, known=True), rig.add("b", 600, known=True), rig.add("embedder", 0, gpus=())
    rig.use(embedder)
    run_loops(rig, [((a,), 0.5), ((b,), 0.7), ((embedder,), 0)], load=3)
    assert len(rig.launches) <= 200 / 30 + 4


def test_nobody_waits_for_an_agent_whose_pauses_cost_more_than_the_swaps(rig):
    a, b = rig.add("a", 600, known=True), rig.add("b", 600, known=True)
    assert run_loops(rig, [((a,), 9), ((b,), 11)], load=1) < 3.6


def test_nobody_waits_for_a_client_that_has_turned_to_the_other_model(rig):
    a, b = rig.add("a", 600, known=True), rig.add("b", 600, known=True)
    assert run_loops(rig, [((a, b), 0.1)], load=3) < 3.4
