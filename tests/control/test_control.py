import json
from itertools import islice

import pytest

from tests.support.daemon import ENDLESS, Daemon, llama, wait_for

SSE = {"Accept": "text/event-stream"}
B = "org/b:Q4"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    units = {"a": {"command": llama("--context-shift"), "aliases": ["first"]}, B: llama()}
    shared = Daemon(tmp_path_factory.mktemp("control")).configure(units).start()
    shared.chat(B)
    shared.chat("a")
    yield shared
    shared.close()
    assert "Traceback" not in shared.log.read_text()


def streamed(reply):
    return (json.loads(line[6:]) for line in reply if line.startswith(b"data: "))


def test_status_has_the_promised_fields(daemon):
    daemon.chat("a")
    status, unit = daemon.status(), daemon.unit("a")
    assert status.keys() >= {"units", "gpus", "leases", "config_changed", "url", "needs_key", "default_model", "pools"}
    assert {"kind": "llama", "state": "ready", "in_flight": 0, "queued": 0, "restarts": 0}.items() <= unit.items()
    assert {"pid", "memory_bytes", "last_error"} <= unit.keys()
    assert {"name": "full", "context": 4096, "ubatch": 512, "reduced": False}.items() <= unit["profile"].items()


@pytest.mark.parametrize(
    ("action", "state"),
    [("stop", "stopped"), ("start", "ready"), ("sleep", "asleep"), ("swap", "ready"), ("restart", "ready")],
)
def test_an_action_returns_when_done_and_is_safe_to_repeat(daemon, background, action, state):
    replies = [future.result() for future in [background(daemon.act, B, action) for _ in range(3)]]
    assert [reply.status for reply in replies] == [200] * 3
    assert daemon.post(f"/control/units/{B}/{action}").json["state"] == state


def test_start_keeps_the_process_and_restart_and_reset_replace_it(daemon):
    pids = [daemon.act("first", action).json["pid"] for action in ("start", "start", "restart", "reset", "reset")]
    assert pids[0] == pids[1]
    assert len(set(pids) - {None}) == 4


def test_the_events_of_a_restart_call_it_a_restart(daemon):
    daemon.chat("a")
    daemon.act("a", "restart")
    stopping = daemon.events("state", unit="a", state="stopping")[-1]
    assert (stopping["reason"], stopping["why"]) == ("restart", "restarting")


def test_stopping_all_refuses_requests_until_a_start(daemon):
    assert {unit["state"] for unit in daemon.act("all", "stop").json["units"]} == {"stopped"}
    refused = daemon.chat("a")
    assert (refused.status, refused.error["code"]) == (503, "stopped")
    for name in (B, "a"):
        daemon.act(name, "start")
    assert daemon.chat("a").status == 200


def test_sleep_waits_for_running_work_unless_forced(daemon, background):
    with daemon.busy("a") as stream:
        patient = background(daemon.act, "a", "sleep")
        daemon.until("a", state="draining")
        assert not patient.done()
        rest = background(list, streamed(stream))
        assert daemon.act("a", "sleep", force=True).json["state"] == "asleep"
        assert rest.result()[-1]["error"]["code"] == "interrupted"
    assert patient.result().status == 200


def test_force_interrupts_a_request_that_has_had_no_reply(daemon, background):
    endless = background(daemon.chat, "a", **ENDLESS)
    wait_for(lambda: b'"is_processing":true' in daemon.get("/upstream/a/slots").body)
    daemon.act("a", "sleep", force=True)
    assert (endless.result().status, endless.result().error["code"]) == (503, "interrupted")


def test_events_are_filtered(daemon):
    def ids(query):
        return [event["id"] for event in daemon.get(f"/control/events?{query}").json["events"]]

    events = daemon.get("/control/events?type=state,request&unit=first").json["events"]
    assert {(event["type"], event["unit"]) for event in events} == {("state", "a"), ("request", "a")}
    every = [event["id"] for event in events]
    assert every == sorted(every)
    assert ids(f"type=state&type=request&unit=a&after={every[0]}") == every[1:]
    assert ids("type=state,request&unit=a&limit=2") == every[-2:]
    assert ids("after=99999999")[0] == 1


def test_the_event_stream_follows_and_resumes_with_no_gap(daemon):
    path = "/control/events?type=request&limit=0"
    with daemon.open("GET", path, None, SSE) as reply:
        daemon.chat("a")
        seen = next(streamed(reply))
    assert seen == daemon.events("request")[-1]
    daemon.chat("a")
    daemon.chat("a")
    with daemon.open("GET", path, None, SSE | {"Last-Event-ID": str(seen["id"])}) as reply:
        assert list(islice(streamed(reply), 2)) == daemon.events("request")[-2:]


def test_logs_give_the_tail_and_follow(daemon):
    daemon.act("a", "sleep")
    lines = daemon.get("/control/units/a/logs").json["lines"]
    assert daemon.get("/control/units/a/logs?lines=3").json["lines"] == lines[-3:]
    with daemon.open("GET", "/control/units/a/logs?follow=true&lines=1") as reply:
        assert reply.readline().decode() == lines[-1] + "\n"
        daemon.act("a", "start")
        assert any(b"fast.gguf" in line for line in reply)


def test_a_slow_subscriber_holds_nobody_up_and_is_told_of_the_gap(serve, tmp_path):
    script = tmp_path / "noisy.sh"
    script.write_text(f'yes {"x" * 500} | head -n 40000 >&2\nexec {llama()} --port "$1"\n')
    daemon = serve({"a": f"sh {script} ${{PORT}}"})
    with daemon.open("GET", "/control/units/a/logs?follow=true") as reply:
        assert daemon.chat("a").status == 200
        assert any(b"lines were dropped" in line for line in reply)


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "units/nope/start", None, 404, f"a, {B}"),
        ("POST", "units/a/explode", None, 404, "explode"),
        ("GET", "units/a/start", None, 405, "GET"),
        ("POST", "units/a/sleep", b"{", 400, "truncated"),
        ("POST", "units/a/sleep", b"[]", 400, "object"),
        ("POST", "units/a/sleep", {"forse": True}, 400, '"force"'),
        ("POST", "units/a/sleep?force=maybe", None, 400, "force"),
        ("POST", "units/a/swap", {"hold": -1}, 400, "duration"),
        ("GET", "events?type=crush", None, 400, '"crash"'),
        ("GET", "events?unit=nope", None, 404, "nope"),
        ("GET", "events?after=-1", None, 400, "after"),
        ("GET", f"units/a/logs?lines={2**63}", None, 400, "lines"),
    ],
)
def test_bad_arguments_are_named(daemon, method, path, body, status, words):
    reply = daemon.request(method, f"/control/{path}", body)
    assert reply.status == status
    assert words in reply.error["message"]


@pytest.mark.parametrize("last", ["x", str(-(2**64))])
def test_a_bad_last_event_id_is_400(daemon, last):
    assert "Last-Event-ID" in daemon.get("/control/events", {"Last-Event-ID": last}).error["message"]
