"""Outside programs that ask for nothing. Sizes are in MiB."""

import pytest
from msgspec.structs import replace

from supervisor.core import commands, facts
from supervisor.core.events import LeaseEvent, WarningEvent
from supervisor.core.lifecycle import State
from supervisor.core.profile import Traits
from supervisor.core.unit import JobState
from supervisor.core.yielding import UNSEEN_TTL
from tests.core.rig import Program, Rig

GAME, BROWSER = Program("GameThread", "Game.EXE", "steam"), Program("browser", "init")
ELASTIC = Traits(elastic=True)


def gaming(*gpus, **options):
    return Rig(*gpus or [1000], yield_to=("*.exe", "gamescope"), **options)


def running(rig, name, size=100, **spec):
    rig.use(unit := rig.add(name, size, known=True, **spec))
    return unit


def lease_changes(rig):
    return [(event.note, event.change) for event in rig.events if isinstance(event, LeaseEvent)]


def warned(rig):
    return [event.unit for event in rig.events if isinstance(event, WarningEvent) and event.code == "gpu_not_yielded"]


@pytest.mark.parametrize("shows_processes", [True, False])
def test_work_drains_for_a_named_program_and_requests_wait_until_it_has_gone(shows_processes):
    rig = gaming()
    rig.shows_processes = shows_processes
    idle, busy = running(rig, "idle", preload=True), running(rig, "busy")
    work = rig.ask(busy)
    rig.occupy(GAME, 20)
    later = rig.ask(busy)
    assert (idle.state, busy.state) == (State.STOPPING, State.DRAINING)
    assert "Game.EXE" in busy.requests.waiting_for
    rig.release(work)
    rig.settle()
    rig.step(100)
    assert (rig.loaded, busy.requests.waiting) == (set(), (later,))
    assert "Game.EXE" in busy.requests.waiting_for
    rig.occupy(GAME, 0)
    rig.settle()
    assert (rig.loaded, rig.grants[later]) == ({"idle", "busy"}, 1)
    assert lease_changes(rig) == [("Game.EXE", "granted"), ("Game.EXE", "released")]


def test_a_load_is_broken_off_and_made_again_afterwards():
    rig = gaming()
    claim = rig.ask(unit := rig.add("a"))
    rig.occupy(GAME, 20)
    assert unit.state is State.STOPPING
    rig.settle()
    rig.occupy(GAME, 0)
    rig.settle()
    assert (rig.launches, rig.grants[claim], unit.crashes.count) == (["a", "a"], 1, 0)


@pytest.mark.parametrize("headroom", [10, 0])
def test_nothing_starts_beside_a_program_that_came_while_nobody_looked(headroom):
    rig = gaming(headroom=headroom)
    rig.holdings[GAME] = {0: 20}
    rig.add("comfy", traits=ELASTIC, preload=True)
    claim = rig.ask(rig.add("a", known=True))
    rig.step(600)
    assert not rig.launches
    assert "Game.EXE" in rig.refusals[claim].message


def test_the_processes_of_one_program_share_a_lease_on_each_of_its_gpus_and_no_other():
    rig = gaming(1000, 1000)
    running(rig, "near"), running(rig, "far", {1: 100})
    launcher = rig.occupy(Program("launcher.exe", "gamescope"), 20)
    game = rig.occupy(Program("quake", "gamescope"), 20)
    rig.occupy(launcher, 0)
    rig.settle()
    assert (rig.loaded, lease_changes(rig)) == ({"far"}, [("gamescope", "granted")])
    rig.holdings[game] = {0: 20, 1: 20}
    rig.measure()
    assert [lease.gpu for lease in rig.world.leases.values()] == [0, 1]


def test_pinned_and_held_units_stay_and_serve_with_one_warning_for_each_occasion():
    rig = gaming()
    held = running(rig, "held")
    rig.act(commands.swap, held, 50)
    pinned = running(rig, "pinned", pinned=True)
    running(rig, "other")
    for size in (20, 30, 40):
        rig.occupy(GAME, size)
    rig.use(pinned), rig.use(held)
    assert (rig.loaded, warned(rig)) == ({"pinned", "held"}, ["held", "pinned"])
    rig.step(50)
    assert held.state is State.STOPPING
    rig.occupy(GAME, 0), rig.occupy(GAME, 20)
    assert warned(rig) == ["held", "pinned", "pinned"]


def test_a_render_ends_and_its_results_can_be_fetched_before_the_unit_goes():
    rig = gaming()
    comfy = running(rig, "comfy", traits=ELASTIC)
    rig.occupy(GAME, 20)
    rig.step(100)
    rig.act(facts.jobs_counted, comfy, 0)
    assert comfy.state is State.DRAINING
    rig.step(3)
    assert comfy.state is State.STOPPING


def test_units_and_leased_jobs_are_not_outside_whatever_they_descend_from():
    rig = gaming()
    running(rig, "a")
    rig.occupy(rig.lease(300), 300)
    assert (rig.loaded, lease_changes(rig)) == ({"a"}, [("", "granted")])


def test_a_server_in_a_container_is_not_outside_but_a_later_program_is():
    rig = gaming()
    rig.ask(unit := rig.add("a", traits=Traits(is_wrapped=True)))
    rig.occupy(Program("server.exe", "containerd-shim"), 100)
    rig.act(facts.process_ready, unit)
    rig.measure()
    assert (rig.loaded, lease_changes(rig)) == ({"a"}, [])
    rig.occupy(GAME, 20)
    assert (unit.state, lease_changes(rig)) == (State.DRAINING, [("Game.EXE", "granted")])


def test_a_lease_outlasts_a_short_failure_of_the_driver_but_not_a_long_one():
    rig = gaming()
    rig.occupy(GAME, 20)
    for readable, seconds in ((False, UNSEEN_TTL - 1), (True, 1000), (False, UNSEEN_TTL - 1)):
        rig.readable = readable
        rig.measure()
        rig.step(seconds)
    assert rig.world.leases
    rig.measure()
    rig.step(2)
    assert lease_changes(rig) == [("Game.EXE", "granted"), ("Game.EXE", "lapsed")]


def test_leases_follow_a_change_of_the_setting():
    rig = gaming()
    rig.occupy(GAME, 20), rig.occupy(BROWSER, 20)
    rig.world.gpu_spec = replace(rig.world.gpu_spec, yield_to=("brow*",))
    rig.measure()
    assert [lease.note for lease in rig.world.leases.values()] == ["browser"]


def test_a_daemon_that_stops_loads_nothing_over_the_program():
    rig = gaming()
    rig.occupy(GAME, 20)
    claim = rig.ask(rig.add("a"))
    rig.act(commands.shut_down, force=False)
    assert (rig.launches, rig.refusals[claim].code) == ([], "shutting_down")


@pytest.mark.parametrize("shows_processes", [True, False])
def test_only_as_many_idle_units_sleep_as_it_takes_to_free_the_headroom(shows_processes):
    rig = Rig(1000, headroom=100)
    rig.shows_processes = shows_processes
    running(rig, "tiny", 20), running(rig, "old", 200), running(rig, "new", 200)
    rig.measure()
    rig.occupy(BROWSER, 480)
    assert len(rig.loaded) == 3
    rig.occupy(BROWSER, 550)
    rig.settle()
    assert rig.loaded == {"tiny", "new"}
    assert "outside programs" in rig.world.units["old"].status.why.text


def test_a_busy_unit_gives_way_only_once_it_is_idle():
    rig = Rig(1000, headroom=100)
    work = rig.ask(unit := running(rig, "a", 500))
    rig.occupy(BROWSER, 450)
    assert unit.state is State.READY
    rig.release(work)
    assert unit.state is State.STOPPING


def test_a_unit_that_filled_the_card_itself_stays_while_the_desktop_wavers():
    rig = Rig(10000, headroom=512)
    rig.occupy(BROWSER, 1000)
    unit = running(rig, "a", 8800)
    for size in (1040, 900, 1050):
        rig.occupy(BROWSER, size)
    assert unit.state is State.READY
    rig.occupy(BROWSER, 1100)
    assert unit.state is State.STOPPING


def test_what_a_dead_server_leaves_behind_is_not_taken_for_an_outside_program():
    rig = Rig(1000, headroom=100)
    running(rig, "a", 400)
    dying = running(rig, "b", 400)
    rig.occupy(dying, 590)
    rig.holdings["remains"] = rig.holdings.pop(dying)
    rig.measure()
    assert "a" in rig.loaded


@pytest.mark.parametrize("size", [500, 950], ids=["with room to spare", "that fills the card"])
def test_a_preload_that_gave_way_stays_away_until_the_program_has_shrunk(size):
    rig = Rig(1000, headroom=100)
    running(rig, "a", size, preload=True)
    rig.occupy(BROWSER, 980 - size)
    rig.settle()
    rig.measure()
    rig.step(100)
    assert (rig.loaded, rig.launches) == (set(), ["a"])
    rig.occupy(BROWSER, 0)
    rig.settle()
    assert rig.loaded == {"a"}


def test_a_request_wakes_a_unit_that_gave_way_and_it_then_stays():
    rig = Rig(1000, headroom=100)
    unit = running(rig, "a", 500)
    rig.occupy(BROWSER, 450)
    rig.settle()
    rig.use(unit)
    rig.measure()
    assert rig.loaded == {"a"}


def test_an_elastic_unit_is_first_asked_to_release_its_memory():
    rig = Rig(1000, headroom=100)
    comfy = running(rig, "comfy", 500, traits=ELASTIC)
    rig.act(facts.jobs_counted, comfy, 0)
    rig.occupy(BROWSER, 450)
    assert comfy.jobs is JobState.RELEASING_MEMORY
    rig.occupy(comfy, 50)
    assert (comfy.state, comfy.jobs) == (State.READY, JobState.MEMORY_RELEASED)


def test_a_crowded_pinned_unit_warns_once_while_the_shortage_wavers():
    rig = Rig(1000, headroom=100)
    running(rig, "a", 500, pinned=True)
    for size in (450, 390, 450):
        rig.occupy(BROWSER, size)
    assert (rig.loaded, warned(rig)) == ({"a"}, ["a"])
    rig.occupy(BROWSER, 0), rig.occupy(BROWSER, 450)
    assert warned(rig) == ["a", "a"]
