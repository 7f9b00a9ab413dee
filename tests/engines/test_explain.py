import json

import pytest

from supervisor.engines.llama.explain import MOST_EVENTS, explain
from tests.support.daemon import ctl
from tests.support.logs import FOLDER, INDEX, lines_of

JOURNAL = "Mar 04 09:15:02 box llama-server[812]: "
COLLECTORS = {
    "crlf": lambda line: f"{line}\r\n",
    "journalctl": lambda line: JOURNAL + line,
    "journalctl -o short-iso": lambda line: f"2026-03-04T09:15:02+01:00 box llama-server[812]: {line}",
    "docker compose": lambda line: f"llama-1  | {line}",
    "docker logs -t": lambda line: f"2026-03-04T09:15:02.123456789Z {line}",
    "docker's own file": lambda line: json.dumps({"log": f"{line}\n", "stream": "stderr"}),
    "kubernetes": lambda line: f"2026-03-04T09:15:02.123456789Z stderr F {line}",
    "router": lambda line: f"[41873] {line}",
}
every_log = pytest.mark.parametrize("row", INDEX, ids=lambda row: row["file"])


def cause_of(lines, ending):
    crash = explain(lines, ending).crash
    return crash.cause if crash else ""


def test_the_index_lists_every_log():
    assert {row["file"] for row in INDEX} == {path.name for path in FOLDER.glob("*.log")}


@every_log
def test_real_logs_read_correctly_with_or_without_their_exit(row):
    lines = lines_of(row["file"])
    assert cause_of(lines, row["exit"] or None) == row["cause"]
    assert cause_of(lines, None) == ("" if "lines-lost" in row["file"] else row["cause"])


@pytest.mark.parametrize("build", ["b9222-gpu", "1.0-gpu"])
def test_a_log_of_several_runs_names_an_earlier_crash_and_carries_nothing_over(build):
    weights, compute = lines_of(f"{build}-oom-weights.log"), lines_of(f"{build}-oom-compute.log")
    healthy = lines_of("b9222-ok.log" if build == "b9222-gpu" else "1.0-gpu-ok.log")
    several = [*weights, *compute, *healthy]
    assert (cause_of(several, None), explain(several, None).earlier_crash.cause) == ("", "oom_compute")
    assert cause_of([*compute, *healthy, *weights], None) == "oom_weights"
    text = ctl("explain", input="\n".join(several)).stdout
    assert "An earlier run in this log crashed.\ncause: oom_compute" in text
    assert text.endswith("The last run:\ncause: nothing fatal\n")
    assert "speculation_off" not in {getattr(event, "code", "") for event in explain(several, None).events}


@every_log
def test_a_collectors_prefix_changes_nothing(row):
    lines, ending = lines_of(row["file"]), row["exit"] or None
    plain = explain(lines, ending)
    for name, wrap in COLLECTORS.items():
        assert explain(map(wrap, lines), ending) == plain, name


@pytest.mark.parametrize("typed", ["SIGSEGV", "segv", " sigsegv ", "139", "-11"])
def test_spellings_of_a_signal(typed):
    assert explain([], typed).crash.exit == "SIGSEGV"


@pytest.mark.parametrize("typed", ["", "dead", "256", "1.5", "-200", "SIG", "_IGN"])
def test_a_meaningless_exit_is_refused(typed):
    with pytest.raises(ValueError, match="a signal such as SIGSEGV"):
        explain([], typed)


def test_a_living_server_has_a_cause_only_if_the_lines_name_one():
    assert cause_of(lines_of("b9222-wake-oom.log"), "alive") == ""
    assert cause_of(lines_of("b9222-gpu-oom-prefill.log"), "alive") == "oom_runtime"


def test_only_the_last_run_is_judged():
    crashed, healthy = lines_of("b9222-gpu-oom-prefill.log"), lines_of("b9222-ok.log")
    assert cause_of([*crashed, "Aborted (core dumped)", *healthy], None) == ""
    assert cause_of(healthy + lines_of("b5649-oom-compute.log"), None) == "oom_compute"


@pytest.mark.parametrize(
    ("line", "ending"),
    [
        ("Mar 04 09:15:03 box systemd[1]: llm.service: Main process exited, code=killed, status=9/KILL", "SIGKILL"),
        ("./run.sh: line 3:  4410 Segmentation fault      (core dumped) llama-server", "SIGSEGV"),
        ("Killed", "SIGKILL"),
    ],
)
def test_an_exit_in_the_log_stands_in_for_a_missing_one(line, ending):
    lines = [*lines_of("b9222-oom-kv-lines-lost.log"), line]
    assert explain(lines, None).crash.exit == ending
    assert explain(lines, "1").crash.exit == "1"


def test_the_newest_events_are_kept():
    lines = (f"slot print_timing: id 0 | task 1 | n_decoded = {n}, tg = 9.00 t/s" for n in range(MOST_EVENTS + 5))
    assert [event.tokens for event in explain(lines, None).events] == list(range(5, MOST_EVENTS + 5))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_saved_on_windows(tmp_path, encoding):
    saved = tmp_path / "server.log"
    saved.write_text("graph_reserve: failed to allocate compute buffers\n", encoding, newline="\r\n")
    reading = json.loads(ctl("explain", saved, "--json").stdout)
    assert reading["evidence"] == ["graph_reserve: failed to allocate compute buffers"]
