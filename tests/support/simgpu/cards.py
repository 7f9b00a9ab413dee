"""A test's own set of simulated cards."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.cache import cached_folder, fingerprint
from tests.support.simgpu import ledger
from tests.support.tools import llama_prefix

SOURCE = Path(__file__).resolve().parent
CHECKOUT = SOURCE.parents[2]
BACKEND, NVML, CUDA = "libggml-sim.so", "libnvidia-ml.so.1", "libcuda-sim.so"


def libraries() -> Path:
    """The folder with the ggml backend and the stand-ins for NVML and the CUDA driver."""
    prefix = llama_prefix()

    def fill(folder: Path) -> None:
        # Lazy binding lets the backend be preloaded into programs that have no ggml.
        compiler = ["cc", "-shared", "-fPIC", "-O1", "-Wl,-z,lazy", f"-I{prefix}/include"]
        for source, library in (("backend.c", BACKEND), ("nvml.c", NVML), ("cuda.c", CUDA)):
            subprocess.run([*compiler, SOURCE / source, "-o", folder / library], check=True)

    version = fingerprint(prefix.name, Path(__file__), *sorted(SOURCE.glob("*.[ch]")))
    return cached_folder(f"simgpu-{version}", fill, doing="Compiling the simulated GPU")


class SimGpu:
    """One card for each size. A process sees them if it starts with `env` among its variables."""

    def __init__(self, folder: Path, *sizes_mib: int) -> None:
        self.folder = folder.resolve()
        built = libraries()
        self.env = {"SIMGPU_DIR": str(self.folder), "LD_PRELOAD": str(built / BACKEND), "LD_LIBRARY_PATH": str(built)}
        self.resize(*sizes_mib)

    def switch(self, condition: str, *, on: bool = True) -> None:
        """Make NVML "hung", "slow", "unified" or "hot"."""
        (self.folder / condition).touch() if on else (self.folder / condition).unlink()

    @property
    def nvml_is_open(self) -> bool:
        return (self.folder / "nvml-open").read_text() == "yes"

    def resize(self, *sizes_mib: int) -> None:
        """Takes effect in running programs too. With no sizes, NVML reports the GPU as lost."""
        ledger.set_sizes(self.folder, sizes_mib)

    def free_mib(self, card: int = 0) -> int:
        return ledger.free_bytes(self.folder, card) // ledger.MIB

    @contextmanager
    def hold(self, mib: int, card: int = 0) -> Iterator[subprocess.Popen[bytes]]:
        """An outside program occupies memory, as a game or a training run would."""
        command = [sys.executable, "-m", "tests.support.simgpu", "hold", str(mib), "--card", str(card)]
        with subprocess.Popen(command, cwd=CHECKOUT, env=os.environ | self.env, stdout=subprocess.PIPE) as holder:
            try:
                if not (holder.stdout and holder.stdout.readline()):
                    raise RuntimeError(f"the holder exited with status {holder.wait()}")
                yield holder
            finally:
                holder.kill()
