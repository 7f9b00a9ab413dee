"""What the scheduler does with a unit that has never run. Sizes are in MiB."""

import pytest
from msgspec.structs import replace

from supervisor.core import facts
from supervisor.core.footprints import footprint
from supervisor.core.profile import Observed
from supervisor.core.quantities import MIB
from supervisor.core.sizes import Buffers, Sizes
from tests.core.rig import LLAMA, Rig

ESTIMATED = replace(LLAMA, has_dry_run=True)


def sizes(weights):
    return Sizes(16384, 512, (Buffers(weights * MIB, 0, 0),))


def asked_for_beside_two():
    rig = Rig(1000)
    for name in "ab":
        rig.use(rig.add(name, 300, known=True))
    rig.ask(new := rig.add("new", traits=ESTIMATED))
    return rig, new


@pytest.mark.parametrize(
    ("outcome", "staying"), [(sizes(300), {"a", "b"}), (sizes(500), {"b"}), (sizes(900), set()), ("it failed", set())]
)
def test_it_waits_for_its_estimate_and_then_evicts_what_that_calls_for(outcome, staying):
    rig, new = asked_for_beside_two()
    assert (rig.loaded, new.requests.waiting_for) == ({"a", "b"}, "the estimate of its GPU memory")
    rig.act(facts.estimated, new, new.definition, outcome)
    rig.settle()
    assert rig.loaded == {"new", *staying}


def test_the_estimate_of_an_earlier_command_is_not_used():
    rig, new = asked_for_beside_two()
    rig.act(facts.estimated, new, replace(new.definition, identity="earlier"), sizes(300))
    assert rig.launches == ["a", "b"]


def test_scratch_memory_is_allowed_for_until_a_prompt_has_filled_the_micro_batch():
    rig = Rig(1000)
    rig.use(unit := rig.add("m", 300, traits=replace(LLAMA, scratch_per_token=MIB // 8)))
    for prefill, held, expected in ((0, 300, 364), (256, 310, 342), (9000, 320, 320)):
        rig.holdings[unit] = {0: held}
        rig.tell(facts.process_observed, unit, Observed(longest_prefill=prefill))
        rig.measure()
        assert footprint(rig.world, unit) == {0: expected * MIB}
