"""Out of memory when the server's own words for it are late, lost, or followed by a wrong answer."""

import os
import signal
import subprocess

import pytest

from supervisor.engines.command import NO_DEBUGGER
from tests.runtime.test_recovery import LONG_PROMPT, answered, causes, tiny
from tests.support import tools
from tests.support.daemon import llama, standin, wait_for

ONE_CORE = f"taskset -c {min(os.sched_getaffinity(0))} chrt --batch 0"
"""The thread that writes the log then gets no turn before a crash."""


@pytest.fixture
def hanging_gdb(tmp_path):
    (gdb := tmp_path / "gdb").write_text('#!/bin/sh\n[ "$1" = --version ] && exec echo real\nexec sleep 600\n')
    gdb.chmod(0o755)
    return f"{tmp_path}:{os.environ['PATH']}"


@pytest.mark.parametrize("path", ["ours", "replaced"])
def test_the_reason_arrives_and_no_debugger_is_waited_for(serve, simgpu, hanging_gdb, path):
    wrapper = f"{ONE_CORE} env PATH={hanging_gdb}" if path == "replaced" else ONE_CORE
    unit = {"command": f"{wrapper} {tiny('-c 4096 -ngl 99')}", "stall": "never"}
    daemon = serve({"m": unit}, simgpu(115), {"PATH": hanging_gdb, "GGML_NO_BACKTRACE": "1"})
    answered(daemon.chat("m", LONG_PROMPT))
    (crash,) = daemon.events("crash")
    assert (crash["cause"], crash["exit"]) == ("oom_runtime", "SIGABRT")
    assert "CUDA error: out of memory" in crash["evidence"]


def test_a_tool_that_wants_the_real_gdb_gets_it(hanging_gdb):
    env = {"PATH": f"{NO_DEBUGGER}:{hanging_gdb}"}
    assert subprocess.check_output(["/bin/sh", "-c", "gdb --version"], env=env) == b"real\n"


@pytest.mark.parametrize("figures", [{}, {"SIMGPU_HIDE_PROCESS_MEMORY": "1"}])
def test_a_silent_abort_on_a_card_that_has_just_filled_up_is_out_of_memory(serve, simgpu, figures):
    card = simgpu(2000)
    daemon = serve({"m": tiny("-c 4096 -ngl 99")}, card, {"SIMGPU_SILENT_ABORT": "1"} | figures)
    answered(daemon.chat("m"))
    with card.hold(card.free_mib() - 30):
        answered(daemon.chat("m", LONG_PROMPT))
    assert causes(daemon) == ["oom_runtime"]
    assert "but GPU 0 had only" in daemon.events("crash")[0]["evidence"][-1]
    assert daemon.unit("m")["profile"]["name"] == "ub256"


def test_a_silent_death_on_a_roomy_card_is_not(serve, simgpu, background):
    daemon = serve({"m": tiny("-c 4096 -ngl 99")}, simgpu(400))
    with daemon.frozen("m") as pid:
        reply = background(daemon.chat, "m")
        daemon.until("m", in_flight=1)
        os.kill(pid, signal.SIGSEGV)
    assert answered(reply.result()).headers["X-Supervisor-Profile"] == "full"
    assert causes(daemon) == ["unknown"]


@pytest.mark.parametrize(("fit", "before_1_0", "on_1_0"), [("on", "c18176", "c18176"), ("off", "c18944", "c19200")])
def test_a_load_that_loses_its_log_is_judged_at_the_first_crash(serve, simgpu, fit, before_1_0, on_1_0):
    daemon = serve({"m": f"{ONE_CORE} {tiny(f'-c 32768 -ub 32 -ngl 99 --fit {fit}')}"}, simgpu(200))
    expected = on_1_0 if tools.is_llama_1_0() else before_1_0
    assert answered(daemon.chat("m")).headers["X-Supervisor-Profile"] == expected
    assert causes(daemon) == ["oom_kv"]


@pytest.mark.parametrize("silent", ["0", "1"])
def test_with_no_room_for_a_context_it_runs_on_the_cpu_until_there_is(serve, simgpu, silent):
    card = simgpu(400)
    daemon = serve({"m": llama("-ngl 99")}, card, {"SIMGPU_SILENT_ABORT": silent})
    with card.hold(390):
        assert answered(daemon.chat("m")).headers["X-Supervisor-Profile"] == "cpu"
        assert causes(daemon) == ["oom_weights"]
        assert {warning["code"] for warning in daemon.events("warning")} == {"reduced", "cpu_offload"}
    wait_for(lambda: (unit := daemon.unit("m"))["memory_bytes"] and unit["profile"]["name"] == "full")


def test_without_offload_the_holder_is_named(serve, simgpu):
    card = simgpu(400)
    daemon = serve({"m": {"command": llama("-ngl 99"), "offload": False}}, card)
    with card.hold(390) as holder:
        error = daemon.chat("m").error
    assert (error["code"], causes(daemon)) == ("oom_weights", ["oom_weights"])
    assert f"(pid {holder.pid}) holds 390 MiB" in error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_thrown_allocation_failure_gives_the_right_answer_and_saves_no_wrong_one(serve, simgpu, stream):
    units = {"m": tiny("-c 4096 -ngl 99"), "sound": tiny("-c 4096 -ub 256 -ngl 0")}
    daemon = serve(units, simgpu(115), {"SIMGPU_POOL_THROWS": "1"})

    def words(unit):
        reply = daemon.chat(unit, "word " * 400, max_tokens=12, stream=stream)
        if stream:
            return "".join(event["choices"][0]["delta"].get("content") or "" for event in reply.events)
        return answered(reply).json["choices"][0]["message"]["content"]

    first = words("m")
    assert (causes(daemon), daemon.events("cache")) == (["oom_runtime"], [])
    daemon.act("m", "sleep")
    assert first == words("m") == words("sound") != ""


@pytest.mark.parametrize(("fault", "cause"), [("corrupt slot", "oom_runtime"), ("no ram to parse", "oom_host")])
def test_a_reply_alone_is_reason_enough_to_replace_the_server(serve, fault, cause):
    daemon = serve({"m": standin("llama")})
    assert daemon.chat("m", fault).json["choices"][0]["message"]["content"] == "ok"
    assert causes(daemon) == [cause]


def test_a_vulkan_timeout_is_cured_by_a_smaller_batch(serve, simgpu):
    daemon = serve({"m": llama("-ngl 99")}, simgpu(400), {"SIMGPU_TIMEOUT_TOKENS": "300"})
    assert answered(daemon.chat("m", LONG_PROMPT)).headers["X-Supervisor-Profile"] == "ub256"
    assert causes(daemon) == ["crash_other"]
