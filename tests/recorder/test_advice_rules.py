"""Each rule, firing and silent."""

import shlex
import struct
from dataclasses import replace

import gguf
import pytest

from supervisor.core.events import RequestEvent, StateEvent, WarningEvent
from supervisor.core.ledger import Reading
from supervisor.core.plan import GpuPlan, Plan, UnitPlan
from supervisor.core.quantities import GIB, MIB
from supervisor.core.spec import UnitSpec
from supervisor.engines.llama.build import read_help
from supervisor.engines.llama.engine import LlamaEngine
from supervisor.engines.llama.flags import LlamaFlags
from supervisor.recorder.advice.facts import Facts, GpuSample, Model
from supervisor.recorder.advice.gather import model_of
from supervisor.recorder.advice.rules import MACHINE_RULES, UNIT_RULES, judge

BIG, SMALL = Reading(0, "GPU-a", "Big", 24 * GIB, GIB), Reading(1, "GPU-b", "Small", 8 * GIB, GIB)
DENSE = Model(size=7 * GIB, layers=32, vocabulary=150_000)
MOE, IQ = Model(layers=48, has_experts=True), Model(layers=32, i_quant="IQ2_XS")
OLD = read_help("-fa,   --flash-attn       enable it\n-c,    --ctx-size N       size")
NEW = read_help("-fa,   --flash-attn [on|off|auto]   set it\n-c,    --ctx-size N       size")


def facts(flags="", env=None, **fields):
    usual = {"cores": 8, "gpus": [BIG], "model": DENSE, "version": ("now", "b1")}
    return Facts(flags=LlamaFlags(shlex.split(flags), env or {}), **usual | fields)


def requests(count=1, **fields):
    usual = {"route": "/v1/chat/completions", "status": 200, "flags": "now", "build": "b1", "context": 4096}
    usual |= {"start_time": 100.0, "end_time": 101.0, "prompt_tokens": 500, "completion_tokens": 100}
    return [RequestEvent(**usual | {"generation_seconds": 2.0} | fields)] * count


def served(count, **fields):
    return facts(all_requests=requests(count, **fields))


def conversation(turns, reused, titles=0):
    def turn(n):
        asked = requests(messages=2 * n - 1, prompt_tokens=300 * n, cached_tokens=reused * (n - 1))
        return asked + requests(titles, messages=1, cached_tokens=0)

    return facts(all_requests=[request for n in range(1, turns + 1) for request in turn(n)])


def taking_turns(first, second):
    return facts(all_requests=(requests(**first) + requests(prompt_tokens=900, cached_tokens=0, **second)) * 9)


def warned(code, message="it happened", time=200.0):
    return [WarningEvent(code=code, message=message, time=time)]


def stops(count, apart, why="making room for b"):
    events = [StateEvent(state="stopping", previous="ready", why=why, time=200.0 + n * apart) for n in range(count)]
    return facts(events=events, all_requests=requests())


def samples(count, free, total=8 * GIB, **fields):
    return facts(samples=[GpuSample(0.0, 0, total, free, **fields)] * count)


def changed(count=5, old=None, **now):
    return facts(all_requests=requests(5, **old or {"flags": "old"}) + requests(count, **now))


CASES = {
    "too_many_threads": ([facts("-t 9"), facts("-tb 16")], [facts("-t 8"), facts("-t -1"), facts("-t 9", cores=None)]),
    "large_ubatch": (
        [facts("-ub 2048", gpus=[SMALL])],
        [facts("-ub 2048"), facts(gpus=[SMALL]), facts("-ub 2048 -ngl 8", gpus=[SMALL]), facts("-ub 2048", gpus=[])],
    ),
    "first_layers_experts": (
        [facts("--n-cpu-moe 3", model=MOE)],
        [facts("--n-cpu-moe 99", model=MOE), facts("--n-cpu-moe 3"), facts(model=MOE)],
    ),
    "flash_attention_off": (
        [facts("-fa off"), facts(build=OLD), facts(load_warnings=warned("flash_attention_off"))],
        [facts("-fa off -fa on"), facts("-fa", build=OLD), facts(build=NEW)],
    ),
    "i_quant_on_cpu": (
        [facts(model=IQ, gpus=[]), facts("-ngl 9", model=IQ), facts("-ot exps=CPU", model=IQ)],
        [facts("-ngl 99", model=IQ), facts("-ngl -1", model=IQ), facts(gpus=[])],
    ),
    "row_split_on_mixed_cards": (
        [facts("-sm row", gpus=[BIG, SMALL])],
        [
            facts("-sm row", gpus=[BIG, BIG]),
            facts(gpus=[BIG, SMALL]),
            facts("-sm row -dev CUDA0", gpus=[BIG, SMALL]),
        ],
    ),
    "rejected_flags": (
        [facts("--nope", build=NEW), facts("-fa -c 512", build=NEW)],
        [facts("-fa -c 512", build=OLD), facts("-c -1", build=NEW), facts("--nope")],
    ),
    "mythical_flags": (
        [facts("--max-tokens 9", build=NEW), facts("-ctk turbo3"), facts(env={"LLAMA_SET_ROPE": "1"})],
        [facts("-ctk q8_0"), facts("--stop x", build=read_help("--stop TEXT    a fork has it"))],
    ),
    "cpu_offload": (
        [facts(load_warnings=warned("cpu_offload"))],
        [facts("-nkvo", load_warnings=warned("cpu_offload", "the KV cache is on the CPU"))],
    ),
    "cpu_fallback": (
        [facts("-ngl 99", load_warnings=warned("cpu_fallback"))],
        [facts("-ngl 0", load_warnings=warned("cpu_fallback"))],
    ),
    "speculation_off": ([facts(load_warnings=warned("speculation_off"))], [facts()]),
    "vram_nearly_full": (
        [samples(3, 300 * MIB)],
        [samples(2, 300 * MIB), samples(9, 500 * MIB), samples(9, GIB, total=24 * GIB)],
    ),
    "kv_cache_full": (
        [facts(events=warned("kv_cache_full"), all_requests=requests(status=500))],
        [facts(events=warned("kv_cache_full"), all_requests=requests(flags="old"))],
    ),
    "early_message_changed": (
        [served(3, changed_message="the tools", reread_tokens=400)],
        [
            served(2, changed_message="the tools", reread_tokens=400),
            served(9, changed_message="the tools", reread_tokens=20),
        ],
    ),
    "prompt_cache_missed": (
        [conversation(6, reused=0), conversation(6, reused=0, titles=3)],
        [
            conversation(6, reused=300),
            conversation(6, reused=300, titles=3),
            conversation(3, reused=0),
            served(9, messages=1, cached_tokens=0),
            taking_turns({"route": "/infill"}, {"messages": 2}),
            taking_turns({"messages": 1}, {"messages": 2}),
        ],
    ),
    "context_nearly_full": (
        [served(3, prompt_tokens=3900)],
        [served(2, prompt_tokens=3900), served(9, prompt_tokens=3900, flags="old"), served(9, context=None)],
    ),
    "drafts_rarely_accepted": (
        [served(5, draft_tokens=100, draft_accepted=10)],
        [served(5, draft_tokens=100, draft_accepted=60), served(5, draft_tokens=5, draft_accepted=0)],
    ),
    "only_thinking": (
        [served(3, thinking_tokens=100, answer_tokens=0, stop_reason="length")],
        [
            served(3, thinking_tokens=100, answer_tokens=0, stop_reason="tool_calls"),
            served(3, thinking_tokens=90, answer_tokens=10, stop_reason="length"),
        ],
    ),
    "unused_mmproj": (
        [facts("--mmproj p", all_requests=requests(20))],
        [facts("--mmproj p"), facts("--mmproj p", all_requests=requests(has_media=True) + requests(20)), served(20)],
    ),
    "swap_thrash": ([stops(6, 60)], [stops(5, 60), stops(9, 3600), stops(9, 60, "idle")]),
    "speed_drop": (
        [changed(generation_seconds=4.0), changed(old={"build": "b0"}, generation_seconds=4.0)],
        [changed(), changed(2, generation_seconds=4.0), changed(generation_seconds=4.0, prompt_tokens=3000)],
    ),
    "thermal_throttling": (
        [samples(5, GIB, throttled=("thermal",))],
        [samples(1, GIB, throttled=("thermal",)), samples(9, GIB, throttled=("power_cap",))],
    ),
}


def fired(case):
    return [finding.rule for finding in judge({None: case, "a": case})]


@pytest.mark.parametrize("rule", [rule.__name__ for rule in UNIT_RULES | MACHINE_RULES])
def test_a_rule_fires_alone_and_stays_silent_nearby(rule):
    firing, silent = CASES[rule]
    assert [fired(case) for case in firing] == [[rule]] * len(firing)
    assert [fired(case) for case in silent] == [[]] * len(silent)


def test_the_override_names_the_last_layers():
    (finding,) = judge({"a": facts("--n-cpu-moe 3", model=MOE)})
    assert r"-ot 'blk\.(45|46|47)\.ffn_.*_exps=CPU'" in finding.fix


@pytest.mark.parametrize(
    ("rival_gib", "fix"),
    [
        (9, "b needs 9216 MiB, which together is 2048 MiB too much. Lower its context from 32768 to 24576"),
        (20, "which together is 13.0 GiB too much. Free that much"),
        (1, "Lower -c until it fits beside b"),
    ],
)
def test_swap_thrash_names_the_rival_and_what_would_fit(rival_gib, fix):
    own = UnitPlan(
        name="a", source="measured", profile="full", gpus=[0], memory_bytes=16 * GIB, kv_bytes=8 * GIB, context=32768
    )
    rival = UnitPlan(name="b", source="measured", profile="full", gpus=[0], memory_bytes=rival_gib * GIB)
    plan = Plan([own, rival], [], True, [GpuPlan(0, 24 * GIB, 24 * GIB)], GIB)
    events = [*stops(1, 60, "making room for c").events, *stops(6, 60).events]
    (finding,) = judge({"a": replace(stops(6, 60), events=events, unit="a", plan=plan, max_wait=45)})
    assert "swapped out for b," in finding.message
    assert "6 times for b, once for c" in finding.evidence
    assert fix in finding.fix
    assert "max_wait from 45 s" in finding.fix


def model_at(path):
    return model_of(LlamaEngine(UnitSpec("a", command=("llama-server", "-m", str(path)))))


def test_the_header_says_more_than_the_name(tmp_path):
    path = tmp_path / "dense-Q8_0.gguf"
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_token_list(["a", "b", "c"])
    writer.add_token_scores([0.0, 1.0, 2.0])
    writer.add_block_count(48)
    writer.add_expert_count(128)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_IQ3_XXS)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert model_at(path) == Model(path.stat().st_size, 48, 3, has_experts=True, i_quant="IQ3_XXS")


@pytest.mark.parametrize("content", [None, b"", b"GGUF\3", b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**63)])
def test_without_a_sound_header_the_name_serves(tmp_path, content):
    path = tmp_path / "Qwen3-30B-A3B-IQ2_M.gguf"
    if content is not None:
        path.write_bytes(content)
    assert model_at(path) == Model(has_experts=True, i_quant="IQ2_M")
