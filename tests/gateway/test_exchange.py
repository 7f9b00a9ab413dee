import json
import os
import signal

import pytest

from supervisor.gateway.apis import ROUTES
from supervisor.gateway.apis.base import encode_event
from supervisor.gateway.apis.usage import Usage
from supervisor.gateway.request import ClientRequest
from supervisor.gateway.source import EventParser, HoldBack
from tests.support.daemon import ENDLESS, chat_body, llama, standin, wait_for

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_the_generation(serve, stream):
    def is_generating():
        return daemon.get("/upstream/a/slots").json[0]["is_processing"]

    daemon = serve({"a": llama("-np 1 --context-shift")})
    daemon.act("a", "start")
    with daemon.unanswered("POST", CHAT, chat_body("a", stream=stream, **ENDLESS)):
        wait_for(is_generating)
    # The server looks for a hang-up only after a second with no results, and a look at /slots is one.
    wait_for(lambda: "cancel task" in daemon.get("/control/units/a/logs").body.decode())
    wait_for(lambda: not is_generating())
    assert daemon.unit("a")["in_flight"] == 0
    assert [event["status"] for event in daemon.events("request")] == [499]


def test_a_client_that_leaves_the_queue_causes_no_swap(daemon):
    with daemon.busy("chat"):
        before = daemon.events("state", unit="org")
        with daemon.unanswered("POST", CHAT, chat_body("org")):
            daemon.until("org", queued=1)
        daemon.until("org", queued=0)
    daemon.until("chat", in_flight=0, state="ready")
    assert daemon.events("state", unit="org") == before


def test_hanging_up_at_the_last_event_is_not_leaving(daemon):
    for _ in range(20):
        with daemon.open("POST", "/chat/completions", chat_body("chat", stream=True)) as reply:
            while reply.readline() != b"data: [DONE]\n":
                pass
    daemon.until("chat", in_flight=0)
    assert {event["status"] for event in daemon.events("request", route="/chat/completions")} == {200}


def test_a_refusal_of_the_replay_is_an_event_in_the_stream_that_progress_opened(serve, tmp_path):
    script = tmp_path / "shrinks.sh"
    script.write_text(
        f'mkdir {tmp_path}/ran && c=32768 || c=512\nexec {llama("-np 1 -b 64 -c $c")} --port "$1"\n',
    )
    daemon = serve({"a": f"sh {script} ${{PORT}}"})
    pid = daemon.act("a", "start").json["pid"]
    body = chat_body("a", "cat " * 30000, stream=True, return_progress=True)
    with daemon.open("POST", "/v1/chat/completions", body) as reply:
        os.kill(pid, signal.SIGKILL)
        last = json.loads(reply.read().rpartition(b"data: ")[2])
    assert "exceeds the available context" in last["error"]["message"]


def test_chunks_with_a_null_error_are_passed_on_as_they_come(serve):
    daemon = serve({"a": standin("llama")})
    with daemon.open("POST", CHAT, chat_body("a", "null errors", stream=True)) as reply:
        first = json.loads(reply.readline().removeprefix(b"data: "))
    assert first["choices"][0]["delta"] == {"content": "Well"}
    assert reply.headers["Content-Type"] == "text/event-stream; charset=utf-8"


@pytest.mark.parametrize("stream", [False, True])
def test_a_stream_that_a_live_server_ends_early_is_an_error_for_the_client_and_the_history(serve, stream):
    daemon = serve({"a": {"command": standin("llama"), "loop_guard": True}})
    reply = daemon.chat("a", "end early", stream=stream)
    error = reply.events[-1]["error"] if stream else reply.error
    assert error["code"] == "upstream_error"
    assert "the stream ended before the answer did" in error["message"]
    assert b"[DONE]" not in reply.body
    (request,) = wait_for(lambda: daemon.events("request"))
    assert (request["status"], request["error"]) == (502, "upstream_error")
    assert not daemon.events("crash")


def choice(index, finish_reason=None):
    return {"choices": [{"index": index, "text": "a", "finish_reason": finish_reason}]}


@pytest.mark.parametrize(
    ("route", "prompts", "events"),
    [
        ("/completion", 2, [{"index": 0, "stop": True}, {"index": 1, "stop": True}]),
        ("/completion", 1, [{"index": 1, "content": "a", "stop": False}, {"stop": True}, {"index": 1, "stop": True}]),
        ("/completions", 1, [choice(0), choice(0, "stop")]),
        ("/v1/completions", 1, [choice(0), choice(1), choice(0, "stop"), choice(1, "stop")]),
    ],
    ids=["two prompts", "two answers", "OpenAI's shape", "two choices"],
)
def test_a_stream_is_whole_only_when_each_of_its_answers_has_ended(route, prompts, events):
    parser, hold_back, is_whole = EventParser(ROUTES[route], Usage()), HoldBack(prompts, can_continue=True), []
    for event in events:
        hold_back.release(*parser.feed(encode_event(event).sse))
        is_whole.append(hold_back.has_ended or not hold_back.unfinished)
    assert is_whole == [False] * (len(events) - 1) + [True]


def test_each_of_several_prompts_is_answered_and_a_death_between_them_is_an_error(serve):
    daemon = serve({"a": llama("-np 1 -c 32768")})
    body = {"prompt": ["a", "b"], "stream": True, "n_predict": 3, "ignore_eos": True}
    events = filter(None, daemon.post("/completion", body).events)  # llama.cpp 1.0 sends a null between the answers
    assert sorted(event["index"] for event in events if event["stop"]) == [0, 1]
    with daemon.open("POST", "/completion", body | {"prompt": ["a", "cat " * 30000]}) as reply:
        assert reply.readline().startswith(b"data: ")
        os.kill(daemon.unit("a")["pid"], signal.SIGKILL)
        last = json.loads(reply.read().rpartition(b"data: ")[2])
    assert last["error"]["code"] == "killed"


@pytest.mark.parametrize("text", [b"[" * 5000 + b"]" * 5000, b'"\\ud800"'], ids=["nested", "half a character"])
def test_a_prompt_that_cannot_be_measured_after_a_crash_counts_as_empty(text):
    request = ClientRequest(None, "/v1/embeddings", b'{"input": %s}' % text, ROUTES["/v1/embeddings"])
    assert request.prompt_size().most_tokens == 0
