"""What a unit's status tells an owner: its notices, and why it is in its state."""

import msgspec
import pytest
from msgspec.structs import replace

from supervisor.core import commands, facts
from supervisor.core.crash import Cause, Detail
from supervisor.core.events import CrashEvent, WarningEvent
from supervisor.core.lifecycle import State
from supervisor.core.notices import CRASH_IS_NEWS_FOR, notices
from supervisor.core.profile import FULL, Observed, Profile
from supervisor.core.quantities import MIB
from supervisor.core.spec import UnitSpec
from supervisor.core.unit import Blueprint, Definition, Learned, Pressure
from tests.core.rig import EPOCH, LLAMA, Rig

TRAITS = replace(LLAMA, ubatch=4096, fit_target=8 * MIB, cache_ram=8192 * MIB, expert_cache=2048 * MIB)
NO_MEMORY = "cudaMalloc failed: out of memory"
CHANGES = {
    Profile(context=4096): "context lowered from 16,384 to 4,096 tokens",
    Profile(ubatch=1024): "`-ub` lowered from 4096 to 1024",
    Profile(offload=True, fit_target=64 * MIB): "part of the model moved to the CPU",
    Profile(fit_target=64 * MIB): "`--fit-target` raised from 8 to 64 MiB",
    Profile(on_cpu=True): "the whole model moved to the CPU",
    Profile(mmproj_on_cpu=True): "the image projector moved to the CPU",
    Profile(draft_on_cpu=True): "the draft model moved to the CPU",
    Profile(expert_cache=0): "`--moe-cache-mib` lowered from 2048 to 0",
    Profile(cache_ram=0): "`--cache-ram` lowered from 8192 to 0 MiB",
    Profile(fallback="small"): 'its fallback "small" is in use',
    Profile(context=4096, context_shares=2, ubatch=128): (
        "context lowered from 16,384 to 4,096 tokens, `-ub` lowered from 4096 to 128"
    ),
}


@pytest.fixture
def rig():
    return Rig(1000)


def told(rig, unit):
    return [(notice.code, notice.text) for notice in notices(unit, rig.now)]


def stored(rig, learned, traits=TRAITS, **definition):
    rig.act(commands.define, Blueprint(Definition(UnitSpec("m"), traits, **definition), learned))
    return rig.world.units["m"]


def crash_and_recover(rig, unit, cause, **details):
    rig.end(unit, cause, **details)
    rig.step(1)
    rig.settle()
    assert unit.state is State.READY


def reduced_once(rig, **details):
    unit = rig.add("m", traits=TRAITS)
    rig.ask(unit)
    crash_and_recover(rig, unit, Cause.OOM_COMPUTE, **{"evidence": (NO_MEMORY,)} | details)
    return unit


def test_a_unit_with_no_trouble_has_no_notices(rig):
    unit = rig.add("m")
    assert (told(rig, unit), unit.status.explanation) == ([], "starts on the next request")
    rig.use(unit)
    assert told(rig, unit) == []


def test_a_reduction_is_one_notice_with_its_cause_time_and_lines(rig):
    unit = reduced_once(rig)
    (notice,) = notices(unit, rig.now)
    assert (notice.code, notice.severity, notice.cause) == ("reduced", "warning", Cause.OOM_COMPUTE)
    assert notice.text == "Ran out of GPU memory; `-ub` lowered from 4096 to 2048"
    assert notice.advice == (
        "Run `supervisorctl plan` to see what fits, or free some memory and run `supervisorctl reset m`"
    )
    assert (notice.time, notice.evidence) == (EPOCH + 0.001, (NO_MEMORY,))
    assert [each.remedy for each in rig.events if isinstance(each, CrashEvent)] == ["lowered -ub from 4096 to 2048"]
    assert [each.message for each in rig.events if isinstance(each, WarningEvent)] == [
        "ran out of GPU memory; `-ub` lowered from 4096 to 2048; `supervisorctl reset m` tries its full size"
    ]


def test_a_reduction_is_stored_whole_within_bounds_and_a_reset_forgets_it(rig):
    unit = reduced_once(rig, evidence=("x" * 10_000,) * 100)
    content = msgspec.json.encode(unit.learned)
    assert len(content) < 3000
    later = Rig(1000)
    again = stored(later, msgspec.json.decode(content, type=Learned))
    assert notices(again, later.now) == notices(unit, rig.now) != []
    later.act(commands.redefine, again, Blueprint(again.definition, Learned()))
    assert told(later, again) == []


def test_every_change_of_a_profile_has_words():
    changed = {name for each in CHANGES for name in msgspec.to_builtins(each)}
    assert changed == set(Profile.__struct_fields__)


@pytest.mark.parametrize(("profile", "words"), CHANGES.items())
def test_a_profile_from_an_earlier_release_is_told_without_time_or_lines(rig, profile, words):
    (notice,) = notices(stored(rig, Learned(profile, Pressure(1, 1))), rig.now)
    assert (notice.text, notice.time, notice.evidence) == (f"Ran out of GPU memory; {words}", None, ())


def test_a_cause_that_was_not_stored_is_not_made_up(rig):
    assert told(rig, stored(rig, Learned(Profile(ubatch=64)), replace(TRAITS, ubatch=None))) == [
        ("reduced", "Crashed at its full size; `-ub` lowered to 64")
    ]


def test_each_cause_of_several_reductions_is_named_once(rig):
    unit = reduced_once(rig)
    crash_and_recover(rig, unit, Cause.OOM_RUNTIME)
    crash_and_recover(rig, unit, Cause.OOM_HOST, device="CPU")
    changes = "`-ub` lowered from 4096 to 1024, `--cache-ram` lowered from 8192 to 2048 MiB"
    assert told(rig, unit) == [("reduced", f"Ran out of GPU memory and ran out of RAM; {changes}")]


def test_a_reduction_that_is_not_for_memory_does_not_ask_for_memory(rig):
    unit = rig.add("m", traits=TRAITS)
    rig.use(unit)
    crash_and_recover(rig, unit, Cause.CRASH_OTHER, detail=Detail.GPU_TIMEOUT)
    (notice,) = notices(unit, rig.now)
    assert notice.text.startswith("Took so long over one batch that the driver reset the GPU; `-ub` lowered")
    assert "memory" not in notice.advice


def test_a_context_that_the_command_does_not_give_is_taken_from_the_log(rig):
    unit = rig.add("m", traits=replace(TRAITS, context=None))
    rig.ask(unit)
    rig.act(facts.process_observed, unit, Observed(context=65536))
    crash_and_recover(rig, unit, Cause.OOM_KV)
    assert told(rig, unit) == [("reduced", "Ran out of GPU memory; context lowered from 65,536 to 32,768 tokens")]


def test_a_server_that_fitted_itself_beside_others_says_so(rig):
    rig.occupy(1, 600)
    unit = rig.add("m")
    rig.ask(unit)
    rig.act(facts.process_observed, unit, Observed(fit_reduced=True))
    rig.settle()
    (notice,) = notices(unit, rig.now)
    assert notice.text == "Started while others held GPU memory; `--fit` gave it less of the GPU than usual"
    assert (unit.profile, notice.time) == (FULL, EPOCH + rig.now)


def test_a_crash_is_news_until_ten_minutes_after_the_recovery_and_never_again(rig):
    unit = rig.add("m", idle=1e6, start_timeout=1e6)
    rig.use(unit)
    rig.end(unit, Cause.KILLED, exit="SIGKILL")
    assert unit.status.explanation == "was killed, perhaps for lack of RAM"
    rig.step(1)
    rig.ask(unit)
    rig.step(2 * CRASH_IS_NEWS_FOR)
    assert told(rig, unit) == [("crashed", "Was killed, perhaps for lack of RAM; it is being restarted")]
    rig.settle()
    rig.step(CRASH_IS_NEWS_FOR - 1)
    assert told(rig, unit) == [("crashed", "Was killed, perhaps for lack of RAM; it is serving again")]
    rig.step(2)
    assert told(rig, unit) == []
    rig.act(commands.sleep, unit, force=True)
    rig.settle()
    rig.use(unit)
    assert told(rig, unit) == []


def test_a_later_crash_is_told_beside_a_reduction(rig):
    unit = reduced_once(rig)
    crash_and_recover(rig, unit, Cause.UNKNOWN, exit="3", evidence=("boom",))
    assert [code for code, _ in told(rig, unit)] == ["crashed", "reduced"]
    assert told(rig, unit)[0][1] == "Exited unexpectedly (exit 3); it is serving again"


def test_a_unit_that_cannot_fit_has_only_its_failure_and_its_client_no_allocator_line(rig):
    unit = rig.add("m", offload=False)
    claim = rig.ask(unit)
    while unit.state is not State.FAILED:
        rig.end(unit, Cause.OOM_KV, evidence=(NO_MEMORY,))
        rig.step(0.3)
    (notice,) = notices(unit, rig.now)
    assert unit.is_reduced
    assert (notice.code, notice.severity, notice.evidence) == ("failed", "error", (NO_MEMORY,))
    assert notice.text == "Cannot start, because it ran out of GPU memory; no smaller settings are left to try"
    assert notice.advice == "Free some memory or choose a smaller model, then run `supervisorctl start m`"
    assert rig.refusals[claim].message == "m cannot run: it ran out of GPU memory; no smaller settings are left to try"
    assert unit.status.explanation == "ran out of GPU memory"


@pytest.mark.parametrize("cause", Cause)
def test_no_cause_is_told_by_its_code(rig, cause):
    unit = rig.add("m")
    rig.ask(unit)
    rig.end(unit, cause, exit="1", evidence=("a line",))
    (notice,) = notices(unit, rig.now)
    assert notice.advice
    assert cause not in f"{notice.text} {notice.advice} {unit.status.explanation} {unit.requests.waiting_for}"


def test_a_missing_file_is_told_before_any_request(rig):
    unit = stored(rig, Learned(), file_problems=("the file /m.gguf does not exist",))
    assert told(rig, unit) == [("missing_file", "The file /m.gguf does not exist")]


@pytest.mark.parametrize(
    ("asked", "served", "is_capped"),
    [(16384, 8192, True), (8192, 8192, False), (None, 8192, False), (16384, 16384, False)],
)
def test_a_context_beyond_the_trained_one_is_told_if_it_was_cut(rig, asked, served, is_capped):
    unit = stored(rig, Learned(served_context={"full": served}, trained_context=8192), replace(TRAITS, context=asked))
    text = "A request gets 8,192 tokens of context, not 16,384, because the model is trained for no more"
    assert told(rig, unit) == [("context_capped", text)] * is_capped


def test_why_a_unit_left_is_in_the_past_once_it_has(rig):
    old, new = rig.add("old", 800), rig.add("new", 800, idle=60)
    rig.use(old)
    claim = rig.ask(new)
    assert (old.state, old.status.explanation) == (State.STOPPING, "making room for new")
    rig.settle()
    assert (old.state, old.status.explanation) == (State.ASLEEP, "made room for new")
    rig.release(claim)
    rig.step(61)
    rig.settle()
    assert (new.state, new.status.explanation) == (State.ASLEEP, "had been idle for 60 s")
