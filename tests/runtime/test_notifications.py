"""[[notify]] with the real daemon. tests/core/test_notify_policy.py has what takes hours."""

import json
import os
import signal
import time

import pytest

from tests.support import tools
from tests.support.daemon import is_running, llama, wait_for

BROKEN = llama(model="/no/such.gguf")


class Inbox:
    def __init__(self, file):
        self.file = file
        file.touch()

    def rule(self, *on):
        script = 'printf "%s\\t%s\\t%s\\n" "$(cat)" "$SUPERVISOR_EVENT" "$NOTIFY_SOCKET" >> "$0"'
        return {"command": ["sh", "-c", script, str(self.file)]} | ({"on": on} if on else {})

    def read(self, at_least=0):
        wait_for(lambda: self.file.read_text().count("\n") >= at_least)
        rows = [line.split("\t") for line in self.file.read_text().splitlines()]
        assert all(json.loads(event)["sentence"] == sentence and not private for sentence, event, private in rows)
        return [json.loads(event) for _, event, _ in rows]

    def words(self, at_least=0):
        return [event["on"] for event in self.read(at_least)]


@pytest.fixture
def inbox(tmp_path):
    return Inbox(tmp_path / "inbox")


def test_a_failure_is_told_once_and_its_recovery_even_after_a_restart(serve, inbox, tmp_path):
    daemon = serve({"chat": BROKEN}, env={"NOTIFY_SOCKET": str(tmp_path / "systemd")}, notify=[inbox.rule()])
    for _ in range(3):
        assert daemon.act("chat", "start").status == 503
    [event] = inbox.read(1)
    assert (event["on"], event["unit"], event["state"]) == ("failed", "chat", "failed")
    assert event["sentence"].startswith("chat has failed and cannot serve because it has an error in its command")
    assert "/no/such.gguf" in event["sentence"]

    assert daemon.stop() == 0
    daemon.configure({"chat": llama()}, notify=[inbox.rule()]).start()
    assert daemon.chat("chat").status == 200
    assert inbox.words(2) == ["failed", "recovered"]


def test_a_reloaded_rule_hears_a_crash_loop_once(serve, inbox):
    daemon = serve({"chat": llama()})
    daemon.configure({"chat": llama()}, notify=[inbox.rule("crash")])
    for crashes in range(1, 4):
        assert daemon.post("/control/reload").status == 200
        os.kill(daemon.act("chat", "start").json["pid"], signal.SIGKILL)
        wait_for(lambda crashes=crashes: len(daemon.events("crash")) == crashes)
    assert daemon.stop() == 0
    assert [(event["type"], event["cause"]) for event in inbox.read()] == [("crash", "killed")]


def test_a_reduction_is_told_once_and_so_is_the_return_to_full_size(serve, simgpu, inbox, tmp_path):
    card, good_news = simgpu(280), Inbox(tmp_path / "good")
    command = llama("-c 24576 -ub 128 -ngl 99", tools.tiny_model())
    daemon = serve({"big": command}, card, notify=[inbox.rule(), good_news.rule("recovered")])
    with card.hold(120):
        for _ in range(2):
            assert daemon.chat("big").headers["X-Supervisor-Profile"] != "full"
            daemon.act("big", "sleep")
    assert daemon.chat("big").headers["X-Supervisor-Profile"] == "full"
    assert inbox.words(2) == ["reduced", "recovered"]
    assert "it ran out of GPU memory: context lowered from 24,576 to" in inbox.read()[0]["sentence"]
    assert good_news.words(1) == ["recovered"]


def test_a_servers_text_stays_text(serve, inbox, tmp_path):
    script = tmp_path / "server.sh"
    script.write_text(r"printf 'error: $(touch ran) \033[31m\000\377\t%05000d\n' 1; exit 1")
    daemon = serve({"odd": {"kind": "generic", "command": f"sh {script} ${{PORT}}"}}, notify=[inbox.rule("crash")])
    daemon.act("odd", "start")
    [event] = inbox.read(1)
    assert "$(touch ran)" in event["sentence"]
    assert all(text.isprintable() and len(text) <= 800 for text in (event["sentence"], *event["evidence"]))
    assert not (daemon.folder / "ran").exists()


def test_a_slow_or_failing_command_delays_nothing_and_shows_no_token(serve, inbox, tmp_path):
    pid_file = tmp_path / "pid"
    slow = {"command": ["sh", "-c", 'echo $$ > "$0"; exec sleep 600', str(pid_file)]}
    failing = {"on": ["failed", "notify_failed"], "command": ["sh", "-c", "echo $0; exit 7", "hunter2"]}
    missing = {"command": ["no-such --token hunter2"]}
    daemon = serve({"chat": BROKEN}, notify=[slow, failing, missing, inbox.rule("failed", "notify_failed")])
    assert daemon.act("chat", "start").status == 503
    assert inbox.words(2) == ["failed", "notify_failed"]
    wait_for(lambda: len(daemon.events("warning", code="notify_failed")) == 3)
    pid = int(wait_for(lambda: pid_file.exists() and pid_file.read_text()))

    began = time.monotonic()
    assert daemon.stop() == 0
    assert time.monotonic() - began < 15
    assert not is_running(pid)
    log = daemon.log.read_text()
    assert (log.count("sh could not send a notification (exit 7)"), log.count("no-such could not")) == (2, 1)
    assert "hunter2" not in log + inbox.file.read_text()
