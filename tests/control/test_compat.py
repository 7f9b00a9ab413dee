"""llama-swap's routes, as its users' scripts call them."""

import base64

import pytest

from tests.support.daemon import Daemon, chat_body, llama, standin
from tests.support.simgpu import SimGpu

ADMIN = {"Authorization": "Bearer admin-secret"}
BASIC = {"Authorization": "Basic " + base64.b64encode(b"anyone:admin-secret").decode()}
SECRETS = 'env HF_TOKEN=hub-secret sh -c \'exec "$@" # --api-key "an inner-secret"\' sh'
UNITS = {
    "org/chat": {
        "command": llama("--api-key own-secret"),
        "title": "Chat",
        "idle": "1m",
        "aliases": ["gpt-4o"],
        "alias_params": {"org/chat": {}, "brief": {}},
    },
    "comfy": {"kind": "comfyui", "command": standin("comfyui"), "gpus": [], "unlisted": True},
    "sd": {"kind": "generic", "command": f"{SECRETS} {standin('generic', 'sd')}", "health": "/ready", "gpus": []},
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    keys = {"api_keys": ["user-secret"], "admin_keys": ["admin-secret"]}
    folder = tmp_path_factory.mktemp("compat")
    shared = Daemon(folder, SimGpu(folder / "gpu", 4000).env).configure(UNITS, keys)
    yield shared.start()
    shared.close()
    assert "Traceback" not in shared.log.read_text()


def running(daemon):
    return {entry["model"]: entry for entry in daemon.get("/running", ADMIN).json["running"]}


def load(daemon):
    assert daemon.post("/v1/chat/completions", chat_body("gpt-4o"), ADMIN).status == 200


@pytest.mark.parametrize(
    ("method", "path", "answer"),
    [
        ("GET", "/unload", b"OK"),
        ("POST", "/api/models/unload", b'{"msg":"ok"}'),
        ("POST", "/api/models/unload/org/chat", b"OK"),
    ],
)
def test_running_and_unload(daemon, method, path, answer):
    load(daemon)
    entry = running(daemon)["org/chat"]
    assert entry.keys() == {"model", "state", "cmd", "proxy", "ttl", "name", "description"}
    assert (entry["state"], entry["ttl"], entry["name"]) == ("ready", 60, "Chat")
    assert daemon.request(method, path, None, ADMIN).body == answer
    assert "org/chat" not in running(daemon)


def test_models_and_props_load_nothing_and_upstream_does(daemon):
    load(daemon)
    awake = daemon.get("/props", ADMIN).json
    daemon.get("/unload", ADMIN)
    for path in ("/props", "/props?model=gpt-4o"):
        assert daemon.get(path, ADMIN).json == awake | {"is_sleeping": True}
    models = daemon.get("/models", ADMIN).json["data"]
    assert [model["id"] for model in models] == ["brief", "org/chat", "sd"]
    assert {model["status"]["value"] for model in models} == {"unloaded"}
    assert daemon.get("/props?model=none", ADMIN).status == 404
    assert daemon.post("/api/models/unload/none", None, ADMIN).status == 404
    daemon.get("/upstream/org/chat/", ADMIN)
    assert list(running(daemon)) == ["org/chat"]


def test_comfyui_and_sdapi_reach_their_units(daemon):
    assert daemon.get("/comfyui?a=b", ADMIN).headers["Location"].endswith("comfyui/?a=b")
    assert daemon.get("/comfyui/", ADMIN).status == 200
    assert daemon.get("/comfyui/history/none", ADMIN).json == {}
    load(daemon)
    assert list(running(daemon))[:2] == ["comfy", "org/chat"]
    assert daemon.post("/sdapi/v1/txt2img", {"prompt": "cat"}, ADMIN).headers["X-Supervisor-Unit"] == "sd"
    assert daemon.get("/sdapi/v1/loras?model=sd", ADMIN).headers["X-Supervisor-Unit"] == "sd"
    assert daemon.post("/sdapi/v1/txt2img", {"model": "gpt-4o"}, ADMIN).error["code"] == "wrong_kind"


@pytest.mark.parametrize("source", ["", "/proxy", "/upstream", "/org/chat"])
def test_logs_are_followed_with_or_without_their_history(daemon, source):
    load(daemon)
    with daemon.open("GET", f"/logs/stream{source}?no-history", None, ADMIN) as new:
        before = daemon.get("/logs", ADMIN).body.splitlines(keepends=True)
        load(daemon)
        assert new.headers["Content-Type"].startswith("text/plain")
        line = new.readline()
    assert line in daemon.get("/logs", ADMIN).body
    with daemon.open("GET", f"/logs/stream{source}", None, ADMIN) as whole:
        first = whole.readline()
    assert first in before
    assert first != line
    assert not source or first.startswith(b"{") == (source == "/proxy")


def test_keys_work_in_each_form_and_are_shown_nowhere(daemon):
    load(daemon)
    daemon.get("/upstream/sd/", ADMIN)
    assert running(daemon).keys() >= {"org/chat", "sd"}
    shown = b""
    for path in ("/running", "/logs", "/control/status"):
        keys = [ADMIN, BASIC, {"x-api-key": "admin-secret"}, {"x-api-key": "user-secret"}, {"x-api-key": "no-secret"}]
        replies = [daemon.get(path, key) for key in keys]
        assert [reply.status for reply in replies] == [200, 200, 200, 403, 401]
        shown += b"".join(reply.body for reply in replies)
    assert b"-secret" not in shown + daemon.log.read_bytes()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "document"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Referer": "http://other.example/page"}, 403),
        ({"Sec-Fetch-Site": "none"}, 200),
    ],
)
def test_a_link_from_another_site_cannot_unload(daemon, headers, status):
    assert daemon.get("/unload", BASIC | headers).status == status
