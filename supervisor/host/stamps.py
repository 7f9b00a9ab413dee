"""Tells whether files or settings have changed, without reading the files whole."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

Stamp = tuple[str, int, int]
"""A file's real path, size and modification time."""


def stamps(files: Sequence[Path]) -> list[Stamp]:
    present = ((file.resolve(), file.stat()) for file in files if os.path.isfile(file))  # noqa: PTH113  (never raises)
    return [(str(file), stat.st_size, stat.st_mtime_ns) for file, stat in present]


def exact_stamps(files: Sequence[Path]) -> list[object]:
    """Adds each file's ctime, which detects a replacement with the same size and mtime."""
    return [(*stamp, Path(stamp[0]).stat().st_ctime_ns) for stamp in stamps(files)]


def head_of(file: Path, size: int = 64 << 10) -> bytes:
    with file.open("rb") as opened:
        return opened.read(size)


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
