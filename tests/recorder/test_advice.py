"""The doctor, with the real server."""

import json
import shlex
import subprocess

import pytest

from supervisor.engines.llama.build import read_help
from tests.support import tools
from tests.support.daemon import llama, wait_for


def findings(daemon, query=""):
    return {finding["rule"]: finding for finding in daemon.get(f"/control/advice{query}").json["findings"]}


def test_it_names_the_quiet_offload_until_the_flags_change(serve, simgpu):
    daemon = serve({"a": llama("-c 16384 --fit-target 32", tools.smol_model())}, card=simgpu(400))
    assert findings(daemon) == {}
    assert daemon.unit("a")["state"] == "asleep"

    assert daemon.chat("a").status == 200
    (warning,) = wait_for(lambda: daemon.events("warning", code="cpu_offload"))
    assert "layers did not fit the GPU" in warning["message"]
    daemon.act("a", "sleep")
    wait_for(lambda: "cpu_offload" in findings(daemon, "?unit=a"))
    shown = daemon.ctl("doctor", "a")
    print(shown.stdout)
    assert shown.returncode == 0
    assert f"evidence: {warning['message']}\n  fix: Lower -c" in shown.stdout

    daemon.stop()
    assert "cpu_offload" in findings(daemon.start())

    daemon.configure({"a": llama("-c 1024 -ngl 99", tools.smol_model())}, gpu={"headroom": "32MiB"})
    assert daemon.ctl("reload").returncode == 0
    assert findings(daemon) == {}
    assert daemon.chat("a").status == 200
    wait_for(lambda: daemon.ctl("doctor").stdout == "no findings\n")


def test_it_points_to_the_log_only_of_a_server_that_ran_and_quotes_the_name(serve):
    daemon = serve({"bad flag": llama("--no-such-flag"), "gone": llama(model="/nowhere/gone.gguf")})
    assert [daemon.chat(name).status for name in ("bad flag", "gone")] == [503, 503]
    gone = wait_for(lambda: findings(daemon, "?unit=gone").get("failed"))
    bad_flag = wait_for(lambda: findings(daemon, "?unit=bad%20flag").get("failed"))
    assert "supervisorctl logs" not in gone["fix"]
    assert "`supervisorctl logs 'bad flag'`" in bad_flag["fix"]


def test_it_reads_recorded_requests_and_refuses_bad_questions(serve):
    daemon = serve({"a": llama("-c 256")})
    for _ in range(3):
        assert daemon.post("/completion", {"model": "a", "prompt": [5] * 240, "n_predict": 4}).status == 200
    finding = wait_for(lambda: findings(daemon).get("context_nearly_full"))
    wait_for(lambda: findings(daemon, "?since=1ms") == {})
    assert "244 of 256 tokens" in finding["evidence"]
    for stream in (False, True, True):
        assert daemon.chat("a", "word " * 300, stream=stream).status == 400
    wait_for(lambda: "3 of 6 were refused" in findings(daemon)["context_nearly_full"]["evidence"])
    assert daemon.get("/control/advice?since=soon").status == 400
    assert daemon.get("/control/advice?unit=b").status == 404


def test_it_sees_a_missed_cache_wasted_drafts_and_thrash(serve):
    guessing = "--spec-type ngram-simple --spec-ngram-simple-size-n 1 --spec-ngram-simple-size-m 16"
    daemon = serve({"chat": {"command": llama(), "group": "g"}, "draft": {"command": llama(guessing), "group": "g"}})
    talk = [{"role": "user", "content": "word " * 300}]
    for hour in range(6):
        clock = {"role": "system", "content": f"{hour} o'clock."}
        assert daemon.chat("chat", messages=[clock, *talk]).status == 200
        assert daemon.chat("chat", "Give it a title.").status == 200
        talk += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
    for seed in range(6):
        letters = daemon.chat("draft", grammar="root ::= [a-f]{999}", max_tokens=60, temperature=1, seed=seed)
        assert letters.status == daemon.chat("chat").status == 200
    wait_for(lambda: findings(daemon, "?unit=draft").keys() == {"drafts_rarely_accepted", "swap_thrash"})
    assert findings(daemon, "?unit=chat").keys() == {"prompt_cache_missed", "early_message_changed", "swap_thrash"}


def test_it_sees_a_full_cache_and_then_that_the_new_command_is_slower(serve):
    def ask(prompt, tokens):
        return daemon.post("/completion", {"model": "a", "prompt": prompt, "n_predict": tokens, "ignore_eos": True})

    daemon = serve({"a": llama("-c 512 -np 2 -kvu")})
    assert [ask("Hello", 16).status for _ in range(5)] == [200] * 5
    assert ask([[5] * 200, [6] * 200], 200).status == 500
    wait_for(lambda: findings(daemon).keys() == {"kv_cache_full"})

    # Far larger weights, so that no noise can hide it.
    assert daemon.configure({"a": llama("-c 512", tools.smol_model())}).post("/control/reload").status == 200
    assert [ask("Hello", 16).status for _ in range(5)] == [200] * 5
    wait_for(lambda: findings(daemon).keys() == {"speed_drop"})


@pytest.fixture(scope="module")
def build():
    return read_help(subprocess.check_output([tools.llama_server(), "--help"], text=True, stderr=subprocess.DEVNULL))


@pytest.mark.parametrize(
    ("flags", "rejected"),
    [
        ("-n -1 --seed -1 --temp -.5 -r -stop -a --name --no-warmup --ctx_size 512 -fa on -nkvo", []),
        ("--swa-full --nope -value --top-k 4", ["--nope"]),
        ("--draft-max 8", ["--draft-max"]),
        ("--ctx-size=512", ["--ctx-size="]),
        ("--jinja -zz", ["-zz"]),
    ],
)
def test_it_rejects_what_the_server_rejects(build, flags, rejected):
    args = shlex.split(flags)
    server = subprocess.run([tools.llama_server(), *args, "--version"], capture_output=True, check=False)
    assert (list(build.rejected(args)), server.returncode) == (rejected, 1 if rejected else 0)


def test_a_config_is_examined_with_no_daemon_and_keeps_its_secrets(new_daemon):
    daemon = new_daemon().configure(
        {
            "bad": {"command": llama("--api-key=hush --draft-max 8 --max-tokens 5"), "env": {"LLAMA_SET_ROPE": "hush"}},
            "good": llama("--api-key -hush"),
            "boxed": "docker run -t 4096 --rm -p ${PORT}:8080 image",
        }
    )
    shown = daemon.ctl("doctor", "--config", daemon.config, "--json")
    assert shown.returncode == 0
    assert "hush" not in shown.stdout
    assert [(each["unit"], each["evidence"]) for each in json.loads(shown.stdout)["findings"]] == [
        ("bad", "--api-key=, --draft-max"),
        ("bad", "--max-tokens, LLAMA_SET_ROPE"),
    ]
    assert daemon.ctl("doctor", "other", "--config", daemon.config).returncode == 4
