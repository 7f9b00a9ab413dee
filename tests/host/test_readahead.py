"""Reading the next unit's weights while another still drains."""

import os

import psutil
import pytest

from supervisor.host.readahead import read_ahead
from tests.support import tools
from tests.support.daemon import llama, wait_for


def bytes_read_by(pid):
    return psutil.Process(pid).io_counters().read_chars


def test_the_next_units_weights_are_read_while_one_drains(serve, background):
    daemon = serve({"m": llama(), "next": llama(model=tools.smol_model())}, server={"max_wait": "0s"})
    with daemon.busy("m"):
        before = bytes_read_by(daemon.process.pid)
        background(daemon.act, "next", "start")
        wait_for(lambda: bytes_read_by(daemon.process.pid) - before >= tools.smol_model().stat().st_size)
        assert daemon.unit("next")["state"] == "asleep"


def test_weights_larger_than_the_ram_are_not_read_ahead(tmp_path):
    (huge := tmp_path / "huge.gguf").touch()
    os.truncate(huge, 1 << 42)
    read_ahead([huge], lambda: pytest.fail("it began to read"))
