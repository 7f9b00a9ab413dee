"""A lease on a file makes every other program's `open` of it wait, as a lost mount does."""

import fcntl
import shutil
import signal
import sys
import time
from contextlib import contextmanager

import pytest

from supervisor.recorder.schema import FILE_NAME
from tests.recorder.test_recorder import rows, with_history
from tests.support import tools
from tests.support.daemon import llama, wait_for

IMPATIENT_DAEMON = """
from supervisor.host import blocking
blocking.in_thread.__defaults__ = (1.5,)
from supervisor.cli.daemon import main
main()
"""


def start_impatient(daemon):
    return daemon.start("-c", IMPATIENT_DAEMON, "--config", daemon.config, program=sys.executable)


@contextmanager
def hung(path):
    before = signal.signal(signal.SIGIO, signal.SIG_IGN)
    try:
        with path.open("r+b") as file:
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            except OSError:
                pytest.skip("this file system has no leases")
            yield
    finally:
        signal.signal(signal.SIGIO, before)


def test_a_hung_history_is_warned_of_and_gets_each_row_once_when_it_is_back(new_daemon):
    daemon = with_history(new_daemon)
    with hung(daemon.state_dir / FILE_NAME):
        assert start_impatient(daemon).chat("a").status == 200
        assert "has not answered" in daemon.get("/control/report").error["message"]
        assert [each["rule"] for each in daemon.get("/control/advice").json["findings"]] == ["history_unreadable"]
        assert daemon.get("/control/events?since=1h").status == 503
        assert daemon.get("/control/units/a/logs").json["lines"]
    wait_for(lambda: daemon.get("/control/report").json.get("requests"))
    assert len(daemon.events("warning", code="history_not_saved")) == 1
    daemon.stop()
    assert len(rows(daemon)) == len(rows(daemon, "SELECT * FROM events WHERE data LIKE '%history_not_saved%'")) == 1


def test_a_hung_history_does_not_keep_the_daemon_from_stopping(new_daemon):
    daemon = with_history(new_daemon)
    with hung(daemon.state_dir / FILE_NAME), daemon.start().unanswered("GET", "/control/report"):
        assert daemon.chat("a").status == 200
        began = time.monotonic()
        assert daemon.stop() == 0
        assert time.monotonic() - began < 15
    assert "history_not_saved" in daemon.log.read_text()


def test_the_doctor_goes_on_without_a_hung_model(new_daemon, tmp_path):
    model = shutil.copyfile(tools.fast_model(), tmp_path / "far.gguf")
    daemon = start_impatient(new_daemon().configure({"far": llama(model=model), "near": llama("-fa off")}))
    with hung(model):
        found = [(each["unit"], each["rule"]) for each in daemon.get("/control/advice").json["findings"]]
        assert found[0] == ("far", "files_unreadable")
        assert ("near", "flash_attention_off") in found
        assert daemon.stop() == 0
