"""Streams in which one end has nothing to say, or does not listen."""

import http.client
import subprocess
import time
from contextlib import contextmanager

import openai
import psutil
import pytest

from tests.support import tools
from tests.support.daemon import chat_body, free_port, llama, standin, wait_for
from tests.support.slow_load import held_back, let_it_load, slow_load

NGINX = """
user root root; # ignored for anyone else; the default group is not on every system
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {url}; proxy_read_timeout {patience}s; }} }}
}}
"""
EAGER = {"keep_alive": "0.2s"}
NGINX_PATIENCE = 2


@contextmanager
def through_nginx(daemon, patience=NGINX_PATIENCE):
    port, config = free_port(), daemon.folder / "nginx.conf"
    config.write_text(NGINX.format(port=port, url=daemon.url, patience=patience))
    with subprocess.Popen([tools.nginx(), "-p", daemon.folder, "-c", config, "-e", "stderr"]) as nginx:
        try:
            wait_for(psutil.Process(nginx.pid).net_connections)
            with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client:
                yield client
        finally:
            nginx.kill()


def test_comments_keep_nginx_waiting_through_a_load(serve):
    daemon = serve({"m": slow_load()}, server=EAGER)
    with through_nginx(daemon) as gpt:
        stream = gpt.chat.completions.create(**chat_body("m"), stream=True)
        time.sleep(NGINX_PATIENCE + 0.5)
        let_it_load(daemon)
        assert list(stream)[-1].choices[0].finish_reason == "length"


def test_comments_keep_nginx_waiting_through_a_prefill(serve):
    """It takes several teraflops, so it cannot end on any machine before it is cancelled."""
    daemon = serve({"m": llama("-np 1 -c 8192", tools.smol_model())}, server=EAGER)
    daemon.act("m", "start")
    with through_nginx(daemon) as gpt:
        stream = gpt.chat.completions.create(**chat_body("m", "word " * 8000), stream=True)
        time.sleep(NGINX_PATIENCE + 0.5)
        (request,) = daemon.get("/control/requests").json["requests"]
        assert daemon.ctl("cancel", request["id"]).returncode == 0
        with pytest.raises(openai.APIError) as raised:
            next(stream)
    assert raised.value.code == "cancelled"


def test_without_comments_nginx_gives_up(serve):
    daemon = serve({"m": slow_load()}, server={"keep_alive": "never"})
    with through_nginx(daemon, patience=1) as gpt, pytest.raises(openai.InternalServerError, match="504"):
        gpt.chat.completions.create(**chat_body("m"), stream=True)


def test_a_failure_after_a_comment_is_an_error_event(serve):
    daemon = serve({"m": slow_load("--nonsense")}, server=EAGER)
    with through_nginx(daemon, patience=60) as gpt:
        stream = gpt.chat.completions.create(**chat_body("m"), stream=True)
        let_it_load(daemon)
        with pytest.raises(openai.APIError, match="invalid argument"):
            list(stream)


def test_streamed_audio_gets_no_comments(serve, background):
    unit = {"command": held_back(standin("generic", "voice")), "kind": "generic", "health": "/ready"}
    daemon = serve({"m": unit}, server=EAGER)
    reply = background(daemon.post, "/v1/audio/speech", {"model": "m", "input": "a", "stream": True})
    daemon.until("m", queued=1)
    time.sleep(0.6)  # thrice keep_alive
    let_it_load(daemon)
    assert (reply.result().status, reply.result().headers["Content-Type"]) == (200, "audio/wav")


def test_a_client_that_stops_reading_is_dropped_and_is_no_stall(serve):
    daemon = serve({"m": {"command": llama(), "stall": "1s"}}, server={"queue_timeout": "3s"})
    daemon.act("m", "start")
    body = chat_body("m", stream=True, max_tokens=1500, ignore_eos=True, n_probs=100)
    with daemon.open("POST", "/v1/chat/completions", body) as reply:
        assert wait_for(lambda: daemon.events("request"))[0]["status"] == 499
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            reply.read()
    assert daemon.unit("m")["in_flight"] == 0
    assert not daemon.events("crash")


def test_a_dropped_connection_is_tried_once_more_and_is_no_crash(serve):
    daemon = serve({"m": standin("llama")})
    assert daemon.chat("m", "hang up").status == 200
    assert daemon.chat("m", "always hang up").status == 502
    assert not daemon.events("crash")
    assert [event["replays"] for event in daemon.events("request")] == [0, 0]
