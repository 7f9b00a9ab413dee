"""Where the daemon keeps things. The CLI imports this too, so it must import quickly."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

APP = "llama-supervisor"
SERVICE_LINK = "service"
"""In a systemd service's runtime folder: a link to its control socket, which the service file's ExecReload names."""


def default_state_dir() -> Path:
    if from_systemd := os.environ.get("STATE_DIRECTORY"):
        return Path(from_systemd.split(":")[0])
    from platformdirs import user_state_path

    return user_state_path(APP)


def runtime_dirs() -> list[Path]:
    """Where a daemon's control socket may be: this user's folders first, and then the system service's."""
    session = os.environ.get("XDG_RUNTIME_DIR")
    own = [Path(session, APP)] if session and Path(session).is_dir() else []
    return [*own, Path(tempfile.gettempdir(), f"{APP}-{os.getuid()}"), Path("/run", APP)]


def is_trusted(folder: Path) -> bool:
    """Anybody can make a folder under /tmp, and could impersonate the daemon there."""
    return folder.parent == Path("/run") or folder.lstat().st_uid == os.getuid()


def systemd_runtime_dir() -> Path | None:
    return Path(folders.split(":")[0]) if (folders := os.environ.get("RUNTIME_DIRECTORY")) else None


def make_runtime_dir() -> Path:
    """The service's folder, unless that has been removed and only systemd may make it; or else this user's."""
    if folder := systemd_runtime_dir():
        with suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            return folder
    folder = runtime_dirs()[0]
    folder.mkdir(mode=0o700, exist_ok=True)
    if not is_trusted(folder):
        raise PermissionError(f"{folder} belongs to another user; set XDG_RUNTIME_DIR to a folder of your own")
    return folder


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old content or the new, also after a power cut. Only the owner can read it."""
    unfinished = path.with_name(f"{path.name}.tmp")
    try:
        with open(unfinished, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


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
