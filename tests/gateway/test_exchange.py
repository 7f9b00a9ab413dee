import http.client
import json
import os
import signal
from contextlib import closing, contextmanager

import pytest

from tests.support.daemon import ENDLESS, chat_body, llama, wait_for


@contextmanager
def asking(daemon, body):
    """Sends a request, and hangs up without having read a byte."""
    with closing(http.client.HTTPConnection("127.0.0.1", daemon.port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        yield


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_the_generation(serve, stream):
    def is_generating():
        return daemon.get("/upstream/a/slots").json[0]["is_processing"]

    daemon = serve({"a": llama("-np 1 --context-shift")})
    daemon.act("a", "start")
    with asking(daemon, chat_body("a", stream=stream, **ENDLESS)):
        wait_for(is_generating)
    # The server looks for a hang-up only after a second with no results, and a look at /slots is one.
    wait_for(lambda: "cancel task" in daemon.get("/control/units/a/logs").body.decode())
    wait_for(lambda: not is_generating())
    assert daemon.unit("a")["in_flight"] == 0
    assert [event["status"] for event in daemon.events("request")] == [499]


def test_a_client_that_leaves_the_queue_causes_no_swap(daemon):
    with daemon.busy("chat"):
        before = daemon.events("state", unit="org")
        with asking(daemon, chat_body("org")):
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
