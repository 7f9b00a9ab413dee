"""Outside programs come to the simulated GPU unasked, while the real server is on it."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.engines.test_comfyui import outcome, submit
from tests.runtime.test_sharing import MIB, SMALL, loaded, starts, use
from tests.support.daemon import BIN, ROOT, standin, wait_for
from tests.support.talk import Talk

GPU = {"headroom": "32MiB", "yield_to": ["*.exe", "a-launcher-with-a-long-name"]}
HOLD = ("-m", "tests.support.simgpu", "hold")


@contextmanager
def game(card, mib=20):
    """As under Wine, only the command line has the name, and as a Windows path."""
    argv = [r"Z:\my games\Cyberpunk2077.EXE", *HOLD, str(mib)]
    env = os.environ | card.env | {"PYTHONEXECUTABLE": sys.executable}
    with subprocess.Popen(argv, executable=sys.executable, cwd=ROOT, env=env, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def programs(daemon):
    return [lease["program"] for lease in daemon.status()["leases"]]


def cache_actions(daemon):
    return [event["action"] for event in daemon.events("cache", unit="m")]


@pytest.mark.parametrize("env", [{}, {"SIMGPU_HIDE_PROCESS_MEMORY": "1"}], ids=["with figures", "without"])
def test_a_game_gets_the_card_and_the_conversation_goes_on_after_it(serve, simgpu, background, env):
    card = simgpu(280)
    daemon = serve({"m": SMALL, "always": {"command": SMALL, "preload": True}}, card, env, gpu=GPU)
    daemon.until("always", state="ready")
    talk = Talk(daemon)
    talk.turn()
    daemon.until("always", state="ready")
    with game(card):
        wait_for(lambda: card.free_mib() == 260)
        assert "Cyberpunk2077.EXE" in daemon.until("m", state="asleep")["why"]
        turn = background(talk.turn)
        wait_for(lambda: "Cyberpunk2077.EXE" in (daemon.unit("m")["waiting_for"] or ""))
        (lease,) = daemon.status()["leases"]
        assert (lease["state"], lease["ttl_seconds"], lease["expires_in_seconds"]) == ("granted", 30, None)
        assert (lease["program"], lease["used_bytes"]) == ("Cyberpunk2077.EXE", 0 if env else 20 * MIB)
    assert turn.result() > 0.95
    daemon.until("always", state="ready")
    assert cache_actions(daemon) == ["saved", "restored"]
    assert [event["change"] for event in daemon.events("lease", note="Cyberpunk2077.EXE")] == ["granted", "released"]


def test_running_work_ends_first_and_a_pinned_unit_goes_on_serving(serve, simgpu, background):
    card = simgpu(280)
    daemon = serve({"m": SMALL, "pin": {"command": SMALL, "pinned": True}}, card, gpu=GPU)
    use(daemon, "pin")
    with daemon.frozen("m"):
        answer = background(daemon.chat, "m")
        daemon.until("m", in_flight=1)
        with game(card):
            daemon.until("m", state="draining")
            assert daemon.act("m", "swap").status == 409
            use(daemon, "pin")
    assert answer.result().status == 200
    (warning,) = daemon.events("warning", code="gpu_not_yielded")
    assert "Cyberpunk2077.EXE" in warning["message"]
    assert (warning["unit"], daemon.unit("pin")["state"]) == ("pin", "ready")


def test_a_load_that_a_game_breaks_off_keeps_its_saved_cache(serve, simgpu, background, tmp_path):
    card, gate, gated = simgpu(280), tmp_path / "gate", tmp_path / "llama-server"
    program, flags = SMALL.split(" ", 1)
    gated.write_text(f'#!/bin/sh\nuntil [ -e {gate} ]; do sleep 0.05; done\nexec {program} "$@"\n')
    gated.chmod(0o755)
    gate.touch()
    daemon = serve({"m": f"{gated} {flags}"}, card, gpu=GPU)
    talk = Talk(daemon)
    talk.turn()
    daemon.act("m", "sleep")
    gate.unlink()
    turn = background(talk.turn)
    daemon.until("m", state="starting")
    with game(card):
        daemon.until("m", state="asleep", queued=1)
        gate.touch()
    assert turn.result() > 0.95
    assert not daemon.events("crash")


def test_a_render_ends_before_comfyui_leaves(serve, simgpu, tmp_path):
    card, finish = simgpu(280), tmp_path / "finish"
    daemon = serve({"comfy": {"kind": "comfyui", "command": standin("comfyui")}}, card, gpu=GPU)
    render = submit(daemon, until=str(finish))
    with game(card):
        daemon.until("comfy", state="draining")
        finish.touch()
        assert outcome(daemon, render) == "success"
        wait_for(lambda: card.free_mib() == 260)


def test_only_the_program_or_the_config_ends_its_lease(serve, simgpu, background):
    card = simgpu(280)
    daemon = serve({"m": SMALL}, card, gpu=GPU)
    with game(card):
        (lease,) = daemon.status()["leases"]
        path = f"/control/leases/{lease['id']}"
        for reply in (daemon.request("DELETE", path), daemon.request("PUT", path), daemon.act("m", "swap")):
            assert reply.status == 409
            assert "take Cyberpunk2077.EXE out of [gpu] yield_to" in reply.error["message"]
        answer = background(daemon.chat, "m")
        daemon.until("m", queued=1)
        assert daemon.configure({"m": SMALL}, gpu={"yield_to": ["C:\\game.exe"]}).ctl("reload").returncode
        assert "without its folder" in daemon.events("warning", code="reload_failed")[0]["message"]
        daemon.configure({"m": SMALL}, gpu={"headroom": "32MiB"}).post("/control/reload")
        assert (answer.result().status, programs(daemon)) == (200, [])


def test_an_ancestor_names_outside_programs_but_neither_units_nor_leased_jobs(new_daemon, simgpu, tmp_path):
    card, launcher = simgpu(280), tmp_path / "a-launcher-with-a-long-name"
    launcher.write_text('#!/bin/sh\nsetpriv --pdeathsig KILL -- "$@"\nexit\n')
    launcher.chmod(0o755)
    daemon = new_daemon(card.env).configure({"m": SMALL}, gpu=GPU)
    use(daemon.start(BIN / "llama-supervisor", "--config", daemon.config, program=launcher), "m")
    job = [launcher, sys.executable, *HOLD, "20"]
    for command, program in (([BIN / "supervisorctl", "lease", "--memory", "20MiB", *job], None), (job, launcher.name)):
        assert loaded(daemon) == {"m"}
        with subprocess.Popen(command, env=daemon.env, stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout.readline()
                wait_for(lambda name=program: programs(daemon) == [name])
            finally:
                process.terminate()


def test_with_no_setting_an_idle_unit_gives_the_headroom_back_and_returns_with_its_cache(serve, simgpu):
    card = simgpu(280)
    daemon = serve({"m": {"command": SMALL, "preload": True}}, card)
    talk = Talk(daemon)
    talk.turn()
    with card.hold(card.free_mib() - 60):
        assert loaded(daemon) == {"m"}
        with card.hold(50):
            assert "outside programs" in daemon.until("m", state="asleep")["why"]
            assert (daemon.unit("m")["state"], starts(daemon)) == ("asleep", 1)
        daemon.until("m", state="ready")
    assert talk.turn() > 0.95
    assert (cache_actions(daemon), starts(daemon)) == (["saved", "restored"], 2)
