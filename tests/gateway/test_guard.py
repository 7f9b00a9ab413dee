"""The runaway guard, `params`, cancelling, and each request's record, on the real server."""

import json
import os
import signal

import anthropic
import openai
import pytest

from supervisor.gateway.apis import ROUTES
from supervisor.gateway.apis.anthropic import MessageBuilder
from supervisor.gateway.apis.openai import ChatBuilder
from tests.support.daemon import Daemon, chat_body, llama, wait_for

HELLO = [{"role": "user", "content": "hello"}]
APIS = {
    "/v1/chat/completions": ({"messages": HELLO}, "max_tokens"),
    "/v1/completions": ({"prompt": "hello, the word"}, "max_tokens"),
    "/completion": ({"prompt": "hello, the word"}, "n_predict"),
    "/v1/messages": ({"messages": HELLO}, "max_tokens"),
    "/v1/responses": ({"input": "hello"}, "max_output_tokens"),
}
every_api = pytest.mark.parametrize("route", APIS)
either_way = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    units = {
        "plain": {},
        "capped": {"max_tokens": 5},
        "looping": {"loop_guard": True},
        "hurried": {"deadline": "0.3s"},
        "shaped": {
            "params": {"default": {"top_k": 7, "min_p": 0.5}, "set": {"seed": 1}, "strip": ["top_p"]},
            "alias_params": {"shaped:hot": {"default": {"top_k": 9}, "set": {"seed": 2}}},
        },
    }
    daemon = Daemon(tmp_path_factory.mktemp("guard"))
    daemon.configure(units, defaults={"command": llama("-c 32768 -np 1"), "gpus": []}).start()
    yield daemon
    daemon.close()
    assert "Traceback" not in daemon.log.read_text()


def ask(daemon, unit, route, tokens, **fields):
    """The reply, and its record."""
    body, limit = APIS[route]
    before = len(daemon.events("request"))
    reply = daemon.post(route, {"model": unit, "temperature": 0, limit: tokens} | body | fields)
    assert reply.status == 200, reply.body
    return reply, wait_for(lambda: daemon.events("request")[before:])[0]


@every_api
@either_way
def test_the_account_has_the_servers_own_counts(daemon, route, stream):
    ask(daemon, "plain", route, 1)
    wait_for(lambda: len(daemon.events("perf", unit="plain")) == len(daemon.events("request", unit="plain")))
    before = len(daemon.events("perf"))
    _, record = ask(daemon, "plain", route, 6, stream=stream)
    (perf,) = wait_for(lambda: daemon.events("perf")[before:])
    assert record["prompt_tokens"] - record["cached_tokens"] == perf["prompt_tokens"]
    assert record["cached_tokens"] > 0
    assert record["completion_tokens"] == record["answer_tokens"] == perf["completion_tokens"] == 6
    assert (record["streamed"], record["context"]) == (stream, 32768)


def test_the_account_tells_loading_from_what_a_crash_cost(serve, background):
    daemon = serve({"m": llama("-c 32768")})
    reply = background(daemon.chat, "m", max_tokens=2500)
    os.kill(daemon.until("m", in_flight=1)["pid"], signal.SIGKILL)
    assert reply.result().status == 200
    (record,) = daemon.events("request")
    parts = [record[f"{part}_seconds"] for part in ("queued", "loading", "recovery", "prefill", "generation")]
    assert (record["replays"], record["stop_reason"]) == (1, "length")
    assert record["recovery_seconds"] > 0.2
    assert record["loading_seconds"] > 0
    assert sum(parts) == pytest.approx(record["end_time"] - record["start_time"], rel=0.25)


@every_api
def test_max_tokens_caps_what_asks_for_more_and_leaves_the_rest(daemon, route):
    for asked, given in ((100, 5), (-1, 5), (3, 3), (2.0, 2)):
        _, record = ask(daemon, "capped", route, asked)
        assert record["completion_tokens"] == given
        assert (record["stop_reason"] == "max_tokens") is (given == 5)


@either_way
def test_a_capped_response_is_incomplete(daemon, stream):
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0) as sdk:
        response = sdk.responses.create(model="capped", input="hello", stream=stream)
        if stream:
            *_, last = response
            assert last.type == "response.incomplete"
            response = last.response
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.output_tokens, bool(response.output_text)) == (5, True)


@either_way
def test_a_grammar_that_forces_endless_repetition_is_stopped_within_300_tokens(daemon, stream):
    reply, record = ask(
        daemon, "looping", "/v1/chat/completions", 5000, stream=stream, grammar='root ::= "the word again " root'
    )
    assert (reply.events[-1] if stream else reply.json)["choices"][0]["finish_reason"] == "length"
    assert (record["stop_reason"], record["prompt_tokens"] > 0) == ("loop", True)
    assert record["completion_tokens"] <= 300
    wait_for(lambda: not daemon.get("/upstream/looping/slots").json[0]["is_processing"])


def essence(reply):
    if isinstance(reply, dict):
        varying = (
            "id",
            "created",
            "created_at",
            "completed_at",
            "timings",
            "stream",
            "tokens",
            "prompt_tokens_details",
        )
        return {key: essence(value) for key, value in reply.items() if key not in varying and value not in (None, [])}
    return list(map(essence, reply)) if isinstance(reply, list) else reply


@every_api
def test_a_watched_reply_that_ends_by_itself_reads_like_the_servers_own(daemon, route):
    own, watched = ([ask(daemon, unit, route, 8)[0].json for _ in range(2)][1] for unit in ("plain", "looping"))
    assert essence(watched) == essence(own)


def test_a_watched_reply_has_only_the_fields_that_were_asked_for(daemon):
    fields = ["content", "generation_settings/n_predict"]
    own, watched = (
        ask(daemon, unit, "/completion", 3, response_fields=fields)[0].json for unit in ("plain", "looping")
    )
    assert watched == own


@either_way
def test_a_deadline_gives_each_sdk_a_well_formed_reply(daemon, stream):
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0) as sdk:
        chat = sdk.chat.completions.create(model="hurried", messages=HELLO, stream=stream)
        assert (list(chat)[-1] if stream else chat).choices[0].finish_reason == "length"
        text = sdk.completions.create(model="hurried", prompt="hello", stream=stream)
        assert (list(text)[-1] if stream else text).choices[0].finish_reason == "length"
        response = sdk.responses.create(model="hurried", input="hello", stream=stream)
        response = list(response)[-1].response if stream else response
        assert (response.status, bool(response.output_text)) == ("incomplete", True)
    with anthropic.Anthropic(base_url=daemon.url, api_key="none", max_retries=0, timeout=60) as sdk:
        request = {"model": "hurried", "messages": HELLO, "max_tokens": 30000}
        if stream:
            with sdk.messages.stream(**request) as events:
                message = events.get_final_message()
        else:
            message = sdk.messages.create(**request)
        assert (message.stop_reason, bool(message.content[0].text)) == ("max_tokens", True)
    reply, record = ask(daemon, "hurried", "/completion", -1, stream=stream)
    assert (reply.events[-1] if stream else reply.json)["stop_type"] == "limit"
    assert record["stop_reason"] == "deadline"


def test_a_deadline_in_the_prefill_gives_an_empty_answer(daemon):
    prompt = [{"role": "user", "content": "word " * 12000}]
    reply, _ = ask(daemon, "hurried", "/v1/chat/completions", 5, messages=prompt)
    assert reply.json["choices"] == [
        {"index": 0, "finish_reason": "length", "message": {"role": "assistant", "content": ""}}
    ]
    daemon.act("hurried", "sleep", force=True)


def test_params_fill_in_force_and_drop_also_for_each_alias(daemon):
    def settings(model, **fields):
        reply, record = ask(daemon, model, "/completion", 1, **fields)
        assert (record["unit"], record["model"]) == ("shaped", model)
        return [round(reply.json["generation_settings"][key], 2) for key in ("top_k", "min_p", "seed", "top_p")]

    assert settings("shaped", min_p=0.25, seed=5, top_p=0.1) == [7, 0.25, 1, 0.95]
    assert settings("shaped:hot", min_p=None) == [9, 0.5, 2, 0.95]
    assert len(daemon.events("state", unit="shaped", state="starting")) == 1


def test_a_running_request_can_be_listed_and_cancelled(daemon, background):
    reply = background(daemon.post, "/v1/chat/completions", chat_body("plain", max_tokens=30000))
    daemon.until("plain", in_flight=1)
    (listed,) = json.loads(daemon.ctl("requests", "--json").stdout)["requests"]
    assert (listed["unit"], listed["state"]) == ("plain", "running")
    assert daemon.ctl("cancel", listed["id"]).returncode == 0
    assert (reply.result().status, reply.result().error["code"]) == (410, "cancelled")
    assert daemon.events("request")[-1]["stop_reason"] == "cancelled"
    assert daemon.ctl("cancel", listed["id"]).returncode == 4


def test_tool_calls_and_reasoning_are_put_together_from_their_pieces():
    chat = ChatBuilder("m")
    for delta in (
        {"role": "assistant", "content": None, "reasoning_content": "Hm"},
        {
            "reasoning_content": "m.",
            "tool_calls": [{"index": 0, "id": "a", "function": {"name": "f", "arguments": "{"}}],
        },
        {"tool_calls": [{"index": 0, "function": {"arguments": '"x":1}'}}]},
    ):
        chat.add({"choices": [{"index": 0, "delta": delta}]})
    whole = chat.whole()
    assert whole["choices"][0]["message"]["tool_calls"] == [
        {"id": "a", "function": {"name": "f", "arguments": '{"x":1}'}}
    ]
    assert ROUTES["/v1/chat/completions"].texts(whole) == (["Hmm."], ["", '{"x":1}'])

    messages = MessageBuilder("m")
    messages.add({"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use", "name": "f"}})
    for part in ('{"x"', ":1}"):
        messages.add(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": part}}
        )
    assert messages.whole()["content"] == [{"type": "tool_use", "name": "f", "input": {"x": 1}}]
