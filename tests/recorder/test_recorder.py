import json
import resource
import sqlite3
import time
from contextlib import closing

import pytest

from supervisor.recorder.database import Database
from supervisor.recorder.schema import FILE_NAME, MIGRATIONS, reading
from tests.support.daemon import ROOT, Daemon, chat_body, llama, wait_for

VERSION_1 = """
    CREATE TABLE requests (
        id INTEGER PRIMARY KEY, model TEXT, unit TEXT, route TEXT, status INTEGER, error TEXT, streamed INTEGER,
        profile TEXT, context INTEGER, flags TEXT, build TEXT, mtp_enabled INTEGER NOT NULL DEFAULT 0,
        start_time REAL NOT NULL, first_token_time REAL, end_time REAL, queued_seconds REAL, loading_seconds REAL,
        recovery_seconds REAL, prefill_seconds REAL, generation_seconds REAL, messages INTEGER, has_media INTEGER,
        prompt_tokens INTEGER, cached_tokens INTEGER, completion_tokens INTEGER, thinking_tokens INTEGER,
        answer_tokens INTEGER, draft_tokens INTEGER, draft_accepted INTEGER, stop_reason TEXT, replays INTEGER,
        peak_vram_bytes INTEGER
    );
    CREATE INDEX requests_by_time ON requests (start_time);
    CREATE TABLE events (id INTEGER PRIMARY KEY, time REAL NOT NULL, type TEXT NOT NULL, unit TEXT, data TEXT NOT NULL);
    CREATE INDEX events_by_time ON events (time);
    CREATE INDEX events_by_type ON events (type, time);
    CREATE TABLE gpu_samples (
        time REAL NOT NULL, gpu INTEGER NOT NULL, total_bytes INTEGER, free_bytes INTEGER,
        utilisation INTEGER, temperature INTEGER, power_watts REAL, throttled TEXT, holders TEXT
    );
    CREATE INDEX gpu_samples_by_time ON gpu_samples (time);
    INSERT INTO requests (model, start_time) VALUES ('ancient', 1000), ('recent', strftime('%s'));
    PRAGMA user_version = 1;
"""


def rows(daemon, query="SELECT * FROM requests", *values):
    with reading(daemon.state_dir / FILE_NAME) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute(query, values).fetchall()


def answer_one(daemon):
    """Returns once it is on record."""
    assert daemon.chat("a").status == 200
    wait_for(lambda: daemon.get("/control/report").json["requests"])


def with_history(new_daemon, script=""):
    daemon = new_daemon().configure({"a": llama()})
    daemon.state_dir.mkdir()
    with closing(sqlite3.connect(daemon.state_dir / FILE_NAME)) as connection:
        connection.executescript(script)
    return daemon


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    shared = Daemon(tmp_path_factory.mktemp("recorder")).configure({"a": llama("-np 1")}).start()
    answer_one(shared)
    wait_for(lambda: shared.events("perf"))  # or it could pass for that of the next request
    yield shared
    shared.close()
    assert "Traceback" not in shared.log.read_text()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"])
def test_every_api_is_recorded_with_the_servers_own_figures(daemon, route, stream):
    began, prompt = time.time(), f"{stream} {route} is the question"
    body = chat_body("a", prompt, stream=stream, ignore_eos=True, max_tokens=9)
    body |= {"/v1/completions": {"prompt": prompt}, "/v1/responses": {"input": prompt}}.get(route, {})
    body |= {"max_output_tokens": 9}
    assert daemon.post(route, body).status == 200
    [row] = wait_for(lambda: rows(daemon, "SELECT * FROM requests WHERE start_time > ?", began))
    [logged] = wait_for(lambda: rows(daemon, "SELECT data FROM events WHERE type = 'perf' AND time > ?", began))
    perf = json.loads(logged["data"])
    assert (row["model"], row["route"], row["status"], row["streamed"]) == ("a", route, 200, stream)
    assert row["prompt_tokens"] == perf["prompt_tokens"] + row["cached_tokens"]
    assert (row["completion_tokens"], row["stop_reason"]) == (perf["completion_tokens"], "length")
    phases = [row["prefill_seconds"], row["generation_seconds"]]
    assert 0 < sum(phases) <= row["end_time"] - row["start_time"]
    if not stream or "completions" in route:  # the other streams are timed by the gateway's clock
        assert phases == pytest.approx([perf["prompt_ms"] / 1000, perf["completion_ms"] / 1000], abs=1e-4)
    assert row["start_time"] <= row["first_token_time"] <= row["end_time"]


def test_the_file_is_private_and_holds_no_text(daemon):
    began = time.time()
    reply = daemon.chat("a", "whispered-question", grammar='root ::= "murmured-answer"', max_tokens=40)
    assert reply.json["choices"][0]["message"]["content"] == "murmured-answer"
    assert daemon.chat("a", messages="whispered-question").status >= 400
    wait_for(lambda: len(rows(daemon, "SELECT * FROM requests WHERE start_time > ?", began)) == 2)
    files = list(daemon.state_dir.glob(f"{FILE_NAME}*"))
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
    content = b"".join(file.read_bytes() for file in files)
    assert b"/v1/chat/completions" in content
    assert b"whispered" not in content
    assert b"murmured" not in content


def test_a_locked_file_costs_one_warning_and_no_row(daemon):
    before = len(rows(daemon))
    with closing(sqlite3.connect(daemon.state_dir / FILE_NAME)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert daemon.chat("a").status == 200
        wait_for(lambda: daemon.events("warning", code="history_not_saved"))
        assert daemon.chat("a").status == 200
    wait_for(lambda: len(rows(daemon)) == before + 2)
    assert len(daemon.events("warning", code="history_not_saved")) == 1


def test_a_disk_that_takes_no_more_fails_no_request(serve):
    daemon = serve({"a": llama()})
    answer_one(daemon)
    full = (daemon.state_dir / f"{FILE_NAME}-wal").stat().st_size
    limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (full, resource.RLIM_INFINITY))
    assert daemon.chat("a").status == 200
    wait_for(lambda: daemon.events("warning", code="history_not_saved"))
    assert daemon.chat("a").status == 200
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, limits)
    assert daemon.stop() == 0
    assert len(rows(daemon)) == 3


def test_gpu_samples_name_the_holders(serve, simgpu):
    daemon = serve({"a": llama("-ngl 99")}, simgpu(2048))
    answer_one(daemon)
    sample = wait_for(lambda: rows(daemon, "SELECT * FROM gpu_samples WHERE holders LIKE '%unit%'"))[0]
    [holder] = json.loads(sample["holders"])
    assert (sample["gpu"], sample["total_bytes"], holder["name"], holder["kind"]) == (0, 2048 << 20, "a", "unit")
    assert 0 < holder["memory_bytes"] < sample["total_bytes"]


def test_version_1_is_migrated_and_pruned_by_age(new_daemon):
    daemon = with_history(new_daemon, VERSION_1).start()
    assert [group["model"] for group in daemon.get("/control/report").json["groups"]] == ["recent"]
    assert rows(daemon, "PRAGMA user_version")[0][0] == len(MIGRATIONS)
    assert rows(daemon, "PRAGMA journal_mode")[0][0] == "wal"


def test_version_3_keeps_its_rows_and_is_reported_by_client(new_daemon):
    row = "INSERT INTO requests (model, status, start_time, end_time) VALUES ('old', 200, 1, 2);"
    daemon = with_history(new_daemon, f"{''.join(MIGRATIONS[:3])} {row} PRAGMA user_version = 3")
    daemon.configure({"a": llama()}, {"history_age": "never"}).start()
    daemon.post("/completion", {"prompt": "a", "n_predict": 1}, {"User-Agent": "curl/8.5.0"})
    wait_for(lambda: len(rows(daemon)) == 2)
    groups = daemon.get("/control/report?by=client").json["groups"]
    assert [(group["model"], group["key"]) for group in groups] == [("a", "curl"), ("old", None)]


def test_version_2_keeps_its_rows_and_gains_the_output_of_crashes(new_daemon):
    released = sqlite3.connect(f"file:{ROOT}/tests/released/state_dir/{FILE_NAME}?immutable=1", uri=True)
    with closing(released):
        assert released.execute("PRAGMA user_version").fetchone() == (2,)
        (crashes,) = released.execute("SELECT count(*) FROM events WHERE type = 'crash'").fetchone()
        (total,) = released.execute("SELECT (SELECT count(*) FROM events) + (SELECT count(*) FROM requests)").fetchone()
        daemon = with_history(new_daemon, "".join(released.iterdump()) + "PRAGMA user_version = 2")
    daemon.configure({"a": llama("--no-such-flag")}, {"history_age": "never"}).start()
    assert len(daemon.get("/control/events?since=never").json["events"]) == total
    assert [incident["crashes"] for incident in daemon.get("/control/report").json["incidents"]] == [crashes]
    daemon.chat("a")
    assert "--no-such-flag" in wait_for(lambda: rows(daemon, "SELECT output FROM crash_output"))[0]["output"]
    assert rows(daemon, "PRAGMA user_version")[0][0] == len(MIGRATIONS)


def test_a_newer_version_is_left_as_it_is(new_daemon):
    daemon = with_history(new_daemon, "CREATE TABLE future (x); PRAGMA user_version = 99")
    before = (daemon.state_dir / FILE_NAME).read_bytes()
    assert daemon.start().chat("a").status == 200
    assert daemon.get("/control/report").error["code"] == "history_unavailable"
    [warning] = daemon.events("warning", code="history_not_saved")
    assert "newer" in warning["message"]
    daemon.stop()
    assert (daemon.state_dir / FILE_NAME).read_bytes() == before


def test_a_corrupt_file_is_set_aside_and_a_deleted_one_replaced(new_daemon):
    daemon = with_history(new_daemon)
    path = daemon.state_dir / FILE_NAME
    path.write_text("rubbish" * 100)
    daemon.start()
    assert daemon.get("/control/report").json["requests"] == 0
    assert daemon.events("warning", code="history_unreadable")
    assert path.with_suffix(".sqlite.corrupt").read_text() == "rubbish" * 100
    path.unlink()
    assert daemon.chat("a").status == 200
    daemon.stop()
    assert len(rows(daemon)) == 1


def test_the_files_stay_within_their_size_and_samples_give_way_first(tmp_path):
    size, path = 1 << 20, tmp_path / FILE_NAME
    with closing(Database(path)) as database:
        for second in range(1000):
            samples = [("gpu_samples", {"time": second, "gpu": gpu, "holders": "x" * 300}) for gpu in range(20)]
            database.write([*samples, ("requests", {"start_time": second})], 0, size)
            assert sum(file.stat().st_size for file in tmp_path.iterdir()) < size * 1.2
    with reading(path) as connection:
        assert connection.execute("SELECT count(*) FROM requests").fetchone() == (1000,)
        assert connection.execute("SELECT min(time) > 0, max(time) FROM gpu_samples").fetchone() == (1, 999)


def test_the_manual_names_every_column_and_its_queries_run(daemon):
    manual = (ROOT / "docs/history.md").read_text()
    columns = rows(daemon, "SELECT c.name FROM sqlite_schema t, pragma_table_info(t.name) c WHERE t.type = 'table'")
    assert [name for (name,) in columns if f"`{name}`" not in manual] == []
    for query in manual.split("```sql")[1].split("```")[0].split(";"):
        rows(daemon, query)
