"""The lifecycle and the replay rules, with no processes."""

from itertools import product

import pytest

from supervisor.core import commands, facts, fleet
from supervisor.core import decisions as do
from supervisor.core.crash import Cause
from supervisor.core.fallback import PromptSize
from supervisor.core.lifecycle import Move, Reason, State, after, backoff
from supervisor.core.profile import FULL, Traits
from supervisor.core.quantities import MIB
from supervisor.core.unit import Learned
from tests.core.rig import LLAMA, Rig

ENDINGS = {"TERMINATE": "stopping", "CRASH": "backoff", "GIVE_UP": "failed"}
ALLOWED = {
    "asleep": {"LAUNCH": "starting", "SLEEP": "asleep", "DISABLE": "stopped"},
    "starting": {"BECOME_READY": "ready"} | ENDINGS,
    "ready": {"DRAIN": "draining", "START_OVER": "starting"} | ENDINGS,
    "draining": {"STOP_DRAINING": "ready", "START_OVER": "starting"} | ENDINGS,
    "stopping": {"SLEEP": "asleep", "DISABLE": "stopped"},
    "backoff": {"LAUNCH": "starting", "SLEEP": "asleep", "DISABLE": "stopped"},
    "failed": {"LAUNCH": "starting", "SLEEP": "asleep", "DISABLE": "stopped"},
    "stopped": {"SLEEP": "asleep", "DISABLE": "stopped"},
}


@pytest.mark.parametrize(("state", "move"), list(product(State, Move)))
def test_a_move_is_allowed_only_where_the_table_says_and_otherwise_names_itself(state, move):
    if expected := ALLOWED[state].get(move.name):
        assert after(state, move) is State(expected)
    else:
        with pytest.raises(ValueError, match=f"{state} cannot {move.name}"):
            after(state, move)


def test_the_backoff_doubles_to_a_minute_with_a_fifth_of_jitter():
    assert [backoff(n, 0.5) for n in (1, 2, 3, 9, 10_000)] == pytest.approx([0.25, 0.5, 1, 60, 60])
    assert (backoff(3, 0), backoff(3, 1)) == pytest.approx((0.8, 1.2))


def crash(rig, unit, cause, **details):
    """Returns the wait before the next try, and lets it pass."""
    rig.end(unit, cause, **details)
    wait = unit.crashes.retry_at - rig.now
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


@pytest.mark.parametrize("ending", ["idle", "sleep"])
def test_a_healthy_run_that_ends_in_sleep_resets_the_backoff(ending):
    rig = Rig()
    unit, waits = rig.add("m", idle=300), []
    for _ in range(3):
        rig.use(unit)
        waits.append(crash(rig, unit, Cause.KILLED))
        rig.come_up(unit)
        rig.step(301) if ending == "idle" else rig.act(commands.sleep, unit)
        rig.settle()
        assert unit.state is State.ASLEEP
    assert waits == pytest.approx([0.25] * 3)


def test_a_start_that_is_put_to_sleep_before_it_is_ready_does_not_reset_the_backoff():
    rig = Rig()
    unit = rig.add("m")
    rig.use(unit)
    crash(rig, unit, Cause.KILLED)
    rig.act(commands.sleep, unit)
    rig.settle()
    rig.use(unit)
    assert crash(rig, unit, Cause.KILLED) == pytest.approx(0.5)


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
    assert (rig.grants[claim] - 1, rig.refusals[claim].code, unit.state) == (replays, cause, State.STARTING)


def test_a_request_is_replayed_for_as_long_as_there_is_a_new_remedy():
    rig = Rig()
    unit = rig.add("m")
    claim = rig.ask(unit)
    for _ in range(5):
        rig.come_up(unit)
        crash(rig, unit, Cause.OOM_RUNTIME)
    assert claim in unit.requests.waiting


def test_requests_that_crashed_together_are_replayed_one_at_a_time():
    rig = Rig()
    unit = rig.add("m")
    culprit, bystander = rig.ask(unit), rig.ask(unit)
    for running in ({culprit, bystander}, {culprit}):
        rig.come_up(unit)
        assert unit.requests.running == running
        crash(rig, unit, Cause.CRASH_OTHER)
    rig.come_up(unit)
    assert (list(rig.refusals), unit.requests.running) == ([culprit], {bystander})


def test_a_loading_unit_serves_those_who_waited_before_it_gives_way():
    rig = Rig(max_wait=0)
    a, b = rig.add("a"), rig.add("b")
    first, second = rig.ask(a), rig.ask(b)
    assert a.state is State.STARTING
    rig.come_up(a)
    assert (a.state, a.requests.running) == (State.DRAINING, {first})
    rig.release(first)
    rig.settle()
    assert b.requests.running == {second}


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
    rig.act(commands.stop, unit)
    refused = rig.ask(unit)
    assert rig.refusals[refused].code == "stopped"
    rig.act(commands.enable, unit)
    rig.use(unit)


def test_the_size_of_a_waiting_prompt_reaches_the_choice_of_context():
    rig = Rig()
    unit = rig.add("m")
    rig.ask(unit, prompt_size=lambda: PromptSize(fewest_tokens=4000, most_tokens=12_000))
    rig.end(unit, Cause.OOM_KV)
    assert unit.profile.context == 12032


def reduced_unit(rig):
    """A loaded unit that runs as c8192."""
    unit = rig.add("m", 400, known=True)
    claim = rig.ask(unit)
    crash(rig, unit, Cause.OOM_KV)
    rig.come_up(unit)
    rig.release(claim)
    assert (unit.learned.profile.name, set(unit.learned.footprints)) == ("c8192", {"full", "c8192"})
    return unit


def test_a_reload_with_the_same_identity_keeps_the_process_and_what_was_learned():
    rig = Rig(1000)
    unit = reduced_unit(rig)
    learned = unit.learned
    rig.act(commands.define, rig.blueprint(unit.spec, LLAMA))
    assert (unit.state, unit.profile.name, unit.learned) == (State.READY, "c8192", learned)


def test_a_reload_with_a_new_identity_drops_the_reduced_profile_and_the_footprints_once_the_work_has_ended():
    rig = Rig(1000)
    unit = reduced_unit(rig)
    claim = rig.ask(unit)
    rig.identities["m"] = "a new model file"
    rig.act(commands.define, rig.blueprint(unit.spec, LLAMA))
    rig.measure()
    assert (unit.state, unit.profile.name, rig.stored["m"].learned) == (State.DRAINING, "c8192", Learned())
    rig.release(claim)
    rig.end(unit)
    assert (unit.state, unit.profile, unit.learned) == (State.STARTING, FULL, Learned())
    rig.true_size[unit] = {0: 200}
    rig.come_up(unit)
    assert unit.learned.footprints == {"full": {0: 200 * MIB}}


def test_files_that_changed_during_sleep_start_with_the_full_profile_and_no_footprints():
    rig = Rig(1000)
    unit = reduced_unit(rig)
    rig.act(commands.sleep, unit)
    rig.settle()
    rig.identities["m"] = "a new binary"
    rig.ask(unit)
    assert (unit.state, unit.profile, unit.learned) == (State.STARTING, FULL, Learned())


@pytest.mark.parametrize(
    ("busy", "force", "states"),
    [
        (False, False, ["stopping", "asleep"]),
        (True, False, ["draining", "stopping", "asleep"]),
        (True, True, ["stopping", "asleep"]),
    ],
)
def test_a_unit_evicted_by_a_swap_says_for_whom(busy, force, states):
    rig = Rig(1000)
    old, new = rig.add("old"), rig.add("new")
    rig.use(old)
    claims = [rig.ask(old)] if busy else []
    rig.events.clear()
    rig.act(commands.swap, new, hold=0, force=force)
    for claim in claims:
        rig.release(claim)
    rig.settle()
    moves = [(event.unit, event.state, event.reason, event.why) for event in rig.events if event.unit == "old"]
    assert moves == [("old", state, Reason.EVICTED, "making room for new") for state in states]


def test_a_scheduler_that_never_rests_is_cut_off_with_a_warning_and_asked_again_later(monkeypatch):
    rig = Rig()
    unit, asked_at = rig.add("m"), []

    def decide_for_ever(_world, now):
        asked_at.append(now)
        return do.ReadGpus()

    def stop_at_once(step):
        step.move(unit, Move.DISABLE, unit.status.why)

    with monkeypatch.context() as patch:
        patch.setattr(fleet, "decide", decide_for_ever)
        earlier_effect, warning = rig.fleet.tell(7.0, stop_at_once)
        assert len(asked_at) == fleet.MOST_DECISIONS
        assert (earlier_effect.state, warning.code) == ("stopped", "scheduler_loop")
        assert "ReadGpus" in warning.message
        assert rig.fleet.next_deadline == 7.0 + fleet.PAUSE_AFTER_FAULT
        with pytest.raises(AssertionError, match="keeps deciding ReadGpus"):
            rig.step()
    assert rig.fleet.tell(12.0, facts.time_passed) == []


def test_a_waiting_request_never_gets_a_process_that_kept_the_options_of_a_failed_one():
    rig = Rig(1000)
    unit = rig.add("ears", traits=Traits(keeps_failed_options=True))
    failing, waiting = rig.ask(unit), rig.ask(unit)
    rig.settle()
    rig.release(failing, failed=True)
    assert not rig.grants[waiting]
    rig.settle()
    assert (rig.grants[waiting], rig.launches) == (1, ["ears", "ears"])


def test_a_swap_loads_its_unit_although_the_drain_outlasts_the_queue_timeout():
    rig = Rig(1000, queue_timeout=5)
    old, new = rig.add("old"), rig.add("new")
    work = rig.ask(old)
    rig.settle()
    swapping = rig.ask(new, urgent=True)
    rig.act(commands.swap, new, hold=0)
    rig.step(6)
    assert rig.refusals[swapping].code == "queue_timeout"
    rig.step()
    rig.release(work)
    rig.settle()
    assert rig.loaded == {"new"}
