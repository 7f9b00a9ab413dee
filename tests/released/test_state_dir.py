"""A state folder that a release wrote is whole under today's daemon."""

import json
import shutil
import sqlite3
import time
from collections import Counter

import pytest

from supervisor.engines.llama.size_lines import SCRATCH_PER_TOKEN
from tests.released import stored
from tests.support import tools
from tests.support.daemon import wait_for

TIME_COLUMNS = {
    "requests": ("start_time", "first_token_time", "end_time"),
    "events": ("time",),
    "gpu_samples": ("time",),
}
LEARNED = {
    name: record["learned"]
    for name, record in json.loads((stored.STATE_DIR / "state.json").read_text())["units"].items()
}


def edit_json(file, edit):
    content = json.loads(file.read_text())
    edit(content)
    file.write_text(json.dumps(content))


def restamp(daemon):
    """As though the release had written it a minute ago, on this machine."""

    def identities(state):
        for name, unit in stored.UNITS.items():
            state["units"][name]["identity"] = stored.identity(unit, daemon.folder)

    edit_json(daemon.state_dir / "state.json", identities)
    (manifest,) = daemon.state_dir.glob("caches/*/manifest.json")
    edit_json(manifest, lambda content: content.update(key=stored.cache_key()))
    with stored.history_of(daemon) as history:
        (age,) = history.execute("SELECT ? - max(time) FROM events", [time.time() - 60]).fetchone()
        for table, columns in TIME_COLUMNS.items():
            history.execute(
                f"UPDATE {table} SET {', '.join(f'{name} = {name} + :age' for name in columns)}", {"age": age}
            )
        history.execute("UPDATE events SET data = json_set(data, '$.time', time)")
        history.execute("UPDATE requests SET build = ?", [stored.build_column()])


def rows_of(daemon):
    with stored.history_of(daemon) as history:
        history.row_factory = sqlite3.Row
        return {table: [dict(row) for row in history.execute(f"SELECT * FROM {table}")] for table in TIME_COLUMNS}


@pytest.fixture
def gpu(simgpu):
    return simgpu(stored.GPU_MIB)


@pytest.fixture
def daemon(new_daemon, gpu):
    daemon = new_daemon(gpu.env).configure(stored.UNITS, gpu={"headroom": "32MiB"})
    stored.link_files(daemon.folder)
    shutil.copytree(stored.STATE_DIR, daemon.state_dir)
    restamp(daemon)
    yield daemon
    assert not [each for each in daemon.events("warning") if each["code"].startswith(("state_", "history_"))]


def test_the_history_is_read_and_added_to(daemon):
    before = rows_of(daemon)
    requests = before["requests"]
    daemon.start()

    groups = daemon.get("/control/report").json["groups"]
    assert {group["model"]: group["requests"] for group in groups} == Counter(row["model"] for row in requests)
    assert sum(group["prompt_tokens"] for group in groups) == sum(row["prompt_tokens"] for row in requests)

    timeline = daemon.get("/control/timeline").json
    assert sorted((mark["kind"], mark["unit"]) for mark in timeline["marks"]) == [
        ("crash", "reduced"),
        ("swap", "reduced"),
    ]
    assert {row["id"] for row in timeline["requests"]} == {row["id"] for row in requests}
    assert {holder["name"] for point in timeline["gpus"][0]["points"] for holder in point["holders"]} & {*stored.UNITS}

    findings = daemon.get("/control/advice?unit=stopped").json["findings"]
    assert "context_nearly_full" in [finding["rule"] for finding in findings]

    assert daemon.chat("cached").status == 200
    wait_for(lambda: daemon.get("/control/report").json["requests"] == len(requests) + 1)
    after = rows_of(daemon)
    for table, rows in before.items():
        assert [row for row in rows if not any(row.items() <= kept.items() for kept in after[table])] == []
    assert len({(row["flags"], row["build"]) for row in after["requests"] if row["unit"] == "cached"}) == 1


def test_what_was_learned_and_what_was_stopped_still_hold(daemon, gpu):
    daemon.start()
    for name, profile in {"reduced": "ub256", "cached": "full", "stopped": "full"}.items():
        unit, learned = daemon.unit(name), LEARNED[name]
        assert (name, unit["profile"]["name"]) == (name, profile)
        full_batch = unit["profile"]["ubatch"] * SCRATCH_PER_TOKEN
        assert (name, unit["footprint_bytes"]) == (name, learned["footprints"][profile]["0"] + full_batch)
    assert daemon.get("/v1/models/reduced").json["meta"]["n_ctx_train"] == LEARNED["reduced"]["trained_context"]
    assert daemon.chat("stopped").error["code"] == "stopped"

    assert daemon.chat("reduced").headers["X-Supervisor-Profile"] == "ub256"
    assert "-ub 256" in daemon.server_args("reduced")

    # Only the stored pressure can tell it that there is now more room than when it crashed.
    assert daemon.act("reduced", "sleep").status == 200
    gpu.resize(4 * stored.GPU_MIB)
    assert daemon.chat("reduced").headers["X-Supervisor-Profile"] == "full"


@pytest.mark.parametrize("in_cache_dir", [False, True])
def test_the_saved_conversation_is_restored_and_reused(daemon, tmp_path, in_cache_dir):
    if in_cache_dir:
        own_folder = tmp_path / f"llama-supervisor-{stored.fingerprint(str(daemon.state_dir))}"
        (daemon.state_dir / "caches").rename(own_folder)
        daemon.configure(stored.UNITS, {"cache_dir": str(tmp_path)}, gpu={"headroom": "32MiB"})
    reply = daemon.start().chat("cached", stored.PROMPT)
    warnings = [each["code"] for each in daemon.events("warning", unit="cached")]
    if tools.is_llama_1_0() and "cache_refused" in warnings:
        pytest.skip("the cache was offered, but llama.cpp 1.0 does not read the slot files of b9222")
    assert [event["action"] for event in daemon.events("cache")] == ["restored"], warnings
    assert reply.json["timings"]["cache_n"] > 60
