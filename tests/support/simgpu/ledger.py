"""Python's side of the ledger that ledger.h describes."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TextIO

MIB = 1 << 20


@contextmanager
def _locked_cards(folder: Path) -> Iterator[TextIO]:
    with (folder / "cards").open("r+") as cards:
        fcntl.flock(cards, fcntl.LOCK_EX)
        yield cards


def set_sizes(folder: Path, sizes_mib: tuple[int, ...]) -> None:
    (folder / "held").mkdir(parents=True, exist_ok=True)
    (folder / "cards").touch()
    with _locked_cards(folder) as cards:
        # One padded write in place: NVML reads without the lock, and an empty file means a lost GPU.
        cards.write(" ".join(map(str, sizes_mib)).ljust(64))


def free_bytes(folder: Path, card: int) -> int:
    with _locked_cards(folder) as cards:
        total = int(cards.read().split()[card]) * MIB
        return max(0, total - sum(map(_held_bytes, (folder / "held").glob(f"*.{card}"))))


def _held_bytes(path: Path) -> int:
    with path.open() as claim:
        try:
            fcntl.flock(claim, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(claim.read() or 0)
        return 0  # its holder has died


@cache
def _open_claim(path: Path) -> int:
    claim = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    fcntl.flock(claim, fcntl.LOCK_EX)
    return claim


def first_visible_card() -> int:
    """The card that CUDA would call 0 in this process. backend.c numbers them in the same way."""
    name = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if name.startswith("GPU-"):
        return int(name[-1])
    fastest = 0 if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" else int(os.environ.get("SIMGPU_FASTEST", "0"))
    return sorted(range(4), key=lambda card: card != fastest)[int(name)]


def take(mib: int, card: int = 0) -> None:
    """Set what this process holds on `card` of $SIMGPU_DIR, until it exits or calls again. Never refused."""
    claim = _open_claim(Path(os.environ["SIMGPU_DIR"], "held", f"{os.getpid()}.{card}"))
    os.pwrite(claim, b"%020d" % (mib * MIB), 0)
