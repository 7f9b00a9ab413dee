"""Taking up a changed config while real servers run."""

import shutil
import signal
import socket
from pathlib import Path

import psutil
import pytest

from tests.support import tools
from tests.support.daemon import free_port, is_running, llama, standin, wait_for

NOTHING = {"added": [], "changed": [], "removed": [], "needs_restart": []}


def unit(flags="", **keys):
    """Off the card, so that several run together."""
    return {"command": llama(flags), "gpus": []} | keys


def reload(daemon, units, server=None):
    reply = daemon.configure(units, server).post("/control/reload")
    assert reply.status == 200, reply.body
    return reply.json


def start(daemon, name):
    return daemon.act(name, "start").json["pid"]


def names(daemon):
    return {unit["name"] for unit in daemon.status()["units"]}


def servers(daemon):
    children = psutil.Process(daemon.process.pid).children(recursive=True)
    return [child.pid for child in children if child.name() == "llama-server"]


@pytest.mark.parametrize(
    "ask",
    [
        lambda daemon: daemon.process.send_signal(signal.SIGHUP),
        lambda daemon: daemon.ctl("reload").check_returncode(),
        lambda daemon: daemon.post("/control/reload"),
    ],
    ids=["SIGHUP", "CLI", "HTTP"],
)
def test_only_what_changed_is_disturbed(serve, ask):
    daemon = serve({name: unit() for name in ("same", "amended", "changed", "removed")})
    before = {name: start(daemon, name) for name in names(daemon)}
    daemon.configure({"same": unit(), "amended": unit(aliases=["also"]), "changed": unit("-c 512"), "added": unit()})
    ask(daemon)
    assert wait_for(lambda: daemon.events("reload", added=["added"], changed=["amended", "changed"]))
    wait_for(lambda: not is_running(before["changed"]) and names(daemon) == {"same", "amended", "changed", "added"})
    assert daemon.until("changed", state="ready")["profile"]["context"] == 512
    assert [daemon.chat(name).status for name in ("same", "also", "added", "removed")] == [200, 200, 200, 404]
    assert [daemon.unit(name)["pid"] for name in ("same", "amended")] == [before["same"], before["amended"]]
    assert not is_running(before["removed"])
    assert not daemon.events("crash")


def test_a_changed_unit_drains_and_new_requests_get_the_new_process(serve, background):
    daemon = serve({"m": unit()})
    with daemon.busy("m"):
        old = daemon.unit("m")["pid"]
        reload(daemon, {"m": unit("-c 1024")})
        reload(daemon, {"m": unit("-c 512")})
        later = background(daemon.chat, "m")
        daemon.until("m", state="draining", pid=old, in_flight=1, queued=1)
    assert later.result().status == 200
    assert "-c 512" in daemon.server_args("m")
    assert len(daemon.events("state", state="starting")) == 2


def test_a_removed_unit_drains_and_goes_whatever_is_asked_of_it(serve):
    daemon = serve({"m": unit(), "other": unit()})
    with daemon.busy("m"):
        pid = daemon.unit("m")["pid"]
        assert reload(daemon, {"other": unit()}) == NOTHING | {"removed": ["m"]}
        refusals = [daemon.chat("m"), *(daemon.act("m", action) for action in ("start", "swap", "reset"))]
        assert {reply.error["code"] for reply in refusals} == {"model_not_found"}
        daemon.until("m", state="draining", pid=pid, in_flight=1)
    wait_for(lambda: names(daemon) == {"other"})
    assert not is_running(pid)


def test_a_name_moves_at_once_while_its_old_unit_drains(serve):
    daemon = serve({"old": unit(aliases=["chat"])})
    with daemon.busy("old"):
        reload(daemon, {"new": unit(aliases=["chat", "old"])})
        assert [daemon.chat(name).headers["X-Supervisor-Unit"] for name in ("chat", "old")] == ["new", "new"]


@pytest.mark.parametrize("stopped", [False, True])
def test_a_unit_that_is_put_back_while_it_drains_stays(serve, background, stopped):
    daemon = serve({"m": unit(), "other": unit()})
    with daemon.busy("m"):
        if stopped:
            background(daemon.act, "m", "stop")
            daemon.until("m", state="draining")
        reload(daemon, {"other": unit()})
        assert reload(daemon, {"m": unit("-c 512"), "other": unit()})["added"] == ["m"]
    assert daemon.until("m", state="stopped" if stopped else "ready")["profile"]["context"] == 512


def test_a_reload_does_not_undo_a_sleep(serve, background):
    daemon = serve({"m": unit()})
    with daemon.busy("m"):
        sleeping = background(daemon.act, "m", "sleep")
        daemon.until("m", state="draining")
        reload(daemon, {"m": unit("-c 512")})
    assert sleeping.result().json["state"] == "asleep"
    assert daemon.chat("m").status == 200
    assert daemon.events("state", state="starting")[-1]["why"] == "asked for"


def test_a_broken_file_changes_nothing_and_the_error_reaches_the_caller(serve):
    daemon = serve({"m": unit()})
    pid = start(daemon, "m")
    for spoil, cause in [
        (lambda: daemon.configure({"new": unit(), "m": unit(idel="1s")}), "idel"),
        (lambda: daemon.config.write_text("[units.m"), "config.toml"),
        (lambda: daemon.config.write_bytes(b"\xff"), "config.toml"),
        (lambda: daemon.config.write_text(""), "there is no unit"),
        (daemon.config.unlink, "No such file"),
    ]:
        spoil()
        reply = daemon.post("/control/reload")
        assert (reply.status, reply.error["code"]) == (422, "invalid_config")
        assert cause in reply.error["message"]
    result = daemon.ctl("reload")
    assert result.returncode != 0
    assert "No such file" in result.stderr
    daemon.process.send_signal(signal.SIGHUP)
    wait_for(lambda: len(daemon.events("warning", code="reload_failed")) == 7)
    assert (names(daemon), daemon.unit("m")["pid"]) == ({"m"}, pid)


def test_quick_reloads_with_preload_start_no_duplicates(serve, background):
    daemon = serve({"m": unit(preload=True)})
    for context in range(256, 2049, 256):
        daemon.configure({"m": unit(f"-c {context}", preload=True), "new": unit(preload=True)})
        replies = [background(daemon.post, "/control/reload") for _ in range(3)]
        assert sorted(reply.result().json["changed"] for reply in replies) == [[], [], ["m"]]
    wait_for(lambda: daemon.until("m", state="ready")["profile"]["context"] == 2048)
    pids = [daemon.until(name, state="ready")["pid"] for name in ("m", "new")]
    assert sorted(servers(daemon)) == sorted(pids)
    assert len(daemon.events("state", unit="new", state="starting")) == 1


def test_a_mended_command_is_tried_at_once_and_a_doubtful_one_is_warned_of(serve):
    daemon = serve({"m": unit("--no-such-flag")})
    assert daemon.chat("m").status == 503
    reload(daemon, {"m": unit(), "typo": llama(model="absent.gguf")})
    assert daemon.chat("m").status == 200
    assert "absent.gguf does not exist" in daemon.events("warning", unit="typo", code="config")[0]["message"]


def test_a_new_floor_replaces_a_learned_profile_that_is_below_it(serve, simgpu):
    command = llama("-c 16384 -ub 128 -ngl 99", tools.tiny_model())
    daemon = serve({"m": {"command": command, "min_context": 1024}}, simgpu(80))
    assert daemon.act("m", "start").json["profile"]["context"] == 1280
    daemon.act("m", "sleep")
    reload(daemon, {"m": {"command": command, "min_context": 8192}})
    assert daemon.unit("m")["profile"]["context"] == 16384


def test_keys_change_live_and_addresses_wait_for_a_restart(serve):
    daemon = serve({"m": unit()})
    pid = start(daemon, "m")
    result = reload(daemon, {"m": unit()}, {"admin_keys": ["first"], "listen": f"127.0.0.1:{free_port()}"})
    assert result == NOTHING | {"needs_restart": ["server.listen"]}
    assert daemon.get("/v1/models").status == 401
    daemon.configure({"m": unit()}, {"admin_keys": ["second"]})
    assert daemon.post("/control/reload", headers={"x-api-key": "first"}).json == NOTHING
    assert [daemon.get("/v1/models", {"x-api-key": key}).status for key in ("first", "second")] == [401, 200]
    assert is_running(pid)


def test_systemd_hears_that_a_reload_begins_and_ends_even_if_it_fails(new_daemon):
    daemon = new_daemon()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(daemon.env.setdefault("NOTIFY_SOCKET", f"{daemon.runtime_dir}/notify"))
        manager.settimeout(30)
        messages = (message.split()[0] for message in iter(lambda: manager.recv(4096).decode(), None))
        heard = (message for message in messages if not message.startswith("STATUS="))
        daemon.configure({"m": unit()}).start()
        assert next(heard) == "READY=1"
        for text in (daemon.config.read_text(), "[broken"):
            daemon.config.write_text(text)
            daemon.process.send_signal(signal.SIGHUP)
            assert (next(heard), next(heard)) == ("RELOADING=1", "READY=1")


@pytest.mark.parametrize("when", ["reload", "next start"])
@pytest.mark.parametrize("replaced", ["model", "program"])
def test_a_replaced_file_starts_afresh_with_the_full_profile(serve, simgpu, tmp_path, replaced, when):
    files = {"model": Path(shutil.copy(tools.tiny_model(), tmp_path)), "program": tmp_path / "llama-server"}
    files["program"].write_text(f'#!/bin/sh\nexec {tools.llama_server()} "$@"\n')
    files["program"].chmod(0o755)
    units = {"m": f"{files['program']} -m {files['model']} -t 1 -c 16384 -ub 128 -ngl 99"}
    daemon = serve(units, simgpu(120))
    assert daemon.act("m", "start").json["profile"]["reduced"]
    daemon.act("m", "sleep")
    crashes = len(daemon.events("crash"))

    if replaced == "model":
        shutil.copyfile(tools.fast_model(), tmp_path / "new")
    else:
        (tmp_path / "new").write_text(files["program"].read_text().replace('"$@"', '"$@" -c 512'))
        (tmp_path / "new").chmod(0o755)
    (tmp_path / "new").replace(files[replaced])
    if when == "reload":
        assert daemon.post("/control/reload").json["changed"] == ["m"]
        assert (daemon.unit("m")["profile"]["name"], daemon.unit("m")["footprint_bytes"]) == ("full", None)
    assert daemon.chat("m").headers["X-Supervisor-Profile"] == "full"
    assert len(daemon.events("crash")) == crashes


def test_the_only_generic_unit_is_found_after_it_is_renamed_while_it_runs(serve):
    painter = {"kind": "generic", "command": standin("generic", "sd"), "health": "/ready"}
    daemon = serve({"old": painter, "m": unit()})
    start(daemon, "old")
    reload(daemon, {"new": painter, "m": unit()})
    assert daemon.post("/sdapi/v1/txt2img", {"prompt": "cat"}).headers["X-Supervisor-Unit"] == "new"
