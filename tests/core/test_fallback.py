import json
from functools import partial

import pytest

from supervisor.core.crash import Cause, Crash, Detail
from supervisor.core.fallback import Action, CrashContext, PromptSize, choose_remedy
from supervisor.core.profile import FULL, Observed, Profile, Traits
from supervisor.core.quantities import GIB, MIB
from supervisor.core.spec import Fallback, UnitSpec
from supervisor.gateway.apis.openai import Chat

TRAITS = Traits(adjustable=True, context=32768, ubatch=1024, cache_ram=8 * GIB)


def ladder(cause, *, device="CUDA0", failed=None, detail=None, spec=None, traits=TRAITS, observed=None, **known):
    """Each profile that is tried if the same crash keeps happening, and the last word."""
    crash, profile, names = Crash(cause, device=device, failed_bytes=failed, detail=detail), FULL, []
    while True:
        case = CrashContext(crash, UnitSpec("m", **spec or {}), traits, profile, observed or Observed(), **known)
        remedy = choose_remedy(case)
        if remedy.action is not Action.REDUCE:
            return names, remedy
        profile = remedy.profile
        names.append(profile.name)
        assert len(names) < 30


NO_OFFLOAD = {"offload": False}


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        (Cause.OOM_KV, ["c16384", "c8192"]),
        (Cause.OOM_COMPUTE, ["ub512", "ub256", "ub128", "c16384-ub128", "c8192-ub128"]),
        (Cause.OOM_RUNTIME, ["ub512", "ub256", "ub128", "c16384-ub128", "c8192-ub128"]),
        (Cause.OOM_WEIGHTS, []),
        (Cause.OOM_HOST, ["cram2048", "cram0", "c16384-cram0", "c8192-cram0"]),
        (Cause.CONFIG_ERROR, []),
    ],
)
def test_the_stage_picks_the_steps(cause, expected):
    names, last = ladder(cause, spec=NO_OFFLOAD)
    assert (names, last.action) == (expected, Action.GIVE_UP)


@pytest.mark.parametrize("cause", [Cause.KILLED, Cause.STALLED, Cause.CRASH_OTHER, Cause.UNKNOWN])
def test_other_deaths_restart_unchanged(cause):
    names, last = ladder(cause, evictable="other")
    assert (names, last.action) == ([], Action.RESTART)


def test_offloading_comes_after_the_floors_and_restores_the_context():
    assert ladder(Cause.OOM_KV, headroom=512 * MIB)[0][:3] == ["c16384", "c8192", "offload-fit512"]


def test_nothing_is_moved_to_the_host_when_the_host_is_full_or_the_build_cannot_fit():
    assert ladder(Cause.OOM_WEIGHTS, device="CPU")[0] == []
    assert ladder(Cause.OOM_WEIGHTS, observed=Observed(can_fit=False))[0] == []


def test_a_projector_moves_first_and_an_image_still_fits_the_micro_batch():
    traits = Traits(adjustable=True, context=4096, ubatch=1024, image_tokens=512)
    assert ladder(Cause.OOM_MMPROJ, traits=traits, spec=NO_OFFLOAD)[0] == ["mmproj-cpu", "ub512-mmproj-cpu"]


def test_a_run_that_fit_reduced_doubles_the_fit_target_first():
    traits = Traits(adjustable=True, fit_target=512 * MIB)
    names, _ = ladder(Cause.OOM_RUNTIME, traits=traits, observed=Observed(fit_reduced=True), gpu_size=2 * GIB)
    assert names[:3] == ["fit1024", "fit2048", "ub256-fit2048"]


def test_a_neighbour_sleeps_before_anything_is_reduced():
    names, last = ladder(Cause.OOM_KV, evictable="other")
    assert (names, last.action) == ([], Action.CLEAR_GPU)


def test_hopeless_contexts_are_skipped():
    facts = {"failed": 8 * GIB, "free": 6 * GIB, "observed": Observed(gpu_weights=5 * GIB)}
    assert ladder(Cause.OOM_KV, spec={"min_context": 1024}, **facts)[0][0] == "c4096"


def test_a_waiting_prompt_sets_a_floor_unless_it_could_never_fit():
    prompts = (PromptSize(20000, 20000), PromptSize(99999, 99999))
    assert ladder(Cause.OOM_KV, spec=NO_OFFLOAD, prompts=prompts)[0] == ["c20224"]


def as_text(tokens, bytes_per_token=4):
    """What the gateway makes of a body of that many tokens."""
    size = tokens * bytes_per_token
    return PromptSize(fewest_tokens=size // 9, most_tokens=size // 3)


def as_token_list(tokens):
    return PromptSize(fewest_tokens=tokens, most_tokens=tokens)


def context_after_a_kv_crash(prompt, **known):
    crash = Crash(Cause.OOM_KV, device="CUDA0", failed_bytes=8 * GIB)
    remedy = choose_remedy(CrashContext(crash, UnitSpec("m"), TRAITS, FULL, Observed(), (prompt,), **known))
    return remedy.profile.context or TRAITS.context


@pytest.mark.parametrize("free", [None, GIB], ids=["halved", "cut to the floor"])
@pytest.mark.parametrize(
    "size_of",
    [as_token_list, partial(as_text, bytes_per_token=3), as_text, partial(as_text, bytes_per_token=9)],
    ids=["token list", "dense text", "prose", "sparse text"],
)
def test_a_longer_waiting_prompt_never_gets_less_context_and_always_has_room_for_a_reply(size_of, free):
    lengths = range(0, TRAITS.context, 64)
    contexts = [context_after_a_kv_crash(size_of(tokens), free=free) for tokens in lengths]
    assert contexts == sorted(contexts)
    assert [tokens for tokens, context in zip(lengths, contexts, strict=True) if context <= tokens] == []


def test_a_prompt_whose_estimate_exceeds_the_context_keeps_all_of_it():
    assert [context_after_a_kv_crash(as_text(tokens)) for tokens in (100, 22_000, 26_000)] == [16384, 29440, 32768]
    assert context_after_a_kv_crash(as_token_list(26_000)) == 26112


def test_a_waiting_embedding_sets_a_floor_for_the_micro_batch():
    embedding = PromptSize(700, 700, needs_one_ubatch=True)
    assert ladder(Cause.OOM_COMPUTE, prompts=(embedding,))[0][:2] == ["ub700", "c16384-ub700"]


def test_listed_fallbacks_are_the_only_steps():
    assert ladder(Cause.OOM_KV, spec={"fallbacks": (Fallback("a", ()), Fallback("b", ()))})[0] == ["a", "b"]
    assert ladder(Cause.OOM_KV, spec={"fallbacks": ()})[0] == []


def test_giving_up_says_how_much_is_missing():
    _, last = ladder(Cause.OOM_WEIGHTS, failed=900 * MIB, free=600 * MIB, spec=NO_OFFLOAD)
    assert "at least 300 MiB is missing" in last.text


@pytest.mark.parametrize(
    ("cause", "detail", "expected"),
    [
        (Cause.OOM_WEIGHTS, None, ["offload-fit1", "cpu"]),
        (Cause.OOM_WEIGHTS, Detail.NO_GPU_CONTEXT, ["cpu"]),
        (Cause.OOM_WEIGHTS, Detail.EXPERT_CACHE, ["moe512", "moe256", "moe0", "offload-fit1-moe0", "cpu"]),
        (Cause.OOM_KV, Detail.DRAFT_MODEL, ["draft-cpu", "draft-cpu-moe512"]),
        (Cause.CRASH_OTHER, Detail.GPU_TIMEOUT, ["ub256", "ub128"]),
    ],
)
def test_special_cases_have_steps_of_their_own_and_every_ladder_ends(cause, detail, expected):
    names, _ = ladder(cause, detail=detail, traits=Traits(adjustable=True, context=4096, expert_cache=GIB))
    assert names[: len(expected)] == expected


def test_giving_up_names_who_holds_the_gpu_but_not_for_a_workers_memory():
    known = {"spec": NO_OFFLOAD, "holders": (("blender (pid 7)", 20 * GIB),)}
    assert "blender (pid 7) holds 20.0 GiB" in ladder(Cause.OOM_WEIGHTS, **known)[1].text
    assert "blender" not in ladder(Cause.OOM_WEIGHTS, device="RPC0[far:1]", **known)[1].text


@pytest.mark.parametrize(
    ("tokens", "takes_images", "lowest"), [(1120, None, 1120), (0, True, 1120), (1120, False, 128)]
)
def test_only_a_server_known_to_take_no_images_goes_below_what_one_needs(tokens, takes_images, lowest):
    traits = Traits(adjustable=True, context=4096, ubatch=2048, image_tokens=tokens)
    names, _ = ladder(Cause.OOM_COMPUTE, traits=traits, observed=Observed(takes_images=takes_images), spec=NO_OFFLOAD)
    assert names[-1] == f"ub{lowest}"


def test_a_remembered_micro_batch_that_an_image_overflows_is_raised_again():
    crash, traits = (
        Crash(Cause.CRASH_OTHER, detail=Detail.IMAGE_TOO_LARGE),
        Traits(True, ubatch=2048, image_tokens=1120),
    )
    remedy = choose_remedy(CrashContext(crash, UnitSpec("m"), traits, Profile(ubatch=512), Observed()))
    assert remedy.profile == Profile(ubatch=1120)
    assert (
        choose_remedy(CrashContext(crash, UnitSpec("m"), traits, remedy.profile, Observed())).action is Action.RESTART
    )


@pytest.mark.parametrize("text", ["слово " * 10_000, "7" * 20_000], ids=["escaped letters", "digits"])
def test_a_prompt_of_20_000_tokens_keeps_its_room_however_it_is_spelt(text):
    assert context_after_a_kv_crash(Chat().prompt_size(json.dumps({"prompt": text}).encode())) > 20_000
