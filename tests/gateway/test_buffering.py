"""Request bodies are bounded together, and a large one reaches its server intact."""

import http.client
import json
import socket
from contextlib import closing, contextmanager

import msgspec
import openai
import pytest

from supervisor.gateway.apis import ROUTES
from supervisor.gateway.head import read_head
from supervisor.gateway.json_parts import WINDOW, encoded, fields_of
from tests.support.daemon import chat_body, llama, wait_for

CHAT, MIB = "/v1/chat/completions", 1 << 20


def padded(mib, **fields):
    return chat_body("m", padding="x" * int(mib * MIB), **fields)


@contextmanager
def announced(daemon, size, path=CHAT):
    """Asks whether a body may be sent. Gives the socket and the first status."""
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\nExpect: 100-continue\r\n\r\n"
    with socket.create_connection(("127.0.0.1", daemon.port), timeout=30) as client:
        client.sendall(head.encode())
        yield client, int(client.recv(4096).split()[1])


def has_room_for(daemon, size):
    with announced(daemon, size) as (_, status):
        return status == 100


def post_in_chunks(daemon, body):
    data = json.dumps(body).encode()
    with closing(http.client.HTTPConnection("127.0.0.1", daemon.port, timeout=30)) as connection:
        connection.request("POST", CHAT, (data[at : at + 100_000] for at in range(0, len(data), 100_000)))
        return connection.getresponse().status


def test_a_full_buffer_refuses_bodies_unread_and_nothing_else(serve):
    daemon = serve({"m": llama()}, server={"max_buffered": "32MiB"})
    with announced(daemon, 32 * MIB) as (_, status):
        assert status == 100
        with announced(daemon, 10) as (_, status):
            assert status == 429
        assert post_in_chunks(daemon, padded(2)) == daemon.post("/upstream/m/tokenize", {}).status == 429
        sdk = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0)
        with sdk, pytest.raises(openai.RateLimitError, match="max_buffered") as refused:
            sdk.completions.create(model="m", prompt="x" * 30 * MIB)
        assert refused.value.response.headers["Retry-After"] == "1"
        assert daemon.get("/health").status == daemon.act("m", "start", force=True).status == 200
        daemon.amend(max_buffered="33MiB")
        assert daemon.chat("m").status == 200


def test_the_room_comes_back_however_a_request_ends(serve):
    daemon = serve({"m": llama()}, server={"max_buffered": "4MiB"})
    assert "max_buffered" in daemon.post(CHAT, padded(5)).error["message"]
    assert [post_in_chunks(daemon, padded(mib)) for mib in (5, 3, 0.5)] == [413, 200, 200]
    assert [daemon.post(CHAT, body).status for body in (b"{" * 3 * MIB, padded(3) | {"model": "no"})] == [400, 404]
    with announced(daemon, 3 * MIB) as (client, _):
        client.sendall(b" " * 2 * MIB)
    wait_for(lambda: daemon.post(CHAT, padded(3)).status == 200)
    with daemon.frozen("m"), daemon.unanswered("POST", CHAT, padded(3)):
        daemon.until("m", in_flight=1)
        assert not has_room_for(daemon, 2 * MIB)
    wait_for(lambda: has_room_for(daemon, 4 * MIB))


def test_a_large_body_is_shaped_like_a_small_one(serve):
    params = {"set": {"top_k": 7, "chat_template_kwargs": {"ours": 1}}, "strip": ["seed"]}
    daemon = serve({"m": {"command": llama(), "params": params, "max_tokens": 3}})
    body = chat_body("m", "é😀 " * 200, max_tokens=50, ignore_eos=True)
    large = body | {"padding": "é😀" * MIB, "chat_template_kwargs": {"theirs": "x" * 5000}}
    small, large = (daemon.post(CHAT, json.dumps(each, ensure_ascii=False).encode()).json for each in (body, large))
    assert large["usage"]["prompt_tokens"] == small["usage"]["prompt_tokens"]
    assert large["usage"]["completion_tokens"] == 3
    native = {"model": "m", "prompt": "a", "seed": 5, "padding": "x" * 2 * MIB}
    settings = daemon.post("/completion", native).json["generation_settings"]
    assert (settings["top_k"], settings["seed"] != 5) == (7, True)


def test_a_unit_that_is_removed_while_a_body_comes(serve):
    daemon = serve({"m": llama(), "other": llama()})
    with announced(daemon, 2, "/upstream/m/completion") as (client, _):
        daemon.configure({"other": llama()}).amend()
        client.sendall(b"{}")
        assert client.recv(4096).startswith(b"HTTP/1.1 404")


def test_long_values_are_passed_on_as_views():
    request = {"a": None, "long": ["é" * 2000], "table": {"b": [1.5]}}
    pieces = encoded(fields_of(msgspec.json.encode(request)) | {"new": 1})
    assert json.loads(b"".join(pieces)) == request | {"new": 1}
    assert sum(len(piece) for piece in pieces if isinstance(piece, bytes)) < 100


def test_the_encoding_is_checked_across_windows():
    body = b'{"model": "m", "other": "%s"}' % ("😀".encode() * WINDOW)
    assert read_head(body, ROUTES["/completion"]).model == "m"
    with pytest.raises(UnicodeDecodeError):
        read_head(body[:-3] + b'"}', ROUTES["/completion"])


@pytest.mark.parametrize("count", [3, 100_000])
def test_token_ids_are_counted_without_being_built(count):
    ids = [1234] * count
    for prompt, prompts in ((ids, 1), ([ids, [1]], 2)):
        body = json.dumps({"prompt": prompt, "input": prompt}).encode()
        assert read_head(body, ROUTES["/completion"]).prompts == prompts
        assert ROUTES["/v1/embeddings"].prompt_size(body).most_tokens == count
