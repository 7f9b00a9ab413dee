import json

import msgspec
import pytest

from supervisor.gateway.apis.ollama.replies import OllamaChat
from supervisor.gateway.apis.ollama.requests import ChatRequest, read_request


def read(**fields):
    return read_request(json.dumps({"model": "m"} | fields).encode(), ChatRequest)


def call(name, **more):
    return {"function": {"name": name, "arguments": {"n": 1}}} | more


@pytest.mark.parametrize(
    ("results", "paired"),
    [
        ([{}, {}, {}], ["call00001", "own", "call00002"]),
        ([{"tool_name": "time"}, {"tool_name": "sun"}, {}], ["call00002", "call00001", "own"]),
        ([{"tool_call_id": "own", "tool_name": "sun"}, {}, {}], ["own", "call00001", "call00002"]),
    ],
    ids=["by order", "by name", "by id"],
)
def test_each_result_is_paired_with_its_call(results, paired):
    calls = {"role": "assistant", "tool_calls": [call("sun"), call("sun", id="own"), call("time")]}
    request = read(messages=[calls, *({"role": "tool", "content": "ok"} | each for each in results)])
    made, *answers = json.loads(msgspec.json.encode(request.for_server()))["messages"]
    assert [answer["tool_call_id"] for answer in answers] == paired
    assert made["tool_calls"][1] == {
        "id": "own",
        "type": "function",
        "function": {"name": "sun", "arguments": '{"n":1}'},
    }


@pytest.mark.parametrize("keep_alive", [0, 0.0, "0", "0s", "0m0s", "-0.0h"])
def test_these_unload(keep_alive):
    assert read(keep_alive=keep_alive).asks_to_unload


@pytest.mark.parametrize("keep_alive", [None, -1, 300, "-1s", "10m", "0.5s", "0h30m"])
def test_these_do_not_unload(keep_alive):
    assert not read(keep_alive=keep_alive).asks_to_unload


def test_a_call_that_the_limit_cut_short_is_left_out():
    calls = [{"id": "a", "function": {"name": "sun", "arguments": text}} for text in ('{"n": 1}', '{"n')]
    reply = {"choices": [{"finish_reason": "length", "message": {"tool_calls": calls}}]}
    translated = json.loads(OllamaChat(read()).reply_for_client(json.dumps(reply).encode()))
    assert [each["function"]["arguments"] for each in translated["message"]["tool_calls"]] == [{"n": 1}]
    assert translated["done_reason"] == "length"
