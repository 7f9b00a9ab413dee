"""Real servers on several simulated cards: each is counted where it runs."""

import json

import pytest

from tests.support import tools
from tests.support.daemon import free_port, llama, needs_llama_1_0, standin, wait_for

SECOND_IS_FASTEST = {"SIMGPU_FASTEST": "1"}


def big(flags="", **env):
    """Takes over 200 MiB."""
    return {"command": llama(f"-c 24576 -ub 128 -ngl 99 {flags}", tools.tiny_model()), "env": env}


def comfy(*flags, **keys):
    return {"kind": "comfyui", "command": standin("comfyui", *flags)} | keys


def loaded(daemon):
    return {unit["name"] for unit in daemon.status()["units"] if unit["state"] == "ready"}


def use(daemon, *names):
    for name in names:
        assert daemon.chat(name).status == 200


def render(daemon, until="/"):
    job = {"prompt": {"1": {"class_type": "Lab", "inputs": {"until": str(until)}}}}
    assert daemon.post("/upstream/comfy/prompt", job).status == 200


def seen_on(daemon, name):
    def stored():
        daemon.status()  # which reads the GPUs
        file = daemon.state_dir / "state.json"
        return file.exists() and json.loads(file.read_text())["units"][name]["learned"].get("seen_on")

    return wait_for(stored)


@pytest.mark.parametrize(
    ("flags", "env", "keys", "cards"),
    [
        ("--device CUDA2,CUDA1", {}, {}, [1, 2]),
        ("-sm none -mg 1", {}, {}, [1]),
        ("-ts 0,1", {}, {}, [1]),
        ("", {"LLAMA_ARG_SPLIT_MODE": "none", "CUDA_VISIBLE_DEVICES": "2,0"}, {}, [2]),
        ("-dev CUDA1", {}, {"gpus": [0, 2]}, [2]),
    ],
)
def test_a_unit_leaves_alone_the_card_that_its_flags_leave_out(serve, simgpu, flags, env, keys, cards):
    daemon = serve({"first": big() | {"gpus": [0]}, "other": big(flags, **env) | keys}, simgpu(320, 320, 320))
    use(daemon, "first", "other", "first", "other")
    assert (loaded(daemon), seen_on(daemon, "other")) == ({"first", "other"}, cards)
    assert len(daemon.events("state", state="starting")) == 2
    assert not daemon.events("warning") + daemon.events("crash")


def test_a_draft_model_has_its_own_card_counted(serve, simgpu):
    draft = f"-dev CUDA2 -md {tools.tiny_model()} -devd CUDA1 -ngld 99"
    daemon = serve({"first": big() | {"gpus": [0]}, "m": big(draft)}, simgpu(320, 600, 320))
    use(daemon, "first", "m")
    assert (loaded(daemon), seen_on(daemon, "m")) == ({"first", "m"}, [1, 2])
    assert not daemon.events("warning", code="wrong_gpu")


@pytest.mark.parametrize("unit", [{"CUDA_VISIBLE_DEVICES": "0"}, {"LLAMA_ARG_DEVICE": "CUDA0"}])
def test_cudas_first_card_is_the_drivers_second(serve, simgpu, unit):
    units = {"m": big(**unit), "first": big() | {"gpus": [0]}, "second": big() | {"gpus": [1]}}
    daemon = serve(units, simgpu(320, 320), SECOND_IS_FASTEST)
    use(daemon, "m")
    assert seen_on(daemon, "m") == [1]
    (warning,) = daemon.events("warning", code="wrong_gpu", unit="m")
    assert "expected on GPU 0, but runs on GPU 1" in warning["message"]

    daemon.stop()
    use(daemon.start(), "first", "second", "m")
    assert loaded(daemon) == {"first", "m"}
    assert not daemon.events("warning") + daemon.events("crash")


def test_in_the_order_of_the_bus_the_numbers_agree(serve, simgpu):
    units = {"m": big(CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER="PCI_BUS_ID")}
    use(daemon := serve(units, simgpu(320, 320), SECOND_IS_FASTEST), "m")
    assert (seen_on(daemon, "m"), daemon.events("warning")) == ([0], [])


@pytest.mark.parametrize(
    ("flags", "keys", "free_card"),
    [((), {}, 1), ((), {"memory": "300MiB"}, 1), (("--default-device", 1), {}, 0), (("--cuda-device", 1), {}, 0)],
)
def test_a_model_answers_on_one_card_while_comfyui_renders_on_the_other(
    serve, simgpu, tmp_path, flags, keys, free_card
):
    daemon = serve({"comfy": comfy(*flags, **keys), "m": big(f"-dev CUDA{free_card}")}, simgpu(320, 320))
    use(daemon, "m")
    render(daemon, until=tmp_path / "never")
    use(daemon, "m")
    assert (loaded(daemon), seen_on(daemon, "comfy")) == ({"comfy", "m"}, [1 - free_card])
    assert len(daemon.events("state", state="starting")) == 2


def test_comfyuis_memory_moves_to_the_card_that_it_is_seen_on(serve, simgpu):
    units = {"comfy": comfy("--cuda-device", 0, memory="200MiB")}
    units |= {"first": big() | {"gpus": [0]}, "second": big() | {"gpus": [1]}}
    daemon = serve(units, simgpu(320, 320), SECOND_IS_FASTEST)
    render(daemon)
    assert seen_on(daemon, "comfy") == [1]
    use(daemon, "first", "second")
    render(daemon)
    assert loaded(daemon) == {"comfy", "first"}
    assert not daemon.events("crash")


def test_whisper_takes_only_the_first_card(serve, simgpu):
    ears = {"kind": "whisper", "command": f"{tools.whisper_server()} -m {tools.whisper_model()} -t 1"}
    daemon = serve({"ears": ears, "m": big() | {"gpus": [1]}}, simgpu(600, 320))
    use(daemon, "m")
    daemon.act("ears", "start")
    assert (loaded(daemon), seen_on(daemon, "ears")) == ({"ears", "m"}, [0])


@needs_llama_1_0
def test_a_worker_takes_only_the_card_that_it_lends(serve, simgpu):
    command = f"{tools.llama_server().with_name('ggml-rpc-server')} -p {free_port()} -d CUDA1"
    units = {"worker": {"kind": "rpc", "command": command, "preload": False}, "m": big() | {"gpus": [0]}}
    use(daemon := serve(units, simgpu(320, 320)), "m")
    daemon.act("worker", "start")
    assert (loaded(daemon), seen_on(daemon, "worker")) == ({"worker", "m"}, [1])


def test_check_and_the_daemon_say_that_gpus_does_not_reach_a_container(serve):
    daemon = serve({"boxed": {"command": "docker run --gpus all -p ${PORT}:8080 image", "gpus": [1]}})
    assert "--gpus device=1" in daemon.ctl("check", daemon.config).stdout
    assert any("--gpus device=1" in event["message"] for event in daemon.events("warning", code="config"))
