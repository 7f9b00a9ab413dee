"""Waking, sleeping, swapping and stopping the real server."""

import os
import signal
import socket

import psutil
import pytest

from tests.support.daemon import ENDLESS, is_running, llama, standin, wait_for


def states(daemon, unit):
    return [event["state"] for event in daemon.events("state", unit=unit)]


def test_a_unit_wakes_on_demand_and_its_idle_clock_starts_when_the_reply_ends(serve):
    daemon = serve({"m": {"command": standin("llama"), "idle": "0.5s"}})
    assert daemon.unit("m")["state"] == "asleep"
    assert daemon.chat("m", "take 1 s").status == 200
    daemon.until("m", state="asleep", pid=None)
    assert states(daemon, "m") == ["starting", "ready", "stopping", "asleep"]
    ended = daemon.events("request")[0]["end_time"]
    assert daemon.events("state", state="stopping")[0]["time"] - ended > 0.4


def test_a_request_for_another_unit_waits_for_running_work_and_then_swaps(serve, background):
    daemon = serve({"a": llama(), "b": llama()}, server={"max_wait": "0s"})
    with daemon.busy("a"):
        first = daemon.unit("a")["pid"]
        second = background(daemon.chat, "b")
        daemon.until("a", state="draining")
        assert daemon.unit("b")["waiting_for"] == "the work on a"
    assert second.result().status == 200
    assert not is_running(first)
    assert states(daemon, "a") == ["starting", "ready", "draining", "stopping", "asleep"]


def test_a_request_that_lands_while_the_unit_stops_waits_for_the_next_start(serve, background):
    daemon = serve({"m": standin("llama", "--ignore-term")})
    stubborn = daemon.act("m", "start").json["pid"]
    background(daemon.act, "m", "sleep")
    daemon.until("m", state="stopping")
    assert daemon.chat("m").status == 200
    assert not is_running(stubborn)
    assert not daemon.events("crash")


def test_timings_and_buffers_become_events_and_no_prompt_is_kept(serve):
    daemon = serve({"m": llama()})
    timings = daemon.chat("m", "zebrafish", max_tokens=9).json["timings"]
    (perf,) = wait_for(lambda: daemon.events("perf", unit="m"))
    assert (perf["prompt_tokens"], perf["completion_tokens"]) == (timings["prompt_n"], 9)
    assert {"model", "kv", "compute"} <= {event["kind"] for event in daemon.events("buffer")}
    output = daemon.get("/control/units/m/logs?lines=2000").body.decode()
    assert "eval time" in output
    assert "zebrafish" not in output + daemon.log.read_text()
    assert {"state", "request", "perf"} <= {entry["event"] for entry in daemon.log_entries()}


@pytest.fixture
def forking_script(tmp_path):
    script = tmp_path / "serve.sh"
    script.write_text(f'#!/bin/sh\nsleep 1000 &\n{llama()} --port "$1" &\nwait\n')
    script.chmod(0o755)
    return f"{script} ${{PORT}}"


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_no_child_survives_the_daemon(serve, forking_script, ending):
    daemon = serve({"script": {"command": forking_script, "gpus": []}, "direct": llama()})
    assert daemon.chat("script").status == daemon.chat("direct").status == 200
    descendants = psutil.Process(daemon.process.pid).children(recursive=True)
    assert sum(process.name() == "llama-server" for process in descendants) == 2
    daemon.process.send_signal(ending)
    wait_for(lambda: not any(is_running(process.pid) for process in descendants))


def test_the_stop_command_runs_at_each_start_and_stop_of_the_daemon_and_of_its_unit(serve, tmp_path):
    calls = tmp_path / "calls"
    daemon = serve({"m": {"command": standin("llama"), "stop_command": ["sh", "-c", f"echo >> {calls}"]}})
    for count, action in enumerate(("start", "sleep", "start"), 2):
        daemon.act("m", action)
        assert len(calls.read_text()) == count
    daemon.process.kill()
    wait_for(lambda: len(calls.read_text()) == 5)


def test_sigterm_lets_running_work_finish_and_refuses_new_work(serve, background):
    daemon = serve({"m": standin("llama")})
    with daemon.frozen("m"):
        running = background(daemon.chat, "m")
        daemon.until("m", in_flight=1)
        daemon.process.terminate()
        wait_for(lambda: daemon.get("/health").status == 503)
        assert daemon.chat("m").error["code"] == "shutting_down"
    assert running.result().status == 200
    assert daemon.process.wait(30) == 0


def test_a_second_sigterm_does_not_wait(serve, background):
    daemon = serve({"m": standin("llama")})
    running = background(daemon.chat, "m", "take 1000 s")
    pid = daemon.until("m", in_flight=1)["pid"]
    daemon.process.terminate()
    wait_for(lambda: daemon.get("/health").status == 503)
    assert daemon.stop() == 0
    assert running.result().status == 503
    assert not is_running(pid)


def test_forcing_a_sleep_ends_an_open_request_with_an_error(serve, background):
    daemon = serve({"m": llama("--context-shift")})
    running = background(daemon.chat, "m", **ENDLESS)
    daemon.until("m", in_flight=1)
    assert daemon.act("m", "sleep", force=True).json["state"] == "asleep"
    assert running.result().error["code"] == "interrupted"


def test_systemd_hears_of_readiness_status_the_watchdog_and_the_stop(new_daemon):
    daemon = new_daemon({"WATCHDOG_USEC": "300000"})
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(daemon.env.setdefault("NOTIFY_SOCKET", f"{daemon.runtime_dir}/notify"))
        manager.settimeout(30)

        def hear(message):
            while manager.recv(4096).decode() != message:
                pass

        daemon.configure({"m": {"command": llama(), "preload": True}}).start()
        for message in ("READY=1", "STATUS=m ready", "WATCHDOG=1"):
            hear(message)
        assert "NOTIFY_SOCKET" not in psutil.Process(daemon.unit("m")["pid"]).environ()
        os.kill(daemon.process.pid, signal.SIGTERM)
        hear("STOPPING=1")
