"""Where a request's time is booked, and what its `error` says, when it does not go the usual way."""

import os
import signal
import time

import pytest

from supervisor.core.error_codes import describe_error
from supervisor.recorder.report import PHASES
from tests.engines.test_whisper import transcribe, whisper
from tests.support.daemon import ENDLESS, chat_body, llama, wait_for
from tests.support.faults import NEVER_READY

LONG_ENOUGH = 0.5


def only_request(daemon):
    (event,) = wait_for(lambda: daemon.events("request"))
    return event


def seconds(event):
    return {phase: event[f"{phase}_seconds"] or 0 for phase in PHASES}


def has_lasted(daemon, state):
    """Waits until the one request has been in that state for LONG_ENOUGH, and gives its id."""
    (request,) = wait_for(lambda: [r for r in daemon.get("/control/requests").json["requests"] if r["state"] == state])
    time.sleep(LONG_ENOUGH)  # the time to be booked
    return request["id"]


@pytest.mark.parametrize(("stream", "phase"), [(False, "generation"), (True, "prefill")])
@pytest.mark.parametrize("action", ["sleep", "stop", "restart", "cancel"])
def test_work_that_an_operator_ends_is_no_crash(serve, background, action, stream, phase):
    daemon = serve({"a": llama()})
    with daemon.frozen("a") as pid:
        reply = background(daemon.chat, "a", stream=stream)
        number = has_lasted(daemon, "running")
        if action == "cancel":
            daemon.request("DELETE", f"/control/requests/{number}")
        else:
            background(daemon.act, "a", action, force=True)
            daemon.until("a", state="stopping")
            os.kill(pid, signal.SIGKILL)
        reply.result()
    event = only_request(daemon)
    assert event["error"] == ("cancelled" if action == "cancel" else "interrupted")
    assert event["recovery_seconds"] == 0
    assert seconds(event)[phase] >= LONG_ENOUGH


def test_a_failed_start_is_a_crash(serve):
    daemon = serve({"a": {"kind": "generic", "command": "sh -c 'sleep 0.2; exit 1' ${PORT}"}})
    assert daemon.chat("a").status == 503
    event = only_request(daemon)
    assert event["recovery_seconds"] >= 0.2 * len(daemon.events("crash")) > event["queued_seconds"]
    assert (event["loading_seconds"], event["error"]) == (0, "unknown")


def test_a_client_that_leaves_during_the_load_waited_for_the_load(serve):
    daemon = serve({"a": NEVER_READY})
    with daemon.unanswered("POST", "/v1/chat/completions", chat_body("a")):
        daemon.until("a", state="starting")
        has_lasted(daemon, "waiting")
    event = only_request(daemon)
    assert event["loading_seconds"] >= LONG_ENOUGH
    assert (event["status"], event["error"], event["recovery_seconds"]) == (499, None, 0)


def test_of_a_cut_stream_only_the_time_after_its_last_output_is_lost(serve):
    daemon = serve({"a": llama("--context-shift")})
    # A grammar cannot be continued. This one has no end, since llama.cpp 1.0 refuses ignore_eos beside a grammar.
    body = chat_body("a", stream=True, grammar="root ::= [a-z] root", max_tokens=ENDLESS["max_tokens"])
    with daemon.open("POST", "/v1/chat/completions", body) as reply:
        reply.readline()
        with daemon.frozen("a") as pid:
            has_lasted(daemon, "running")
            os.kill(pid, signal.SIGKILL)
        reply.read()
    event = only_request(daemon)
    assert (event["status"], event["error"]) == (503, "killed")
    assert event["recovery_seconds"] >= LONG_ENOUGH / 2
    assert event["prefill_seconds"] > 0


def test_the_work_of_whisper_is_generation(serve):
    daemon = serve({"ears": whisper(gpus=[])})
    transcribe(daemon)
    event = only_request(daemon)
    assert sum(seconds(event).values()) == pytest.approx(event["end_time"] - event["start_time"], rel=0.1)
    assert event["generation_seconds"] > 0


def test_the_work_of_an_embedding_is_prefill(serve):
    daemon = serve({"a": llama("--embeddings --pooling mean")})
    assert daemon.post("/v1/embeddings", {"model": "a", "input": "hello"}).status == 200
    event = only_request(daemon)
    assert (event["prefill_seconds"] > 0, event["generation_seconds"], event["error"]) == (True, None, None)


def test_every_failed_request_has_an_error_with_words_of_its_own(serve):
    daemon = serve(
        {"a": llama("-c 256"), "vectors": llama("--embeddings --pooling mean -ub 32"), "gone": llama(model="no.gguf")}
    )
    daemon.chat("a", "word " * 999)
    daemon.post("/upstream/a/nothing", {})
    daemon.post("/v1/embeddings", {"model": "vectors", "input": "word " * 99})
    daemon.chat("gone")
    daemon.act("a", "stop")
    daemon.chat("a")
    events = wait_for(lambda: len(events := daemon.events("request")) == 5 and events)
    assert [(event["status"], event["error"]) for event in events] == [
        (400, "exceed_context_size_error"),
        (404, "not_found_error"),
        (500, "server_error"),
        (503, "config_error"),
        (503, "stopped"),
    ]
    assert len({describe_error(event["error"], 500) for event in events}) == 5
