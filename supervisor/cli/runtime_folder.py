"""The daemon's Unix sockets. A logout or a cleaner of /tmp can remove their folder, so they are made again."""

import os
import shutil
import socket
import threading
from contextlib import suppress
from pathlib import Path

from supervisor.core.spec import ServerSpec
from supervisor.host.paths import make_runtime_dir, systemd_runtime_dir

SERVICE_LINK = "service"
"""Under systemd, a link to the control socket, by which the service file's ExecReload finds this daemon."""


class RuntimeFolder:
    """Every method blocks. The files are named after the daemon's TCP address, so whoever has that may replace them."""

    def __init__(self, server: ServerSpec, tcp: socket.socket) -> None:
        self._configured_socket = server.socket
        self._name = "{}-{}".format(*tcp.getsockname())
        self._control: tuple[Path, os.stat_result] | None = None
        self._unit_sockets: Path | None = None
        self._making = threading.Lock()

    def unit_sockets(self) -> Path:
        """A private folder for the servers' sockets."""
        with self._making:
            if not (self._unit_sockets and self._unit_sockets.is_dir()):
                self._unit_sockets = make_runtime_dir() / f"{self._name}.units"
                shutil.rmtree(self._unit_sockets, ignore_errors=True)
                self._unit_sockets.mkdir(mode=0o700)
            return self._unit_sockets

    def has_control_socket(self) -> bool:
        with suppress(OSError):
            return self._control is not None and os.path.samestat(self._control[0].stat(), self._control[1])
        return False

    def bind_control_socket(self) -> socket.socket:
        """Raises OSError, with what to do about it."""
        folder = self.unit_sockets().parent
        path = Path(self._configured_socket or folder / f"{self._name}.sock")
        _remove_if_stale(path)
        control = socket.socket(socket.AF_UNIX)
        try:
            control.bind(str(path))
        except OSError as error:
            control.close()
            remedy = "set [server] socket or XDG_RUNTIME_DIR"
            raise OSError(f"cannot make the control socket {path}: {error}; {remedy}") from None
        is_service = folder == systemd_runtime_dir()
        path.chmod(0o660 if is_service and not self._configured_socket else 0o600)
        self._control = path, path.stat()
        if is_service:
            (folder / SERVICE_LINK).unlink(missing_ok=True)
            (folder / SERVICE_LINK).symlink_to(path)
        return control

    def remove(self) -> None:
        if self._control and self.has_control_socket():
            self._control[0].unlink()
        if self._unit_sockets:
            shutil.rmtree(self._unit_sockets, ignore_errors=True)


def _remove_if_stale(path: Path) -> None:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == 0:
                raise OSError(f"another program answers at {path}; choose another [server] socket")
        path.unlink()
