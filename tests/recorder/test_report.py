import csv
import json
import re
import time
from contextlib import closing

import pytest

from supervisor.recorder.database import Database
from supervisor.recorder.report import PHASES, SAMPLE_SIZE, report
from supervisor.recorder.schema import FILE_NAME, reading
from tests.support.daemon import Daemon, llama

NOW = time.time()


def request(wait, speed, age=3600, **columns):
    start = NOW - age
    usual = {"model": "coder", "unit": "coder", "status": 200, "profile": "full", "stop_reason": "stop"}
    times = {"start_time": start, "first_token_time": start + wait, "end_time": start + wait + 100 / speed}
    tokens = {"prompt_tokens": 200, "cached_tokens": 50, "completion_tokens": 100}
    split = {"thinking_tokens": 80, "answer_tokens": 20, "generation_seconds": 100 / speed}
    return ("requests", usual | times | tokens | split | columns)


def write(path, requests):
    with closing(Database(path)) as database:
        database.write(requests, 0, 1 << 30)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    shared = Daemon(tmp_path_factory.mktemp("report")).configure({"coder": llama(), "unused": llama()})
    shared.state_dir.mkdir()
    drafting = {"model": "coder:fast", "draft_tokens": 40, "draft_accepted": 30}
    write(
        shared.state_dir / FILE_NAME,
        [
            *(request(wait=step, speed=10 + step) for step in range(21)),
            request(90, 50, loading_seconds=80, recovery_seconds=4, stop_reason="length", **drafting),
            request(1, 100, mtp_enabled=1, **drafting),
            request(1, 1e3, age=3 * 86400, model="=gone()", unit="=gone()", status=503, completion_tokens=None),
        ],
    )
    yield shared.start()
    shared.close()
    assert "Traceback" not in shared.log.read_text()


def test_the_figures(daemon):
    answer = json.loads(daemon.ctl("report", "--since", "24h", "--json").stdout)
    coder, fast = answer["groups"]
    assert coder["first_token_seconds"] == {"p50": 10, "p95": 19, "stdev": 6.0553}
    assert coder["tokens_per_second"] == {"p50": 20, "p95": 29, "stdev": 6.0553}
    assert (coder["cache_hit_rate"], coder["thinking_to_answer"], coder["draft_acceptance"]) == (0.25, 4, None)
    assert (coder["requests"], coder["errors"], coder["sampled"]) == (21, 0, False)
    assert (fast["draft_acceptance"], fast["stop_reasons"]) == (0.75, {"stop": 1, "length": 1})
    slowest = answer["slowest"][0]
    assert (slowest["model"], slowest["total_seconds"], slowest["mostly"]) == ("coder:fast", 92, "loading")
    spent = {"loading": 80, "recovery": 4, "generation": 2, "other": 6}
    assert slowest["seconds"] == dict.fromkeys(("queued", "cache", "prefill"), 0) | spent


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("unit=coder", {("coder", "coder"): 21, ("coder:fast", "coder:fast"): 2}),
        ("unit=coder:fast&by=mtp", {("coder:fast", "off"): 1, ("coder:fast", "on"): 1}),
        ("unit=%3Dgone()&by=profile", {("=gone()", "full"): 1}),
        ("unit=coder:fast&by=flags", {("coder:fast", None): 2}),
        ("unit=unused", {}),
        ("since=1m", {}),
    ],
)
def test_choosing_and_grouping(daemon, query, expected):
    groups = daemon.get(f"/control/report?{query}").json["groups"]
    assert {(group["model"], group["key"]): group["requests"] for group in groups} == expected


def test_the_table_says_why_it_was_slow(daemon):
    lines = daemon.ctl("report", "--by", "profile").stdout.splitlines()
    assert max(map(len, lines)) <= 120
    slowest = lines[lines.index("The slowest requests") + 2]
    assert " ".join(slowest.split()[2:]) == "coder:fast 92 s 80 s 4 s 2 s 200 50 100 load"


@pytest.mark.parametrize(("unit", "has_drafts"), [("coder", True), ("=gone()", False)])
def test_the_legend_explains_the_columns_that_are_shown(daemon, unit, has_drafts):
    text = daemon.ctl("report", "--unit", unit).stdout
    explained = {line.split()[0] for line in text.splitlines() if re.match(r"  [A-Z]", line)}
    assert explained >= {"FIRST", "THINK", "CACHED", "GENERATE", "MOSTLY"}
    assert ("DRAFT" in explained, "DRAFT" in text, "QUEUE" in text) == (has_drafts, has_drafts, False)


def test_errors_are_counted_by_status_and_cause(tmp_path):
    def failed(status, error, **columns):
        return request(1, 1, status=status, error=error, stop_reason="error", **columns)

    rows = [request(1, 1), failed(503, "oom_kv", age=60, client="a"), failed(503, "oom_kv", client="b")]
    rows += [failed(503, "stopped"), failed(200, "server_error"), failed(404, None), failed(410, "cancelled", age=1e5)]
    write(tmp_path / FILE_NAME, rows)
    with reading(tmp_path / FILE_NAME) as connection:
        answer = report(connection, NOW - 7200, None, "model")
    assert {(each.status, each.error, each.requests) for each in answer.errors} == {
        (503, "oom_kv", 2),
        (503, "stopped", 1),
        (200, "server_error", 1),
        (404, None, 1),
    }
    most = answer.errors[0]
    assert (most.cause, most.last_time) == ("the unit ran out of memory for its context", NOW - 60)
    assert answer.groups[0].errors == 5


def test_long_names_and_every_column_fit_a_terminal(new_daemon):
    daemon = new_daemon().configure({"coder": llama()})
    daemon.state_dir.mkdir()
    phases = {f"{phase}_seconds": 0.123 for phase in PHASES} | {"queued_seconds": 99, "waited_for": "some room " * 20}
    names = {"model": "Qwen3-" * 20 + "Q4_K_M", "client": "agent" * 12, "status": 503, "error": "e" * 64}
    write(daemon.state_dir / FILE_NAME, [request(100, 1234.5, draft_tokens=4, draft_accepted=3, **phases | names)])
    text = daemon.start().ctl("report", "--by", "client").stdout
    assert max(map(len, text.splitlines())) <= 120
    assert [word for word in ("Q4_K_M", "75%", "503", "waiting for some") if word not in text] == []
    assert text.count("some") == 20


def test_csv_keeps_a_formula_as_text(daemon):
    gone, coder, _ = csv.DictReader(daemon.ctl("report", "--csv").stdout.splitlines())
    assert (gone["model"], gone["errors"], gone["tokens_per_second_p50"]) == ("'=gone()", "1", "")
    assert (coder["first_token_seconds_p95"], coder["stop_reasons"]) == ("19.0", "stop 21")


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--since soon", 2, "not a duration or a date"),
        ("--since 2999-01-01", 2, "in the future"),
        ("--by colour", 2, "colour"),
        ("--unit nobody", 4, "no unit 'nobody'"),
        ("--json --csv", 2, "either"),
    ],
)
def test_bad_options_are_named(daemon, options, status, message):
    result = daemon.ctl("report", *options.split())
    assert result.returncode == status
    assert message in result.stderr


def test_only_the_percentiles_of_a_large_group_are_sampled(tmp_path):
    many = (request(wait=1 + number % 2 * 8, speed=1 + number % 100) for number in range(SAMPLE_SIZE))
    write(tmp_path / FILE_NAME, [*many, request(5, 5, model="rare")])
    with reading(tmp_path / FILE_NAME) as connection:
        large, rare = report(connection, 0, None, "model").groups
    assert (large.sampled, large.requests, large.prompt_tokens) == (True, SAMPLE_SIZE, 200 * SAMPLE_SIZE)
    assert large.first_token_seconds.stdev == pytest.approx(4, rel=0.01)
    assert large.tokens_per_second.p95 == pytest.approx(95, abs=1.1)
    assert (rare.sampled, rare.first_token_seconds.p50) == (False, 5)
