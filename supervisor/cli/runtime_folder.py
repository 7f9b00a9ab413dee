"""The daemon's Unix sockets. A logout or a cleaner of /tmp can remove their folder, so they are made again."""

import os
import shutil
import socket
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import anyio
from anyio.abc import TaskStatus

from supervisor.cli.web_server import Listen
from supervisor.core.spec import ServerSpec
from supervisor.host.blocking import in_thread
from supervisor.host.paths import SERVICE_LINK, make_runtime_dir, systemd_runtime_dir
from supervisor.runtime.bus import Bus

CHECK_EVERY = 2.0
_SUBJECT = "the runtime folder"


class RuntimeFolder:
    """The files are named after the daemon's TCP address, so whoever has that may replace them. Plain methods block."""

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

    def _has_control_socket(self) -> bool:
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

    async def keep_listening(
        self, control: socket.socket, listen: Listen, bus: Bus, task_status: TaskStatus[None]
    ) -> None:
        """Answers on the control socket, and on a new one whenever its file is gone. Runs until cancelled."""
        with ExitStack() as listening:
            listening.enter_context(listen(control))
            task_status.started()
            last_problem = None
            while True:
                await anyio.sleep(CHECK_EVERY)
                try:
                    if not await in_thread(_SUBJECT, self._has_control_socket):
                        control, last_problem = await in_thread(_SUBJECT, self.bind_control_socket), None
                        listening.close()
                        listening.enter_context(listen(control))
                        self._warn_if_out_of_reach(bus)
                except OSError as error:
                    if str(error) != last_problem:
                        bus.warn("control_socket_lost", f"supervisorctl cannot find the daemon: {error}")
                    last_problem = str(error)

    def _warn_if_out_of_reach(self, bus: Bus) -> None:
        if (folder := systemd_runtime_dir()) and self._unit_sockets and self._unit_sockets.parent != folder:
            bus.warn("control_socket_lost", f"{folder} was removed, so supervisorctl needs a restart of the service")

    async def remove(self) -> None:
        def remove() -> None:
            if self._control and self._has_control_socket():
                self._control[0].unlink()
            if self._unit_sockets:
                shutil.rmtree(self._unit_sockets, ignore_errors=True)

        with anyio.move_on_after(CHECK_EVERY, shield=True), suppress(OSError):
            await in_thread(_SUBJECT, remove)


def _remove_if_stale(path: Path) -> None:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == 0:
                raise OSError(f"another program answers at {path}; choose another [server] socket")
        path.unlink()
