import json
import shlex
import signal
import subprocess

import psutil
import pytest

from supervisor.cli.trial_text import bench_text, tune_text
from tests.support import tools
from tests.support.daemon import BIN, is_running, llama, wait_for

SMALL_CARD_MIB = 80
TOO_GREEDY = "-c 4096 -ngl 99"


def run(setup, *args):
    return setup.ctl(*args, "--config", setup.config)


def result_of(setup, *args):
    done = run(setup, *args, "--quick", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_plainly_slower_flag_is_slower(new_daemon, tmp_path):
    """Far larger weights, and an answer long enough that one pause of the machine cannot hide it."""
    setup = new_daemon().configure({"u": llama("-c 512 --no-warmup")})
    (own := tmp_path / "own.jsonl").write_text('{"prompt": "Hello", "max_tokens": 12}')
    result = result_of(setup, "bench", "u", "--rounds", "4", "--workload", own, "--vs", f"-m {tools.smol_model()}")
    assert result["verdict"] == "slower"


def test_each_kind_of_prompt_and_the_memory_are_measured(new_daemon, simgpu):
    setup = new_daemon(simgpu(2000).env).configure({"u": llama("-c 1024 -ngl 99")})
    result = result_of(setup, "bench", "u", "--rounds", "2", "--vs", "-ub 32")
    assert [kind["kind"] for kind in result["a"]["kinds"]] == list(result["ratio_by_kind"])
    assert list(result["ratio_by_kind"]) == ["chat", "reasoning", "document", "multi_turn", "near_limit"]
    assert 0 < result["a"]["idle_vram_bytes"] <= result["a"]["steady_vram_bytes"] <= result["a"]["peak_vram_bytes"]
    assert result["memory_cost_bytes"] < 0
    assert bench_text(result).endswith(" MiB less VRAM")


def test_speculation_reports_its_acceptance_on_a_workload_of_ones_own(new_daemon, tmp_path):
    setup = new_daemon().configure({"u": llama("-c 512", tools.smol_model())})
    begun = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3, " * 4 + "1,"}]
    line = {"messages": begun, "kind": "écho", "max_tokens": 12}
    (own := tmp_path / "own.jsonl").write_bytes(f"\ufeff{json.dumps(line)}\r\n\r\n".encode())
    flags = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4"
    result = result_of(setup, "bench", "u", "--rounds", "2", "--workload", own, "--vs", flags)
    (plain,), (drafting,) = result["a"]["kinds"], result["b"]["kinds"]
    assert (plain["kind"], plain["answers"], plain["draft_acceptance"]) == ("écho", 2, None)
    assert 0 < drafting["draft_acceptance"] <= 1


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["bench", "u", "--vs", "--bogus"], 1, "invalid argument: --bogus"),
        (["bench", "u", "--vs", "'-ub"], 2, "never closed"),
        (["bench", "u", "--workload", "missing.jsonl"], 2, "missing.jsonl"),
        (["bench", "other"], 4, "the units are: u"),
        (["tune", "u", "--context", "300000"], 1, "not the 300000 asked for"),
    ],
)
def test_bad_input_is_a_clear_error(new_daemon, args, status, message):
    done = run(new_daemon().configure({"u": llama("-c 512")}), *args, "--quick")
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_tune_finds_flags_that_serve_the_prompt_that_killed_the_unit(new_daemon, simgpu, serve):
    card = simgpu(SMALL_CARD_MIB)
    command = llama(TOO_GREEDY)
    setup = new_daemon(card.env).configure({"u": command})
    before = setup.config.read_bytes()
    result = result_of(setup, "tune", "u")
    assert result["tried"][0]["result"].startswith("oom_")
    assert result["context"] == 4096
    assert not any({"-c", "-ctk"} & set(each["args"]) for each in result["tried"])
    assert setup.config.read_bytes() == before
    assert f"free: {shlex.join(result['args'])}\n\n[units.u]" in tune_text(result)

    daemon = serve(
        {"u": {"command": f"{command} {shlex.join(result['args'])}", "fallbacks": []}}, card, gpu={"headroom": "4MiB"}
    )
    reply = daemon.chat("u", "word " * 1500)
    assert reply.json["usage"]["prompt_tokens"] > 1024
    assert not daemon.events("crash")


def test_the_printed_unit_has_the_context_asked_for_and_no_secret(new_daemon):
    unit = {"command": llama("-c 4096 --api-key $DOOR"), "env": {"HF_TOKEN": "${env.HUB}"}, "idle": "90s"}
    setup = new_daemon({"DOOR": "sesame", "HUB": "hf_'quoted\""}).configure({"u": unit})
    result = result_of(setup, "tune", "u", "--context", "512", "--cache-types", "q8_0")
    assert result["args"][:2] == ["-c", "512"]
    assert ["-c", "512", "-b", "2048", "-ub", "512"] not in [each["args"] for each in result["tried"]], "it is the same"
    assert any("q8_0" in each["args"] and each["result"] == "ok" for each in result["tried"])
    assert "sesame" not in str(result)
    assert "quoted" not in str(result)
    setup.config.write_text(result["toml"])
    checked = setup.ctl("check", setup.config)
    assert checked.returncode == 0, checked.stdout + checked.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_lease_is_held_and_a_signal_leaves_nothing_behind(serve, simgpu, tmp_path, number):
    daemon = serve({"u": llama("-c 1024 -ngl 0")}, simgpu(2000))
    (scratch := tmp_path / "scratch").mkdir()
    argv = [BIN / "supervisorctl", "bench", "u", "--config", daemon.config, "--rounds", "100", "--vs", "-ngl 99"]
    with subprocess.Popen(argv, env=daemon.env | {"TMPDIR": str(scratch)}, stderr=subprocess.PIPE, text=True) as bench:
        try:
            next(line for line in bench.stderr if line.startswith("round 1"))
            children = wait_for(lambda: psutil.Process(bench.pid).children(recursive=True))
            assert len(daemon.status()["leases"]) == 1
        finally:
            bench.send_signal(number)
        said = bench.stderr.read()
    assert bench.returncode == 128 + number
    assert [line for line in said.splitlines() if not line.startswith("round")] == ["error: interrupted"]
    assert not any(is_running(child.pid) for child in children)
    assert not daemon.status()["leases"]
    assert not list(scratch.iterdir())
