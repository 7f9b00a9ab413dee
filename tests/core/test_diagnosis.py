"""Deaths with no reason, judged by the GPU. Sizes are in MiB."""

import pytest
from msgspec.structs import replace

from supervisor.core import facts
from supervisor.core.crash import Cause, Crash
from supervisor.core.lifecycle import State
from supervisor.core.profile import Observed, Traits
from supervisor.core.quantities import MIB
from supervisor.core.sizes import Buffers, Sizes
from tests.core.rig import LLAMA, OUTSIDER, Rig


def judged(rig):
    return [event.cause for event in rig.events if event.type == "crash"]


def die(rig, unit, *, memory_is_back=True, ending="SIGABRT", evidence=()):
    held = rig.holdings.pop(unit, {})
    rig.holdings["driver"] = {} if memory_is_back else held
    rig.end(unit, Cause.UNKNOWN, exit=ending, evidence=evidence)


@pytest.mark.parametrize("memory_is_back", [True, False])
@pytest.mark.parametrize(("outsider", "cause"), [(13_900, "oom_runtime"), (12_900, "unknown"), (0, "unknown")])
def test_a_death_under_work_is_out_of_memory_only_on_a_nearly_full_gpu(outsider, cause, memory_is_back):
    rig = Rig(24_000)
    unit = rig.add("m", 10_000)
    rig.ask(unit)
    rig.come_up(unit)
    rig.holdings[OUTSIDER] = {0: outsider}
    die(rig, unit, memory_is_back=memory_is_back)
    assert judged(rig) == [cause]


def test_an_idle_server_was_not_allocating():
    rig = Rig(24_000)
    rig.use(unit := rig.add("m", 23_990))
    die(rig, unit)
    assert judged(rig) == ["unknown"]


@pytest.mark.parametrize(
    ("ending", "evidence", "cause", "profile"),
    [
        ("SIGABRT", ("ggml-cuda.cu:119: CUDA error",), "oom_weights", "cpu"),
        ("SIGSEGV", (), "oom_kv", "c8192"),
        ("1", (), "oom_weights", "offload-fit10"),
        ("2", ("the mount is missing",), "unknown", "full"),
    ],
)
def test_a_death_in_the_load_on_a_full_gpu(ending, evidence, cause, profile):
    rig = Rig(80_000)
    rig.holdings[OUTSIDER] = {0: 79_900}
    rig.ask(unit := rig.add("m"))
    die(rig, unit, ending=ending, evidence=evidence)
    assert (judged(rig), unit.profile.name) == ([cause], profile)


def test_a_silent_exit_after_the_weights_is_not_blamed_on_them():
    rig = Rig(80_000)
    rig.holdings[OUTSIDER] = {0: 79_900}
    rig.ask(unit := rig.add("m"))
    rig.tell(facts.process_observed, unit, Observed(gpu_weights=1))
    die(rig, unit, ending="1")
    assert judged(rig) == ["oom_kv"]


@pytest.mark.parametrize(("has_kv_cache", "cause"), [(False, "oom_kv"), (True, "oom_compute")])
def test_an_allocator_line_with_no_stage_belongs_to_the_stage_that_came_next(has_kv_cache, cause):
    rig = Rig()
    rig.ask(unit := rig.add("m"))
    rig.tell(facts.process_observed, unit, Observed(has_kv_cache=has_kv_cache))
    rig.end(unit, Cause.UNKNOWN, device="CUDA0")
    assert judged(rig) == [cause]


def test_the_dry_run_names_the_stage_on_a_gpu_that_looks_empty():
    rig = Rig(24_000)
    rig.ask(unit := rig.add("m"))
    rig.tell(facts.process_observed, unit, Observed(projected_shortage=Crash(Cause.OOM_COMPUTE, device="CUDA0")))
    die(rig, unit, ending="SIGSEGV")
    assert (judged(rig), unit.profile.name) == (["oom_compute"], "ub256")


@pytest.mark.parametrize(
    ("kv", "logged_a_dry_run", "cause", "profile"),
    [(32_768, False, "oom_kv", "c7680"), (8192, False, "unknown", "full"), (32_768, True, "unknown", "full")],
)
def test_the_estimate_stands_in_for_a_dry_run_that_is_not_in_the_log(kv, logged_a_dry_run, cause, profile):
    rig = Rig(24_000)
    sizes = Sizes(16384, 512, (Buffers(8000 * MIB, kv * MIB, 0, growing_kv=kv * MIB),))
    rig.ask(unit := rig.add("m", traits=replace(LLAMA, has_dry_run=True)))
    rig.act(facts.estimated, unit, unit.definition, sizes)
    rig.tell(facts.process_observed, unit, Observed(sizes=sizes if logged_a_dry_run else None))
    die(rig, unit, ending="SIGSEGV")
    assert (judged(rig), unit.profile.name) == ([cause], profile)


def test_a_fourth_silent_death_after_the_weights_is_taken_for_the_kv_cache():
    rig = Rig(24_000)
    rig.ask(unit := rig.add("m"))
    for _ in range(4):
        assert unit.state is State.STARTING
        rig.tell(facts.process_observed, unit, Observed(gpu_weights=1))
        die(rig, unit, ending="SIGSEGV")
        rig.step(10)
    assert judged(rig) == ["unknown"] * 3 + ["oom_kv"]


def test_a_full_gpu_that_it_never_used_is_not_blamed():
    rig = Rig(24_000, 24_000)
    rig.holdings[OUTSIDER] = {1: 23_990}
    rig.ask(unit := rig.add("m"))
    rig.come_up(unit)
    die(rig, unit)
    assert judged(rig) == ["unknown"]


@pytest.mark.parametrize(("loses_last_lines", "cause"), [(False, "unknown"), (True, "oom_kv")])
def test_a_full_gpu_is_blamed_for_a_plain_exit_only_if_the_server_loses_its_last_lines(loses_last_lines, cause):
    rig = Rig(24_000)
    rig.holdings[OUTSIDER] = {0: 23_990}
    rig.ask(unit := rig.add("m", traits=Traits(loses_last_lines=loses_last_lines)))
    die(rig, unit, ending="3")
    assert judged(rig) == [cause]
