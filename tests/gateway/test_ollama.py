"""Ollama's API, with its own Python client and its own command line."""

import json
import math
import os
import signal
import subprocess

import ollama
import pytest

from tests.support import tools
from tests.support.daemon import Daemon, llama, standin, wait_for
from tests.support.models.tiny import WORDS
from tests.support.slow_load import let_it_load, slow_load

HELLO = [{"role": "user", "content": "hello"}]
SHORT = {"num_predict": 6, "temperature": 0}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "The weather now", "parameters": CITY}}
END_OF_TURN = 2
ALWAYS_CALLS = {"logit_bias": [["~", 100], [END_OF_TURN, 200]], "tool_choice": "required"}
BLACK, WHITE = (b"P6 2 2 255\n" + bytes([shade]) * 12 for shade in (0, 255))


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    agent = llama(f"-np 1 -c 1024 --chat-template-file {tools.AGENT_TEMPLATE}", tools.smol_model())
    units = {
        "chat": llama("-np 1 -c 512"),
        "org/Eyes:Q4": llama(f"-np 1 --mmproj {tools.projector()}"),
        "agent": {"command": agent, "alias_params": {"caller": {"set": ALWAYS_CALLS}}},
        "embed": llama("--embeddings --pooling mean"),
        "hidden": {"command": llama(), "unlisted": True},
    }
    shared = Daemon(tmp_path_factory.mktemp("ollama")).configure(units)
    yield shared.start()
    shared.close()
    assert "Traceback" not in shared.log.read_text()


@pytest.fixture
def client(daemon):
    with ollama.Client(daemon.url) as client:
        yield client


def lines(reply):
    return [json.loads(line) for line in reply.body.splitlines()]


def test_models_are_described_without_a_load(daemon, client):
    daemon.act("all", "sleep")
    names = [each.model for each in client.list().models]
    assert names == ["agent:latest", "caller:latest", "chat:latest", "embed:latest", "org/Eyes:Q4"]
    assert {name: client.show(name).capabilities for name in ("chat", "agent", "embed", "org/eyes:q4")} == {
        "chat": ["completion"],
        "agent": ["completion", "tools", "thinking"],
        "embed": ["embedding"],
        "org/eyes:q4": ["completion", "vision"],
    }
    shown = client.show("agent")
    assert (shown.modelinfo["llama.context_length"], shown.details.parameter_size) == (1024, "134.52M")
    assert client.ps().models == []
    assert {unit["state"] for unit in daemon.status()["units"]} == {"asleep"}


def test_chat_gives_what_openais_route_gives_whole_and_streamed(daemon, client):
    expected = daemon.chat("chat", max_tokens=6).json
    whole = client.chat("CHAT:latest", HELLO, options=SHORT)
    *pieces, last = client.chat("chat", HELLO, options=SHORT, stream=True)
    text = "".join(piece.message.content for piece in pieces)
    assert whole.message.content == text == expected["choices"][0]["message"]["content"]
    assert (whole.model, last.model, any(piece.done for piece in pieces)) == ("CHAT:latest", "chat", False)
    for reply in (whole, last):
        assert (reply.done, reply.done_reason, reply.eval_count) == (True, "length", 6)
        assert reply.prompt_eval_count == expected["usage"]["prompt_tokens"]
        assert 0 < reply.eval_duration < reply.total_duration
    assert wait_for(lambda: daemon.events("request", route="/api/chat", streamed=True, completion_tokens=6))


def test_a_listed_name_works_on_openais_route(daemon):
    assert daemon.chat("chat:latest").headers["X-Supervisor-Unit"] == "chat"


def test_nulls_and_unknown_options_are_ignored_and_a_stream_is_the_default(daemon):
    options = {"num_ctx": 8192, "num_predict": 2, "stop": None, "top_k": 40.0, "nonsense": 1}
    body = {"model": "chat", "messages": HELLO, "options": options, "tools": [], "think": None, "format": ""}
    reply = daemon.post("/api/chat", body | {"keep_alive": "-1s"}, {"Content-Type": "text/plain"})
    assert reply.headers["Content-Type"] == "application/x-ndjson"
    assert [line["done"] for line in lines(reply)] == [False, False, True]


@pytest.mark.parametrize("stream", [False, True])
def test_generate_with_the_template_without_it_and_between_two_texts(daemon, client, stream):
    def generated(**fields):
        reply = client.generate("chat", "hello", options=SHORT, stream=stream, **fields)
        *_, last = pieces = list(reply) if stream else [reply]
        assert (last.done_reason, last.eval_count) == ("length", 6)
        return "".join(piece.response for piece in pieces)

    native, system = {"model": "chat", "n_predict": 6, "temperature": 0}, {"role": "system", "content": "red"}
    assert generated(system="red") == client.chat("chat", [system, *HELLO], options=SHORT).message.content
    assert generated(raw=True) == daemon.post("/completion", native | {"prompt": "hello"}).json["content"]
    between = native | {"input_prefix": "hello", "input_suffix": "sea"}
    assert generated(suffix="sea") == daemon.post("/infill", between).json["content"]


def test_a_stop_string_ends_the_answer(client):
    first, second, *_ = client.chat("chat", HELLO, options=SHORT).message.content.split()
    stopped = client.chat("chat", HELLO, options=SHORT | {"stop": [f" {second}"]})
    assert (stopped.message.content.strip(), stopped.done_reason) == (first, "stop")


def test_an_answer_that_the_client_began_is_not_repeated(client):
    begun = [*HELLO, {"role": "assistant", "content": "Zebras"}]
    streamed = "".join(piece.message.content for piece in client.chat("chat", begun, options=SHORT, stream=True))
    assert client.chat("chat", begun, options=SHORT).message.content == streamed
    assert "Zebras" not in streamed


def test_what_ollama_takes_and_llama_server_would_refuse(daemon, client):
    def add(a: int | str, b=None):
        """Adds."""

    options = {"num_predict": 1, "repeat_last_n": -1}
    assert client.chat("agent", HELLO, tools=[add], options=options).eval_count == 1
    bare = {"function": {"name": "a", "description": None, "parameters": {"type": "", "required": None}}}
    assert (
        daemon.post("/api/chat", {"model": "agent", "messages": HELLO, "tools": [bare], "options": options}).status
        == 200
    )


def test_logprobs(client):
    (token,) = client.chat("chat", HELLO, options={"num_predict": 1}, logprobs=True, top_logprobs=2).logprobs
    assert (token.logprob <= 0, len(token.top_logprobs)) == (True, 2)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_arrives_whole(client, stream):
    options = {"num_predict": 80, "temperature": 0}
    reply = client.chat("caller", HELLO, tools=[WEATHER], think=False, options=options, stream=stream)
    pieces = list(reply) if stream else [reply]
    (calls,) = [piece.message.tool_calls for piece in pieces if piece.message.tool_calls]
    assert (calls[0].function.name, calls[0].function.arguments) == ("weather", {"city": "Oslo"})
    assert pieces[-1].done_reason == "stop"

    def next_turn(result):
        messages = [*HELLO, ollama.Message(role="assistant", tool_calls=calls), {"role": "tool", "content": result}]
        return client.chat("agent", messages, tools=[WEATHER], options={"num_predict": 1}).prompt_eval_count

    assert next_turn("cold and wet") == next_turn("cold") + 2


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_is_on_unless_it_is_turned_off(client, stream):
    def parts(think):
        reply = client.chat("agent", HELLO, options=SHORT, think=think, stream=stream)
        messages = [piece.message for piece in (reply if stream else [reply])]
        return any(each.thinking for each in messages), any(each.content for each in messages)

    assert [parts(think) for think in (None, "high", False)] == [(True, False), (True, False), (False, True)]
    assert client.generate("agent", "hello", options=SHORT, think=True).thinking


def test_format(client):
    options = {"num_predict": 40, "temperature": 0}
    assert json.loads(client.chat("agent", HELLO, format=CITY, think=False, options=options).message.content) == {
        "city": "Oslo"
    }
    assert client.chat("agent", HELLO, format="json", think=False, options=options).message.content.lstrip()[0] == "{"
    assert json.loads(client.generate("agent", "A city:", format=CITY, raw=True, options=options).response)["city"]


def test_images_reach_the_model(client):
    def seen(*images):
        reply = client.chat(
            "org/Eyes:Q4", [HELLO[0] | {"images": images}], options={"num_predict": 1}, logprobs=True, top_logprobs=1
        )
        return reply.prompt_eval_count, reply.logprobs[0].top_logprobs[0].logprob

    (none, _), (one, of_black), (_, of_white) = seen(), seen(BLACK), seen(WHITE)
    assert one > none
    assert of_black != of_white
    assert client.generate("org/Eyes:Q4", "hello", images=[BLACK], options=SHORT).prompt_eval_count == one


def test_embeddings(daemon, client):
    expected = daemon.post("/v1/embeddings", {"model": "embed", "input": ["cat", "red dog"]}).json["data"]
    reply = client.embed("embed", ["cat", "red dog"])
    assert list(reply.embeddings) == [pytest.approx(each["embedding"], abs=1e-3) for each in expected]
    (cut,) = client.embed("embed", "cat", dimensions=2).embeddings
    old = client.embeddings("embed", "cat").embedding
    assert (len(cut), math.hypot(*cut)) == (2, pytest.approx(1))
    assert math.hypot(*old) > 2
    assert [value / math.hypot(*old) for value in old] == pytest.approx(reply.embeddings[0], abs=1e-3)
    assert client.embed("embed", []).embeddings == []


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("chat", {"model": "nope", "messages": HELLO}, 404, "no model 'nope'"),
        ("show", {"model": "", "name": "nope"}, 404, "no model 'nope'"),
        ("chat", b'{"model":', 400, "truncated"),
        ("chat", {"messages": [{"role": "user", "content": [{"text": "a"}]}]}, 400, "`content` must be a string"),
        ("chat", {"messages": [{"role": "user"}] * 9000}, 400, "fewer than 8192"),
        ("chat", {"messages": HELLO, "options": {"temperature": "hot"}}, 400, "options.temperature"),
        ("chat", {"messages": HELLO, "keep_alive": "1d"}, 400, "keep_alive"),
        ("chat", {"messages": HELLO, "think": "lots"}, 400, "think"),
        ("chat", {"messages": HELLO, "format": "xml"}, 400, "format"),
        ("chat", {"messages": HELLO, "tools": [WEATHER]}, 400, "does not support tools"),
        ("chat", {"messages": HELLO, "think": True}, 400, "does not support thinking"),
        ("chat", {"messages": [{"role": "user", "content": "cat " * 600}]}, 400, "exceeds the available context"),
        ("chat", {"messages": HELLO, "tools": [{"function": {}}]}, 400, "in `tools`"),
        ("generate", {"prompt": "a", "images": ["AAAA"]}, 400, "does not support images"),
        ("generate", {"prompt": "a", "template": "{{ .Prompt }}"}, 400, "Go template"),
        ("generate", {"prompt": "a", "context": [1, 2]}, 400, "/api/chat"),
        ("embed", {"input": "a"}, 501, "--embeddings"),
        ("pull", {}, 501, "models_dir"),
    ],
)
def test_an_error_is_a_text_that_names_the_cause(daemon, path, body, status, cause):
    reply = daemon.post(f"/api/{path}", body if isinstance(body, bytes) else {"model": "chat"} | body)
    assert (reply.status, type(reply.error)) == (status, str)
    assert cause in reply.error


def test_the_command_line(daemon, tmp_path):
    def run(*args):
        env = {"OLLAMA_HOST": daemon.url, "HOME": str(tmp_path)}
        done = subprocess.run([tools.ollama(), *args], env=env, input="", capture_output=True, text=True, timeout=60)
        return done.stdout if done.returncode == 0 else f"failed: {done.stderr}"

    assert "chat:latest" in run("list")
    assert "1024" in run("show", "agent")
    assert set() < {*run("run", "--nowordwrap", "chat", "hello").split()} <= {*WORDS}
    assert "chat:latest" in run("ps")
    assert "failed" not in run("stop", "chat")
    assert (daemon.unit("chat")["state"], "chat:latest" in run("ps")) == ("asleep", False)
    assert len(json.loads(run("run", "embed", "cat"))) == 64
    assert "does not download" in run("run", "nope", "hello")


def test_keep_alive_loads_and_unloads_but_never_pins(serve):
    units = {
        "m": llama(),
        "brief": {"command": llama(), "idle": "0.3s"},
        "pinned": {"command": llama(), "pinned": True},
    }
    daemon = serve(units, server={"api_keys": ["inference"], "admin_keys": ["admin"]})

    def state(name):
        units = daemon.get("/control/status", {"x-api-key": "admin"}).json["units"]
        return next(unit["state"] for unit in units if unit["name"] == name)

    with ollama.Client(daemon.url, headers={"Authorization": "Bearer inference"}) as client:
        assert (client.chat("m").done_reason, state("m")) == ("load", "ready")
        assert (client.generate("m", keep_alive=0).done_reason, state("m")) == ("unload", "asleep")
        for name, keep_alive in (("pinned", 0), ("m", "0s"), ("brief", -1)):
            assert client.chat(name, HELLO, options=SHORT, keep_alive=keep_alive).eval_count == 6
        wait_for(lambda: state("m") == state("brief") == "asleep")
        with pytest.raises(ollama.ResponseError, match="pinned"):
            client.generate("pinned", keep_alive=0)
        assert state("pinned") == "ready"
    assert [daemon.get(path).status for path in ("/api/version", "/api/tags")] == [200, 401]
    assert daemon.post("/control/units/m/sleep", {}, {"x-api-key": "inference"}).status == 403


def test_only_the_model_that_is_named_or_that_answered_is_unloaded(serve):
    pools = {"any": {"units": ["first", "second"]}}
    units = {name: {"command": llama(), "gpus": []} for name in ("first", "second")}
    daemon = serve(units, server={"default_model": "second"}, pools=pools)
    with ollama.Client(daemon.url) as client:
        assert client.show("mistyped").capabilities == ["completion"]
        client.chat("mistyped")
        with pytest.raises(ollama.ResponseError, match="no model"):
            client.chat("mistyped", keep_alive=0)
        client.chat("any", HELLO, options=SHORT, keep_alive=0)
    daemon.until("first", state="asleep")
    assert daemon.unit("second")["state"] == "ready"


def test_a_template_that_gains_tools_is_noticed_and_a_remote_unit_is_as_declared(serve, tmp_path):
    (template := tmp_path / "own.jinja").write_text("{{ messages[0].content }}")
    daemon = serve({"m": llama(f"--chat-template-file {template}")})
    remote = {"kind": "remote", "url": daemon.url, "model": "m", "capabilities": {"embedding": True}}
    with ollama.Client(daemon.url) as client, ollama.Client((front := serve({"far": remote})).url) as of_front:
        assert client.show("m").capabilities == ["completion"]
        template.write_text(tools.AGENT_TEMPLATE.read_text())
        assert client.show("m").capabilities == ["completion", "tools", "thinking"]
        front.until("far", state="ready")
        assert (of_front.show("far").capabilities, of_front.ps().models) == (["embedding"], [])
        assert of_front.chat("far", HELLO, options=SHORT).eval_count == 6


def test_a_crash_in_a_tool_call_that_was_held_back_is_replayed(serve):
    messages = [{"role": "user", "content": "die once in a tool call"}]
    called, done = lines(serve({"m": standin("llama")}).post("/api/chat", {"model": "m", "messages": messages}))
    assert called["message"]["tool_calls"][0]["function"] == {"index": 0, "name": "f", "arguments": {"a": 1}}
    assert done["done"]


def test_an_answer_goes_on_after_a_crash(serve):
    daemon = serve({"m": llama("-np 1 -c 512", tools.smol_model())})
    ask = {"messages": [{"role": "user", "content": "Count on: 1, 2, 3, 4, 5, 6, 7,"}]}
    ask["options"] = {"num_predict": 24, "temperature": 0}
    with ollama.Client(daemon.url) as client:
        whole, pid, stream = client.chat("m", **ask), daemon.unit("m")["pid"], client.chat("m", **ask, stream=True)
        first = next(stream)
        os.kill(pid, signal.SIGKILL)
        *_, last = pieces = [first, *stream]
    assert "".join(piece.message.content for piece in pieces) == whole.message.content
    assert (last.eval_count, last.prompt_eval_count) == (whole.eval_count, whole.prompt_eval_count)
    assert wait_for(lambda: daemon.events("request", streamed=True))[0]["replays"] == 1


def test_a_stream_that_cannot_go_on_ends_in_an_error_and_is_never_done(serve):
    messages = [{"role": "user", "content": "die in tool call"}]
    *pieces, last = lines(serve({"m": standin("llama")}).post("/api/chat", {"model": "m", "messages": messages}))
    assert [(piece["message"], piece["done"]) for piece in pieces] == [
        ({"role": "assistant", "content": "Well"}, False)
    ]
    assert "inside a tool call" in last["error"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_guard_ends_the_answer_as_a_limit_would(serve, stream):
    daemon = serve({"m": {"command": llama("--context-shift"), "deadline": "1s"}})
    *_, last = pieces = lines(daemon.post("/api/generate", {"model": "m", "prompt": "hello", "stream": stream}))
    assert (last["done"], last["done_reason"]) == (True, "length")
    assert len("".join(piece["response"] for piece in pieces).split()) == last["eval_count"] > 0


def test_a_slow_load_is_bridged_with_empty_chunks(serve):
    daemon = serve({"m": slow_load()}, server={"keep_alive": "0.1s"})
    with ollama.Client(daemon.url) as client:
        stream = client.chat("m", HELLO, options=SHORT, stream=True)
        waiting = next(stream)
        let_it_load(daemon)
        assert (waiting.message.content, waiting.done, list(stream)[-1].eval_count) == ("", False, 6)
