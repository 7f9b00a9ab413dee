"""Tells systemd how the daemon is doing, by the protocol of sd_notify(3)."""

import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress

import anyio

PRIVATE_VARIABLES = frozenset({"NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "CREDENTIALS_DIRECTORY"})
"""Children must not inherit these variables."""

# systemd drops a message longer than 4096 bytes, and a character takes up to four.
_MAX_STATUS_CHARACTERS = 1000
# A message is lost when systemd's queue is full, so one lost watchdog ping must not be fatal.
_PINGS_PER_PERIOD = 3


class Notifier:
    """Does nothing outside systemd. Sending never blocks and never raises."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        address = environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog_seconds = _watchdog_seconds(environ) if address else None

    def ready(self) -> None:
        """Start-up, or a reload, has finished."""
        self._send("READY=1")

    def status(self, text: str) -> None:
        """Set the line that `systemctl status` shows."""
        one_line = " ".join(text.replace("\0", " ").split())
        self._send(f"STATUS={one_line[:_MAX_STATUS_CHARACTERS]}")

    def reloading(self) -> None:
        """Must be followed by `ready`, even if the reload fails."""
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    async def keep_watchdog_fed(self) -> None:
        """Runs until cancelled, or returns at once if there is no watchdog. Stops with a stuck event loop."""
        while self._watchdog_seconds:
            self._send("WATCHDOG=1")
            await anyio.sleep(self._watchdog_seconds / _PINGS_PER_PERIOD)

    def _send(self, message: str) -> None:
        if not self._address:
            return
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.setblocking(False)
            sender.sendto(message.encode(errors="replace"), self._address)


def _watchdog_seconds(environ: Mapping[str, str]) -> float | None:
    our_pid = str(os.getpid())
    microseconds = environ.get("WATCHDOG_USEC", "")
    if environ.get("WATCHDOG_PID", our_pid) != our_pid or not microseconds.isdecimal():
        return None
    return int(microseconds) / 1e6 or None
