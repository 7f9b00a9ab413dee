"""A server that is stuck is replaced, and one that is slow is left alone."""

import json
import os
import signal
import time
from contextlib import suppress
from urllib.request import urlopen

import pytest

from tests.support import tools
from tests.support.daemon import ENDLESS, chat_body, llama, standin, wait_for


def impatient(command):
    return {"m": {"command": command, "stall": "1s"}}


def causes(daemon):
    return [crash["cause"] for crash in daemon.events("crash")]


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


def test_clients_that_give_up_do_not_hide_a_stall(serve, background):
    daemon = serve(impatient(llama()))
    os.kill(daemon.act("m", "start").json["pid"], signal.SIGSTOP)
    patient = background(daemon.chat, "m")

    def give_up_once():
        with suppress(TimeoutError):
            urlopen(f"{daemon.url}/v1/chat/completions", json.dumps(chat_body("m")).encode(), timeout=0.2).close()
        return causes(daemon)

    wait_for(give_up_once)
    assert patient.result().status == 200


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
        assert unit["footprint_bytes"] >= awake["footprint_bytes"]
    assert not causes(daemon)
