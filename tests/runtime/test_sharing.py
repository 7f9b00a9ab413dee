"""Real servers on the simulated GPU, with the real pynvml reading it."""

import threading
from pathlib import Path

import psutil
import pytest

from tests.support import tools
from tests.support.daemon import llama, wait_for

MIB = 1 << 20


def model(context):
    """Takes about 25 MiB, and 8 KiB more for each token of context."""
    return llama(f"-c {context} -ub 128 -ngl 99", tools.tiny_model())


SMALL, BIG = model(4096), model(24576)


def loaded(daemon):
    return {unit["name"] for unit in daemon.status()["units"] if unit["state"] == "ready"}


def use(daemon, *names):
    for name in names:
        assert daemon.chat(name).status == 200


def starts(daemon):
    return len(daemon.events("state", state="starting"))


@pytest.mark.parametrize("env", [{}, {"SIMGPU_HIDE_PROCESS_MEMORY": "1"}], ids=["by process", "by the card's change"])
def test_two_small_models_stay_together_and_a_big_one_evicts_both(serve, simgpu, env):
    card = simgpu(280)
    daemon = serve({"a": SMALL, "b": SMALL, "big": BIG}, card, env)
    use(daemon, "big", "a", "b", "a", "b", "a")
    assert (loaded(daemon), starts(daemon)) == ({"a", "b"}, 3)
    held = pytest.approx(280 - card.free_mib(), abs=10)
    wait_for(lambda: sum(daemon.unit(name)["memory_bytes"] for name in "ab") / MIB == held)
    use(daemon, "big")
    assert loaded(daemon) == {"big"}
    assert not daemon.events("crash")
    assert len(daemon.events("warning", code="gpu_no_process_figures")) == len(env)


def test_footprints_outlast_the_daemon(serve, simgpu):
    daemon = serve({"a": SMALL, "b": SMALL}, simgpu(280))
    use(daemon, "a", "b")
    daemon.stop()
    use(daemon.start(), "a", "b")
    assert loaded(daemon) == {"a", "b"}


def test_forty_requests_that_alternate_between_two_models_take_two_starts(serve, simgpu, background):
    daemon = serve({"a": BIG, "b": BIG}, simgpu(280), server={"max_wait": "10m"})
    with daemon.frozen("a"):
        replies = [background(daemon.chat, "a")]
        daemon.until("a", in_flight=1)
        replies += [background(daemon.chat, "ab"[number % 2]) for number in range(1, 40)]
        wait_for(lambda: sum(unit["in_flight"] + unit["queued"] for unit in daemon.status()["units"]) == 40)
    assert [reply.result().status for reply in replies] == [200] * 40
    assert starts(daemon) == 2
    assert not daemon.events("crash")


def test_a_steady_flow_to_one_model_does_not_starve_another(serve, simgpu, background):
    daemon = serve({"a": BIG, "b": BIG}, simgpu(280), server={"max_wait": "1s"})
    done = threading.Event()

    def flow():
        while not done.is_set():
            assert daemon.chat("a", max_tokens=40).status == 200

    with daemon.busy("a"):  # requests in one batch end together, which would leave a gap to swap in
        flows = [background(flow) for _ in range(3)]
        wait_for(lambda: daemon.events("request"))
        other = background(use, daemon, "b")
        daemon.until("a", state="draining")
    other.result()
    done.set()
    for each in flows:
        each.result()
    asked = daemon.events("request", unit="b")[0]["start_time"]
    drained = daemon.events("state", unit="a", state="draining")[0]
    assert drained["time"] - asked > 0.9
    assert drained["why"] == "making room for b"


def test_outside_memory_counts_and_is_named(serve, simgpu):
    card = simgpu(280)
    daemon = serve({"a": SMALL, "b": SMALL}, card)
    use(daemon, "b")
    with card.hold(150) as game:
        use(daemon, "a")
        assert loaded(daemon) == {"a"}
        (outsider,) = [holder for holder in daemon.status()["gpus"][0]["holders"] if holder["kind"] == "outside"]
        assert (outsider["pid"], outsider["memory_bytes"]) == (game.pid, 150 * MIB)
        assert f"(another program, pid {game.pid}) holds 150 MiB" in daemon.ctl("status").stdout


def test_an_evicted_preload_comes_back_when_the_room_is_free(serve, simgpu):
    daemon = serve({"a": {"command": SMALL, "preload": True}, "big": {"command": BIG, "idle": "0.3s"}}, simgpu(280))
    daemon.until("a", state="ready")
    use(daemon, "big")
    wait_for(lambda: loaded(daemon) == {"a"})
    assert starts(daemon) == 3


def test_an_oom_frees_an_idle_neighbour_before_it_reduces_anything(serve, simgpu):
    daemon = serve({"a": SMALL, "big": {"command": BIG, "memory": "50MiB"}}, simgpu(260))
    use(daemon, "a", "big")
    assert daemon.events("crash")[-1]["remedy"] == "put a to sleep and retry unchanged"
    assert (loaded(daemon), daemon.unit("big")["profile"]["name"]) == ({"big"}, "full")


def test_the_full_profile_returns_at_the_first_cold_start_after_the_pressure(serve, simgpu):
    card = simgpu(280)
    daemon = serve({"big": BIG}, card)
    reduced = "c11264" if tools.is_llama_1_0() else "c10752"
    with card.hold(120):
        for _ in range(2):
            assert daemon.chat("big").headers["X-Supervisor-Profile"] == reduced
            daemon.act("big", "sleep")
        assert len(daemon.events("profile")) == 1
    assert daemon.chat("big").headers["X-Supervisor-Profile"] == "full"


def test_a_run_that_fit_squeezed_is_reduced_and_grows_back(serve, simgpu):
    card = simgpu(400)
    daemon = serve({"m": llama("-np 1 -ub 128 --fit-target 32", tools.tiny_model())}, card)
    with card.hold(200):
        assert daemon.chat("m").headers["X-Supervisor-Profile"] == "squeezed"
        assert daemon.unit("m")["profile"]["context"] < 32768
    wait_for(lambda: starts(daemon) == 2)
    profile = daemon.until("m", state="ready")["profile"]
    assert (profile["context"], profile["reduced"]) == (32768, False)
    daemon.stop()
    (incident,) = daemon.start().get("/control/report").json["incidents"]
    assert (incident["cause"], incident["crashes"], incident["reductions"]) == ("reduced", 0, 1)
    assert "others held GPU memory" in daemon.ctl("report").stdout
    assert "It started reduced" in daemon.ctl("doctor").stdout


def test_units_are_pinned_by_uuid_and_a_users_own_setting_is_honoured(serve, simgpu):
    card = simgpu(280, 280)
    units = {
        "a": {"command": BIG, "gpus": [1]},
        "b": {"command": f"CUDA_VISIBLE_DEVICES=0 {BIG}"},
        "cpu": llama("-ngl 0"),
    }
    daemon = serve(units, card)
    use(daemon, "a", "b", "cpu")
    assert loaded(daemon) == {"a", "b", "cpu"}
    gpus = daemon.status()["gpus"]
    assert [[holder["name"] for holder in gpu["holders"]] for gpu in gpus] == [["b"], ["a"]]
    visible = [psutil.Process(daemon.unit(name)["pid"]).environ()["CUDA_VISIBLE_DEVICES"] for name in units]
    assert visible == [gpus[1]["uuid"], "0", ""]
    assert not daemon.events("warning")


def test_a_hold_keeps_the_card_and_the_refusal_names_it(serve, simgpu):
    daemon = serve({"a": BIG, "b": BIG}, simgpu(280))
    daemon.act("a", "swap", hold="30m")
    daemon.amend(queue_timeout="0.3s")
    refusal = daemon.chat("b")
    assert (refusal.status, refusal.error["code"]) == (503, "queue_timeout")
    assert "the hold on a" in refusal.error["message"]
    daemon.amend(queue_timeout="10m")
    assert daemon.act("b", "swap").json["state"] == "ready"


@pytest.mark.parametrize("fault", ["gpu_hung", "gpu_lost", "gpu_unreadable"])
def test_a_driver_that_fails_costs_one_warning_and_units_take_turns(serve, simgpu, fault):
    card = simgpu(280)
    units = {name: llama("-ngl 99") for name in "ab"}
    if fault == "gpu_unreadable":
        if Path("/dev/nvidiactl").exists() or Path("/dev/kfd").exists():
            pytest.skip("this machine has a GPU")
        daemon = serve(units)
    else:
        daemon = serve({name: {"command": unit, "env": {"LD_PRELOAD": ""}} for name, unit in units.items()}, card)
        assert daemon.status()["gpus"]
        card.switch("hung") if fault == "gpu_hung" else card.resize()
        wait_for(lambda: not daemon.status()["gpus"])
    use(daemon, "a", "b", "a")
    assert loaded(daemon) == {"a"}
    assert [warning["code"] for warning in daemon.events("warning", unit=None)] == [fault]
    assert daemon.stop() == 0


def test_readings_return_after_a_hang_with_all_that_the_card_offers(serve, simgpu):
    card = simgpu(280)
    card.switch("hung")
    card.switch("hot")
    daemon = serve({"a": SMALL}, card)
    assert not daemon.status()["gpus"]
    card.switch("hung", on=False)
    (gpu,) = wait_for(lambda: daemon.status()["gpus"])
    assert (gpu["utilisation"], gpu["temperature"], gpu["power_watts"], gpu["throttled"]) == (99, 91, 350, ["thermal"])


def test_unified_memory_is_the_systems(serve, simgpu):
    card = simgpu(280)
    card.switch("unified")
    daemon = serve({"a": SMALL}, card)
    use(daemon, "a")
    assert daemon.status()["gpus"][0]["total_bytes"] == psutil.virtual_memory().total
    assert len(daemon.events("warning", code="gpu_unified_memory")) == 1


def test_nvml_is_released_when_all_sleep_and_nobody_watches(serve, simgpu):
    card = simgpu(280)
    daemon = serve({"a": SMALL}, card)
    use(daemon, "a")
    assert card.nvml_is_open
    daemon.act("a", "sleep")
    wait_for(lambda: not card.nvml_is_open)


def test_a_unit_evicted_by_a_swap_says_for_whom_and_is_marked_on_the_timeline(serve, simgpu):
    daemon = serve({"a": SMALL, "b": SMALL}, simgpu(280))
    use(daemon, "a")
    assert daemon.act("b", "swap").status == 200
    (stopping,) = daemon.events("state", unit="a", state="stopping")
    assert (stopping["reason"], stopping["why"]) == ("evicted", "making room for b")
    (mark,) = wait_for(lambda: daemon.get("/control/timeline").json["marks"])
    assert (mark["kind"], mark["unit"]) == ("swap", "a")
