"""The notifier, heard through a real datagram socket."""

import asyncio
import os
import selectors
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from supervisor.host.systemd import Notifier


class Manager:
    """Listens as systemd does."""

    def __init__(self, listener: socket.socket, address: str) -> None:
        listener.bind(address.replace("@", "\0"))
        listener.setblocking(False)
        self.listener = listener
        self.address = address

    def notifier(self, **environ: str) -> Notifier:
        return Notifier({"NOTIFY_SOCKET": self.address, **environ})

    def heard(self) -> list[str]:
        messages = []
        with suppress(BlockingIOError):
            while True:
                messages.append(self.listener.recv(1 << 16).decode())
        return messages


@pytest.fixture
def listener() -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        yield listener


@pytest.fixture
def manager(listener: socket.socket) -> Manager:
    return Manager(listener, f"@llama-supervisor-test-{uuid.uuid4()}")


class LeapingClock(selectors.SelectSelector):
    """Where an event loop would wait, its time passes at once."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self.now += timeout or 0
        return super().select(0)

    def new_loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.SelectorEventLoop(self)
        loop.time = lambda: self.now
        return loop


def feeds_until_cancelled(notifier: Notifier, seconds: float) -> bool:
    async def feed() -> bool:
        with anyio.move_on_after(seconds) as scope:
            await notifier.keep_watchdog_fed()
        return scope.cancelled_caught

    return anyio.run(feed, backend_options={"loop_factory": LeapingClock().new_loop})


def test_a_life_is_reported_in_order(manager: Manager) -> None:
    notifier = manager.notifier()
    notifier.ready()
    notifier.status("coder: ready")
    notifier.stopping()
    assert manager.heard() == ["READY=1", "STATUS=coder: ready", "STOPPING=1"]


def test_the_socket_may_be_a_file(listener: socket.socket, tmp_path_factory: pytest.TempPathFactory) -> None:
    manager = Manager(listener, str(tmp_path_factory.mktemp("sd") / "notify"))
    manager.notifier().ready()
    assert manager.heard() == ["READY=1"]


def test_reloading_carries_the_monotonic_clock(manager: Manager) -> None:
    before = time.clock_gettime_ns(time.CLOCK_MONOTONIC) // 1000
    manager.notifier().reloading()
    after = time.clock_gettime_ns(time.CLOCK_MONOTONIC) // 1000
    [message] = manager.heard()
    assert before <= int(message.removeprefix("RELOADING=1\nMONOTONIC_USEC=")) <= after


def test_a_status_stays_one_assignment(manager: Manager) -> None:
    manager.notifier().status("failed:\nSTOPPING=1\0 \udcff")
    assert manager.heard() == ["STATUS=failed: STOPPING=1 ?"]


def test_a_long_status_is_cut_to_what_systemd_accepts(manager: Manager) -> None:
    manager.notifier().status("🦙" * 5000)
    [message] = manager.heard()
    assert message.startswith("STATUS=🦙")
    assert len(message.encode()) < 4096


def test_a_manager_that_does_not_read_blocks_nothing(manager: Manager) -> None:
    notifier = manager.notifier()
    attempts = int(Path("/proc/sys/net/unix/max_dgram_qlen").read_text()) + 100
    for _ in range(attempts):
        notifier.status("busy")
    assert 0 < len(manager.heard()) < attempts


def test_a_manager_that_was_away_hears_later_messages(listener: socket.socket) -> None:
    address = f"@llama-supervisor-test-{uuid.uuid4()}"
    notifier = Notifier({"NOTIFY_SOCKET": address})
    notifier.status("lost")
    manager = Manager(listener, address)
    notifier.ready()
    assert manager.heard() == ["READY=1"]


def test_only_the_given_environment_counts(manager: Manager, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("NOTIFY_SOCKET", manager.address)
    notifier = Notifier({"WATCHDOG_USEC": "1000"})
    notifier.ready()
    assert not feeds_until_cancelled(notifier, 5)
    assert manager.heard() == []


@pytest.mark.parametrize("names_us", [True, False])
def test_the_watchdog_is_fed_more_than_once_a_period(manager: Manager, names_us: bool) -> None:
    owner = {"WATCHDOG_PID": str(os.getpid())} if names_us else {}
    assert feeds_until_cancelled(manager.notifier(WATCHDOG_USEC="900000", **owner), 0.85)
    assert manager.heard() == ["WATCHDOG=1"] * 3


@pytest.mark.parametrize(
    "environ",
    [{}, {"WATCHDOG_USEC": "0"}, {"WATCHDOG_USEC": "soon"}, {"WATCHDOG_USEC": "1000", "WATCHDOG_PID": "0"}],
    ids=["unset", "zero", "not a number", "for another process"],
)
def test_without_a_watchdog_feeding_returns_at_once(manager: Manager, environ: dict[str, str]) -> None:
    assert not feeds_until_cancelled(manager.notifier(**environ), 5)
    assert manager.heard() == []
