"""Which GPUs each kind of command is read as using, and the notes on one that leaves it open."""

import shlex

import pytest

from supervisor.core.spec import UnitSpec
from supervisor.engines.gpu_notes import gpu_notes
from supervisor.engines.registry import engine_for

PROGRAMS = {
    "llama": "llama-server",
    "comfyui": "python main.py",
    "whisper": "whisper-server",
    "rpc": "ggml-rpc-server",
}


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for vendor in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{vendor}_VISIBLE_DEVICES", raising=False)


def engine(kind, line, gpus=None):
    """`line` is variables and then flags, as in a shell but without the program."""
    words = line.split()
    env = dict(word.split("=") for word in words if word[0].isupper() and "=" in word)
    command = (*PROGRAMS[kind].split(), *words[len(env) :])
    return engine_for(UnitSpec("u", kind, command, env=env, gpus=gpus))


@pytest.mark.parametrize(
    ("kind", "line", "gpus", "used"),
    [
        ("llama", "", None, None),
        ("llama", "--device CUDA2,cuda1", None, (2, 1)),
        ("llama", "LLAMA_ARG_DEVICE=ROCm1", None, (1,)),
        ("llama", "-sm none", None, (0,)),
        ("llama", "-sm none -mg 1", None, (1,)),
        ("llama", "-mg 1", None, None),
        ("llama", "LLAMA_ARG_SPLIT_MODE=none LLAMA_ARG_MAIN_GPU=2", None, (2,)),
        ("llama", "-dev CUDA2,CUDA0 -sm none -mg 1", None, (0,)),
        ("llama", "CUDA_VISIBLE_DEVICES=3,GPU-ab -dev CUDA1", None, ("GPU-ab",)),
        ("llama", "-sm none -mg 1", (3, 2), (2,)),
        ("llama", "HIP_VISIBLE_DEVICES=1", None, (1,)),
        ("llama", "HIP_VISIBLE_DEVICES=1", (2, 3), (3,)),
        ("llama", "ROCR_VISIBLE_DEVICES=2,0,1 HIP_VISIBLE_DEVICES=2,0 -dev ROCm1", None, (2,)),
        ("llama", "ROCR_VISIBLE_DEVICES=2,3 CUDA_VISIBLE_DEVICES=1", None, (3,)),
        ("llama", "CUDA_VISIBLE_DEVICES=1 HIP_VISIBLE_DEVICES=1", None, (1,)),
        ("llama", "HIP_VISIBLE_DEVICES=-1", None, None),
        ("llama", "CUDA_VISIBLE_DEVICES= -sm none", None, ()),
        ("llama", "-dev none -devd CUDA1", None, (1,)),
        ("llama", "--rpc a:1 -sm none -mg 1", None, None),
        ("llama", "--rpc a:1 -dev RPC0,CUDA1", None, (1,)),
        ("comfyui", "", None, (0,)),
        ("comfyui", "", (2, 1), (2,)),
        ("comfyui", "CUDA_VISIBLE_DEVICES=1,0", None, (1,)),
        ("comfyui", "CUDA_VISIBLE_DEVICES=1 --cuda-device=2", None, (2,)),
        ("comfyui", "--default-device 1", None, (1,)),
        ("comfyui", "--cuda-device 2 --default-device 1", None, (2,)),
        ("comfyui", "ROCR_VISIBLE_DEVICES=2,3 --cuda-device 1", None, (3,)),
        ("comfyui", "--cpu", None, ()),
        ("whisper", "", None, (0,)),
        ("whisper", "-dev 1", (0, 2), (2,)),
        ("whisper", "WHISPER_ARG_DEVICE=1", None, (1,)),
        ("whisper", "-ng -dev 1", None, ()),
        ("rpc", "", None, None),
        ("rpc", "-d CUDA2/CPU -d CUDA0", None, (2, 0)),
        ("rpc", "-d CPU", None, ()),
    ],
)
def test_the_gpus_that_a_command_uses(kind, line, gpus, used):
    assert engine(kind, line, gpus).traits.gpus == used


def test_gpus_replaces_the_daemons_own_variable(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert engine("llama", "-dev CUDA1", gpus=(1, 2)).traits.gpus == (2,)


@pytest.mark.parametrize(
    ("line", "split", "side_gpus"),
    [
        ("-ts 0,1", (0, 1), ()),
        ("LLAMA_ARG_TENSOR_SPLIT=3/1.5", (3, 1.5), ()),
        ("-ts 1,nan", (), ()),
        ("-ts many", (), ()),
        ("-sm none -ts 0,1", (), ()),
        ("--rpc a:1 -dev RPC0,CUDA0,CUDA1 -ts 5,2,1", (2, 1), ()),
        ("-dev CUDA0 -md d -devd CUDA1", (), (1,)),
        ("-dev CUDA0 -ot a=CPU,b=CUDA2", (), (2,)),
        ("-sm none -mg 1 --mmproj p", (), (0,)),
        ("-sm none -mg 1 --mmproj p --no-mmproj-offload", (), ()),
    ],
)
def test_proportions_and_what_lies_beside_the_model(line, split, side_gpus):
    traits = engine("llama", line).traits
    assert (traits.split, traits.side_gpus) == (split, side_gpus)


@pytest.mark.parametrize(
    ("kind", "line", "gpus", "said"),
    [
        ("llama", "-dev Vulkan1", None, "Vulkan1; add `gpus`"),
        ("llama", "-dev Vulkan1", (0,), None),
        ("llama", "GGML_VK_VISIBLE_DEVICES=1", None, "GGML_VK_VISIBLE_DEVICES; add `gpus`"),
        ("llama", "GGML_VK_VISIBLE_DEVICES=1", (0,), None),
        ("llama", "-dev CUDA1", None, None),
        ("llama", "-dev CUDA1", (1,), "numbered anew"),
        ("rpc", "-d Vulkan0", None, "add `gpus`"),
        ("comfyui", "--cuda-device 0", (1,), "overrides `gpus`, and puts it on GPU 0"),
        ("comfyui", "--cuda-device 1", (1,), None),
    ],
)
def test_notes_on_a_command_that_leaves_the_gpu_open(kind, line, gpus, said):
    read = engine(kind, line, gpus)
    assert [said in note for note in gpu_notes(read.spec, read.traits)] == ([True] if said else [])


@pytest.mark.parametrize(
    ("command", "gpus", "flag"),
    [
        ("docker run --gpus all image", (1,), "--gpus device=1"),
        ("sh -c 'exec /usr/bin/docker run --gpus all image'", (1, 2), """--gpus '"device=1,2"'"""),
        ("docker run -e NVIDIA_VISIBLE_DEVICES=all image", (1,), "--gpus device=1"),
        ("podman run --device nvidia.com/gpu=all image", (1,), "--device nvidia.com/gpu=1"),
        ("docker run --device /dev/kfd --device /dev/dri image", (1,), "-e ROCR_VISIBLE_DEVICES"),
        ("docker run --gpus all image", None, None),
        ("""docker run --gpus '"device=1"' image""", (1,), None),
        ("docker run --gpus all -e CUDA_VISIBLE_DEVICES image", (1,), None),
        ("podman run --device nvidia.com/gpu=1 image", (1,), None),
    ],
)
def test_a_container_is_told_how_to_keep_to_its_gpus(command, gpus, flag):
    read = engine_for(UnitSpec("u", "llama", (*shlex.split(command), "--port", "${PORT}"), gpus=gpus))
    flags = [note.partition(" with ")[2] for note in read.notes() if "`gpus`" in note]
    assert (flags, read.traits.gpus) == ([flag] if flag else [], gpus)


def test_a_variable_that_a_wrapper_sets_counts_as_the_units_own():
    command = ("nice", "env", "CUDA_VISIBLE_DEVICES=2,1", "llama-server", "-dev", "CUDA1")
    assert engine_for(UnitSpec("u", command=command)).traits.gpus == (1,)


def test_a_container_that_chooses_its_gpus_is_asked_to_name_them():
    spec = UnitSpec("u", command=("docker", "run", "--gpus", "device=1", "-p", "${PORT}:80", "image"))
    (note,) = gpu_notes(spec, engine_for(spec).traits)
    assert note.endswith("script or container; add `gpus`")
