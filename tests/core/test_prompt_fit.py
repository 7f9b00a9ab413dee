import pytest
from msgspec.structs import replace

from supervisor.core.conversations import Chain, Prompt, Turn
from supervisor.core.lifecycle import Reason, State, Why
from supervisor.core.profile import Traits
from supervisor.core.prompt_fit import TEMPLATE_TOKENS, most_tokens, sure_context
from supervisor.core.spec import Fallback, UnitSpec
from supervisor.core.unit import Definition, Learned, Sizing, Status, Unit

ADJUSTABLE = Traits(adjustable=True, context=65536)
HAS_RUN = Learned(served_context={"full": 65536})


@pytest.mark.parametrize(
    ("state", "traits", "keys", "learned", "expected"),
    [
        (State.READY, ADJUSTABLE, {}, HAS_RUN, 65536),
        (State.ASLEEP, ADJUSTABLE, {}, HAS_RUN, 16384),
        (State.DRAINING, ADJUSTABLE, {"min_context": 1024}, HAS_RUN, 1024),
        (State.ASLEEP, ADJUSTABLE, {"fallbacks": (Fallback("own", ("-c", "3000")),)}, HAS_RUN, 2048),
        (State.ASLEEP, replace(ADJUSTABLE, adjustable=False), {}, HAS_RUN, 65536),
        (State.ASLEEP, Traits(least_fit_context=4096), {}, HAS_RUN, 4096),
        (State.STARTING, ADJUSTABLE, {}, Learned(), 2048),
        (State.STARTING, Traits(), {}, Learned(), 0),
    ],
)
def test_only_the_least_that_a_load_may_end_in_is_sure(state, traits, keys, learned, expected):
    status = Status(state, 0, Why(Reason.CONFIG, ""))
    assert sure_context(Unit(Definition(UnitSpec("m", **keys), traits), learned, status, Sizing())) == expected


@pytest.mark.parametrize(("body_bytes", "chain_bytes", "added"), [(9500, 8100, 500), (9050, 10048, 2048)])
def test_a_turn_adds_at_most_a_token_for_each_byte_of_reasoning_or_text(body_bytes, chain_bytes, added):
    earlier, prompt = Turn(None, Prompt(Chain(size=8000)), 2000, body_bytes=9000), Prompt(Chain(size=chain_bytes))
    assert most_tokens(body_bytes, prompt, earlier) == 2000 + added + TEMPLATE_TOKENS
