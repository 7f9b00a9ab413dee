"""Things that are slow to make, made once in the user's cache folder."""

import fcntl
import hashlib
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path


def fingerprint(*inputs: str | Path) -> str:
    """A short name for these strings and the contents of these files."""
    digest = hashlib.sha256()
    for item in inputs:
        digest.update(item.read_bytes() if isinstance(item, Path) else item.encode())
    return digest.hexdigest()[:12]


def entry_path(name: str) -> Path:
    return user_cache_path("llama-supervisor") / "tools" / name


def cached_folder(name: str, fill: Callable[[Path], None], *, doing: str) -> Path:
    """The cache's folder `name`. It is filled under another name, so it exists only once it is complete."""
    folder = entry_path(name)
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with entry_path(f"{name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another process to prepare {name}", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print(f"{doing} (once, into {folder})", file=sys.stderr)
            partial = entry_path(f"{name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            fill(partial)
            partial.rename(folder)
    return folder
