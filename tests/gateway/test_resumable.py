"""Streams with an X-Conversation-Id. A build that lacks them is tested behind a stand-in that says it has them."""

import os
import signal

import pytest

from supervisor.gateway.resume_buffer import LARGEST_BUFFER, ResumeBuffer
from tests.support import tools
from tests.support.daemon import ENDLESS, Reply, chat_body, llama, standin, wait_for

CHAT, STREAM = "/v1/chat/completions", "/upstream/m/v1/stream?conv_id=talk"
TALK = {"X-Conversation-Id": "talk"}
ENDLESS_STREAM = chat_body("m", stream=True, n_probs=100, **ENDLESS)
SERVER = llama("-np 1 --context-shift")


@pytest.fixture
def resuming(serve):
    def start(**keys):
        if tools.is_llama_1_0():
            return serve({"m": {"command": SERVER} | keys})
        real = serve({"m": SERVER})
        daemon = serve({"m": {"command": standin("llama", "--front", f"{real.url}/upstream/m")} | keys})
        (daemon.folder / "cut").write_text("-1")
        return daemon

    return start


def leave_after_a_line(daemon, body):
    with daemon.open("POST", CHAT, body, TALK) as reply:
        return reply.readline()


def look_up(daemon, headers=None):
    return daemon.post("/upstream/m/v1/streams/lookup", {"conversation_ids": ["talk"]}, headers).json


def tokens_so_far(daemon):
    return [request["tokens"] for request in daemon.get("/control/requests").json["requests"]]


def test_it_keeps_its_claim_until_it_is_deleted(resuming, background):
    daemon = resuming()
    leave_after_a_line(daemon, ENDLESS_STREAM)
    sleeping = background(daemon.act, "m", "sleep")
    daemon.until("m", state="draining", in_flight=1)
    (seen,) = tokens_so_far(daemon)
    wait_for(lambda: tokens_so_far(daemon)[0] > seen + 100)
    assert [stream["is_done"] for stream in look_up(daemon)] == [False]
    assert look_up(daemon, {"Authorization": "Bearer somebody-else"}) == []

    assert daemon.request("DELETE", STREAM).status == 204
    assert sleeping.result().json["state"] == "asleep"
    assert (look_up(daemon), daemon.get(STREAM).error["code"]) == ([], "stream_not_found")
    assert daemon.unit("m")["state"] == "asleep"


def test_a_client_gets_the_rest_from_its_offset_after_a_crash_and_a_sleep(resuming):
    daemon = resuming()
    pid = daemon.act("m", "start").json["pid"]
    start = leave_after_a_line(daemon, chat_body("m", stream=True, max_tokens=3000))
    os.kill(pid, signal.SIGKILL)
    whole = Reply(200, None, start + daemon.get(f"{STREAM}&from={len(start)}").body)
    assert whole.events[-1]["timings"]["predicted_n"] == 3000
    assert len({event["id"] for event in whole.events}) == 1
    daemon.act("m", "sleep")
    assert [(event["status"], event["replays"]) for event in daemon.events("request")] == [(200, 1)]
    assert daemon.get(STREAM).body == whole.body
    assert daemon.get(f"{STREAM}&from=-1").status == daemon.get("/upstream/m/v1/stream").status == 400


def test_a_deadline_stops_the_generation_too(resuming):
    daemon = resuming(deadline="1s")
    leave_after_a_line(daemon, ENDLESS_STREAM)
    assert daemon.get(STREAM).events[-1]["choices"][0]["finish_reason"] == "length"
    wait_for(lambda: daemon.chat("m").json.get("usage", {}).get("completion_tokens") == 4)


def test_a_new_request_of_the_conversation_ends_the_old_one(resuming):
    daemon = resuming()
    leave_after_a_line(daemon, ENDLESS_STREAM)
    again = daemon.post(CHAT, chat_body("m", stream=True), TALK)
    assert daemon.get(STREAM).body == again.body
    wait_for(lambda: [event["stop_reason"] for event in daemon.events("request")] == ["cancelled", "length"])


def test_a_refusal_keeps_its_status_and_leaves_no_stream(resuming):
    daemon = resuming()
    assert daemon.post(CHAT, chat_body("m", stream=True, messages=5), TALK).status == 400
    assert look_up(daemon) == []


@pytest.mark.skipif(tools.is_llama_1_0(), reason="this build has resumable streams")
def test_on_a_build_without_them_the_header_changes_nothing(serve):
    daemon = serve({"m": SERVER})
    leave_after_a_line(daemon, ENDLESS_STREAM)
    assert wait_for(lambda: daemon.events("request"))[0]["stop_reason"] == "client_left"


def test_a_recording_keeps_its_end():
    recording = ResumeBuffer()
    for _ in range(3):
        recording.append(bytes(LARGEST_BUFFER // 2))
    assert (recording.oldest, recording.size) == (LARGEST_BUFFER // 2, LARGEST_BUFFER * 3 // 2)


def test_its_body_counts_until_it_ends_and_not_until_its_client_leaves(resuming):
    daemon, padding = resuming(), {"padding": "x" * 600_000}
    daemon.amend(max_buffered="1MiB")
    leave_after_a_line(daemon, ENDLESS_STREAM | padding)
    [tokens] = tokens_so_far(daemon)
    wait_for(lambda: tokens_so_far(daemon)[0] > (tokens or 0) + 20)
    assert daemon.chat("m", **padding).error["code"] == "buffer_full"
    daemon.request("DELETE", STREAM)
    wait_for(lambda: daemon.chat("m", **padding).status == 200)
