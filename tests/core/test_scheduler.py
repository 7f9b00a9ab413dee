"""Who gets a GPU, and who has to go. GPUs hold 1000 MiB and keep 10 free."""

import math

import pytest

from supervisor.core import commands, facts
from supervisor.core.claim import Claim, Refusal
from supervisor.core.crash import Cause
from supervisor.core.lifecycle import State
from supervisor.core.profile import FULL, Observed, Traits
from supervisor.core.quantities import MIB
from supervisor.core.unit import JobState
from supervisor.core.world import Lease
from tests.core.rig import OUTSIDER, Rig


def loaded(rig, name, size, **spec):
    unit = rig.add(name, size, known=True, **spec)
    rig.use(unit)
    return unit


def press(rig, size):
    rig.holdings[OUTSIDER] = {0: size}
    rig.measure()
    rig.step()


def wake(rig):
    """Go from one of the fleet's own deadlines to the next, until something happens."""
    rig.step()
    before = len(rig.events), len(rig.refusals)
    while (len(rig.events), len(rig.refusals)) == before:
        assert rig.fleet.next_deadline < math.inf
        rig.step(rig.fleet.next_deadline - rig.now + 1e-9)


@pytest.mark.parametrize(("size", "together"), [(490, True), (491, False)])
def test_units_run_together_if_they_fit_with_the_headroom_to_spare(size, together):
    rig = Rig(1000)
    loaded(rig, "a", 500)
    loaded(rig, "b", size)
    assert rig.loaded == ({"a", "b"} if together else {"b"})


def test_a_larger_fit_target_replaces_the_headroom():
    rig = Rig(1000)
    loaded(rig, "a", 500)
    loaded(rig, "b", 400, traits=Traits(fit_target=200 * MIB))
    assert rig.loaded == {"b"}


def test_only_the_gpu_that_is_needed_is_cleared_and_cpu_units_stay_out_of_it():
    rig = Rig(1000, 1000)
    loaded(rig, "left", {0: 900})
    loaded(rig, "right", {1: 900})
    loaded(rig, "cpu", 0, gpus=())
    rig.use(rig.add("new", {1: 500}, gpus=(1,)))
    assert rig.loaded == {"left", "cpu", "new"}


@pytest.mark.parametrize(
    ("size", "old", "gone"),
    [
        (250, {}, {"old"}),
        (550, {}, {"large"}),
        (750, {}, {"old", "large"}),
        (250, {"priority": 1}, {"newer"}),
        (250, {"pinned": True}, {"newer"}),
    ],
)
def test_the_fewest_and_longest_idle_go(size, old, gone):
    rig = Rig(1000)
    loaded(rig, "old", 200, **old)
    loaded(rig, "newer", 200)
    loaded(rig, "large", 500)
    loaded(rig, "new", size)
    assert {"old", "newer", "large"} - rig.loaded == gone


def test_a_high_priority_blocks_nobody_and_a_unit_too_large_for_the_gpu_is_still_tried():
    rig = Rig(1000)
    loaded(rig, "dear", 100, priority=9)
    loaded(rig, "huge", 2000)
    assert rig.loaded == {"huge"}


def test_units_of_one_group_never_run_together():
    rig = Rig(1000)
    for name, group in (("a", "g"), ("b", None), ("c", "g")):
        loaded(rig, name, 100, group=group)
    assert rig.loaded == {"b", "c"}


def test_units_at_one_fixed_address_never_run_together():
    rig = Rig(1000)
    for name, address in (("a", "localhost:9"), ("b", "127.0.0.1:8"), ("c", "127.0.0.1:9")):
        loaded(rig, name, 100, command=("run",), url=f"http://{address}")
    assert rig.loaded == {"b", "c"}


@pytest.mark.parametrize("restarted", [False, True])
def test_a_hold_keeps_others_waiting_until_it_ends(restarted):
    rig = Rig(1000)
    held, other = loaded(rig, "held", 600), rig.add("other", 600)
    rig.act(commands.swap, held, hold=100)
    if restarted:
        rig.act(commands.restart, held)
        rig.settle()
    claim = rig.ask(other)
    assert other.requests.waiting_for == "the hold on held"
    wake(rig)
    rig.settle()
    assert (other.requests.running, round(rig.now)) == ({claim}, 100)


def test_an_unknown_footprint_evicts_all_that_can_go_and_is_measured():
    rig = Rig(1000)
    small = loaded(rig, "small", 100)
    loaded(rig, "pinned", 100, pinned=True)
    rig.use(rig.add("new", 100))
    assert rig.loaded == {"pinned", "new"}
    rig.use(small)
    assert rig.loaded == {"pinned", "new", "small"}


@pytest.mark.parametrize(("sizes", "expected"), [((), {"b"}), ((1000,), {"a", "b"})])
def test_with_no_readings_it_is_one_at_a_time_unless_sizes_are_declared(sizes, expected):
    rig = Rig(sizes=sizes)
    for name in "ab":
        rig.use(rig.add(name, memory=100 * MIB))
    assert rig.loaded == expected


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_start_waits_for_memory_to_be_really_free_but_not_for_ever(comes_back):
    rig = Rig(1000)
    old, new = loaded(rig, "old", 600), rig.add("new", 600, known=True)
    rig.ask(new)
    rig.holdings[OUTSIDER] = rig.holdings[old]
    rig.end(old)
    assert new.state is State.ASLEEP
    press(rig, 0) if comes_back else wake(rig)
    assert (new.state, round(rig.now)) == (State.STARTING, 0 if comes_back else 5)


def test_memory_held_by_outside_programs_counts():
    rig = Rig(1000)
    loaded(rig, "a", 300)
    press(rig, 500)
    loaded(rig, "b", 300)
    assert rig.loaded == {"b"}


def test_an_evicted_preload_comes_back_when_the_room_is_free():
    rig = Rig(1000)
    loaded(rig, "default", 600, preload=True)
    loaded(rig, "big", 600, idle=10)
    assert rig.loaded == {"big"}
    wake(rig)
    rig.settle()
    assert rig.loaded == {"default"}


@pytest.mark.parametrize(("ports", "expected"), [((8, 9), {"a", "b"}), ((9, 9), {"a"})])
def test_preloads_at_fixed_addresses_all_load_unless_they_share_one(ports, expected):
    rig = Rig(1000)
    for name, port in zip("ab", ports, strict=True):
        rig.add(name, preload=True, command=("run",), url=f"http://127.0.0.1:{port}")
    rig.step()
    rig.settle()
    assert rig.loaded == expected


@pytest.mark.parametrize("is_asked_for", [False, True])
@pytest.mark.parametrize("crashes", [False, True], ids=["reload", "crash"])
def test_a_hold_outlasts_a_restart_of_its_unit(crashes, is_asked_for):
    rig = Rig(1000)
    held, other = loaded(rig, "held", 600), rig.add("other", 600, known=True)
    rig.act(commands.swap, held, hold=100)
    waiting = rig.ask(other)
    if crashes:
        rig.end(held)
    else:
        rig.add("held", 600, known=True, command=("changed",))
        rig.step()
    own = rig.ask(held) if is_asked_for else None
    rig.settle()
    rig.step(1)
    rig.settle()
    assert (rig.launches, other.requests.waiting_for) == (["held", "held"], "the hold on held")
    if own:
        rig.release(own)
    rig.step(100)
    rig.settle()
    assert other.requests.running == {waiting}


def test_a_pinned_unit_keeps_its_place_through_a_crash():
    rig = Rig(1000)
    pinned, other = loaded(rig, "pinned", 600, pinned=True), rig.add("other", 600, known=True)
    rig.end(pinned)
    rig.ask(other)
    rig.step(1)
    assert (pinned.state, other.state, other.requests.waiting_for) == (
        State.STARTING,
        State.ASLEEP,
        "the work on pinned",
    )
    rig.come_up(pinned)
    assert other.state is State.STARTING


def test_the_loaded_unit_goes_first_until_another_has_waited_max_wait():
    rig = Rig(1000, max_wait=30)
    a, b = loaded(rig, "a", 600), rig.add("b", 600)
    first, patient, second = rig.ask(a), rig.ask(b), rig.ask(a)
    wake(rig)
    late = rig.ask(a)
    assert (a.requests.running, a.requests.waiting, round(rig.now)) == ({first, second}, (late,), 30)
    rig.release(first)
    rig.release(second)
    rig.settle()
    assert b.requests.running == {patient}


@pytest.mark.parametrize("declared", [None, 400 * MIB])
def test_an_oom_first_frees_a_neighbour_which_stays_away_from_the_replay(declared):
    rig = Rig(1000)
    loaded(rig, "neighbour", 300, preload=True)
    unit = loaded(rig, "m", 400, memory=declared)
    claim = rig.ask(unit)
    profiles = []
    for _ in range(2):
        rig.end(unit, Cause.OOM_RUNTIME)
        wake(rig)
        rig.settle()
        assert (rig.loaded, unit.requests.running) == ({"m"}, {claim})
        profiles.append(unit.profile.name)
    assert profiles == ["full", "ub256"]
    rig.release(claim)
    rig.settle()
    assert rig.loaded == {"m", "neighbour"}


@pytest.mark.parametrize(("pressure", "full"), [(460, False), (450, True)])
def test_a_cold_start_returns_to_the_full_profile_once_the_pressure_is_gone(pressure, full):
    rig = Rig(1000)
    unit = rig.add("m", 400, idle=10)
    press(rig, 500)
    claim = rig.ask(unit)
    rig.end(unit, Cause.OOM_KV)
    wake(rig)
    rig.settle()
    rig.release(claim)
    press(rig, pressure)
    assert unit.profile.name == "c8192"
    wake(rig)
    rig.settle()
    rig.use(unit)
    assert (unit.profile == FULL) is full


@pytest.mark.parametrize("asker", ["request", "lease"])
def test_a_reading_that_was_under_way_does_not_decide_for_who_asks_meanwhile(asker):
    rig = Rig(1000)
    loaded(rig, "a", 300)
    rig.add("b", 300, known=True)
    press(rig, 500)
    began, rig.now = rig.now, rig.now + 0.01
    if asker == "request":
        rig.tell(facts.request_arrived, Claim("b", rig.now))
    else:
        rig.tell(commands.request_lease, Lease("L", 0, 300 * MIB, 60, rig.now))
    rig.now += 0.01
    rig.measure(began)
    rig.holdings[OUTSIDER] = {}
    rig.step()
    rig.settle()
    assert rig.loaded == ({"a", "b"} if asker == "request" else {"a"})


def test_later_requests_do_not_put_off_a_start_by_overtaking_each_reading():
    rig = Rig(1000)
    first, second = rig.add("a", 300, known=True), rig.add("b", 300, known=True)
    rig.tell(facts.request_arrived, Claim("a", 1.0))
    rig.tell(facts.request_arrived, Claim("a", 3.0))
    rig.tell(facts.request_arrived, Claim("b", 3.0))
    rig.now = 4.0
    rig.measure(began=2.0)
    assert (first.state, second.state) == (State.STARTING, State.ASLEEP)


@pytest.mark.parametrize(
    ("beside", "size", "known", "full", "together"),
    [
        ("unit", 300, True, True, {"m", "other"}),
        ("unit", 450, True, True, {"m"}),
        ("unit", 300, False, True, {"m"}),
        ("lease", 300, True, True, {"m"}),
        ("lease", 450, True, False, {"m"}),
        ("lease", 300, False, False, {"m"}),
    ],
)
def test_the_full_profile_returns_only_with_room_of_its_own(beside, size, known, full, together):
    rig = Rig(1000)
    unit = rig.add("m", 600, known=known, idle=10)
    press(rig, 700)
    claim = rig.ask(unit)
    rig.end(unit, Cause.OOM_KV)
    rig.true_size[unit] = {0: 250}
    wake(rig)
    rig.settle()
    rig.release(claim)
    press(rig, 0)
    wake(rig)
    rig.settle()
    loaded(rig, "other", size) if beside == "unit" else rig.lease(size)
    rig.ask(unit)
    rig.settle()
    assert (unit.profile == FULL, rig.loaded) == (full, together)


def fit_reduced(rig, *, known):
    unit = rig.add("m", 600, known=known)
    press(rig, 600)
    rig.true_size[unit] = {0: 200}
    claim = rig.ask(unit)
    rig.tell(facts.process_observed, unit, Observed(fit_reduced=True))
    rig.settle()
    rig.true_size[unit] = {0: 600}
    return unit, claim


def test_a_fit_reduced_run_is_reduced_teaches_nothing_and_regrows_when_idle():
    rig = Rig(1000)
    unit, claim = fit_reduced(rig, known=False)
    press(rig, 0)
    assert (unit.is_reduced, unit.learned.footprints, unit.state) == (True, {}, State.READY)
    rig.release(claim)
    wake(rig)
    rig.settle()
    assert (unit.is_reduced, unit.learned.footprints, rig.launches) == (False, {"full": {0: 600 * MIB}}, ["m", "m"])


@pytest.mark.parametrize(("known", "neighbour", "starts"), [(False, 100, 1), (True, 500, 1), (True, 100, 2)])
def test_a_fit_reduced_run_is_not_stopped_unless_it_can_start_again(known, neighbour, starts):
    rig = Rig(1000)
    _, claim = fit_reduced(rig, known=known)
    press(rig, 0)
    loaded(rig, "neighbour", neighbour)
    rig.release(claim)
    rig.step(10)
    rig.settle()
    assert (rig.loaded, rig.launches.count("m")) == ({"m", "neighbour"}, starts)


@pytest.mark.parametrize(("declared", "expected"), [(None, {"images"}), (500 * MIB, {"images", "llm"})])
def test_an_elastic_job_gets_all_evictable_room_unless_memory_is_declared(declared, expected):
    rig = Rig(1000)
    loaded(rig, "llm", 100)
    loaded(rig, "images", 100, traits=Traits(elastic=True), memory=declared)
    assert rig.loaded == expected


@pytest.mark.parametrize(("left", "expected"), [(50, {"images", "llm"}), (700, {"llm"})])
def test_an_elastic_unit_finishes_its_jobs_and_is_stopped_only_if_it_still_holds_too_much(left, expected):
    rig = Rig(1000, max_wait=0)
    images, llm = loaded(rig, "images", 700, traits=Traits(elastic=True)), rig.add("llm", 600, known=True)
    rig.ask(llm)
    assert (llm.requests.waiting_for, images.jobs) == ("the render on images", JobState.HAS_JOBS)
    rig.act(facts.jobs_counted, images, 0)
    assert images.jobs is JobState.RELEASING_MEMORY
    rig.holdings[images] = {0: left}
    rig.measure()
    rig.tell(facts.memory_released, images)
    rig.step(0.4)
    assert images.state is not State.STOPPING
    rig.step(0.2)
    rig.settle()
    assert (rig.loaded, images.learned.footprints["full"]) == (expected, {0: left * MIB})


@pytest.mark.parametrize(("size", "expected"), [(300, {"a", "b"}), (600, {"b"}), (None, set())])
def test_a_lease_makes_room_and_without_a_size_takes_the_gpu(size, expected):
    rig = Rig(1000)
    loaded(rig, "a", 300)
    loaded(rig, "b", 300)
    lease = rig.lease(size)
    rig.settle()
    assert (rig.loaded, lease.expires) == (expected, pytest.approx(rig.now + 60))


def test_a_lease_lapses_unless_it_is_renewed():
    rig = Rig(1000)
    lease, unit = rig.lease(600), rig.add("m", 600, known=True)
    rig.ask(unit)
    rig.step(50)
    rig.tell(commands.renew_lease, lease, 60)
    wake(rig)
    assert (lease.ended.code, unit.state, round(rig.now)) == ("lapsed", State.STARTING, 110)


def test_a_request_behind_a_lease_is_refused_in_its_name():
    rig = Rig(1000, queue_timeout=20)
    lease, claim = rig.lease(None), rig.ask(rig.add("m"))
    wake(rig)
    assert rig.refusals[claim].code == "queue_timeout"
    assert str(lease) in rig.refusals[claim].message


@pytest.mark.parametrize("shows_processes", [True, False])
def test_a_leased_jobs_own_use_is_not_counted_twice(shows_processes):
    rig = Rig(1000)
    rig.shows_processes = shows_processes
    rig.holdings[rig.lease(600)] = {0: 500}
    rig.measure()
    loaded(rig, "m", 390)
    assert rig.loaded == {"m"}


def test_a_start_waits_for_the_memory_of_a_job_whose_lease_has_ended():
    rig = Rig(1000)
    lease, unit = rig.lease(600), rig.add("m", 600, known=True)
    rig.holdings[lease] = {0: 600}
    rig.measure()
    rig.ask(unit)
    rig.act(commands.end_lease, lease, Refusal("released", ""))
    assert unit.state is State.ASLEEP
    del rig.holdings[lease]
    press(rig, 0)
    assert unit.state is State.STARTING


@pytest.mark.parametrize("obstacle", ["pinned unit", "hold", "lease"])
def test_a_lease_that_is_ruled_out_is_refused_at_once(obstacle):
    rig = Rig(1000)
    if obstacle == "lease":
        rig.lease(600)
    elif obstacle == "hold":
        rig.act(commands.swap, loaded(rig, "m", 600), hold=math.inf)
    else:
        loaded(rig, "m", 600, pinned=True)
    refusal = rig.lease(600).ended
    assert refusal.code == "conflict"
    assert obstacle in refusal.message
