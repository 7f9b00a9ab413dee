import json
import os
import pty
import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.daemon import BIN, ROOT, Daemon, ctl, llama

OOM_LOG = ROOT / "tests/support/logs/b9222-gpu-oom-kv.log"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    units = {"org/a:Q4": {"command": llama(), "aliases": ["a"]}, "b": llama(), "broken": llama("--no-such-flag")}
    daemon = Daemon(tmp_path_factory.mktemp("ctl")).configure(units).start()
    yield daemon
    daemon.close()
    assert "Traceback" not in daemon.log.read_text()


def answer(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@contextmanager
def running(daemon, *args, stderr=subprocess.PIPE):
    argv, env = [BIN / "supervisorctl", *args], daemon.env | {"TERM": "xterm"}
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_each_action_returns_once_it_is_done(daemon):
    def act(*args):
        return answer(daemon.ctl(*args, "--json"))

    first = act("start", "a")
    assert (first["name"], first["state"]) == ("org/a:Q4", "ready")
    assert act("restart", "org/a:Q4")["pid"] not in (None, first["pid"])
    assert act("sleep", "a")["state"] == "asleep"
    assert act("reset", "a")["profile"]["name"] == "full"
    assert act("stop", "a", "--force")["state"] == "stopped"
    assert act("swap", "a")["state"] == "ready"
    assert daemon.ctl("status", "a").stdout.splitlines()[1].split()[:4] == ["org/a:Q4", "ready", "full", "4096"]
    assert len(act("logs", "a", "-n", 3)["lines"]) == 3
    assert act("events", "--unit", "a", "--type", "state", "-n", 1)["events"][0]["state"] == "ready"
    assert "ready: " in daemon.ctl("events").stdout
    assert [unit["pid"] for unit in act("sleep", "all")["units"]] == [None] * 3


def test_a_failed_unit_is_exit_3_with_the_servers_line(daemon):
    for verb in ("start", "status"):
        result = daemon.ctl(verb, "broken")
        assert result.returncode == 3
        assert "--no-such-flag" in result.stdout + result.stderr
    assert daemon.ctl("swap", "broken", "--hold", "soon").returncode == 2
    assert daemon.ctl("reset", "broken").returncode == 0
    assert daemon.ctl("status").returncode == 0


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ("status c", 4, "org/a:Q4, b"),
        ("swap c", 4, "org/a:Q4, b"),
        ("logs c -f", 4, "org/a:Q4, b"),
        ("events --type crsh", 2, '"crash"'),
        ("logs b -n -1", 2, "--lines"),
        ("status --url unix:{}/none.sock", 4, "no answer"),
        ("explain {}/none.log", 2, "No such file"),
        ("explain {}/daemon.log --exit soon", 2, "not an exit"),
        ("check {}/none.toml", 1, "No such file"),
    ],
)
def test_mistakes(daemon, args, status, message):
    result = daemon.ctl(*args.format(daemon.folder).split())
    assert result.returncode == status
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_following_shows_what_comes_until_interrupted(daemon):
    assert daemon.chat("b").status == 200
    with (
        running(daemon, "logs", "b", "-f", "-n", "1") as logs,
        running(daemon, "events", "-f", "--json", "--type", "perf", "-n", "1") as events,
    ):
        assert logs.stdout.readline()
        assert events.stdout.readline()
        daemon.chat("b", max_tokens=7, ignore_eos=True)
        assert any("/     7 tokens" in line for line in logs.stdout)
        assert any(json.loads(line)["completion_tokens"] == 7 for line in events.stdout)
        logs.send_signal(signal.SIGINT)
        assert (logs.wait(), logs.stderr.read().strip()) == (130, "")


def test_a_terminal_gets_a_live_line(daemon):
    screen, terminal = pty.openpty()
    with daemon.busy("b"):
        os.kill(pid := daemon.unit("b")["pid"], signal.SIGSTOP)
        with running(daemon, "sleep", "b", stderr=terminal):
            os.close(terminal)
            shown = b""
            while b"b: draining" not in shown:
                shown += os.read(screen, 4096)
        os.kill(pid, signal.SIGCONT)
    os.close(screen)
    daemon.until("b", state="asleep")


def test_a_long_error_is_wrapped_on_a_terminal_and_is_one_line_in_a_pipe(daemon):
    (piped,) = daemon.ctl("start", "broken").stderr.splitlines()
    screen, terminal = pty.openpty()
    with running(daemon, "start", "broken", stderr=terminal):
        os.close(terminal)
        shown = b""
        while not shown.endswith(b"reload`\r\n"):
            shown += os.read(screen, 4096)
    os.close(screen)
    lines = shown[shown.index(b"error: broken") :].decode().splitlines()
    assert max(map(len, lines)) <= 120 < len(piped)
    assert " ".join(map(str.strip, lines)) == piped


def test_over_tcp_it_needs_an_admin_key_and_two_daemons_need_a_choice(daemon, serve):
    keys = {"api_keys": ["user"], "admin_keys": ["admin"]}
    other = serve({"x": llama()}, server=keys, env={"XDG_RUNTIME_DIR": daemon.runtime_dir})
    assert other.ctl("status", "--url", other.url, "--key", "user").returncode == 1
    env = other.env | {"LLAMA_SUPERVISOR_URL": other.url, "LLAMA_SUPERVISOR_KEY": "admin"}
    assert answer(ctl("status", "--json", env=env))["units"][0]["name"] == "x"
    assert "several daemons" in daemon.ctl("status").stderr
    other.close()
    assert answer(daemon.ctl("status", "b", "--json"))["units"][0]["name"] == "b"


def test_check(tmp_path):
    config = tmp_path / "a.toml"
    config.write_text('[units.a]\ncommand = "llama-server -m gone.gguf --port 1"')
    notes = " ".join(answer(ctl("check", config, "--json"))["units"][0]["notes"])
    assert f"{tmp_path}/gone.gguf does not exist" in notes
    assert "--port: ignored" in notes

    config.write_text("[units.a]\ncomand = 1")
    result = ctl("check", tmp_path, "--json")
    assert (result.returncode, json.loads(result.stdout)["ok"]) == (1, False)


def test_explain():
    reading = answer(ctl("explain", OOM_LOG, "--json"))
    assert (list(reading), reading["cause"]) == (["cause", "evidence", "remedy", "earlier_crash", "events"], "oom_kv")
    assert "cause: oom_kv" in ctl("explain", input=OOM_LOG.read_text()).stdout
    healthy = OOM_LOG.with_name("b9222-ok.log")
    assert answer(ctl("explain", healthy, "--json", "--exit", "alive"))["cause"] is None
    assert answer(ctl("explain", healthy, "--json", "--exit", "137"))["cause"] == "killed"


def test_what_the_terminal_cannot_show_is_escaped(tmp_path):
    (tmp_path / "a.toml").write_text('units."café".command = "llama-server"', encoding="utf-8")
    assert ctl("check", tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout.endswith("ok: caf\\xe9\n")


def test_status_loads_none_of_the_slow_libraries(serve):
    daemon = serve({"m": llama()})
    shown = ctl("status", "m", "--json", "--url", daemon.url, env=daemon.env | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert json.loads(shown.stdout)["units"][0]["name"] == "m"
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"pydantic", "aiohttp", "rich"})
