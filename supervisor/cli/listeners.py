"""The sockets that the daemon answers on."""

import os
import shutil
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from supervisor.config.reader import split_address
from supervisor.core.spec import Config, ServerSpec
from supervisor.host.paths import make_runtime_dir

BACKLOG = 1024


def listen_on(address: str, config: Config) -> socket.socket:
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    also_ipv4 = host == "::" and not config.more_addresses  # as llama-server has it
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=also_ipv4)
    except OSError as error:
        raise OSError(f"cannot listen on {address}: {error.strerror}") from None


@contextmanager
def daemon_sockets(config: Config) -> Iterator[tuple[socket.socket, socket.socket, Path]]:
    """Binds TCP first: the daemon that has the address may replace the socket files named after it."""
    server = config.server
    with listen_on(server.listen, config) as tcp, socket.socket(socket.AF_UNIX) as control:
        stem = make_runtime_dir() / "{}-{}".format(*tcp.getsockname())
        control_path, unit_sockets = Path(server.socket or f"{stem}.sock"), Path(f"{stem}.units")
        shutil.rmtree(unit_sockets, ignore_errors=True)
        unit_sockets.mkdir(mode=0o700)
        if control_path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(control_path)) == 0:
                    raise OSError(f"another program answers at {control_path}; choose another [server] socket")
            control_path.unlink()
        try:
            control.bind(str(control_path))
        except OSError as error:
            remedy = "set [server] socket or XDG_RUNTIME_DIR"
            raise OSError(f"cannot make the control socket {control_path}: {error}; {remedy}") from None
        try:
            control_path.chmod(0o600 if server.socket or "RUNTIME_DIRECTORY" not in os.environ else 0o660)
            yield tcp, control, unit_sockets
        finally:
            control_path.unlink(missing_ok=True)
            shutil.rmtree(unit_sockets, ignore_errors=True)


def tls_context(server: ServerSpec) -> ssl.SSLContext | None:
    if not server.tls_cert:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(server.tls_cert, server.tls_key)
    except OSError as error:
        raise OSError(f"cannot use {server.tls_cert} and {server.tls_key} for TLS: {error}") from None
    return context
