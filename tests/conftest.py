import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import settings

from tests.support.daemon import Daemon
from tests.support.quick import QuickTier
from tests.support.simgpu import SimGpu

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell has background jobs ignore SIGINT, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# With it, each of several hundred daemons and CLI calls would compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# aiohttp loads every public certificate as it is imported, and no test talks to a public host.
NO_PUBLIC_CERTIFICATES = {"SSL_CERT_FILE": os.devnull}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip every test that needs a process, and fetch nothing")


def pytest_configure(config):
    if config.getoption("quick"):
        config.pluginmanager.register(QuickTier())


@pytest.fixture
def new_daemon(tmp_path):
    """Makes daemons that have yet to be configured and started. None may log a traceback."""
    made = []

    def make(env=None):
        made.append(Daemon(tmp_path / f"daemon{len(made)}", NO_PUBLIC_CERTIFICATES | (env or {})))
        return made[-1]

    yield make
    for daemon in made:
        daemon.close()
    for log in (daemon.log.read_text() for daemon in made if daemon.log.exists()):
        print(log[-20000:])
        assert "Traceback" not in log


@pytest.fixture
def serve(new_daemon):
    """Starts a daemon. With `card`, on that simulated GPU, and with a headroom to match its size."""

    def start(units, card=None, env=None, **tables):
        if card:
            tables.setdefault("gpu", {"headroom": "32MiB"})
        return new_daemon((card.env if card else {}) | (env or {})).configure(units, **tables).start()

    return start


@pytest.fixture
def simgpu(tmp_path):
    return lambda *sizes_mib: SimGpu(tmp_path / "gpu", *sizes_mib)


@pytest.fixture
def background():
    """Calls a function on another thread, and returns its future."""
    pool = ThreadPoolExecutor(64)
    yield pool.submit
    pool.shutdown(wait=False, cancel_futures=True)
