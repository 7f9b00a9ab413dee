"""A server that is stuck is replaced, and one that is slow is left alone."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from urllib.request import urlopen

import psutil
import pytest

from tests.support import tools
from tests.support.daemon import ENDLESS, chat_body, is_running, llama, standin, wait_for
from tests.support.faults import NEVER_READY, main_thread_stopped


def impatient(command):
    return {"m": {"command": command, "stall": "1s"}}


def causes(daemon):
    return [crash["cause"] for crash in daemon.events("crash")]


def give_up_on(daemon, path="/v1/chat/completions"):
    with suppress(TimeoutError):
        urlopen(f"{daemon.url}{path}", json.dumps(chat_body("m")).encode(), timeout=0.2).close()


def test_a_request_outlives_its_killed_server(serve, background):
    daemon = serve({"m": llama()})
    with daemon.frozen("m") as pid:
        reply = background(daemon.chat, "m")
        daemon.until("m", in_flight=1)
        os.kill(pid, signal.SIGKILL)
    assert reply.result().json["usage"]["completion_tokens"] == 4
    assert causes(daemon) == ["killed"]


def test_a_request_outlives_its_frozen_server(serve):
    daemon = serve(impatient(llama()))
    with daemon.frozen("m"):
        assert daemon.chat("m").json["usage"]["completion_tokens"] == 4
    assert causes(daemon) == ["stalled"]


def test_a_frozen_server_under_a_script_gets_no_time_for_a_prefill(serve):
    daemon = serve(impatient(f"sh -c 'timeout 1d {llama('--port ${PORT}')}; exit'"))
    _timeout, server = psutil.Process(daemon.act("m", "start").json["pid"]).children(recursive=True)
    server.suspend()
    assert daemon.chat("m").status == 200
    assert causes(daemon) == ["stalled"]


def test_clients_that_give_up_do_not_hide_a_stall(serve, background):
    daemon = serve(impatient(llama()))
    os.kill(daemon.act("m", "start").json["pid"], signal.SIGSTOP)
    patient = background(daemon.chat, "m")
    wait_for(lambda: give_up_on(daemon) or causes(daemon))
    assert patient.result().status == 200


@pytest.mark.parametrize("kind", ["llama", "generic"])
def test_a_frozen_server_is_killed_although_no_client_waits_for_long(serve, kind):
    daemon = serve({"m": {"kind": kind, "command": llama("--port ${PORT}"), "stall": "2s"}})

    def come_back_later():
        give_up_on(daemon)
        time.sleep(0.6)  # longer than the watch's pause, so that it sees the server without work
        return causes(daemon)

    with daemon.frozen("m"):
        assert wait_for(come_back_later) == ["stalled"]
    assert daemon.chat("m").status == 200


def test_counting_tokens_does_not_hide_a_model_that_is_stuck(serve, background):
    daemon = serve({"m": {"command": llama(), "stall": "2s"}})
    pid = daemon.act("m", "start").json["pid"]

    def count_tokens():
        give_up_on(daemon, "/tokenize")
        give_up_on(daemon, "/v1/messages/count_tokens")
        return not is_running(pid)

    with main_thread_stopped(pid):
        assert daemon.post("/tokenize", {"content": "a"}).status == 200
        reply = background(daemon.chat, "m")
        wait_for(count_tokens)
    assert reply.result().status == 200
    assert causes(daemon) == ["stalled"]


@pytest.mark.parametrize("command", [llama, lambda: f"sh -c '{llama('--no-slots --port ${PORT}')}; exit'"])
def test_a_server_that_only_counts_tokens_is_left_alone(serve, command):
    daemon = serve({"m": {"command": command(), "stall": "2s"}})
    pid, end = daemon.act("m", "start").json["pid"], time.monotonic() + 5
    wait_for(lambda: daemon.post("/tokenize", {"content": "a"}).status != 200 or time.monotonic() > end)
    assert (daemon.unit("m")["pid"], causes(daemon)) == (pid, [])


def test_a_quiet_server_that_works_through_get_is_left_alone(serve):
    command = f"sh -c '{sys.executable} -m http.server -b 127.0.0.1 ${{PORT}} >/dev/null 2>&1'"
    daemon = serve({"m": {"kind": "generic", "command": command, "health": "/", "stall": "2s"}})
    pid, end = daemon.act("m", "start").json["pid"], time.monotonic() + 5
    wait_for(lambda: daemon.get("/upstream/m/config.toml").status != 200 or time.monotonic() > end)
    assert (daemon.unit("m")["pid"], causes(daemon)) == (pid, [])


def test_a_silent_server_whose_only_client_gave_up_is_left_alone(serve):
    daemon = serve({"m": {"kind": "generic", "command": standin("llama"), "stall": "2s"}})
    daemon.act("m", "start")
    with daemon.unanswered("POST", "/v1/chat/completions", chat_body("m", "take 600")):
        daemon.until("m", in_flight=1)
    time.sleep(5)
    assert not causes(daemon)


@pytest.mark.parametrize("address", ["", "--port ${PORT}"], ids=["Unix socket", "TCP"])
@pytest.mark.parametrize("newcomer", [True, False], ids=["a new request", "running work alone"])
def test_a_busy_server_that_gets_sigterm_is_replaced_without_waiting_for_stall(serve, background, address, newcomer):
    command = llama(f"-np 2 --context-shift {address}")
    daemon = serve({"m": {"command": f"sh -c 'exec {command}'" if address else command, "stall": "never"}})
    pid = daemon.act("m", "start").json["pid"]
    with daemon.unanswered("POST", "/v1/chat/completions", chat_body("m", **ENDLESS)):
        wait_for(lambda: any("processing task" in line for line in daemon.get("/control/units/m/logs").json["lines"]))
        # The handler takes a lock. On the main thread, which may hold it, that would be a freeze and so a stall.
        os.kill(psutil.Process(pid).threads()[1].id, signal.SIGTERM)
        reply = newcomer and background(daemon.chat, "m")
        assert wait_for(lambda: causes(daemon), timeout=20) == ["killed"]
    assert not is_running(pid)
    assert not reply or reply.result().status == 200


def test_a_script_that_outlives_its_server_is_replaced(serve):
    daemon = serve({"m": {"command": f"sh -c '{llama('--port ${PORT}')}; sleep 600'", "stall": "never"}})
    (server,) = psutil.Process(daemon.act("m", "start").json["pid"]).children()
    server.kill()
    assert daemon.chat("m").status == 200
    assert "stopped listening" in daemon.events("crash")[0]["evidence"][0]


def test_a_load_that_nobody_wants_gives_way(serve):
    daemon = serve({"slow": NEVER_READY, "m": llama()})
    with daemon.unanswered("POST", "/v1/chat/completions", chat_body("slow")):
        daemon.until("slow", state="starting")
    assert daemon.chat("m").status == 200
    assert (daemon.unit("slow")["state"], causes(daemon)) == ("asleep", [])


def test_a_load_that_talks_but_never_gets_ready_fails_and_frees_the_gpu(serve, background):
    flood = "sh -c 'while seq -f %01000g 200; do sleep 0.1; done' ${PORT}"
    daemon = serve({"slow": NEVER_READY | {"command": flood}, "m": llama()}, server={"queue_timeout": "10s"})
    own = background(daemon.chat, "slow")
    daemon.until("slow", state="starting")
    assert daemon.chat("m").status == 200
    assert "while m waited" in own.result().error["message"]
    assert daemon.unit("slow")["state"] == "failed"


def test_a_download_outlasts_start_timeout(serve):
    download = f"for i in $(seq 20); do head -c 5M /dev/zero >part; sleep 0.2; done; exec {llama('--port ${PORT}')}"
    daemon = serve({"m": {"command": ["sh", "-c", download], "start_timeout": "3s"}})
    assert daemon.chat("m").status == 200


def test_a_frozen_start_is_killed(serve, tmp_path):
    script = tmp_path / "freezes.sh"
    script.write_text(f'mkdir {tmp_path}/ran && kill -STOP $$\nexec {llama()} --port "$1"\n')
    daemon = serve(impatient(f"sh {script} ${{PORT}}"))
    assert daemon.chat("m").status == 200
    assert causes(daemon) == ["stalled"]


@pytest.mark.parametrize("fault", ["compute error", "lose device"])
def test_a_server_that_is_healthy_but_broken_is_replaced_at_once(serve, fault):
    daemon = serve({"m": {"command": standin("llama"), "stall": "never"}})
    assert daemon.chat("m", fault).status == 200
    assert len(causes(daemon)) == 1


def test_a_slow_prefill_and_a_slow_answer_are_left_alone(serve, background):
    """Neither can end on any machine while it is watched: the prefill takes several teraflops."""
    stall = 2
    units = {"prefill": llama("-np 1 -c 8192", tools.smol_model()), "answer": llama("-np 1 --context-shift")}
    daemon = serve(units, defaults={"stall": f"{stall}s", "gpus": []})
    daemon.chat("answer", "word " * 300)  # once its speed is known, computing alone excuses next to no silence
    wait_for(lambda: daemon.events("perf"))
    replies = [background(daemon.chat, "prefill", "word " * 8000), background(daemon.chat, "answer", **ENDLESS)]
    for name in units:
        daemon.until(name, in_flight=1)
    time.sleep(2 * stall)
    assert not any(reply.done() for reply in replies)
    assert not causes(daemon)


@pytest.mark.parametrize("script", ["{server}; exit", "setsid --fork {server}; sleep 600"], ids=["child", "detached"])
def test_a_slow_prefill_under_a_script_is_left_alone(serve, background, script):
    """A detached server's CPU time is out of sight, as a container's is."""
    server = llama("-np 1 -c 8192 --port ${PORT}", tools.smol_model())
    daemon = serve({"m": {"command": ["sh", "-c", script.format(server=server)], "stall": "2s"}})
    assert daemon.act("m", "start").status == 200
    reply = background(daemon.chat, "m", "word " * 8000)
    daemon.until("m", in_flight=1)
    time.sleep(4)
    assert not reply.done()
    assert not causes(daemon)


def test_a_silent_download_is_left_alone(serve):
    daemon = serve(impatient(standin("llama", "--download", 3)))
    assert daemon.chat("m").status == 200
    assert not causes(daemon)


def test_the_servers_own_sleep_changes_neither_state_nor_footprint(serve, simgpu):
    daemon = serve(impatient(llama("-ngl 99 --sleep-idle-seconds 1", tools.tiny_model())), simgpu(400))
    assert daemon.chat("m").status == 200
    awake = wait_for(lambda: (unit := daemon.unit("m"))["memory_bytes"] and unit)
    self_sleeping = wait_for(lambda: (unit := daemon.unit("m"))["memory_bytes"] < awake["footprint_bytes"] / 2 and unit)
    assert daemon.chat("m").status == 200
    for unit in (self_sleeping, daemon.unit("m")):
        assert (unit["state"], unit["pid"]) == ("ready", awake["pid"])
        assert unit["footprint_bytes"] == pytest.approx(awake["footprint_bytes"], rel=0.05)
    assert not causes(daemon)
