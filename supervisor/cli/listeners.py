"""The TCP sockets that the daemon answers on."""

import socket
import ssl

from supervisor.config.reader import split_address
from supervisor.core.spec import Config, ServerSpec

BACKLOG = 1024


def listen_on(address: str, config: Config) -> socket.socket:
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    also_ipv4 = host == "::" and not config.more_addresses  # as llama-server has it
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=also_ipv4)
    except OSError as error:
        raise OSError(f"cannot listen on {address}: {error.strerror}") from None


def tls_context(server: ServerSpec) -> ssl.SSLContext | None:
    if not server.tls_cert:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(server.tls_cert, server.tls_key)
    except OSError as error:
        raise OSError(f"cannot use {server.tls_cert} and {server.tls_key} for TLS: {error}") from None
    return context


def url_of(bound: socket.socket, *, has_tls: bool) -> str:
    """For a client on this machine."""
    host, port = bound.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{'https' if has_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
