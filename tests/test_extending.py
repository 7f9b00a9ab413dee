"""The API and the kind of server of tests/support/extended.py get all that the built-in ones have."""

import json
import os
import signal
import sys

import pytest

from tests.support import tools
from tests.support.daemon import llama, standin, wait_for
from tests.support.standins.generic import AUDIO


@pytest.fixture
def daemon(new_daemon):
    units = {
        "m": llama("-np 1 -c 512", tools.smol_model()),
        "voice": {"kind": "speech", "command": standin("generic", "voice")},
    }
    daemon = new_daemon().configure(units)
    return daemon.start("-m", "tests.support.extended", "--config", daemon.config, program=sys.executable)


def test_a_new_api_has_its_stream_continued_after_a_crash_and_counted(daemon):
    body = {"model": "m", "ask": "Count on: 1, 2, 3, 4, 5, 6, 7,", "tokens": 24}
    whole, pid = daemon.post("/lines", body | {"stream": False}).json, daemon.unit("m")["pid"]
    with daemon.open("POST", "/lines", body | {"stream": True}) as reply:
        assert reply.headers["Content-Type"] == "application/x-ndjson"
        first = reply.readline()
        os.kill(pid, signal.SIGKILL)
        *pieces, last = (json.loads(line) for line in [first, *reply] if line.strip())
    assert ("".join(piece["text"] for piece in pieces), last) == (whole["text"], {"done": True})
    unbroken, continued = wait_for(lambda: len(requests := daemon.events("request")) == 2 and requests)
    assert (continued["route"], continued["completion_tokens"]) == ("/lines", unbroken["completion_tokens"])
    assert continued["replays"] == 1


def test_a_new_kind_is_started_on_demand_and_again_after_a_crash(daemon):
    assert daemon.post("/v1/audio/speech", {"model": "voice"}).body == AUDIO
    os.kill(daemon.unit("voice")["pid"], signal.SIGKILL)
    assert daemon.post("/v1/audio/speech", {"model": "voice"}).body == AUDIO
    assert [crash["unit"] for crash in daemon.events("crash")] == ["voice"]
