"""Sizes are in MiB."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from supervisor.core.crash import Cause, Crash
from supervisor.core.fallback import Action, CrashContext, PromptSize, choose_remedy
from supervisor.core.profile import FULL, Observed, Traits
from supervisor.core.quantities import MIB
from supervisor.core.sizes import Buffers, Sizes
from supervisor.core.spec import UnitSpec
from supervisor.core.together import MOST_SETS, largest_sets
from supervisor.engines.llama.log import LlamaLog
from tests.support.logs import lines_of


def card(weights, kv, compute, fixed_kv=0):
    return Buffers(weights * MIB, kv * MIB, compute * MIB, growing_kv=(kv - fixed_kv) * MIB)


def remedy_for(devices, free, *, context=65536, ubatch=512, prompts=(), cause=Cause.OOM_KV, **spec):
    sizes = Sizes(context, ubatch, tuple(devices), tuple(size * MIB for size in free))
    return remedy_from(sizes, prompts=prompts, cause=cause, **spec)


def remedy_from(sizes, *, prompts=(), cause=Cause.OOM_KV, **spec):
    traits = Traits(adjustable=True, context=sizes.context, ubatch=sizes.ubatch)
    known = {"headroom": 512 * MIB, "sizes": sizes}
    crash = Crash(cause, device="CUDA0")
    return choose_remedy(CrashContext(crash, UnitSpec("m", **spec), traits, FULL, Observed(), prompts, **known))


@pytest.mark.parametrize(
    ("devices", "free", "expected"),
    [
        ([card(7000, 8192, 200)], [7000 + 3000 + 200 + 512], "c23808"),
        ([card(7000, 8192 + 900, 200, fixed_kv=900)], [7000 + 3000 + 200 + 512], "c16640"),
        ([card(4000, 4096, 200), card(3000, 4096, 200)], [20000, 3000 + 2048 + 200 + 512], "c32768"),
    ],
    ids=["one card", "a fixed cache", "the second card is the limit"],
)
def test_the_context_is_the_largest_that_leaves_the_headroom(devices, free, expected):
    assert remedy_for(devices, free).profile.name == expected


def test_the_micro_batch_goes_first_if_that_saves_the_context_and_else_only_to_the_usual():
    wide = {"ubatch": 8192, "cause": Cause.OOM_COMPUTE}
    assert remedy_for([card(1000, 1000, 8192)], [3900], **wide).profile.name == "ub1280"
    remedy = remedy_for([card(1000, 4096, 8192)], [1000 + 2048 + 512 + 512], **wide)
    assert remedy.text == "lowered -c from 65536 to 32768 and -ub from 8192 to 512"


def test_a_compute_buffer_shrinks_no_further_than_towards_its_least():
    buffers = Buffers(0, 0, 200 * MIB, growing_compute=192 * MIB, least_compute=72 * MIB)
    sizes = Sizes(65536, 512, (buffers,))
    assert [sizes.needed(context, 512)[0] // MIB for context in (16384, 65536, 131072)] == [104, 200, 392]


def test_the_floors_hold_even_at_the_cost_of_the_headroom_and_below_them_layers_move():
    devices, waiting = [card(7000, 8192, 512)], (PromptSize(30000, 30000),)
    assert remedy_for(devices, [11000], prompts=waiting).profile.name == "c30208-ub128"
    assert remedy_for(devices, [10000], prompts=waiting).profile.offload
    last = remedy_for(devices, [9000], offload=False)
    assert (last.action, last.text) == (Action.GIVE_UP, "no smaller settings are left to try; 176 MiB is missing")


@pytest.mark.parametrize(
    ("log", "cause", "expected"),
    [("h100-oom-kv", Cause.OOM_KV, "c25088"), ("h100-oom-compute", Cause.OOM_COMPUTE, "ub512")],
)
def test_the_crashes_of_a_real_card(log, cause, expected):
    reader = LlamaLog()
    for line in lines_of(f"1.0-{log}.log"):
        reader.feed(line)
    reader.close()
    assert remedy_from(reader.observed.sizes, cause=cause).profile.name == expected


@given(st.lists(st.integers(0, 12), max_size=7))
def test_the_largest_sets_are_those_of_trying_every_one(sizes):
    def fits(members):
        return sum(sizes[member] for member in members) <= 10

    members = range(len(sizes))
    fitting = [set(some) for count in members for some in combinations(members, count + 1) if fits(some)]
    largest = [sorted(some) for some in fitting if not any(some < other for other in fitting)]
    found, is_complete = largest_sets(members, fits)
    assert (sorted(found), is_complete) == (sorted(largest), True)


def test_very_many_sets_are_cut_short_and_say_so():
    found, is_complete = largest_sets(range(100), lambda members: len(members) <= 5)
    assert (len(found), is_complete) == (MOST_SETS, False)
