"""One daemon in front of another, and other servers that are reached by `url`."""

import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from supervisor.config.reader import load_config
from supervisor.config.tables import ConfigError
from tests.support.daemon import chat_body, free_port, llama, standin, wait_for

KEY = "key-of-the-worker"


def remote(url, **keys):
    return {"kind": "remote", "url": url, "api_key": KEY} | keys


@pytest.fixture
def worker(serve):
    return serve({"big": llama(), "other": llama()}, server={"listen": f"127.0.0.1:{free_port()}", "api_keys": [KEY]})


@pytest.fixture
def mirror():
    """Replies with what it was sent, which no real server does. It refuses every key at /v1/completions."""

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            seen = json.dumps({"path": self.path, "headers": str(self.headers), "body": body}).encode()
            self.send_response(401 if self.path == "/v1/completions" else 200)
            self.send_header("Content-Length", str(len(seen)))
            self.end_headers()
            self.wfile.write(seen)

        def do_POST(self):
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_it_is_served_and_recorded_like_a_local_one(serve, worker):
    front = serve({"m": remote(f"{worker.url}/v1", model="big"), "big": remote(worker.url, aliases=["gpt-4o"])})
    front.until("m", state="ready")
    assert front.get("/props?model=m").json["is_sleeping"]
    assert {model["status"]["state"] for model in worker.get("/models", {"x-api-key": KEY}).json["data"]} == {"asleep"}

    assert front.chat("gpt-4o", ignore_eos=True).json["usage"]["completion_tokens"] == 4
    reply = front.chat("m", stream=True, ignore_eos=True)
    assert (reply.headers["X-Supervisor-Unit"], reply.events[-1]["choices"][0]["finish_reason"]) == ("m", "length")
    (event,) = wait_for(lambda: front.events("request", unit="m", streamed=True))
    assert (event["status"], event["completion_tokens"]) == (200, 4)

    assert front.get("/upstream/m/unload").error["code"] == "forbidden"
    assert front.get("/unload").body == b"OK"
    assert front.unit("m")["state"] == "ready"
    with front.busy("m") as stream:
        front.process.terminate()
        assert b"data: " in stream.read(100_000)
    assert front.process.wait(60) == 0
    assert worker.get("/health").status == 200


@pytest.mark.parametrize("server", [{}, {"api_keys": ["of-the-caller"]}], ids=["open", "with keys"])
def test_what_the_other_machine_is_sent(serve, mirror, server):
    front = serve({"m": remote(mirror, model="far"), "bare": {"kind": "remote", "url": mirror}}, server=server)
    headers = dict.fromkeys(("x-api-key", "api-key", "Cookie"), "of-the-caller")
    headers["Authorization"] = "Bearer of-the-caller"
    for name, model in {"m": "far", "bare": "bare"}.items():
        seen = front.post("/v1/chat/completions", chat_body(name), headers).json
        assert json.loads(seen["body"]) == chat_body(model)
        assert "of-the-caller" not in seen["headers"]
        assert (f"Bearer {KEY}" in seen["headers"]) == (name == "m")

    form = '--b\r\nContent-Disposition: form-data; name="model"\r\n\r\n{}\r\n--b--\r\n'
    multipart = headers | {"Content-Type": "multipart/form-data; boundary=b"}
    assert front.post("/v1/audio/transcriptions", form.format("m").encode(), multipart).json["body"] == form.format(
        "far"
    )
    assert front.get("/v1/audio/voices?model=m&a=b", headers).json["path"] == "/v1/audio/voices?model=far&a=b"
    refused = front.post("/v1/completions", {"model": "m"}, headers)
    assert (refused.status, refused.error["message"]) == (503, f"m: {mirror} answers HTTP 401; check api_key")


def test_down_or_frozen_is_a_503_and_it_comes_back_by_itself(serve, worker):
    front = serve({"m": remote(worker.url, model="big")})
    front.until("m", state="ready")
    worker.process.send_signal(signal.SIGSTOP)
    frozen = front.chat("m")
    assert (frozen.status, frozen.error["code"]) == (503, "unreachable")
    assert "has not answered" in frozen.error["message"]
    worker.process.send_signal(signal.SIGCONT)
    front.until("m", state="ready")

    worker.stop()
    down = front.chat("m", stream=True)
    assert down.status == 503
    assert f"{worker.url} is not there" in down.error["message"]
    worker.start()
    front.until("m", state="ready")
    assert front.chat("m").status == 200


def test_a_wrong_key_is_named_but_not_shown_and_a_reload_mends_it(serve, worker):
    wrong = remote(worker.url, model="big", api_key="wrong-secret")
    front = serve({"m": wrong, "stays": wrong, "goes": wrong, "any": wrong | {"health": "none"}})
    front.until("any", state="ready")
    refused = front.chat("m")
    assert (refused.status, refused.error["code"]) == (503, "config_error")
    assert "check api_key" in refused.error["message"]
    shown = [front.get(path).body for path in ("/control/status", "/control/events", "/logs", "/running", "/metrics")]
    assert b"wrong-secret" not in b"".join([refused.body, front.log.read_bytes(), *shown])

    front.configure({"m": wrong | {"api_key": KEY}, "stays": wrong})
    assert front.post("/control/reload").status == 200
    front.until("m", state="ready")
    assert front.chat("m").status == 200
    assert front.stop() == 0


def test_a_local_server_on_a_fixed_port_with_no_health_route(serve):
    port = free_port()
    command = standin("generic", "a").replace("${PORT}", str(port))
    daemon = serve({"a": {"kind": "generic", "command": command, "url": f"http://127.0.0.1:{port}", "health": "none"}})
    assert daemon.post("/v1/images/generations", {"prompt": "cat"}).json["data"] == [{"revised_prompt": "a: cat"}]


@pytest.mark.parametrize(
    "url", ["box:80", "http://a..b", "http://box:65999", "http://u:secret@box", "http://b:${PORT}"]
)
def test_a_url_that_cannot_work_is_a_config_error(tmp_path, url):
    (tmp_path / "a.toml").write_text(f'units.m = {{kind = "remote", url = "{url}"}}')
    with pytest.raises(ConfigError, match=r"url must look like|out of range") as raised:
        load_config(tmp_path)
    assert "secret" not in str(raised.value)
