"""A server that is stuck is replaced, and one that is slow is left alone."""

import json
import os
import signal
from contextlib import suppress
from urllib.request import urlopen

import pytest

from tests.support import tools
from tests.support.daemon import chat_body, llama, standin, wait_for


def impatient(command):
    return {"m": {"command": command, "stall": "1s"}}


def causes(daemon):
    return [crash["cause"] for crash in daemon.events("crash")]


@pytest.mark.parametrize(("how", "cause"), [(signal.SIGKILL, "killed"), (signal.SIGSTOP, "stalled")])
def test_a_request_outlives_its_server(serve, background, how, cause):
    daemon = serve(impatient(llama("-np 1")))
    pid = daemon.act("m", "start").json["pid"]
    reply = background(daemon.chat, "m", max_tokens=2000, ignore_eos=True)
    daemon.until("m", in_flight=1)
    os.kill(pid, how)
    assert reply.result().json["usage"]["completion_tokens"] == 2000
    assert causes(daemon) == [cause]


def test_clients_that_give_up_do_not_hide_a_stall(serve, background):
    daemon = serve(impatient(llama()))
    os.kill(daemon.act("m", "start").json["pid"], signal.SIGSTOP)
    patient = background(daemon.chat, "m")

    def give_up_once():
        with suppress(TimeoutError):
            urlopen(f"{daemon.url}/v1/chat/completions", json.dumps(chat_body("m")).encode(), timeout=0.2).close()
        return causes(daemon)

    wait_for(give_up_once, 15)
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


def test_a_slow_prefill_and_a_slow_answer_are_left_alone(serve):
    daemon = serve({"m": {"command": llama("-np 1", tools.smol_model()), "stall": "1s"}})
    reply = daemon.chat("m", "word " * 400, max_tokens=80, ignore_eos=True)
    assert reply.json["usage"]["completion_tokens"] == 80
    assert not causes(daemon)


def test_a_silent_download_is_left_alone(serve):
    daemon = serve(impatient(standin("llama", "--download", 3)))
    assert daemon.chat("m").status == 200
    assert not causes(daemon)


def test_the_servers_own_sleep_changes_neither_state_nor_footprint(serve, simgpu):
    card = simgpu(400)
    daemon = serve(impatient(llama("-ngl 99 --sleep-idle-seconds 1", tools.tiny_model())), card)
    assert daemon.chat("m").status == 200
    free = card.free_mib()
    awake = wait_for(lambda: (unit := daemon.unit("m"))["memory_bytes"] and unit)
    wait_for(lambda: card.free_mib() > free)
    self_sleeping = wait_for(lambda: (unit := daemon.unit("m"))["memory_bytes"] < awake["memory_bytes"] and unit)
    assert daemon.chat("m").status == 200
    for unit in (self_sleeping, daemon.unit("m")):
        assert (unit["state"], unit["pid"]) == ("ready", awake["pid"])
        assert unit["footprint_bytes"] >= awake["footprint_bytes"] > 0
    assert not causes(daemon)
