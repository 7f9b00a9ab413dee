import json
import shlex
import signal
import subprocess
import sys
from itertools import pairwise

import pytest

from tests.runtime.test_sharing import BIG, MIB, SMALL, loaded, use
from tests.support.daemon import BIN, ctl, wait_for


def lease(daemon, **terms):
    return daemon.post("/control/leases", terms)


@pytest.fixture
def run_leased():
    started = []

    def start(daemon, *args):
        started.append(subprocess.Popen([BIN / "supervisorctl", "lease", *args], env=daemon.env))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()


def test_a_lease_makes_room_keeps_it_and_is_named_to_those_who_wait(serve, simgpu, background):
    card = simgpu(280)
    daemon = serve({"a": SMALL, "big": BIG}, card)
    use(daemon, "a", "big")
    granted = lease(daemon, memory="150MiB", note="training").json
    assert card.free_mib() >= 150
    use(daemon, "a")
    daemon.amend(queue_timeout="0.3s")
    refusal = daemon.chat("big")
    assert (refusal.status, loaded(daemon)) == (503, {"a"})
    assert f"lease {granted['id']} (training)" in refusal.error["message"]
    assert daemon.act("big", "swap").status == 409

    daemon.amend(queue_timeout="10m")
    waiting = background(daemon.chat, "big")
    daemon.until("big", queued=1)
    assert daemon.request("DELETE", f"/control/leases/{granted['id']}").status == 200
    assert waiting.result().status == 200
    assert [event["change"] for event in daemon.events("lease")] == ["granted", "released"]


def test_a_lease_lapses_unless_it_is_renewed(serve, simgpu):
    daemon = serve({"a": SMALL}, simgpu(280))
    path = f"/control/leases/{lease(daemon, ttl='1h').json['id']}"
    assert daemon.request("PUT", path, {"ttl": "0.2s"}).json["expires_in_seconds"] <= 0.2
    use(daemon, "a")
    assert daemon.events("lease", change="lapsed")
    assert daemon.request("PUT", path).status == 404


def test_what_cannot_be_had_is_refused_at_once(serve, simgpu):
    daemon = serve({"a": {"command": SMALL, "pinned": True}}, simgpu(280))
    use(daemon, "a")
    for terms, status, reason in (
        ({}, 409, "the pinned unit a"),
        ({"memory": "1GiB"}, 409, "no room"),
        ({"memory": "8"}, 400, "with a unit"),
        ({"gpu": 3}, 400, "no GPU 3"),
        ({"ttl": "never"}, 400, "ttl"),
    ):
        reply = lease(daemon, **terms)
        assert reply.status == status
        assert reason in reply.error["message"]
    first = lease(daemon, memory="100MiB").json
    assert f"lease {first['id']}" in lease(daemon, memory="100MiB").error["message"]


@pytest.mark.parametrize("env", [{}, {"SIMGPU_HIDE_PROCESS_MEMORY": "1"}], ids=["by process", "by the card's change"])
def test_the_jobs_own_use_is_not_counted_twice_and_signals_reach_it(serve, simgpu, run_leased, env):
    daemon = serve({"a": SMALL}, simgpu(280), env)
    use(daemon, "a")
    daemon.act("a", "sleep")
    job = run_leased(daemon, "--memory", "150MiB", "--", sys.executable, "-m", "tests.support.simgpu", "hold", "140")
    wait_for(lambda: [held["used_bytes"] for held in daemon.status()["leases"]] == [140 * MIB])
    use(daemon, "a")
    job.terminate()
    assert job.wait(30) == 128 + signal.SIGTERM
    assert daemon.status()["leases"] == []


def test_the_cli_passes_on_the_exit_code_and_renews_its_lease(serve, simgpu, run_leased, tmp_path):
    daemon, finish = serve({"a": SMALL}, simgpu(280)), tmp_path / "finish"
    job = run_leased(daemon, "--ttl", "3s", "--", "sh", "-c", f"until [ -e {finish} ]; do sleep 0.1; done; exit 7")
    wait_for(lambda: daemon.events("lease", change="granted"))
    seconds_left = []

    def renewals():
        (held,) = daemon.status()["leases"]
        seconds_left.append(held["expires_in_seconds"])
        return sum(later > earlier for earlier, later in pairwise(seconds_left))

    wait_for(lambda: renewals() >= 2)
    finish.touch()
    assert job.wait(60) == 7
    assert [event["change"] for event in daemon.events("lease")] == ["granted", "released"]
    assert daemon.ctl("lease", "--", "no-such-program").returncode == 127


def test_a_running_job_takes_its_lease_again_from_a_restarted_daemon(new_daemon, simgpu, run_leased):
    daemon = new_daemon(simgpu(280).env)
    daemon.configure({"a": SMALL}).start()
    run_leased(
        daemon, "--memory", "200MiB", "--ttl", "1s", "--", sys.executable, "-m", "tests.support.simgpu", "hold", "200"
    )
    wait_for(lambda: [held for held in daemon.status()["leases"] if held["used_bytes"]])
    daemon.stop()
    daemon.start("--config", daemon.config, "--listen", f"127.0.0.1:{daemon.port}")
    wait_for(lambda: [held for held in daemon.status()["leases"] if held["state"] == "granted"])


def test_the_lease_is_on_the_card_that_the_job_will_use(serve, simgpu):
    daemon = serve({"a": SMALL}, simgpu(280, 280))
    first, second = (card["uuid"] for card in daemon.status()["gpus"])
    job = ["--", "sh", "-c", f"echo $CUDA_VISIBLE_DEVICES; {shlex.quote(str(BIN))}/supervisorctl status --json"]
    for visible, options, sees, card in (("1", [], "1", 1), (second, [], second, 1), ("1", ["--gpu", "0"], first, 0)):
        output = ctl("lease", *options, *job, env=daemon.env | {"CUDA_VISIBLE_DEVICES": visible}).stdout
        seen, status = output.split("\n", 1)
        assert (seen, json.loads(status)["leases"][0]["gpu"]) == (sees, card)


def test_an_optional_lease_runs_its_command_with_no_daemon_and_is_taken_once_there_is_one(
    new_daemon, simgpu, run_leased
):
    daemon = new_daemon(simgpu(280, 280).env).configure({"a": SMALL})
    job = ["--gpu", "1", "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exit 7"]
    assert daemon.ctl("lease", *job).returncode == 4
    alone = daemon.ctl("lease", "--optional", *job)
    assert (alone.returncode, alone.stdout) == (7, "1\n")
    assert "without a lease: no daemon is running" in alone.stderr

    started = daemon.folder / "started"
    run_leased(daemon, "--optional", "--", "sh", "-c", f"touch {started}; exec sleep 600")
    wait_for(started.exists)
    daemon.start()
    wait_for(lambda: daemon.events("lease", change="granted"))


def test_an_optional_lease_passes_over_a_refusal_but_not_over_a_mistake(serve, simgpu):
    daemon = serve({"a": {"command": SMALL, "pinned": True}}, simgpu(280))
    use(daemon, "a")
    refused = daemon.ctl("lease", "--optional", "--", "echo", "ran")
    assert (refused.returncode, refused.stdout) == (0, "ran\n")
    assert "the pinned unit a" in refused.stderr
    assert daemon.ctl("lease", "--optional", "--memory", "8", "--", "true").returncode == 2
