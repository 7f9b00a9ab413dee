"""One model over two RPC workers on loopback: the real programs where the build has RPC, and stand-ins elsewhere."""

import os
import signal
import sys

import pytest

from tests.support import tools
from tests.support.daemon import chat_body, free_port, llama, standin

WORKER = tools.llama_server().with_name("ggml-rpc-server")
needs_rpc = pytest.mark.skipif(not WORKER.exists(), reason="this build has no RPC backend")


def worker(port, card):
    if WORKER.exists():
        return {"kind": "rpc", "command": f"{WORKER} -p {port} -t 1", "gpus": [card]}
    command = f"{sys.executable} -m tests.support.standins.rpc_worker {port}"
    return {"kind": "rpc", "command": command, "url": f"http://127.0.0.1:{port}"}


@pytest.fixture
def cluster(serve, simgpu):
    """The daemon, with the workers `a` and `b` on cards 1 and 2, and their addresses."""

    def start(flags="-c 4096", sizes=(400, 400, 400), more_units=None, **keys):
        ports = {"a": free_port(), "b": free_port()}
        addresses = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        rpc = f"--rpc {','.join(addresses.values())}"
        server = (
            llama(f"{flags} -ngl 99 {rpc}", tools.tiny_model()) if WORKER.exists() else standin("llama", rpc, "-b 1")
        )
        units = {"m": {"command": server, "gpus": [0]} | keys, "a": worker(ports["a"], 1), "b": worker(ports["b"], 2)}
        return serve(units | (more_units or {}), simgpu(*sizes)), addresses

    return start


def test_workers_start_with_the_daemon_count_on_their_cards_and_are_no_models(cluster):
    daemon, _ = cluster()
    assert daemon.chat("m").status == 200
    assert not daemon.events("crash")
    assert all(daemon.until(name, state="ready")["memory_bytes"] for name in "ab")
    assert [model["id"] for model in daemon.get("/v1/models").json["data"]] == ["m"]
    assert daemon.chat("a").error["code"] == "wrong_kind"
    assert daemon.chat(None).status == 200

    daemon.act("all", "sleep")
    assert daemon.chat("m").status == 200


def test_a_missing_worker_is_named_and_the_unit_returns_with_it(cluster):
    daemon, addresses = cluster()
    daemon.act("b", "stop")
    reply = daemon.chat("m")
    assert (reply.status, reply.error["code"]) == (503, "unreachable")
    for told in (reply.error["message"], daemon.unit("m")["last_error"], *daemon.events("crash")[0]["evidence"]):
        assert addresses["b"] in told
        assert addresses["a"] not in told

    daemon.act("b", "start")
    assert daemon.chat("m").headers["X-Supervisor-Profile"] == "full"


def test_a_worker_that_is_killed_under_an_idle_unit_is_named_at_once(cluster):
    daemon, addresses = cluster()
    daemon.act("m", "start")
    os.kill(daemon.unit("a")["pid"], signal.SIGKILL)
    assert f"the RPC worker {addresses['a']} went away" in daemon.until("m", state="ready", restarts=1)["last_error"]
    assert daemon.chat("m").status == 200


def test_a_frozen_worker_is_named(cluster):
    daemon, addresses = cluster(stall="2s")
    assert daemon.chat("m").status == 200
    os.kill(pid := daemon.unit("b")["pid"], signal.SIGSTOP)
    reply = daemon.chat("m")
    assert (reply.status, reply.error["code"]) == (503, "unreachable")
    assert f"{addresses['b']} does not answer" in reply.error["message"]
    assert {crash["cause"] for crash in daemon.events("crash")} == {"unreachable"}

    os.kill(pid, signal.SIGCONT)
    daemon.until("m", state="ready")
    assert daemon.chat("m").status == 200


@needs_rpc
@pytest.mark.parametrize("victim", ["worker", "daemon"])
def test_a_stream_outlives_a_killed_worker_and_a_stopping_daemon(cluster, victim):
    daemon, addresses = cluster()
    body = chat_body("m", stream=True, max_tokens=1200, n_probs=100)  # more than the sockets hold, so it waits for us
    with daemon.open("POST", "/v1/chat/completions", body) as reply:
        reply.readline()
        if victim == "worker":
            os.kill(daemon.unit("a")["pid"], signal.SIGKILL)
        else:
            daemon.process.terminate()
        assert b'"predicted_n":1200' in reply.read()
    crashes = [entry for entry in daemon.log_entries() if entry["event"] == "crash" and entry["unit"] == "m"]
    named = [[f"the RPC worker {addresses['a']} went away"]]
    assert [crash["evidence"] for crash in crashes] == (named if victim == "worker" else [])


@needs_rpc
def test_a_full_worker_costs_no_local_unit_its_place(cluster):
    neighbour = {"command": llama("-ngl 99"), "gpus": [0], "memory": "50MiB"}
    daemon, addresses = cluster("-c 32768 -ub 32 -ts 1,1,0", (900, 130, 900), {"near": neighbour}, memory="100MiB")
    pid = daemon.act("near", "start").json["pid"]
    assert daemon.chat("m").headers["X-Supervisor-Profile"] == "c8192"
    named = {(crash["cause"], addresses["a"] in " ".join(crash["evidence"])) for crash in daemon.events("crash")}
    assert named == {("oom_kv", True)}
    assert daemon.unit("near")["pid"] == pid


@needs_rpc
def test_a_load_that_kills_its_worker_is_not_tried_for_ever(serve, simgpu):
    greedy = worker(port := free_port(), 0) | {"env": {"SIMGPU_POOL_KIB_PER_TOKEN": "999999"}}
    daemon = serve({"m": {"command": llama(f"-ngl 99 --rpc 127.0.0.1:{port}"), "gpus": []}, "w": greedy}, simgpu(400))
    error = daemon.chat("m").error
    assert (error["code"], f"RPC worker 127.0.0.1:{port}" in error["message"]) == ("crash_other", True)
    assert (daemon.unit("m")["state"], daemon.unit("m")["restarts"]) == ("failed", 2)


def test_a_server_that_misses_its_worker_at_the_last_moment_never_counts_as_ready(serve):
    daemon = serve({"m": standin("llama", "--log-when-ready loading 'Failed to connect to 127.0.0.1:1'")})
    assert "127.0.0.1:1 is not there" in daemon.chat("m").error["message"]
    assert not daemon.events("state", state="ready")


@needs_rpc
def test_a_script_that_hides_its_worker_does_not_run_without_it(serve, tmp_path):
    (script := tmp_path / "serve.sh").write_text(
        f'exec {llama(f"--rpc 127.0.0.1:{(port := free_port())}")} --port "$1"'
    )
    reply = serve({"m": f"sh {script} ${{PORT}}"}).chat("m")
    assert (reply.status, f"127.0.0.1:{port}" in reply.error["message"]) == (503, True)
