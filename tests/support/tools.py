"""The real programs and models, installed or built on first use. Run this module to prepare them all.

The installer and the makers are imported only when needed: they are slow to load, and every stand-in process
that holds simulated GPU memory imports this module.
"""

import asyncio
import importlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from tests.support.cache import cached_folder, entry_path, fingerprint

MAKERS = Path(__file__).parent / "models"
SPEECH = MAKERS / "speech.wav"
"""espeak-ng saying "Hello, how are you today?", in 16 kHz mono."""
AGENT_TEMPLATE = MAKERS / "agent.jinja"


def conda_prefix(name: str, spec: str) -> Path:
    """A prefix of its own for one conda-forge package, since some of them cannot share one."""
    entry = f"{name}-{fingerprint(spec)}"

    def fill(folder: Path) -> None:
        from tests.support.conda import install_package

        # On a thread, because an async test has a loop running on this one.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, install_package(spec, folder, entry_path(entry))).result()

    return cached_folder(entry, fill, doing=f"Installing {spec} from conda-forge")


def model_file(maker: str, filename: str, **options: int) -> Path:
    """The file that models/`maker`.py writes, built again whenever that source changes."""

    def fill(folder: Path) -> None:
        importlib.import_module(f"tests.support.models.{maker}").write(folder / filename, **options)

    entry = f"{maker}-{fingerprint(MAKERS / f'{maker}.py', filename, repr(options))}"
    return cached_folder(entry, fill, doing=f"Building {filename}") / filename


def llama_prefix() -> Path:
    return conda_prefix("llama.cpp", "llama.cpp[version='==9222', build='cpu*']")


def llama_server() -> Path:
    """The build that LLAMA_SERVER names, or else conda-forge's."""
    chosen = os.environ.get("LLAMA_SERVER")
    return Path(chosen).absolute() if chosen else llama_prefix() / "bin" / "llama-server"


@cache
def is_llama_1_0() -> bool:
    """Whether the build under test is that release or a later one."""
    return b"--load-mode" in subprocess.run([llama_server(), "--help"], capture_output=True, check=True).stdout


def whisper_server() -> Path:
    return conda_prefix("whisper.cpp", "whisper.cpp[version='==1.8.3']") / "bin" / "whisper-server"


def nginx() -> Path:
    return conda_prefix("nginx", "nginx[version='==1.31.1']") / "sbin" / "nginx"


def ollama() -> Path:
    """Only its command line is used, as a client."""
    return conda_prefix("ollama", "ollama[version='==0.24.0', build='cpu*']") / "bin" / "ollama"


def smol_model() -> Path:
    """SmolLM2-135M-Instruct at Q8_0, for when the answer matters."""
    return model_file("smol", "SmolLM2-135M-Instruct-Q8_0.gguf")


def tiny_model() -> Path:
    """Random weights, with 8 KiB of KV cache a token so that -c steers its memory. Set `max_tokens`: it never stops."""
    return model_file("tiny", "tiny.gguf", heads=4, head_length=256)


def fast_model() -> Path:
    """As `tiny_model`, with 0.5 KiB a token: for long prompts and long replies."""
    return model_file("tiny", "fast.gguf", heads=2, head_length=32)


def hybrid_model() -> Path:
    """Random weights, with 8 KiB of KV cache a token, and 13 MiB of recurrent state a slot."""
    return model_file("uneven", "hybrid.gguf")


def sliding_window_model() -> Path:
    """Random weights, with 8 KiB of KV cache a token, and 40 KiB more for each token of the window."""
    return model_file("uneven", "window.gguf", window=1024)


def projector() -> Path:
    """Lets `tiny_model` and `fast_model` take images, at 4 tokens each."""
    return model_file("projector", "mmproj.gguf")


def whisper_model() -> Path:
    return model_file("whisper", "ggml-tiny.bin")


def prepare_all() -> None:
    from tests.support.simgpu.cards import libraries

    models = (tiny_model, fast_model, smol_model, whisper_model)
    for prepare in (llama_server, whisper_server, nginx, ollama, *models, libraries):
        print(prepare())


if __name__ == "__main__":
    prepare_all()
