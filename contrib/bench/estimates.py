"""`plan` and the fall-back against what models of real size hold, on the simulated GPU.

The models take 17 GB in the cache, and a run needs 14 GiB of RAM. No prompt is read to its end, which would take
minutes on a CPU: the simulated GPU takes its scratch memory as the first full batch begins.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from contrib.bench.parts.card import MIB, REAL_SIZE
from tests.support import tools
from tests.support.daemon import Daemon, llama, wait_for
from tests.support.simgpu import SimGpu

CONTEXT_MIB, POOL_KIB_PER_TOKEN = 530, 128
"""The driver's context is an H100's."""
HEADROOM_MIB = 512
ESTIMATED = (
    ("dense", "-c 32768 -np 1"),
    ("dense", "-c 32768 -np 2 -fa on -ctk q4_0 -ctv q4_0"),
    ("dense", "-c 8192 -ngl 16"),
    ("moe", "-c 32768 -ncmoe 12"),
    ("dense", "-c 8192 -ub 2048"),
)
TOO_LARGE = ("-c 65536 -np 1", "-c 16384 -np 1 -b 8192 -ub 8192 -fa off")


@contextmanager
def supervised(model: str, flags: str, card_mib: int) -> Iterator[tuple[Daemon, SimGpu]]:
    file = tools.model_file("large", f"{model}.gguf", **getattr(REAL_SIZE, model))
    with tempfile.TemporaryDirectory(prefix="bench") as folder:
        card = SimGpu(Path(folder, "gpu"), card_mib)
        env = card.env | {"SIMGPU_CONTEXT_MIB": str(CONTEXT_MIB), "SIMGPU_POOL_KIB_PER_TOKEN": str(POOL_KIB_PER_TOKEN)}
        with closing(Daemon(Path(folder, "daemon"), env)) as daemon:
            yield daemon.configure({"m": llama(f"-ngl 99 --no-warmup {flags}", file)}).start(), card
            daemon.act("m", "stop", force=True)


def held_in_a_full_batch(daemon: Daemon) -> int:
    """In MiB."""
    unit = daemon.act("m", "start").json
    with daemon.unanswered("POST", "/completion", {"model": "m", "prompt": [300] * 4000, "n_predict": 1}):
        full = unit["memory_bytes"] + 0.9 * unit["profile"]["ubatch"] * POOL_KIB_PER_TOKEN * 1024
        return wait_for(lambda: (held := daemon.unit("m")["memory_bytes"]) >= full and held, timeout=300) // MIB


def main() -> None:
    misses = 0
    for model, flags in ESTIMATED:
        with supervised(model, flags, 24576) as (daemon, _):
            began = time.perf_counter()
            planned = daemon.get("/control/plan").json["units"][0]["memory_bytes"] // MIB
            seconds, held = time.perf_counter() - began, held_in_a_full_batch(daemon)
        print(f"{model} {flags}: planned {planned} MiB in {seconds:.1f} s, held {held}, {planned / held - 1:+.1%}")
        misses += planned < held if "-ub" in flags else abs(planned / held - 1) > 0.1
    for flags in TOO_LARGE:
        with supervised("dense", flags, REAL_SIZE.free_for_a_small_context) as (daemon, card):
            held_in_a_full_batch(daemon)
            crashes, profile, free = len(daemon.events("crash")), daemon.unit("m")["profile"]["name"], card.free_mib()
        print(f"dense {flags}: {crashes} crash, then {profile}, with {free} MiB free for a headroom of {HEADROOM_MIB}")
        misses += crashes != 1
    sys.exit(f"{misses} of these missed their target." if misses else 0)


if __name__ == "__main__":
    main()
