"""What the daemon has begun does not depend on the client that asked for it, or on whoever listens to its events."""

import anyio

from supervisor.config.reader import load_config
from supervisor.runtime import operations
from supervisor.runtime.bus import Bus
from supervisor.runtime.store import Store
from supervisor.runtime.supervisor import Supervisor
from tests.support.daemon import ROOT, llama, standin, wait_for

ENDLESS_SERVER = llama("-np 1 --context-shift")


def test_a_restart_goes_on_when_its_caller_hangs_up(serve):
    daemon = serve({"m": {"command": ENDLESS_SERVER, "pinned": True}})
    pid = daemon.act("m", "start").json["pid"]
    with daemon.busy("m"):
        with daemon.unanswered("POST", "/control/units/m/restart"):
            daemon.until("m", state="draining")
        daemon.status()
    wait_for(lambda: len(daemon.events("state", state="ready")) == 2)
    assert daemon.unit("m")["pid"] not in (None, pid)


def test_a_waiting_swap_goes_on_when_its_caller_hangs_up(serve):
    daemon = serve({"old": ENDLESS_SERVER, "new": llama()})
    with daemon.busy("old"):
        with daemon.unanswered("POST", "/control/units/new/swap"):
            daemon.until("old", state="draining")
        daemon.status()
    daemon.until("new", state="ready")
    assert daemon.unit("old")["state"] == "asleep"


def test_status_clients_that_hang_up_during_a_slow_reading_cause_no_eviction(serve, simgpu):
    card = simgpu(24 << 10)
    daemon = serve({"a": llama("-ngl 99"), "b": llama("-ngl 99")}, card)
    for name in "ba":
        assert daemon.chat(name).status == 200
    daemon.act("b", "sleep")
    card.switch("slow")
    for _ in range(5):
        with daemon.unanswered("GET", "/control/status"):
            daemon.get("/health")  # by its end, the daemon has read the request before it
    assert daemon.chat("b").status == 200
    assert daemon.unit("a")["state"] == "ready"
    assert not daemon.events("warning", code="gpu_hung")


def test_a_listener_that_raises_loses_nothing_that_follows_its_event(new_daemon, tmp_path, caplog):
    unit = {"kind": "generic", "command": standin("generic", "m"), "health": "/ready", "cwd": str(ROOT), "gpus": []}
    config, bus, heard = load_config(new_daemon().configure({"m": unit}).config), Bus(), []
    bus.listen(lambda event: 1 / 0)
    bus.listen(heard.append)

    async def start_and_shut_down():
        async with anyio.create_task_group() as tasks:
            supervisor = Supervisor(config, bus, Store(tmp_path, bus), lambda: tmp_path, tasks)
            await supervisor.configure(config)
            tasks.start_soon(supervisor.keep_time)
            tasks.start_soon(supervisor.gpu_sampler.keep_reading)
            await operations.start(supervisor, supervisor.find("m"), operations.Options())
            await supervisor.shut_down(force=False)
            tasks.cancel_scope.cancel()

    anyio.run(start_and_shut_down)
    assert [event.state for event in heard if event.type == "state"] == ["starting", "ready", "stopping", "asleep"]
    assert "ZeroDivisionError" in caplog.text


def test_a_restart_that_is_under_way_does_not_undo_a_later_stop(serve, background):
    daemon = serve({"m": ENDLESS_SERVER})
    with daemon.busy("m"):
        restarting = background(daemon.act, "m", "restart")
        daemon.until("m", state="draining")
        assert daemon.act("m", "stop", force=True).json["state"] == "stopped"
    assert restarting.result().error["code"] == "stopped"
    assert daemon.unit("m")["state"] == "stopped"
