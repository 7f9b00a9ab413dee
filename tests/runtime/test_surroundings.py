"""What happens around the daemon must not freeze it: to its stderr, its runtime folder and its disks."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path
from urllib.request import urlopen

import pytest

from supervisor.host.stderr import MOST_WAITING_WRITES
from tests.support import tools
from tests.support.daemon import BIN, free_port, llama, wait_for
from tests.support.faults import hung_mount


def start_with(daemon, units, shell="", **streams):
    daemon.port = free_port()
    daemon.configure(units, {"listen": f"127.0.0.1:{daemon.port}"})
    argv = ["sh", "-c", f'exec "$@" {shell}', "sh", BIN / "llama-supervisor", "--config", daemon.config]
    daemon.process = subprocess.Popen(argv, env=daemon.env, **streams)
    wait_for(lambda: daemon.ctl("status").returncode == 0)
    return daemon


def dropped_lines(daemon):
    (line,) = [
        line for line in daemon.get("/metrics").body.splitlines() if line.startswith(b"llama_supervisor_log_lines")
    ]
    return float(line.split()[1])


def test_a_stderr_that_nobody_reads_loses_lines_and_nothing_else(new_daemon):
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    daemon = start_with(new_daemon(), {"m": llama()}, stderr=writing)
    os.close(writing)
    for _ in range(MOST_WAITING_WRITES + 50):
        assert daemon.post("/tokenize", {"content": "a"}).status == 200
    assert daemon.chat("m").status == daemon.get("/health").status == 200
    assert len(daemon.events("warning", code="log_dropped")) == 1

    with open(reading) as log:  # noqa: PTH123
        gap = next(entry for entry in map(json.loads, log) if entry["event"] == "log_dropped")
        assert 0 < gap["lines"] <= dropped_lines(daemon)
        for _ in range(20):
            daemon.chat("m")
        assert daemon.stop() == 0


@pytest.mark.parametrize("shell", ["", "<&- >&- 2>&-"], ids=["its reader has left", "closed from the start"])
def test_without_a_stderr_a_stop_still_finishes_streams_and_saves(new_daemon, background, shell):
    daemon = start_with(new_daemon(), {"m": llama()}, shell, stderr=subprocess.PIPE)
    daemon.process.stderr.close()
    with daemon.frozen("m"):
        reply = background(daemon.chat, "m", "word " * 50, stream=True)
        daemon.until("m", in_flight=1)
        daemon.process.send_signal(signal.SIGINT)
        wait_for(lambda: daemon.get("/health").status == 503)
    assert reply.result().body.endswith(b"data: [DONE]\n\n")
    assert daemon.process.wait(60) == 0
    assert list(daemon.state_dir.glob("caches/*/*.kv"))


def test_the_journal_gets_each_lines_priority(new_daemon):
    daemon = new_daemon()
    with daemon.log.open("wb") as log:
        stream = os.fstat(log.fileno())
        daemon.env["JOURNAL_STREAM"] = f"{stream.st_dev}:{stream.st_ino}"
        start_with(daemon, {"m": llama("--no-such-flag")}, stderr=log).chat("m")
    daemon.stop()
    lines = [(line[:3], json.loads(line[3:])) for line in daemon.log.read_text().splitlines()]
    priorities = {entry.get("state", entry["event"]): priority for priority, entry in lines}
    assert {"crash": "<3>", "failed": "<3>", "warning": "<4>", "starting": "<6>"}.items() <= priorities.items()


def test_a_log_that_is_not_the_journal_stays_json(serve):
    assert serve({"m": llama()}, env={"JOURNAL_STREAM": "1:1"}).log.read_text().startswith("{")


def test_a_removed_runtime_folder_disturbs_no_server_and_comes_back(serve):
    daemon = serve({"m": llama(), "other": llama()})
    pid = daemon.act("m", "start").json["pid"]
    shutil.rmtree(Path(daemon.runtime_dir, "llama-supervisor"))
    with daemon.busy("m"):  # so that the next request needs a new connection
        assert daemon.chat("m").status == 200
    assert daemon.unit("m")["pid"] == pid
    assert daemon.chat("other").status == 200
    wait_for(lambda: daemon.ctl("status").returncode == 0)
    assert not daemon.events("crash")


def test_a_start_whose_folder_is_removed_under_it_is_tried_again(serve, tmp_path):
    (server := tmp_path / "llama-server").write_text(
        f'#!/bin/sh\n[ "$1" != --help ] && mkdir {tmp_path}/once && rm -r "$XDG_RUNTIME_DIR/llama-supervisor"\n'
        f'exec {tools.llama_server()} "$@"'
    )
    server.chmod(0o755)
    daemon = serve({"m": f"{server} -m {tools.fast_model()} -c 512"})
    assert daemon.chat("m").status == 200
    assert len(daemon.events("crash")) == 1


def test_after_a_logout_the_sockets_move_to_the_temporary_folder(serve, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t")
    daemon = serve({"m": llama()}, env={"TMPDIR": str(temporary)})
    shutil.rmtree(daemon.runtime_dir)
    assert daemon.chat("m").status == 200
    wait_for(lambda: daemon.ctl("status").returncode == 0)
    assert daemon.stop() == 0
    assert not list(temporary.glob("*/*"))


def test_under_systemd_a_link_leads_to_a_socket_of_the_users_choice(new_daemon):
    daemon = new_daemon()
    daemon.env["RUNTIME_DIRECTORY"] = daemon.runtime_dir
    daemon.configure({"m": llama()}, {"socket": f"{daemon.runtime_dir}/own"}).start()
    assert daemon.ctl("--url", f"unix:{daemon.runtime_dir}/service", "reload").returncode == 0


def stays_responsive(daemon):
    with urlopen(f"{daemon.url}/health", timeout=20) as reply:
        return reply.status == 200


@pytest.mark.parametrize("what", ["model", "program", "interpreter", "cwd"])
def test_a_unit_on_a_hung_mount_holds_up_nothing_else(new_daemon, tmp_path, background, what):
    (mount := tmp_path / "mount").mkdir()
    (script := tmp_path / "script").write_text(f"#!{mount}/python")
    script.chmod(0o755)
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").touch()  # with one, even reading the config asks each program about itself
    lost = {
        "interpreter": {"command": f"{script} ${{PORT}}"},
        "model": {"command": llama(model=mount / "model.gguf")},
        "program": {"command": f"{mount}/llama-server -m {tools.fast_model()}"},
        "cwd": {"command": llama(), "cwd": str(mount)},
    }[what]
    daemon = new_daemon({"XDG_CONFIG_HOME": str(tmp_path)})
    daemon.configure({"lost": lost, "well": llama()}, defaults={"gpus": []}).start()
    with hung_mount(mount):
        reply = background(daemon.chat, "lost")
        daemon.until("lost", state="starting")
        assert stays_responsive(daemon)
        assert daemon.chat("well").status == 200
        assert daemon.post("/control/reload").status == 200
        assert daemon.act("lost", "stop", force=True).json["state"] == "stopped"
        assert reply.result().status == 503
        assert daemon.stop() == 0
        assert daemon.start().chat("well").status == 200


def test_a_state_folder_and_a_config_on_a_hung_mount_hold_up_no_request_and_no_stop(new_daemon, tmp_path):
    (mount := tmp_path / "mount").mkdir()
    daemon = new_daemon()
    daemon.config, daemon.state_dir = mount / "config.toml", mount / "state"
    daemon.configure({"m": {"command": llama(), "cwd": str(tmp_path)}}).start()
    with hung_mount(mount):
        daemon.process.send_signal(signal.SIGHUP)
        assert daemon.chat("m").status == 200
        assert daemon.ctl("status").returncode == 0
        assert daemon.events("warning", code="cache_not_saved")
        assert daemon.stop() == 0


def test_status_says_when_the_config_awaits_a_reload(serve):
    daemon = serve({"m": llama()})
    original = daemon.config.read_text()
    daemon.config.write_text(original)
    assert not daemon.status()["config_changed"]

    daemon.config.write_text(f"{original}[broken")
    assert daemon.post("/control/reload").status == 422
    assert "supervisorctl reload" in daemon.ctl("status").stdout

    daemon.config.write_text(f'{original}idle = "1h"')
    assert daemon.status()["config_changed"]
    daemon.post("/control/reload")
    assert "supervisorctl reload" not in daemon.ctl("status").stdout

    daemon.config.unlink()
    assert daemon.status()["config_changed"]


def test_an_uptime_monitor_learns_of_a_failed_unit_without_a_key_and_without_its_name(serve):
    daemon = serve({"private-name": llama("--no-such-flag")}, server={"api_keys": ["key"]})
    assert daemon.get("/health?units=1").status == 200
    daemon.ctl("start", "private-name")
    reply = daemon.get("/health?units=1")
    assert (reply.status, b"private-name" in reply.body) == (503, False)
    assert daemon.get("/health").status == daemon.get("/health?units=0").status == 200
    daemon.ctl("stop", "private-name")
    assert daemon.get("/health?units=1").status == 200
