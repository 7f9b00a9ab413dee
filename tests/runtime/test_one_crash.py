"""The real server runs out of memory once, and then runs as large as the headroom allows."""

import pytest

from tests.support import tools
from tests.support.daemon import llama

HEADROOM = 32
MODELS = {"dense": tools.tiny_model, "hybrid": tools.hybrid_model, "window": tools.sliding_window_model}


def read_prompt(daemon, tokens):
    return daemon.post("/completion", {"model": "m", "prompt": [300] * tokens, "n_predict": 1})


def least_free_after_a_full_batch(daemon, card, cards, tokens=600):
    reply = read_prompt(daemon, tokens)
    assert reply.status == 200, reply.body
    return min(map(card.free_mib, range(cards)))


def leaves_the_headroom(serve, card, cards, command, tokens=600):
    daemon = serve({"m": {"command": command, "fallbacks": []}}, card)
    return read_prompt(daemon, tokens).status == 200 and min(map(card.free_mib, range(cards))) >= HEADROOM


@pytest.mark.parametrize(
    ("model", "flags", "slots", "cards"),
    [
        ("dense", "", 1, [300]),
        ("dense", "-np 4", 4, [300]),
        ("dense", "-fa on -ctk q8_0 -ctv q4_0", 1, [200]),
        ("dense", "-np 1", 1, [260, 200]),
        ("dense", "--fit off", 1, [300]),
        ("hybrid", "", 1, [480]),
        ("hybrid", "-np 1 -ts 1,1", 1, [340, 300]),
        ("window", "-np 2", 2, [450]),
        ("window", "-np 1 -ts 1,1", 1, [300, 260]),
        ("window", "-np 1 --swa-full", 1, [700]),
    ],
)
def test_one_crash_leads_to_within_a_tenth_of_the_largest_context(serve, simgpu, model, flags, slots, cards):
    def command(context):
        return llama(f"-ngl 99 -c {context} {flags}", MODELS[model]())

    card = simgpu(*cards)
    daemon = serve({"m": {"command": command(65536), "min_context": 1024}}, card)
    assert least_free_after_a_full_batch(daemon, card, len(cards)) >= HEADROOM - 4  # the log has whole MiB only
    assert [crash["cause"] for crash in daemon.events("crash")] in (["oom_kv"], ["oom_compute"])
    (profile,) = daemon.events("profile")
    assert (profile["context"] % 256, profile["ubatch"]) == (0, 512)
    daemon.stop()
    assert not leaves_the_headroom(serve, card, len(cards), command(int(profile["context"] * slots / 0.9)))


@pytest.mark.parametrize("attention", ["on", "off"])
def test_a_huge_micro_batch_is_lowered_in_one_step_and_the_context_is_kept(serve, simgpu, attention):
    def command(ubatch):
        return llama(f"-ngl 99 -np 1 -c 8192 -b 8192 -ub {ubatch} -fa {attention}", tools.tiny_model())

    card = simgpu(330)
    daemon = serve({"m": command(8192)}, card)
    assert least_free_after_a_full_batch(daemon, card, 1, tokens=2000) >= HEADROOM - 4
    assert [crash["cause"] for crash in daemon.events("crash")] == ["oom_compute"]
    (profile,) = daemon.events("profile")
    assert profile["context"] == 8192
    daemon.stop()
    assert not leaves_the_headroom(serve, card, 1, command(profile["ubatch"] + 512), tokens=2000)


def test_a_context_and_a_micro_batch_that_are_both_too_large_take_one_crash(serve, simgpu):
    card = simgpu(300)
    daemon = serve({"m": llama("-ngl 99 -np 1 -c 32768 -b 8192 -ub 8192", tools.tiny_model())}, card)
    assert least_free_after_a_full_batch(daemon, card, 1) >= HEADROOM - 4
    assert len(daemon.events("crash")) == 1
    assert daemon.unit("m")["profile"]["ubatch"] == 512


def test_if_even_the_smallest_context_cannot_fit_layers_move_to_the_cpu_at_once(serve, simgpu):
    daemon = serve({"m": llama("-ngl 99 -c 8192", tools.smol_model()) + " -ub 128"}, simgpu(200))
    assert daemon.chat("m").status == 200
    assert len(daemon.events("crash")) == 1
    assert daemon.unit("m")["profile"]["name"].startswith("offload")


def test_slots_that_only_a_script_knows_of_are_read_from_the_log(serve, simgpu, tmp_path):
    script, card = tmp_path / "run.sh", simgpu(300)
    script.write_text(f'exec {llama("-ngl 99 -c 65536 -np 4 -lv 4", tools.tiny_model())} "$@"')
    daemon = serve({"m": {"command": f"sh {script} --port ${{PORT}} ${{PROFILE_ARGS}}", "min_context": 1024}}, card)
    assert HEADROOM - 4 <= least_free_after_a_full_batch(daemon, card, 1) < HEADROOM + 24
    assert len(daemon.events("crash")) == 1
