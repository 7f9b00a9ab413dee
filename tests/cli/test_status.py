"""Notices, from the daemon to `status` and `top`."""

import time

import pytest

from supervisor.cli.layout import WIDTH
from supervisor.cli.show import status_text
from supervisor.host.times import format_time
from tests.support import tools
from tests.support.daemon import llama, wait_for

MIB = 1 << 20


def notices(daemon, name):
    return daemon.unit(name)["notices"]


def test_an_out_of_memory_crash_is_explained_also_after_a_restart_and_until_a_reset(serve, simgpu):
    gpu, began = simgpu(115), time.time()
    daemon = serve({"m": llama("-c 4096 -ngl 99", tools.tiny_model())}, gpu)
    assert daemon.chat("m", "secret " * 400).status == 200
    (notice,) = notices(daemon, "m")
    assert notice["text"] == "Ran out of GPU memory; `-ub` lowered from 512 to 256"
    assert began < notice["time"] < time.time()
    assert notice["evidence"] == daemon.events("crash")[-1]["evidence"] != []

    daemon.stop()
    assert "secret" not in (daemon.state_dir / "state.json").read_text()
    assert notices(daemon.start(), "m") == [notice]
    text = daemon.ctl("status").stdout
    assert f"m ({format_time(notice['time'])}): {notice['text']}.\n  {notice['advice']}.\n" in text
    assert "`supervisorctl logs m`" in text
    assert notice["evidence"][0] not in text
    assert max(map(len, text.splitlines())) <= WIDTH
    assert f"m: {notice['text']}" in daemon.ctl("top").stdout

    assert daemon.act("m", "reset").json["notices"] == []
    daemon.stop()
    assert notices(daemon.start(), "m") == []


def test_a_missing_file_is_told_once_and_no_longer_than_it_is_missing(serve, tmp_path):
    model = tmp_path / "late.gguf"
    daemon = serve({"unasked": llama("", model), "asked": llama("", model)})
    assert daemon.chat("asked").status == 503
    for name in ("unasked", "asked"):
        assert [(each["code"], each["text"]) for each in notices(daemon, name)] == [
            ("missing_file", f"The file {model} does not exist")
        ]
    model.symlink_to(tools.tiny_model())
    wait_for(lambda: not notices(daemon, "unasked") and not notices(daemon, "asked"))
    assert [unit["state"] for unit in daemon.status()["units"]] == ["asleep", "asleep"]


def test_a_context_is_capped_for_each_request_after_np_has_divided_it(serve):
    model = tools.smol_model()
    daemon = serve({"one": llama("-c 16384 -np 1", model), "two": llama("-c 16384 -np 2", model)})
    told = {name: [each["text"] for each in daemon.act(name, "start").json["notices"]] for name in ("one", "two")}
    assert told == {
        "one": ["A request gets 8,192 tokens of context, not 16,384, because the model is trained for no more"],
        "two": [],
    }


def busy_report(name):
    advice = f"{'Do this and that, ' * 5}then run `supervisorctl start {name}`"
    notice = {"severity": "error", "text": "Cannot start", "advice": advice, "time": 1e9, "cause": "config_error"}
    unit = {
        "name": name,
        "state": "draining",
        "why": f"making room for {name}",
        "seconds_in_state": 6000.0,
        "profile": {"reduced": True, "context": 131072},
        "memory_bytes": 22000 * MIB,
        "footprint_bytes": 23000 * MIB,
        "tokens_per_second": 123.4,
        "in_flight": 4,
        "queued": 12,
        "waiting_for": f"the work on {name}",
        "hold_seconds": 600,
        "notices": [notice | {"evidence": ["\x1b[2Jbad " + "x" * 300]}],
    }
    holders = [{"name": f"{name}{n}", "kind": "outside", "pid": n, "memory_bytes": MIB} for n in range(6)]
    gpu = {"index": 0, "name": "A card", "free_bytes": 0, "total_bytes": MIB, "holders": holders}
    lease = {"id": "ab12", "state": "granted", "gpu": 0, "memory_bytes": None, "note": "", "expires_in_seconds": 14.6}
    leases = [
        lease | {"memory_bytes": 300 * MIB, "note": "train"},
        lease | {"state": "waiting", "expires_in_seconds": None, "waiting_for": "the work on m"},
        lease | {"note": "blender", "program": "blender"},
    ]
    return {"units": [unit], "gpus": [gpu], "leases": leases}


@pytest.mark.parametrize("name", ["m", "qwen3-coder-30b", "Qwen3-Coder-30B-A3B-Instruct-Q4_K_M"])
def test_status_fits_a_terminal_and_loses_no_word(name):
    text = status_text(busy_report(name))
    assert max(map(len, text.splitlines())) <= WIDTH
    assert f"making room for {name}; 4 running; 12 waiting for the work on {name}; held" in " ".join(text.split())
    assert f"`supervisorctl start {name}`" in text
    assert (text.count("x"), "\x1b" in text) == (300, False)


def test_leases_read_plainly():
    assert status_text(busy_report("m")).splitlines()[-3:] == [
        "Lease ab12 (train) reserves 300 MiB of GPU 0; it ends in 15 s unless it is renewed",
        "Lease ab12 asks for all of GPU 0, and waits for the work on m",
        "blender has all of GPU 0 for as long as it runs, as `yield_to` in the config says",
    ]
