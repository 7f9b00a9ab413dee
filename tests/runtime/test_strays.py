"""No process outlives its unit, however a script started it and however the daemon ended."""

import os
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from tests.support.daemon import is_running, llama, wait_for
from tests.support.faults import hung_mount, kill_as_systemd_does, take_a_request_and_keep_it

SCRIPTS = {
    "timeout": "timeout 600 {server}; exit",
    "setsid": "setsid {server}; exit",
    "set -m": "set -m; {server} & wait",
    "orphaned": "(setsid {server} &); sleep 600",
    "no variables": "setsid env -i {server}; exit",
}


@pytest.fixture
def servers(tmp_path):
    """Lists the llama-servers that run in the test's folder, and kills them at its end."""

    def running():
        every = psutil.process_iter(["cwd", "name"])
        return [each for each in every if each.info == {"cwd": str(tmp_path), "name": "llama-server"}]

    yield running
    for server in running():
        with suppress(psutil.NoSuchProcess):
            server.kill()


def scripted(script, folder):
    return {"command": ["bash", "-c", script.format(server=llama("--port ${PORT}"))], "cwd": str(folder)}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_a_server_that_left_its_process_group_ends_with_its_unit(serve, tmp_path, servers, script):
    daemon = serve({"m": scripted(script, tmp_path)})

    def start():
        assert daemon.chat("m").status == 200
        (server,) = servers()
        return server.pid

    server = start()
    daemon.act("m", "sleep")
    assert not is_running(server)

    server = start()
    os.kill(daemon.unit("m")["pid"], signal.SIGKILL)
    wait_for(lambda: daemon.events("crash"))
    assert not is_running(server)

    server = start()
    assert daemon.stop() == 0
    assert not is_running(server)

    daemon.start()
    server = start()
    daemon.process.kill()
    wait_for(lambda: not is_running(server))


def test_a_daemon_kills_what_its_predecessor_left_and_nothing_of_another_daemon(serve, tmp_path, servers):
    daemon, neighbour = serve({"m": scripted(SCRIPTS["setsid"], tmp_path)}), serve({"m": llama()})
    assert daemon.chat("m").status == neighbour.chat("m").status == 200
    kill_as_systemd_does(daemon)
    assert servers()

    daemon.configure({"renamed": llama()}).start()
    assert daemon.chat("renamed").status == 200
    assert not servers()
    assert daemon.events("warning", code="leftovers")
    assert neighbour.unit("m")["state"] == "ready"
    assert not neighbour.events("crash")


def test_a_container_that_was_left_is_stopped_by_its_own_name_before_anything_starts(serve, tmp_path, background):
    gate = tmp_path / "gate"
    stop = f"test -e {tmp_path}/name-${{PORT}} && cat {gate} && rm {tmp_path}/name-${{PORT}}"
    unit = scripted("touch name-${{PORT}}; exec {server}", tmp_path) | {"stop_command": ["sh", "-c", stop]}
    daemon = serve({"container": unit, "other": llama()})
    assert daemon.chat("container").status == 200
    kill_as_systemd_does(daemon)
    os.mkfifo(gate)

    reply = background(daemon.start().chat, "other")
    assert daemon.until("other", queued=1)["state"] == "asleep"
    subprocess.run(["tee", gate], input=b"", check=True, timeout=60)
    assert reply.result().status == 200
    assert not list(tmp_path.glob("name-*"))


def test_a_server_that_sigkill_cannot_end_is_left_behind_with_a_warning(serve, tmp_path, background):
    (mount := tmp_path / "mount").mkdir()
    daemon = serve({"stuck": {"kind": "generic", "command": f"cat {mount}/model ${{PORT}}"}, "m": llama()})
    with hung_mount(mount) as device:
        background(daemon.chat, "stuck")
        take_a_request_and_keep_it(device)
        pid = wait_for(lambda: daemon.unit("stuck")["pid"])
        assert daemon.act("stuck", "stop", force=True).json["state"] == "stopped"
        assert str(pid) in daemon.events("warning", code="process_stuck")[0]["message"]
        assert daemon.chat("m").status == 200
        assert daemon.stop() == 0
        assert is_running(pid)


def test_after_a_clean_stop_the_old_port_is_left_to_whoever_has_it_now(serve, tmp_path):
    stop = ["sh", "-c", f"echo ${{PORT}} >>{tmp_path}/calls"]
    daemon = serve({"container": {"command": llama("--port ${PORT}"), "stop_command": stop}, "other": llama()})
    assert daemon.chat("container").status == 200
    daemon.stop()
    (tmp_path / "calls").unlink()
    assert daemon.start().chat("other").status == 200
    assert not (tmp_path / "calls").exists()
