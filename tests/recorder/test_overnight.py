"""What crashed before the daemon was restarted."""

import json
import os
import re
import signal
import sqlite3
import time
from contextlib import closing
from datetime import UTC, date, datetime, timedelta

import pytest

from supervisor.host.times import format_time, parse_since
from supervisor.recorder.crash_output import MOST_CHARACTERS, NOT_KEPT
from supervisor.recorder.schema import FILE_NAME
from tests.recorder.test_recorder import rows
from tests.support import tools
from tests.support.daemon import Daemon, llama, standin, wait_for
from tests.support.simgpu import SimGpu

DATED = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"


def crash(daemon, unit):
    before = len(daemon.events("crash", unit=unit))
    os.kill(daemon.act(unit, "start").json["pid"], signal.SIGKILL)
    wait_for(lambda: len(daemon.events("crash", unit=unit)) > before)


def shown(daemon, *args):
    result = daemon.ctl(*args, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def morning(tmp_path_factory):
    """A daemon whose forerunner was killed. `night` holds the events of that one."""
    folder = tmp_path_factory.mktemp("overnight")
    units = {
        "looping": {"command": llama("-dev none"), "aliases": ["loop"]},
        "tight": llama("-c 8192 -b 2048 -ub 2048 -fa off -ngl 99", tools.tiny_model()),
        "gone": llama("--no-such-flag"),
        "broken": llama("--nor-this-flag"),
    }
    daemon = Daemon(folder, SimGpu(folder / "gpu", 160).env)
    try:
        daemon.configure(units, gpu={"headroom": "32MiB"}).start()
        assert [daemon.chat(unit).status for unit in ("tight", "gone", "broken")] == [200, 503, 503]
        daemon.act("tight", "sleep")
        for _ in range(3):
            crash(daemon, "looping")
        assert [daemon.chat("looping").status for _ in range(5)] == [200] * 5
        daemon.act("looping", "sleep")
        daemon.night = [event for event in daemon.get("/control/events").json["events"] if event["type"] != "progress"]
        recorded = "SELECT time FROM events UNION ALL SELECT end_time FROM requests"
        wait_for(lambda: len(rows(daemon, recorded)) == len(daemon.night))
        daemon.process.kill()
        daemon.process.wait()
        del units["gone"]
        yield daemon.configure(units, gpu={"headroom": "32MiB"}).start()
    finally:
        daemon.close()
    assert "Traceback" not in daemon.log.read_text()


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def test_events_since_a_time_reach_back_past_the_restart(morning):
    crashes = of_type(morning.night, "crash")
    assert shown(morning, "events", "--type", "crash")["events"] == []
    assert shown(morning, "events", "--since", "yesterday", "--type", "crash") == {"events": crashes, "left_out": {}}
    every = shown(morning, "events", "--since", "1h", "-n", 1000)["events"]
    assert [event["type"] for event in every[: len(morning.night)]] == [event["type"] for event in morning.night]

    between = datetime.fromtimestamp((crashes[-2]["time"] + crashes[-1]["time"]) / 2, UTC).isoformat()
    assert shown(morning, "events", "--since", between, "--type", "crash")["events"] == crashes[-1:]
    for name, count in {"loop": 3, "gone": 1}.items():
        assert len(shown(morning, "events", "--since", "1h", "--type", "crash", "--unit", name)["events"]) == count
    assert morning.ctl("events", "--since", "1h", "--unit", "never-was").returncode == 4


def test_crashes_beyond_the_limit_are_counted_aloud(morning):
    result = morning.ctl("events", "--since", "24h", "-n", 2, "--unit", "looping")
    assert [bool(re.match(DATED, line)) for line in result.stdout.splitlines()] == [True, True]
    assert "older events were left out (3 crash, " in result.stderr


def test_the_report_sums_up_each_cause(morning):
    incidents = {each["unit"]: each for each in shown(morning, "report", "--since", "yesterday")["incidents"]}
    assert {unit: (each["cause"], each["failures"]) for unit, each in incidents.items() if unit != "tight"} == {
        "looping": ("killed", 0),
        "gone": ("config_error", 1),
        "broken": ("config_error", 1),
    }
    assert incidents["tight"]["reduced_to"] == morning.unit("tight")["profile"]["name"]
    first, _, last = (
        format_time(each["time"]) for each in of_type(morning.night, "crash") if each["cause"] == "killed"
    )
    text = morning.ctl("report", "--unit", "loop").stdout
    assert text.startswith("No requests")
    assert f"{last}  looping was killed, perhaps for lack of RAM (killed, exit SIGKILL), 3 times since" in text
    assert first in " ".join(text.split())
    assert "remedy: restart unchanged" in text
    assert re.search(f"failed at {DATED}", morning.ctl("report", "--unit", "gone").stdout)
    assert shown(morning, "report", "--since", "1ms")["incidents"] == []


def test_the_doctor_names_each_with_its_date(morning):
    findings = [each for each in shown(morning, "doctor")["findings"] if re.search(DATED, each["message"])]
    assert [(each["unit"], each["rule"], each["severity"]) for each in findings] == [
        ("broken", "failed", "error"),
        ("looping", "crashed", "warning"),
        ("tight", "reduced", "warning"),
    ]
    assert "--nor-this-flag" in findings[0]["evidence"]
    assert "3 times" in findings[1]["message"]


def test_logs_have_the_output_of_the_last_crash_alone(morning):
    last = of_type(morning.night, "crash")[-1]
    heading, *lines = morning.ctl("logs", "loop", "-n", 1000).stdout.splitlines()
    assert f"last crash, at {format_time(last['time'])} (killed)" in heading
    assert sum("listening on" in line for line in lines) == 1
    assert "--no-such-flag" in morning.ctl("logs", "gone").stdout


def test_a_crash_is_not_shown_twice_and_events_need_no_flush(serve):
    daemon = serve({"a": llama("--no-such-flag")})
    daemon.get("/control/report")
    with closing(sqlite3.connect(daemon.state_dir / FILE_NAME)) as other:
        other.execute("BEGIN IMMEDIATE")
        daemon.chat("a")
        assert daemon.get("/control/events?since=1h&type=crash").json["events"] == daemon.events("crash") != []
    wait_for(lambda: rows(daemon, "SELECT * FROM crash_output"))
    assert len(daemon.get("/control/events?since=1h&type=crash").json["events"]) == 1
    assert daemon.ctl("logs", "a").stdout.count("--no-such-flag") == 1


def test_the_stored_output_is_bounded_and_holds_no_prompt(serve, tmp_path):
    (tmp_path / "hidden.sh").write_text(f'exec {llama("-v")} --port "$1"')
    (tmp_path / "noisy.sh").write_text(f'yes {"x" * 900} | head -n 500; echo last words; exec "$@"')
    noisy = {"kind": "generic", "command": f"sh {tmp_path}/noisy.sh {standin('generic', 'x')}", "health": "/ready"}
    llamas = {"quiet": llama(), "verbose": llama("-v"), "hidden": f"sh {tmp_path}/hidden.sh ${{PORT}}"}
    daemon = serve(llamas | {"noisy": noisy})
    for unit in llamas:
        assert daemon.chat(unit, "whispered\nwhispered").status == 200
        daemon.chat(unit, grammar="root ::= whispered (")  # which even a quiet server quotes
        wait_for(lambda unit=unit: b"whispered" in daemon.get(f"/control/units/{unit}/logs?lines=2000").body)
    for unit in (*llamas, "noisy"):
        crash(daemon, unit)
    daemon.stop()
    kept = dict(rows(daemon, "SELECT unit, output FROM crash_output"))
    assert [unit for unit, output in kept.items() if "whispered" in output] == []
    assert kept["verbose"] == NOT_KEPT
    assert "listening on" in kept["quiet"]
    assert "last words" in kept["noisy"]
    assert len(kept["noisy"].replace("\n", "")) <= MOST_CHARACTERS


def test_a_day_begins_at_local_midnight():
    midnight = time.mktime((date.today() - timedelta(1)).timetuple())
    for text in ("yesterday", format_time(midnight), format_time(midnight)[:10]):
        assert time.time() - parse_since(text) == pytest.approx(midnight, abs=1)
    assert time.time() - parse_since("2020-01-01T02:00+02:00") == pytest.approx(1577836800, abs=1)


@pytest.mark.parametrize("text", ["", "soon", "2026-13-01", "0001-01-01", "-1h"])
def test_anything_else_is_refused_with_examples(text):
    with pytest.raises(ValueError, match='like "24h", "yesterday"'):
        parse_since(text)
