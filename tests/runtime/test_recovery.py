"""Out-of-memory and other crashes of the real server, on the simulated GPU."""

import os
import re
import signal

import pytest

from tests.support import tools
from tests.support.daemon import ROOT, chat_body, llama, standin, wait_for

LONG_PROMPT = "word " * 600
KEEP_MALLOC_ERROR = {"SIMGPU_KEEP_MALLOC_ERROR": "1"}
WITHOUT_LOG = """sh -c 'exec "$@" >/dev/null 2>&1' sh """


def tiny(flags):
    return llama(flags, tools.tiny_model())


def causes(daemon):
    return [crash["cause"] for crash in daemon.events("crash")]


def answered(reply):
    assert reply.status == 200, reply.body
    assert reply.json["usage"]["completion_tokens"] > 0
    return reply


def test_kv_oom_lowers_the_context_and_the_first_request_is_answered(serve, simgpu):
    daemon = serve({"m": llama("-c 16384 -ngl 99", tools.smol_model())}, simgpu(400))
    reply = answered(daemon.chat("m", "What is the capital of France?", max_tokens=12))
    assert "Paris" in reply.json["choices"][0]["message"]["content"]
    assert causes(daemon) == ["oom_kv"]
    assert re.search("cudaMalloc failed|its dry run found", " ".join(daemon.events("crash")[0]["evidence"]))
    profile = daemon.unit("m")["profile"]
    assert profile["reduced"]
    assert reply.headers["X-Supervisor-Profile"] == profile["name"] != "full"
    assert daemon.events("warning", code="reduced")
    assert daemon.events("profile")[-1]["name"] == profile["name"]


def test_compute_oom_keeps_the_full_context(serve, simgpu):
    daemon = serve({"m": tiny("-c 8192 -b 2048 -ub 2048 -fa off -ngl 99")}, simgpu(160))
    answered(daemon.chat("m"))
    assert causes(daemon) == ["oom_compute"]
    profile = daemon.unit("m")["profile"]
    assert profile["context"] == 8192
    assert profile["ubatch"] < 2048


@pytest.mark.parametrize("stream", [False, True])
def test_oom_in_the_middle_of_a_prefill_is_not_seen_by_the_client(serve, simgpu, stream):
    daemon = serve({"m": tiny("-c 4096 -ngl 99")}, simgpu(115))
    reply = daemon.chat("m", LONG_PROMPT, stream=stream)
    if stream:
        assert len({event["id"] for event in reply.events}) == 1
        assert reply.events[-1]["choices"][0]["finish_reason"] == "length"
    else:
        answered(reply)
    assert causes(daemon) == ["oom_runtime"]
    assert daemon.unit("m")["profile"]["ubatch"] == 256
    assert daemon.events("request")[0]["replays"] >= 1


def test_oom_under_fit_raises_the_target(serve, simgpu):
    daemon = serve({"m": tiny("-b 512 -ub 512 -np 1 --fit-target 8")}, simgpu(200))
    answered(daemon.chat("m", LONG_PROMPT))
    assert causes(daemon) == ["oom_runtime"]
    assert daemon.unit("m")["profile"]["name"] == "fit64"


@pytest.mark.parametrize("placement", ["-ngl 99", r"-ngl 99 -ot 'blk\.(28|29)\.ffn_.*=CPU'"])
def test_weights_that_cannot_fit_end_on_the_cpu_with_a_warning(serve, simgpu, placement):
    daemon = serve({"m": llama(f"-c 512 {placement}", tools.smol_model())}, simgpu(100))
    answered(daemon.chat("m"))
    assert causes(daemon) == ["oom_weights"]
    assert {warning["code"] for warning in daemon.events("warning")} == {"reduced", "cpu_offload"}
    evidence = wait_for(
        lambda: [
            each["evidence"] for each in daemon.get("/control/advice").json["findings"] if each["rule"] == "cpu_offload"
        ]
    )
    assert re.search(r"the model is \d+ MiB too big", evidence[0])
    assert daemon.unit("m")["profile"]["context"] == 512
    assert not re.search("-ngl|-ot ", daemon.server_args("m"))


def test_weights_that_cannot_fit_are_a_503_without_offload(serve, simgpu):
    unit = {"command": llama("-c 512 -ngl 99", tools.smol_model()), "offload": False}
    daemon = serve({"m": unit}, simgpu(100), KEEP_MALLOC_ERROR)
    reply = daemon.chat("m")
    assert (reply.status, reply.error["code"]) == (503, "oom_weights")
    assert "it ran out of GPU memory" in reply.error["message"]
    assert "cudaMalloc failed" in " ".join(daemon.unit("m")["notices"][0]["evidence"])
    assert "MiB is missing" in reply.error["message"]
    assert int(reply.headers["Retry-After"]) >= 1
    assert daemon.unit("m")["state"] == "failed"


@pytest.mark.parametrize("wrapper", ["", WITHOUT_LOG], ids=["logged", "log lost"])
def test_a_card_with_nothing_free_is_out_of_memory_and_no_config_error(serve, simgpu, wrapper):
    """This load ends within milliseconds, so on a busy machine it can lose its whole log."""
    card = simgpu(400)
    daemon = serve({"m": {"command": wrapper + llama("-ngl 99 --port ${PORT}"), "offload": False}}, card)
    with card.hold(384):  # leaves room for the driver's context alone
        reply = daemon.chat("m")
    assert (reply.error["code"], causes(daemon)) == ("oom_weights", ["oom_weights"])


def test_the_working_profile_is_remembered_until_the_command_changes_or_a_reset(serve, simgpu):
    daemon = serve({"m": tiny("-c 32768 -ngl 99")}, simgpu(250))
    reduced = answered(daemon.chat("m")).headers["X-Supervisor-Profile"]
    daemon.stop()
    assert answered(daemon.start().chat("m")).headers["X-Supervisor-Profile"] == reduced
    assert not daemon.events("crash")

    assert daemon.act("m", "reset").json["profile"]["name"] == reduced
    assert causes(daemon)[0] == "oom_kv"
    assert all(cause.startswith("oom_") for cause in causes(daemon))

    daemon.stop()
    daemon.configure({"m": tiny("-c 4096 -ngl 99")}).start()
    assert answered(daemon.chat("m")).headers["X-Supervisor-Profile"] == "full"


def test_a_prompt_too_long_for_the_reduced_context_is_told_from_what(serve, simgpu):
    daemon = serve({"m": {"command": tiny("-c 16384 -ub 128 -ngl 99"), "min_context": 1024}}, simgpu(80))
    answered(daemon.chat("m"))
    reply = daemon.chat("m", "word " * 10000)
    assert reply.status == 400
    assert "reduced from 16384 to 1280 " in reply.error["message"]


def test_listed_fallbacks_replace_the_automatic_steps(serve, simgpu):
    steps = [{"name": "half", "args": "-c 16384"}, {"name": "small", "args": ["-c", "2048"]}]
    daemon = serve({"m": {"command": tiny("-c 32768 -ngl 99"), "fallbacks": steps}}, simgpu(100))
    assert answered(daemon.chat("m")).headers["X-Supervisor-Profile"] == "small"
    assert daemon.unit("m")["profile"]["context"] == 2048


def test_a_draft_model_that_does_not_fit_goes_to_the_cpu(serve, simgpu):
    draft = f"--spec-type draft-simple -md {tools.smol_model()} -ngld 99"
    daemon = serve({"m": llama(f"-c 512 -ub 32 -ngl 99 {draft}", tools.smol_model())}, simgpu(250), KEEP_MALLOC_ERROR)
    assert answered(daemon.chat("m")).headers["X-Supervisor-Profile"] == "draft-cpu"
    assert causes(daemon) == ["oom_weights"]


def test_a_build_for_another_processor_fails_at_once_and_says_so(serve):
    error = serve({"m": "sh -c 'sh -c \"kill -ILL \\$\\$\"; exit $?' ${PORT}"}).chat("m").error
    assert (error["code"], "does not match the hardware" in error["message"]) == ("config_error", True)


def test_a_script_takes_its_profile_through_profile_args(serve, simgpu, tmp_path):
    script = tmp_path / "serve.sh"
    script.write_text(
        f'#!/bin/sh\nport=$1; shift\n{tiny("-c 8192 -ub 2048 -fa off -ngl 99 -lv 4")} --port "$port" "$@"\nexit $?\n'
    )
    script.chmod(0o755)
    daemon = serve({"m": f"{script} ${{PORT}} ${{PROFILE_ARGS}}"}, simgpu(160))
    answered(daemon.chat("m"))
    assert daemon.events("crash", cause="oom_compute")[0]["exit"] == ("1" if tools.is_llama_1_0() else "SIGSEGV")
    assert daemon.unit("m")["profile"]["reduced"]


@pytest.mark.parametrize(
    ("command", "line"),
    [
        (lambda: llama("--max-tokens 5"), "invalid argument: --max-tokens"),
        (lambda: llama(model="/nowhere/model.gguf"), "/nowhere/model.gguf"),
        (lambda: "/nowhere/llama-server -m x", "/nowhere/llama-server was not found"),
    ],
)
def test_a_config_error_fails_at_once_with_the_servers_line(serve, command, line):
    daemon = serve({"m": command()})
    reply = daemon.chat("m")
    assert (reply.status, reply.error["code"]) == (503, "config_error")
    assert line in reply.error["message"]
    assert causes(daemon) == ["config_error"]


def test_a_failed_unit_is_tried_again_on_demand(serve, tmp_path):
    model = tmp_path / "late.gguf"
    daemon = serve({"m": llama(model=model)})
    assert daemon.chat("m").status == 503
    model.symlink_to(tools.fast_model())
    wait_for(lambda: daemon.chat("m").status == 200)


def test_lines_that_only_look_fatal_restart_nothing(serve):
    daemon = serve({"m": llama("-c 256 -np 2 -kvu -ngl 99")})
    body = {"model": "m", "prompt": ["word " * 100, "other " * 50], "n_predict": 200, "ignore_eos": True}
    assert [daemon.post("/completion", body).status for _ in range(3)] == [500] * 3
    wait_for(lambda: daemon.events("warning", code="kv_cache_full"))
    answered(daemon.chat("m"))
    assert daemon.events("warning", code="cpu_fallback") or tools.is_llama_1_0()
    assert daemon.unit("m")["restarts"] == 0


def test_a_request_that_always_crashes_the_server_fails_alone(serve, background):
    daemon = serve({"m": standin("llama")})
    with daemon.frozen("m"):
        others = [background(daemon.chat, "m", "take 0.3 s") for _ in range(3)]
        daemon.until("m", in_flight=3)
        poisoned = background(daemon.chat, "m", "abort")
        daemon.until("m", in_flight=4)
    poison = poisoned.result()
    assert (poison.status, poison.error["code"]) == (503, "crash_other")
    assert "GGML_ASSERT" in poison.error["message"]
    assert [other.result().status for other in others] == [200] * 3
    assert len(daemon.events("crash")) == 2


def test_an_idle_server_that_is_killed_comes_back_unchanged(serve):
    daemon = serve({"m": llama()})
    first = daemon.act("m", "start").json["pid"]
    os.kill(first, signal.SIGKILL)
    unit = daemon.until("m", state="ready", restarts=1)
    assert unit["pid"] != first
    assert not unit["profile"]["reduced"]
    assert causes(daemon) == ["killed"]


def serve_example(new_daemon, name, card, model, env=None):
    """The file as it is shipped, with our model where it expects its own."""
    daemon = new_daemon(card.env | {"LLAMA_ARG_THREADS": "1"} | (env or {}))
    example = ROOT / "units" / name
    weights = daemon.folder / re.search(r"~/(\S+)", example.read_text())[1]
    weights.parent.mkdir()
    weights.symlink_to(model)
    daemon.env |= {"HOME": str(daemon.folder), "PATH": f"{tools.llama_server().parent}:{os.environ['PATH']}"}
    return daemon.start("--config", example, "--listen", "127.0.0.1:0")


def test_the_hand_placed_example_starts_and_recovers(new_daemon, simgpu):
    card = simgpu(360 if tools.is_llama_1_0() else 500)  # 1.0's compute buffer holds no logits
    daemon = serve_example(new_daemon, "1-moe-on-6gb.toml", card, tools.smol_model())
    answered(daemon.chat("moe"))
    assert set(causes(daemon)) == {"oom_compute"}
    assert r"38|39)\.ffn_(up|down|gate)_exps\.weight=CPU" in daemon.server_args("moe")


def test_the_fitted_example_starts_and_recovers(new_daemon, simgpu):
    card = simgpu(1400)
    daemon = serve_example(new_daemon, "2-fit-on-24gb.toml", card, tools.smol_model())
    assert answered(daemon.chat("gpt-4o")).headers["X-Supervisor-Profile"] == "full"
    assert '{"enable_thinking": false, "preserve_thinking": true}' in daemon.server_args("coder")
    with card.hold(card.free_mib() - 2):
        answered(daemon.post("/v1/chat/completions", chat_body("coder", "word " * 100)))
        assert daemon.unit("coder")["profile"]["reduced"]
    assert causes(daemon)[0] == "oom_runtime"
    assert all(cause.startswith("oom_") for cause in causes(daemon))


def test_the_embedding_example_is_preloaded_off_the_card(new_daemon, simgpu):
    card = simgpu(100)
    daemon = serve_example(new_daemon, "3-embeddings-on-cpu.toml", card, tools.fast_model())
    daemon.until("embed", state="ready")
    assert daemon.post("/v1/embeddings", {"model": "embed", "input": "hello"}).json["data"][0]["embedding"]
    assert card.free_mib() == 100
