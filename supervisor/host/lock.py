"""The lock that keeps two daemons out of one state folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(state_dir: Path) -> Iterator[None]:
    """Raises OSError if another daemon uses the folder."""
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (state_dir / "lock").open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise OSError(f"another llama-supervisor (pid {lock.read().strip()}) is using {state_dir}") from None
        lock.truncate(0)
        print(os.getpid(), file=lock, flush=True)
        yield


def is_used_by_another_daemon(state_dir: Path) -> bool:
    try:
        with (state_dir / "lock").open() as lock:
            if lock.read().strip() != str(os.getpid()):
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
