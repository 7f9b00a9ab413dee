"""What coding agents need: system messages that any template takes, and errors in the form that they know."""

import json
import time
from itertools import pairwise

import openai
import pytest

from supervisor.gateway.apis import ROUTES
from supervisor.gateway.system_messages import TemplateTakes, moved
from tests.support import tools
from tests.support.daemon import Daemon, chat_body, llama, needs_llama_1_0, wait_for
from tests.support.slow_load import let_it_load, slow_load

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
STRICT = TemplateTakes(second_system_message=False, late_system_message=False)
DROPS_LATE_ONES = (
    "{% for m in messages %}{% if m.role != 'system' or loop.first %}{{ m.content }}|{% endif %}{% endfor %}"
)
LONG = " cat" * 400


def said(role, content):
    return {"role": role, "content": content}


def blocks(text, kind="text"):
    return [{"type": kind, "text": text}]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    (dropping := (folder := tmp_path_factory.mktemp("agents")) / "dropping.jinja").write_text(DROPS_LATE_ONES)
    units = {"lenient": llama("-np 1"), "strict": llama(f"-np 1 --chat-template-file {tools.AGENT_TEMPLATE}")}
    shared = Daemon(folder).configure(units | {"dropping": llama(f"--chat-template-file {dropping}")})
    yield shared.start()
    shared.close()
    assert "Traceback" not in shared.log.read_text()


def turns_of_codex():
    rules = [{"type": "message"} | said("developer", blocks(text, "input_text")) for text in (LONG, "be good")]
    first = [*rules, said("user", "hello")]
    answer = {"type": "message"} | said("assistant", blocks("yes", "output_text"))
    second = [*first, answer, said("developer", "new day"), said("user", "go on")]
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    third = [*second, call, {"type": "function_call_output", "call_id": "1", "output": LONG}, said("developer", "red")]
    return [{"input": each, "max_output_tokens": 1} for each in (first, second, third, [*third, answer, first[-1]])]


def turns_of_claude_code():
    call = said("assistant", [{"type": "tool_use", "id": "1", "name": "look", "input": {}}])
    result = said("user", [{"type": "tool_result", "tool_use_id": "1", "content": "a dog"}])
    first = [said("user", blocks("hello")), said("system", blocks(LONG))]
    second = [said("user", "hello"), said("system", LONG), call, result, said("system", "new day")]
    third = [*second, said("assistant", "yes"), said("user", "go on")]
    return [{"system": blocks("be good"), "messages": each, "max_tokens": 1} for each in (first, second, third)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "turns"), [(RESPONSES, turns_of_codex()), (MESSAGES, turns_of_claude_code())], ids=["codex", "claude"]
)
def test_a_strict_template_answers_each_turn_and_reuses_the_one_before(daemon, route, turns, stream):
    before = len(daemon.events("request"))
    assert [daemon.post(route, turn | {"model": "strict", "stream": stream}).status for turn in turns] == [200] * len(
        turns
    )
    events = wait_for(lambda: len(new := daemon.events("request")[before:]) == len(turns) and new)
    opening_of_an_answer = len("<think>")
    for earlier, later in pairwise(events):
        assert later["cached_tokens"] >= earlier["prompt_tokens"] - opening_of_an_answer - 1 > 400


@pytest.mark.parametrize(
    ("model", "prompt"),
    [
        (
            "lenient",
            "system\none<|im_end|>\n<|im_start|>system\ntwo<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n<|im_start|>system\nlate<",
        ),
        ("strict", "system\none\n\ntwo<|im_end|>\n<|im_start|>user\nhi\n\nlate<"),
        ("dropping", "one\n\ntwo|hi\n\nlate|"),
    ],
)
def test_only_a_template_that_would_refuse_or_lose_them_has_them_moved(daemon, model, prompt):
    messages = [said("system", "one"), said("developer", "two"), said("user", "hi"), said("system", "late")]
    assert prompt in daemon.post("/apply-template", {"model": model, "messages": messages}).json["prompt"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (RESPONSES, {"instructions": None, "input": [said("developer", "a"), said("user", "b")]}),
        (MESSAGES, {"system": [], "messages": [said("system", "a"), said("user", "b")]}),
    ],
)
def test_an_empty_system_prompt_counts_as_the_first(daemon, route, body):
    assert daemon.post(route, body | {"model": "strict", "max_tokens": 1}).status == 200


def test_tokens_are_counted_as_they_would_be_sent(daemon):
    body = turns_of_claude_code()[1] | {"model": "strict"}
    usage = daemon.post(MESSAGES, body).json["usage"]
    counted = daemon.post(f"{MESSAGES}/count_tokens", body).json["input_tokens"]
    assert counted == usage["input_tokens"] + usage["cache_read_input_tokens"]


@needs_llama_1_0
@pytest.mark.parametrize("prefix", ["/v1", ""])
def test_the_other_apis_count_tokens_too(daemon, prefix):
    for route, body in ((CHAT, chat_body("strict")), (RESPONSES, turns_of_codex()[2] | {"model": "strict"})):
        usage = daemon.post(route, body).json["usage"]
        counted = daemon.post(f"{prefix}{route.removeprefix('/v1')}/input_tokens", body).json["input_tokens"]
        assert counted == (usage.get("prompt_tokens") or usage["input_tokens"])


IMAGE = {"type": "image_url", "image_url": {"url": "data:"}}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([said("tool", "a"), said("system", "b"), said("system", "c")], [said("tool", "a\n\nb\n\nc")]),
        ([said("user", [IMAGE]), said("system", "b")], [said("user", [IMAGE, *blocks("b")])]),
        ([said("assistant", "a"), said("system", "b")], [said("assistant", "a"), said("user", "b")]),
        (
            [said("assistant", "a"), said("system", "b"), said("system", "c"), said("user", [IMAGE])],
            [said("assistant", "a"), said("user", [*blocks("b\n\nc"), IMAGE])],
        ),
    ],
)
def test_a_late_one_joins_its_neighbour(given, expected):
    assert moved({"messages": given}, ROUTES[CHAT].chat_layout, STRICT) == {"messages": expected}


@pytest.mark.parametrize(("instructions", "joined"), [("a", "a\n\nb"), ("", "b"), (None, "b")])
def test_a_leading_one_joins_the_instructions(instructions, joined):
    request = {"instructions": instructions, "input": [said("developer", "b"), said("user", "c")]}
    assert moved(request, ROUTES[RESPONSES].chat_layout, STRICT) == {
        "instructions": joined,
        "input": [said("user", "c")],
    }


def test_a_malformed_message_gets_the_servers_own_refusal(daemon):
    reply = daemon.chat("strict", messages=[said("user", "a"), said("system", [7])])
    assert reply.status in (400, 500)
    assert daemon.events("crash") == []


TOO_LONG = {
    CHAT: chat_body("m", "cat " * 600),
    MESSAGES: chat_body("m", "cat " * 600),
    RESPONSES: {"model": "m", "input": "cat " * 600},
    "/api/chat": chat_body("m", "cat " * 600),
}


@pytest.mark.parametrize("context_is_known", [True, False])
def test_an_overflow_is_a_400_however_long_the_load_took(serve, background, context_is_known):
    command = (
        slow_load("-c 512")
        if context_is_known
        else slow_load("-c 512").replace("-c 512", "").replace('"$@"', '"$@" "-"c 512')
    )
    daemon = serve({"m": command}, server={"keep_alive": "0.05s"})
    replies = {route: background(daemon.post, route, body | {"stream": True}) for route, body in TOO_LONG.items()}
    daemon.until("m", queued=len(replies))
    assert ("n_ctx" in daemon.get("/v1/models/m").json["meta"]) == context_is_known
    time.sleep(0.3)  # many times keep_alive
    let_it_load(daemon)
    for reply in replies.values():
        assert (reply.result().status, b"exceeds the available context" in reply.result().body) == (400, True)
    assert replies[RESPONSES].result().error["code"] == "context_length_exceeded"
    assert replies[CHAT].result().error["type"] == "exceed_context_size_error"


def test_a_conversation_that_is_known_to_fit_gets_comments_however_many_bytes_it_has(serve):
    daemon = serve({"m": slow_load("-c 4096")}, server={"keep_alive": "0.05s"})
    let_it_load(daemon)
    first = chat_body("m", " animal" * 3000)
    assert daemon.post(CHAT, first).status == 200
    (daemon.folder / "go").unlink()
    daemon.act("m", "sleep")
    second = first | {"stream": True, "messages": [*first["messages"], said("assistant", "yes"), said("user", "go")]}
    with daemon.open("POST", CHAT, second) as reply:
        assert (reply.status, reply.readline()) == (200, b": waiting\n")


def test_an_error_in_a_response_stream_is_also_a_failed_response(serve):
    daemon = serve({"m": slow_load("--nonsense")}, server={"keep_alive": "0.05s"})
    body = {"model": "m", "input": "hello", "stream": True}
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none") as gpt, daemon.open("POST", RESPONSES, body) as raw:
        stream = gpt.responses.create(**body)
        let_it_load(daemon)
        with pytest.raises(openai.APIError, match="invalid argument"):
            list(stream)
        last = json.loads(raw.read().rpartition(b"data: ")[2])
    assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")
    assert "invalid argument" in last["response"]["error"]["message"]
