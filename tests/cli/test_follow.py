"""`events -f` and `logs -f`, across restarts and lost connections."""

import json
import signal
from itertools import islice

import pytest

from tests.cli.test_ctl import running
from tests.recorder.test_recorder import rows
from tests.support.daemon import llama, wait_for

RECORDS = {"Accept": "application/x-ndjson"}


def take(process, count):
    return [json.loads(line) for line in islice(process.stdout, count)]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_events_go_on_after_restarts_with_none_lost_or_repeated(serve, ending):
    def ask(tokens):
        assert daemon.chat("a", max_tokens=tokens, ignore_eos=True).status == 200

    daemon = serve({"a": llama()})
    ask(1)
    ask(2)
    with running(daemon, "events", "-f", "--json", "--type", "request", "-n", "1") as events:
        seen = take(events, 1)
        wait_for(lambda: len(rows(daemon)) == 2)
        daemon.process.send_signal(ending)
        daemon.process.wait()
        assert "lost the daemon" in events.stderr.readline()
        events.send_signal(signal.SIGSTOP)  # so that it misses a whole daemon, and the start of the next
        daemon.start()
        ask(3)
        daemon.stop()
        daemon.start()
        ask(4)
        ask(5)
        events.send_signal(signal.SIGCONT)
        assert f"{daemon.port}.sock" in events.stderr.readline()
        ask(6)
        assert [event["completion_tokens"] for event in seen + take(events, 4)] == [2, 3, 4, 5, 6]


def test_events_since_a_time_are_followed_by_the_live_ones(serve):
    daemon = serve({"a": llama("--no-such-flag"), "b": llama("--nor-this-flag")})
    daemon.chat("a")
    daemon.stop()
    with running(daemon.start(), "events", "-f", "--json", "--type", "crash", "--since", "1h") as events:
        assert take(events, 1)[0]["unit"] == "a"
        daemon.chat("b")
        assert take(events, 1)[0]["unit"] == "b"


def test_logs_go_on_with_the_first_line_of_the_next_daemon(serve):
    def output():
        daemon.act("a", "start")
        daemon.act("a", "sleep")
        return daemon.get("/control/units/a/logs?lines=2000").json["lines"]

    daemon = serve({"a": llama()})
    last = output()[-1]
    with running(daemon, "logs", "a", "-f", "--json", "-n", "1") as logs:
        assert take(logs, 1) == [{"line": last}]
        daemon.stop()
        assert "lost the daemon" in logs.stderr.readline()
        logs.send_signal(signal.SIGSTOP)
        daemon.start()
        lines = output()
        logs.send_signal(signal.SIGCONT)
        assert [record["line"] for record in take(logs, len(lines))] == lines
        daemon.stop()
        daemon.configure({"b": llama()}).start()
        assert logs.wait() == 4


@pytest.mark.parametrize(("path", "key"), [("units/a/logs?follow=true", "line"), ("events?type=state", "event")])
def test_a_cursor_resumes_a_stream_of_the_same_daemon(serve, path, key):
    def read(query, count):
        with daemon.open("GET", f"/control/{path}{query}", None, RECORDS) as reply:
            return list(islice((record for record in map(json.loads, reply) if key in record), count))

    daemon = serve({"a": llama()})
    daemon.act("a", "start")
    daemon.act("a", "sleep")
    first, *rest = read("", 3)
    assert read(f"&cursor={first['cursor']}", 2) == rest
    assert daemon.get(f"/control/{path}&cursor=nonsense", RECORDS).status == 400


@pytest.mark.parametrize("verb", [("events",), ("logs", "a")])
def test_with_no_daemon_at_first_it_fails(new_daemon, verb):
    daemon = new_daemon()
    assert daemon.ctl(*verb, "-f", "--url", f"unix:{daemon.runtime_dir}/none.sock").returncode == 4
