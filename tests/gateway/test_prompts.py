"""The chain of a request, and what the turns before it show."""

import json
import mmap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from supervisor.core.conversations import Conversation, RecentTurns, Turn
from supervisor.gateway.apis import ROUTES
from supervisor.gateway.head import read_head
from supervisor.gateway.json_parts import with_field

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
MARK = {"cache_control": {"type": "ephemeral"}}


def head(route, **fields):
    return read_head(json.dumps(fields).encode(), ROUTES[route])


def chain(route, **fields):
    return head(route, **fields).prompt.chain


def said(*texts, system=None):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def test_claude_codes_next_turn_continues_although_its_marks_and_its_stamp_have_moved():
    def turn(stamp, *messages):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={stamp};"}]
        system.append({"type": "text", "text": "You write code."} | MARK)
        return chain(MESSAGES, system=system, tools=[{"name": "ls", "input_schema": {}}], messages=messages)

    first = turn("aaaaa", {"role": "user", "content": [{"type": "text", "text": "hello"} | MARK]})
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "ls", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "a.py"} | MARK]}
    assert first.is_continued_by(turn("bbbbb", {"content": "hello", "role": "user"}, call, result))


def test_reasoning_that_a_client_drops_changes_nothing():
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]}
    first, answer = said("a", "b")
    assert chain(RESPONSES, input=[first, thought, answer]) == chain(RESPONSES, input=[first, answer])
    assert chain(CHAT, messages=[first, answer | {"reasoning_content": "hm"}]) == chain(CHAT, messages=[first, answer])
    assert chain(RESPONSES, input="a").is_continued_by(chain(RESPONSES, input=[first, answer]))


@pytest.mark.parametrize(
    ("route", "one", "other"),
    [
        (CHAT, {"tools": [{"function": {"name": "a"}}]}, {"tools": [{"function": {"name": "b"}}]}),
        (CHAT, {"messages": [{"role": "user", "content": "a"}]}, {"messages": [{"role": "system", "content": "a"}]}),
        (CHAT, *({"messages": [{"tool_calls": [{"function": {"arguments": text}}]}]} for text in "ab")),
        (CHAT, *({"messages": [{"content": [{"image_url": {"url": text}}]}]} for text in "ab")),
        (MESSAGES, {"system": "a"}, {"system": "b"}),
        (MESSAGES, *({"messages": [{"content": [{"content": [{"text": text}]}]}]} for text in "ab")),
        (RESPONSES, {"instructions": "a"}, {"instructions": "b"}),
        (RESPONSES, *({"input": [{"type": "function_call_output", "output": text}]} for text in "ab")),
        ("/infill", {"input_prefix": "a" * 300}, {"input_prefix": "b" * 300}),
    ],
)
def test_whatever_reaches_the_prompt_counts(route, one, other):
    assert chain(route, **one).links
    assert chain(route, **one).links_shared_with(chain(route, **other)) == 0


@pytest.mark.parametrize("grown", [lambda text: text, lambda text: [len(word) for word in text.split()] * 3])
def test_a_raw_prompt_that_grows_is_continued(grown):
    assert chain("/completion", prompt=grown("word " * 333)).is_continued_by(
        chain("/completion", prompt=grown("word " * 400))
    )


def test_another_question_after_a_long_document_shares_nearly_all_of_it_in_a_short_chain():
    first, second = (chain(CHAT, messages=said("word " * 80_000 + question * 500)) for question in ("why ", "who "))
    assert 0.95 < Conversation(first, 1000, 1000).tokens_shared_with(second) / 1000 < 1
    assert len(first.links) < 200


def test_a_large_body_has_the_same_chain():
    body = json.dumps({"messages": said("a", "b" * 5000, "c")}).encode()
    (large := mmap.mmap(-1, len(body))).write(body)
    assert read_head(large, ROUTES[CHAT]).prompt == read_head(body, ROUTES[CHAT]).prompt


KEYS = st.sampled_from(["role", "content", "text", "output", "tool_calls", "summary", "source", "function"])
LEAVES = st.none() | st.integers(-2, 2) | st.text(max_size=3)
ANY_JSON = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))
FIELDS = st.sampled_from(["messages", "input", "tools", "system", "prompt", "n", "id_slot", "lora"])


@given(st.sampled_from([CHAT, MESSAGES, RESPONSES, "/completion"]), st.dictionaries(FIELDS, ANY_JSON))
def test_a_request_of_any_shape_is_left_for_the_server_to_judge(route, fields):
    read = head(route, **fields)
    assert read.slots >= 1
    assert list(read.prompt.chain.ends) == sorted(read.prompt.chain.ends)


@pytest.mark.parametrize(
    ("route", "fields", "slots"),
    [
        (CHAT, {"n": 3}, 3),
        ("/completion", {"prompt": ["a", "b"], "n_cmpl": 2}, 4),
        ("/completion", {"prompt": [1, 2, 3]}, 1),
        ("/v1/embeddings", {"input": ["a", "b", "c"]}, 3),
        ("/v1/rerank", {"query": "a", "documents": ["a", "b"]}, 2),
        (RESPONSES, {"input": said("a", "b", "c")}, 1),
    ],
)
def test_slots_needed(route, fields, slots):
    assert head(route, **fields).slots == slots


@pytest.mark.parametrize("blanks", [0, 1, 200_000])
def test_a_field_is_added_at_the_end_of_a_body(blanks):
    body = b'{"id_slot": -1, "a": {"b": "}"}}' + b"\n" * blanks
    assert json.loads(b"".join(with_field([body], "id_slot", 2))) == {"id_slot": 2, "a": {"b": "}"}}


def changes(*turns):
    recent = RecentTurns()
    found = [recent.add(Turn(client, head(CHAT, messages=messages).prompt, 100)) for client, messages in turns]
    return [change and change.message for change in found]


def test_a_changed_early_message_is_named():
    stamped = [("app", said(*"abcde"[:length], system=f"It is {length}:00")) for length in (1, 3, 5)]
    assert changes(*stamped) == [None, "message 1 (system)", "message 1 (system)"]
    assert changes(("app", said(*"abcde")), ("app", said(*"abXdefg")))[1] == "message 3 (user)"


@pytest.mark.parametrize(
    "later",
    [
        ("app", said(*"abcde", system="one")),
        ("app", said(*"abc", system="two")),
        ("app", said(*"vwxyz", system="two")),
        ("app", said(*"abXde", system="one")),
        ("another app", said(*"abcde", system="two")),
    ],
    ids=["the next turn", "another system prompt", "another chat", "an edited last message", "another client"],
)
def test_what_is_no_early_change(later):
    assert changes(("app", said(*"abc", system="one")), later) == [None, None]
