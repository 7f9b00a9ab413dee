"""A request that a unit's command rules out is refused at once, and one that it may allow never is."""

import http.client
import json
import shlex
from contextlib import closing

import pytest

from supervisor.core.spec import Fallback, UnitSpec
from supervisor.engines.registry import engine_for
from tests.support import tools
from tests.support.daemon import chat_body, free_port, llama, needs_llama_1_0
from tests.support.hub import Hub

BODY = chat_body(None) | {"input": "a", "content": "a", "query": "a", "documents": ["a"], "prompt": "a"}
FORM = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\na\r\n--x--\r\n'


def post(port, path):
    is_form = "transcriptions" in path
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        content_type = "multipart/form-data; boundary=x" if is_form else "application/json"
        connection.request("POST", path, FORM if is_form else json.dumps(BODY), {"Content-Type": content_type})
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read())


def test_doomed_requests_wake_and_evict_nothing_on_any_way_in(serve, simgpu):
    ports = {"ears": free_port(), "text": free_port()}
    big = llama("-c 24576 -ub 128 -ngl 99", tools.tiny_model())
    commands = {"ears": f"{tools.whisper_server()} -m {tools.whisper_model()}", "text": big}
    units = {name: {"command": commands[name], "listen": f"127.0.0.1:{port}"} for name, port in ports.items()}
    units["ears"]["kind"] = "whisper"
    daemon = serve({"chat": big, **units}, simgpu(280))
    assert daemon.chat("chat").status == 200
    for name, path, status, cause in (
        ("ears", "/v1/chat/completions", 400, "whisper"),
        ("ears", "/v1/messages", 400, "whisper"),
        ("ears", "/completion", 400, "whisper"),
        ("ears", "/v1/embeddings", 400, "whisper"),
        ("text", "/v1/embeddings", 501, "--embeddings"),
        ("text", "/rerank", 501, "--reranking"),
        ("text", "/v1/audio/transcriptions", 501, "--mmproj"),
        ("text", "/v1/audio/speech", 501, "--mmproj"),
        ("text", "/v1/images/generations", 400, "llama unit"),
    ):
        for way_in in (
            (daemon.port, f"{path}?model={name}"),
            (daemon.port, f"/upstream/{name}{path}"),
            (ports[name], path),
        ):
            given, reply = post(*way_in)
            assert (given, cause in reply["error"]["message"]) == (status, True), (way_in, reply)
    assert [(event["unit"], event["state"]) for event in daemon.events("state")] == [
        ("chat", "starting"),
        ("chat", "ready"),
    ]


@pytest.mark.parametrize(
    ("prefix", "flags"),
    [
        ("", ""),
        ("", "--pooling rank"),
        ("", "--embeddings --pooling mean"),
        ("", "--embedding --pooling rank"),
        ("", "--reranking"),
        ("env LLAMA_ARG_EMBEDDINGS=1", "--pooling mean"),
        ("env LLAMA_ARG_RERANKING=true", ""),
        ("env LLAMA_ARG_EMBEDDINGS=0", ""),
    ],
)
def test_it_refuses_what_the_real_server_does(serve, prefix, flags):
    """Behind a shell, the same command is never refused, so there the server itself answers."""
    command = f"{prefix} {llama(flags)}"
    hidden = {"kind": "llama", "command": ["sh", "-c", f"exec {command} --port ${{PORT}}"]}
    daemon = serve({"direct": command, "hidden": hidden})
    for path in ("/v1/embeddings", "/v1/rerank", "/v1/audio/transcriptions"):
        (ours, reply), (theirs, own) = (post(daemon.port, f"{path}?model={name}") for name in ("direct", "hidden"))
        assert ours == theirs
        if theirs == 501:
            assert (reply["error"]["code"], own["error"]["code"]) == ("not_supported", 501)
            assert reply["error"]["type"] == own["error"]["type"]


@needs_llama_1_0
def test_a_config_ini_counts_from_the_moment_that_it_is_written(serve, tmp_path):
    daemon = serve({"m": llama()}, env={"XDG_CONFIG_HOME": str(tmp_path)})
    assert post(daemon.port, "/v1/embeddings")[0] == 501
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp" / "config.ini").write_text("[*]\nembeddings = true\npooling = mean\n")
    assert post(daemon.port, "/v1/embeddings")[0] == 200


def test_a_script_that_bears_the_servers_name_may_add_flags(serve, tmp_path):
    script = tmp_path / "llama-server"
    script.write_text(f'#!/bin/sh\nexec {llama("--embeddings --pooling mean")} "$@"\n')
    script.chmod(0o755)
    daemon = serve({"m": f"{script} -m {tools.fast_model()}"})
    assert post(daemon.port, "/v1/embeddings")[0] == 200


def test_a_repository_is_judged_once_it_is_known_to_bring_no_settings(serve, tmp_path):
    with closing(Hub(tmp_path / "cache")) as hub:
        hub.publish("org/fast", {"fast-Q8_0.gguf": tools.fast_model().read_bytes()})
        daemon = serve({"m": f"{tools.llama_server()} -hf org/fast -c 512 -t 1"}, env=hub.env)
        codes = [post(daemon.port, "/v1/embeddings")[1]["error"]["code"] for _ in range(2)]
    assert codes == [501, "not_supported"]


@pytest.mark.parametrize(
    ("command", "path", "keys"),
    [
        ("llama-server --embd-gemma-default", "/v1/embeddings", {}),
        ("llama-server -m a.gguf", "/embedding", {"env": {"LLAMA_ARG_EMBEDDINGS": "on"}}),
        ("llama-server -m a.gguf", "/embedding", {"fallbacks": (Fallback("small", ("--embeddings",)),)}),
        ("llama-server -m a.gguf --mmproj b.gguf", "/v1/audio/transcriptions", {}),
        ("llama-server -hf org/ears", "/v1/audio/transcriptions", {}),
        ("llama-server -m a.gguf --embeddings", "/v1/chat/completions", {}),
        ("docker run image --port ${PORT}", "/v1/embeddings", {}),
        ("run.sh ${PORT}", "/v1/chat/completions", {"kind": "whisper"}),
        ("server ${PORT}", "/v1/embeddings", {"kind": "generic"}),
    ],
)
def test_what_might_succeed_is_let_by(command, path, keys):
    spec = UnitSpec("m", command=tuple(shlex.split(command)), **{"kind": "llama"} | keys)
    assert engine_for(spec).why_unserved(path) is None


def test_a_router_and_a_decision_model_may_serve_more_than_their_flags_say(tmp_path):
    def engine(*flags):
        return engine_for(UnitSpec("m", kind="llama", command=(str(tools.llama_server()), *map(str, flags))))

    (judge := tmp_path / "judge.gguf").write_bytes(b"GGUF bert.decision.type")
    assert engine("--models-dir", tmp_path).may_serve_more()
    assert engine("-m", judge).may_serve_more()
    assert not engine("-m", tools.fast_model()).may_serve_more()
