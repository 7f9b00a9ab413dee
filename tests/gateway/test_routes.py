import http.client
import json
import re
import socket
from contextlib import closing
from urllib.parse import quote

import pytest

from tests.support.daemon import chat_body, free_port, llama, wait_for

CHAT = chat_body("chat")
PROMPT = {"model": "chat", "prompt": "hello", "max_tokens": 4, "n_predict": 4, "temperature": 0}
RESPONSE = {"model": "chat", "input": "hello", "max_output_tokens": 4, "temperature": 0}
INFILL = PROMPT | {"input_prefix": "the cat", "input_suffix": "the dog"}
RERANK = {"model": "rerank", "query": "cat", "documents": ["a cat", "a boat"]}
EMBED = {"model": "embed", "input": "hello"}
ODD_NAME = "org/model:Q4 é"


def exchange(daemon, raw):
    """For requests that http.client would not send."""
    with socket.create_connection(("127.0.0.1", daemon.port), 30) as connection:
        connection.sendall(raw)
        with closing(http.client.HTTPResponse(connection)) as reply:
            reply.begin()
            return reply.status, json.loads(reply.read())


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/chat/completions", CHAT, "choices"),
        ("/chat/completions", CHAT, "choices"),
        ("/v1/completions", PROMPT, "choices"),
        ("/completion", PROMPT, "content"),
        ("/completions", PROMPT, "content"),
        ("/infill", INFILL, "content"),
        ("/v1/responses", RESPONSE, "output"),
        ("/responses", RESPONSE, "output"),
        ("/v1/messages", CHAT, "content"),
        ("/v1/messages/count_tokens", CHAT, "input_tokens"),
        ("/tokenize", {"model": "chat", "content": "hello"}, "tokens"),
        ("/detokenize", {"model": "chat", "tokens": [300]}, "content"),
        ("/apply-template", CHAT, "prompt"),
        ("/v1/embeddings", EMBED, "data"),
        *[(path, EMBED, 0) for path in ("/embeddings", "/embedding")],
        *[(path, RERANK, "results") for path in ("/v1/rerank", "/v1/reranking", "/rerank", "/reranking")],
    ],
)
def test_every_inference_route_reaches_the_named_unit(daemon, path, body, field):
    reply = daemon.post(path, body)
    assert reply.status == 200, reply.body
    assert reply.json[field]
    assert (reply.headers["X-Supervisor-Unit"], reply.headers["X-Supervisor-Profile"]) == (body["model"], "full")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT),
        ("/v1/completions", PROMPT),
        ("/completion", PROMPT),
        ("/v1/messages", CHAT),
        ("/v1/responses", RESPONSE),
    ],
)
def test_a_stream_has_the_servers_own_bytes(daemon, path, body):
    def without_ids_and_times(stream):
        return re.sub(rb'"(\w*id|created\w*|completed_at|\w+_ms|\w+_per_second)":("[^"]*"|[\w.+-]+)', rb"\1", stream)

    body = body | {"stream": True, "cache_prompt": False}
    daemon.post(path, body)
    proxied = daemon.post(path, body)
    with socket.socket(socket.AF_UNIX) as private, closing(http.client.HTTPConnection("localhost")) as direct:
        private.connect(re.search(r"--host (\S+)", daemon.server_args("chat"))[1])
        direct.sock = private
        direct.request("POST", path, json.dumps(body))
        assert without_ids_and_times(proxied.body) == without_ids_and_times(direct.getresponse().read())
    assert len(proxied.events) > 3
    assert proxied.headers["X-Accel-Buffering"] == "no"


def test_an_alias_reaches_its_unit(daemon):
    assert daemon.chat("gpt-4o").headers["X-Supervisor-Unit"] == "chat"


@pytest.mark.parametrize("safe", ["", "/:"])
def test_upstream_takes_the_longest_name_and_adds_the_servers_key(daemon, safe):
    reply = daemon.post(f"/upstream/{quote(ODD_NAME, safe)}/tokenize", {"content": "hi"}, {"Authorization": "Bearer x"})
    assert (reply.status, reply.headers["X-Supervisor-Unit"]) == (200, "org/model:Q4 %C3%A9")


def test_upstream_forwards_the_path_as_it_was_encoded(daemon):
    reply = daemon.post("/upstream/org/a%2Fb/../%7Ec?d=%2F")
    assert (reply.status, reply.headers["Server"]) == (404, "llama.cpp")
    assert daemon.events("request", unit="org")[-1]["route"] == "/a%2Fb/../%7Ec"


def test_upstream_without_its_slash_redirects(daemon):
    reply = daemon.get("/upstream/org?a=b")
    assert (reply.status, reply.headers["Location"]) == (308, "./org/?a=b")


def test_looking_wakes_nothing(daemon):
    daemon.act("all", "sleep")
    before = daemon.events("state")
    models = {model["id"]: model for model in daemon.get("/v1/models").json["data"]}
    assert (models["chat"]["context_length"], models["org"]["context_length"]) == (4096, 512)
    assert daemon.get(f"/v1/models/{quote(ODD_NAME)}").json["status"]["value"] == "unloaded"
    assert daemon.get("/health").status == 200
    for path in ("health", "metrics", "slots", "props?x=1", "v1/models", "./slots/"):
        assert daemon.get(f"/upstream/chat/{path}").error["code"] == "not_running"
    assert daemon.events("state") == before


def test_looking_at_a_running_unit_does_not_keep_it_awake(serve):
    daemon = serve({"a": {"command": llama(), "idle": "0.5s"}})
    with daemon.busy("a"):
        assert daemon.get("/upstream/a/slots").status == 200
    wait_for(lambda: daemon.get("/upstream/a/slots").status == 503)
    assert len(daemon.events("request")) == 1


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/embeddings", "/upstream/chat/v1/completions"])
@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"model": 3}', b'{"model": "chat", "x": "\xff"}', b'{"x":' + b"[" * 100_000],
    ids=["empty", "cut", "array", "model", "not-utf8", "deep"],
)
def test_malformed_json_is_400(daemon, path, body):
    reply = daemon.post(path, body)
    assert (reply.status, reply.error["code"]) == (400, "invalid_json")


def test_an_embedding_input_that_cannot_be_read_is_400(daemon):
    assert daemon.post("/v1/embeddings", b'{"model": "embed", "input": [1e999]}').error["code"] == "invalid_json"


@pytest.mark.parametrize(("model", "status", "code"), [("nope", 404, "model_not_found"), (None, 400, "model_missing")])
def test_a_wrong_model_gets_the_valid_names(daemon, model, status, code):
    reply = daemon.chat(model)
    assert (reply.status, reply.error["code"]) == (status, code)
    assert f"chat, gpt-4o, {ODD_NAME}" in reply.error["message"]


def test_other_mistakes_are_json_errors_too(daemon):
    assert daemon.get("/nowhere").error["code"] == "not_found"
    assert daemon.get("/upstream/nope/props").error["code"] == "model_not_found"
    assert daemon.get("/v1/chat/completions").headers["Allow"] == "POST"
    assert daemon.post("/v1/completions", PROMPT, {"Content-Encoding": "gzip"}).status == 415


@pytest.mark.parametrize(
    "rest",
    [b"Content-Length: 2000000\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n200000\r\n" + b" " * 0x100001],
    ids=["declared", "chunked"],
)
def test_a_large_body_is_refused_before_it_has_all_come(daemon, rest):
    status, body = exchange(daemon, b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n" + rest)
    assert (status, body["error"]["code"]) == (413, "request_too_large")


def test_a_body_of_just_the_limit_passes(daemon):
    assert daemon.post("/v1/completions", json.dumps(PROMPT).encode().ljust(1 << 20)).status == 200


def test_headers_that_are_not_utf8_break_nothing(daemon):
    assert daemon.post("/v1/completions", PROMPT, {"X-Title": b"caf\xe9"}).status == 200
    assert daemon.get("/v1/models", {"Origin": b"http://caf\xe9"}).status == 403
    assert daemon.get("/v1/models", {"Origin": b"app://caf\xe9"}).status == 200


def test_a_full_queue_is_429_even_for_a_stream_and_looking_still_works(daemon):
    with daemon.busy("narrow"):
        reply = daemon.chat("narrow", stream=True)
        assert (reply.status, reply.error["code"], reply.headers["Retry-After"]) == (429, "queue_full", "1")
        assert daemon.get("/upstream/narrow/props").status == 200


def test_the_no_config_form_answers_to_any_name_and_guards_all_but_health(new_daemon):
    daemon = new_daemon().start("--", *llama(f"--port {free_port()} --api-key k").split())
    key = {"Authorization": "Bearer k"}
    assert daemon.post("/v1/chat/completions", chat_body("anything"), key).status == 200
    assert daemon.get("/props", key).json["total_slots"]
    assert [daemon.get("/health").status, daemon.post("/health").status, daemon.get("/props").status] == [200, 401, 401]
