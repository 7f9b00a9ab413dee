import pytest

from supervisor.core import commands, pools
from supervisor.core.crash import Cause
from supervisor.core.fallback import PromptSize
from supervisor.core.profile import Traits
from tests.core.rig import Program, Rig


@pytest.fixture
def rig():
    rig = Rig(1000, yield_to=("game",))
    rig.add("big", 600, known=True, traits=Traits(context=8000))
    rig.add("small", 600, known=True, traits=Traits(context=1000))
    rig.add("cpu", 0, gpus=(), traits=Traits(context=4000))
    return rig


def chosen(rig, *names, tokens=(0, 0), prefers_loaded=False):
    prompt = PromptSize(*tokens)
    units = pools.large_enough([rig.world.units[name] for name in names], prompt)
    return pools.choose(rig.world, units, prompt, rig.now, prefers_loaded=prefers_loaded).name


def test_the_first_unit_unless_one_that_needs_no_load_is_preferred(rig):
    assert chosen(rig, "small", "big", prefers_loaded=True) == "small"
    rig.ask(rig.world.units["big"])
    assert chosen(rig, "small", "big", prefers_loaded=True) == "big"
    rig.settle()
    assert (chosen(rig, "small", "big"), chosen(rig, "small", "big", prefers_loaded=True)) == ("small", "big")


def fail(rig, unit):
    rig.ask(unit)
    rig.end(unit, Cause.CONFIG_ERROR)


def hold_another(rig, _):
    rig.act(commands.swap, rig.world.units["small"], 100)
    rig.settle()


TROUBLES = {
    "failed": fail,
    "stopped": lambda rig, unit: rig.act(commands.stop, unit),
    "lease": lambda rig, _: rig.lease(None),
    "game": lambda rig, _: rig.occupy(Program("game"), 100),
    "game while it works": lambda rig, unit: (rig.ask(unit), rig.settle(), rig.occupy(Program("game"), 100)),
    "hold": hold_another,
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_unit_that_cannot_serve_now_is_skipped(rig, trouble):
    TROUBLES[trouble](rig, rig.world.units["big"])
    assert chosen(rig, "big", "cpu") == "cpu"


def test_a_failed_unit_gets_another_try_in_the_end(rig):
    fail(rig, rig.world.units["big"])
    rig.step(pools.FAILED_IS_SKIPPED_FOR)
    assert chosen(rig, "big", "cpu") == "big"


def test_waiting_for_a_lease_beats_a_unit_that_is_stopped(rig):
    rig.act(commands.stop, rig.world.units["cpu"])
    rig.lease(None)
    assert chosen(rig, "cpu", "big") == "big"


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [((100, 300), "small"), ((600, 1800), "cpu"), ((4500, 13000), "big"), ((9000, 27000), "big")],
)
def test_a_context_that_is_too_small_is_skipped(rig, tokens, expected):
    assert chosen(rig, "small", "cpu", "big", tokens=tokens) == expected


def test_a_request_that_waits_goes_back_to_its_pool_when_a_game_takes_the_gpu(rig):
    big, small = rig.world.units["big"], rig.world.units["small"]
    rig.ask(small)
    rig.settle()
    pooled, with_no_better_unit = (
        rig.ask(big, alternatives=lambda: ["cpu"]),
        rig.ask(big, alternatives=lambda: ["small"]),
    )
    assert not pooled.refusal
    rig.occupy(Program("game"), 100)
    assert (pooled.refusal.code, with_no_better_unit.refusal) == (pools.HELD_OFF, None)
