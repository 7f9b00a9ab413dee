"""The card that the GPU benchmark runs on, real or simulated, and the models and sizes that suit it."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from contrib.bench.parts import ballast
from tests.support import tools
from tests.support.simgpu import SimGpu
from tests.support.simgpu.cards import CUDA, libraries

MIB = 1 << 20
SIMULATED_MIB = 2000


@dataclass(frozen=True)
class Scale:
    """Memory is in MiB, and prompts are in tokens."""

    dense: dict[str, int]
    moe: dict[str, int]
    free_for_a_small_context: int
    free_for_part_of_the_weights: int
    free_for_no_cuda_context: int
    free_for_everything: int
    headroom: int
    prompt: int
    conversation: int


REAL_SIZE = Scale(
    dense={"words": 128000, "layers": 32, "width": 4096, "feed": 14336, "kv_heads": 8},
    moe={"words": 128000, "layers": 24, "width": 2048, "feed": 768, "kv_heads": 4, "experts": 64},
    free_for_a_small_context=12000,
    free_for_part_of_the_weights=6000,
    free_for_no_cuda_context=100,
    free_for_everything=13500,
    headroom=512,
    prompt=10000,
    conversation=30000,
)
SMALL = Scale(
    dense={"words": 1000, "layers": 4, "width": 256, "feed": 2048, "kv_heads": 2},
    moe={"words": 1000, "layers": 16, "width": 128, "feed": 64, "kv_heads": 1, "experts": 16},
    free_for_a_small_context=200,
    free_for_part_of_the_weights=20,
    free_for_no_cuda_context=4,
    free_for_everything=900,
    headroom=32,
    prompt=1500,
    conversation=3000,
)


@dataclass(frozen=True)
class Card:
    handle: Any
    driver: str
    scale: Scale

    @property
    def name(self) -> str:
        return pynvml.nvmlDeviceGetName(self.handle)

    @property
    def dense(self) -> Path:
        return tools.model_file("large", "dense.gguf", **self.scale.dense)

    @property
    def moe(self) -> Path:
        return tools.model_file("large", "moe.gguf", **self.scale.moe)

    def free_mib(self) -> int:
        return pynvml.nvmlDeviceGetMemoryInfo(self.handle).free // MIB

    def job(self, mib: int) -> list[str]:
        """A command that fails unless it can allocate so much."""
        return [sys.executable, ballast.__file__, self.driver, "need", str(mib)]

    @contextmanager
    def leaving_free(self, mib: int) -> Iterator[None]:
        command = [sys.executable, ballast.__file__, self.driver, "leave", str(mib)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            if not (holder.stdout and holder.stdout.readline()):
                sys.exit("The ballast could not use the card.")
            yield


def real_card(index: int) -> Card:
    """Confines every later child process to it."""
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        sys.exit(f"NVIDIA card {index} cannot be read ({error}). With no card, add --simulated.")
    os.environ["CUDA_VISIBLE_DEVICES"] = pynvml.nvmlDeviceGetUUID(handle)
    if not (server := os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")):
        sys.exit("Put a CUDA build of llama-server on PATH, or name it with LLAMA_SERVER=PATH.")
    os.environ["LLAMA_SERVER"] = server
    if "CUDA0" not in subprocess.run([server, "--list-devices"], capture_output=True, text=True, check=False).stdout:
        sys.exit(f"{server} lists no CUDA device. Name a CUDA build with LLAMA_SERVER=PATH.")
    return Card(handle, "libcuda.so.1", REAL_SIZE)


def simulated_card() -> Card:
    """Inside `rerun_on_a_simulated_card`."""
    return Card(real_card(0).handle, str(libraries() / CUDA), SMALL)


def rerun_on_a_simulated_card(folder: Path) -> int:
    """A process finds the simulated driver only if it was started with it."""
    env = os.environ | SimGpu(folder, SIMULATED_MIB).env | {"LLAMA_SERVER": str(tools.llama_server())}
    return subprocess.run(sys.orig_argv, env=env, check=False).returncode
