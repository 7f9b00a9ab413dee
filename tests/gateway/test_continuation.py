"""Answers that go on after the server's death."""

import json
import os
import re
import signal

import pytest

from tests.support import tools
from tests.support.daemon import ENDLESS, Daemon, Reply, llama, standin
from tests.support.standins.llama import text_of

CHAT = "/v1/chat/completions"
every_route = pytest.mark.parametrize("route", [CHAT, "/v1/completions", "/completion"])
COUNT = "Count on: 1, 2, 3, 4, 5, 6, 7,"
THINKING_TEMPLATE = """{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif -%}
{{ message.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
<think>{% endif %}"""


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """One of its units thinks without end, and one for four tokens."""
    (template := (folder := tmp_path_factory.mktemp("real")) / "thinking.jinja").write_text(THINKING_TEMPLATE)
    plain = llama("-np 1 -c 512", tools.smol_model())
    thinker = f"{plain} --chat-template-file {template}"
    units = {"m": {"command": plain, "stall": "2s"}, "thinker": thinker, "brief": f"{thinker} --reasoning-budget 4"}
    daemon = Daemon(folder).configure(units)
    yield daemon.start()
    daemon.close()
    assert "Traceback" not in daemon.log.read_text()


@pytest.fixture(scope="module")
def cut(real, tmp_path_factory):
    """Gets an answer of the real server that is cut after so many pieces of text."""
    units = {name: standin("llama", "--front", f"{real.url}/upstream/{name}") for name in ("m", "thinker", "brief")}
    daemon = Daemon(tmp_path_factory.mktemp("front")).configure(units).start()

    def answer(route, body, seam):
        (daemon.folder / "cut").write_text(str(seam))
        daemon.act(body["model"], "reset")
        reply = daemon.post(route, body)
        daemon.until(body["model"], in_flight=0)
        assert daemon.events("request")[-1]["replays"] == 1, reply.body
        return reply

    yield answer
    daemon.close()
    assert "Traceback" not in daemon.log.read_text()


def ask(route, prompt=COUNT, **fields):
    question = {"messages": [{"role": "user", "content": prompt}]} if route == CHAT else {"prompt": prompt}
    options = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0, "max_tokens": 12}
    return {"model": "m"} | question | options | fields


def pieces(reply):
    return [text for event in reply.events if (text := text_of(event))]


def summary(reply):
    """All that a seam must not change."""
    events, last = reply.events, reply.events[-1]
    assert "error" not in last
    choices = [choice for event in events for choice in event.get("choices", ())]
    usage = last.get("usage", {})
    return {
        "text": "".join(pieces(reply)),
        "ids": len({event.get("id") for event in events}),
        "roles": sum("role" in choice.get("delta", ()) for choice in choices),
        "endings": [choice["finish_reason"] for choice in choices if choice["finish_reason"]] or last["stop_type"],
        "prompt": usage.get("prompt_tokens") or last["tokens_evaluated"],
        "answer": usage.get("completion_tokens") or last["tokens_predicted"],
        "timed": last["timings"]["predicted_n"],
        "done": reply.body.count(b"[DONE]"),
    }


@every_route
@pytest.mark.parametrize("seam", [4, 12], ids=["early", "at the last token"])
def test_a_seam_changes_nothing(real, cut, route, seam):
    body = ask(route, ignore_eos=True)
    assert summary(cut(route, body, seam)) == summary(real.post(route, body))


@pytest.mark.parametrize("route", [CHAT, "/completion"])
def test_a_seam_after_a_long_prompt_in_a_large_body(real, cut, route):
    body = ask(
        route, "Something particularly interesting happened. " * 25 + COUNT, ignore_eos=True, padding="x" * 100_000
    )
    # After such a prompt the model has no clear favourite, so a cache's rounding can change its words.
    assert summary(cut(route, body, 4)) | {"text": ""} == summary(real.post(route, body)) | {"text": ""}


@every_route
def test_a_seam_in_white_space(real, cut, route):
    body = ask(route, "Write a list:\n1. one\n2. two\n3. three\n4.", max_tokens=16)
    whole = real.post(route, body)
    seam = next(n for n, piece in enumerate(pieces(whole), 1) if n > 1 and piece.isspace())
    assert summary(cut(route, body, seam)) == summary(whole)


@every_route
def test_a_seam_between_characters_of_several_tokens(real, cut, route):
    body = ask(route, "Repeat this: 猫犬猫犬猫犬猫犬猫犬猫犬猫犬", max_tokens=18)
    if route == CHAT:
        body["messages"].append({"role": "assistant", "content": "猫犬猫犬猫犬"})
    whole = real.post(route, body)
    assert not "".join(pieces(whole)[:2]).isascii()
    assert summary(cut(route, body, 2)) == summary(whole)


@every_route
def test_a_stop_string_across_the_seam(real, cut, route):
    free = pieces(real.post(route, ask(route)))
    body = ask(route, stop=["".join(free[5:9])])
    whole = real.post(route, body)
    assert summary(whole)["endings"] in (["stop"], "word")
    assert summary(cut(route, body, len(pieces(whole)))) == summary(whole)


def comparable(reply):
    """Its events, with each id as its number of appearance, and without the times and the cache's figures."""
    ids, varying = {}, ("timings", "created", "created_at", "prompt_tokens_details", "input_tokens_details")

    def cleaned(part):
        if "cache_read_input_tokens" in part:
            part["input_tokens"] += part.pop("cache_read_input_tokens")
        return {key: value for key, value in part.items() if key not in varying}

    text = re.sub(
        r'"(chatcmpl-|resp_|rs_|msg_)\w+"', lambda found: str(ids.setdefault(found[0], len(ids))), reply.body.decode()
    )
    lines = text.splitlines()
    return [json.loads(line[6:], object_hook=cleaned) if line.startswith("data: {") else line for line in lines]


@pytest.mark.parametrize("route", [CHAT, "/v1/messages", "/v1/responses"])
@pytest.mark.parametrize(
    ("model", "seam"),
    [("m", 4), ("m", -1), ("thinker", 4), ("thinker", -1), ("brief", 7)],
    ids=["text", "last token", "reasoning", "last token of reasoning", "after reasoning"],
)
def test_every_event_of_a_chat_is_as_without_the_seam(real, cut, route, model, seam):
    body = ask(CHAT, model=model, max_tokens=20 if model == "brief" else 12)
    body["input"] = body["messages"]
    whole = real.post(route, body)
    seam = len(pieces(whole)) if seam == -1 else seam
    assert comparable(cut(route, body, seam)) == comparable(whole)


@pytest.mark.parametrize(
    ("route", "how"), [(CHAT, signal.SIGKILL), ("/v1/completions", signal.SIGKILL), ("/completion", signal.SIGSTOP)]
)
def test_the_whole_answer_arrives_when_the_server_is_killed_or_frozen(real, route, how):
    body = ask(route, max_tokens=24, ignore_eos=True)
    real.act("m", "reset")
    whole = real.post(route, body)
    pid = real.unit("m")["pid"]
    assert summary(signalled_after_its_first_words(real, route, body, how)) == summary(whole)
    assert real.unit("m")["pid"] != pid


def signalled_after_its_first_words(daemon, route, body, how=signal.SIGKILL):
    pid = daemon.act("m", "start").json["pid"]
    with daemon.open("POST", route, body) as reply:
        beginning = b"".join(reply.readline() for _ in range(6))
        os.kill(pid, how)
        return Reply(reply.status, reply.headers, beginning + reply.read())


@pytest.mark.parametrize(
    ("env", "flags", "obstacle"),
    [
        ({"LLAMA_ARG_PREFILL_ASSISTANT": "0"}, "", "prefill turned off"),
        ({}, "--no-prefill-assistant", "prefill turned off"),
        ({}, "--grammar 'root ::= [a-z] root'", "grammar of its own"),
    ],
)
def test_no_second_answer_is_glued_on_by_a_server_that_would_start_again(serve, tmp_path, env, flags, obstacle):
    (script := tmp_path / "serve.sh").write_text(f'exec {llama(f"-np 1 --context-shift {flags}")} --port "$1"\n')
    daemon = serve({"m": {"command": f"sh {script} ${{PORT}}", "env": env}})
    # llama.cpp 1.0 refuses ignore_eos beside a grammar, so the grammar above has no end instead.
    body = ask(CHAT, **ENDLESS) | {"ignore_eos": "--grammar" not in flags}
    *answer, last = signalled_after_its_first_words(daemon, CHAT, body).events
    assert obstacle in last["error"]["message"]
    assert sum("role" in event["choices"][0]["delta"] for event in answer) == 1


@pytest.mark.parametrize("route", ["/v1/completions", "/completion"])
def test_a_sentencepiece_model_continues_from_exactly_the_text_that_was_sent(serve, route):
    real = serve({"m": llama("-np 1")})
    front = serve({"m": standin("llama", "--front", f"{real.url}/upstream/m")})

    def tokens_and_back(content):
        tokens = real.post("/upstream/m/tokenize", {"content": content}).json["tokens"]
        return real.post("/upstream/m/detokenize", {"tokens": tokens}).json["content"]

    assert tokens_and_back("a") == " a"
    (front.folder / "cut").write_text("4")
    sent = "".join(pieces(front.post(route, ask(route, ignore_eos=True)))[:4])
    continued = json.loads((front.folder / "last_request").read_text())["prompt"]
    assert tokens_and_back(continued) == tokens_and_back(COUNT) + sent
