import signal

import anthropic
import openai
import psutil
import pytest

from tests.support.daemon import ENDLESS, chat_body, llama, standin

HELLO = [{"role": "user", "content": "hello"}]
MANY_SLOTS = "org/model:Q4 é"
GREEDY = {"extra_body": {"temperature": 0}}


@pytest.fixture
def gpt(daemon):
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(daemon):
    with anthropic.Anthropic(base_url=daemon.url, api_key="none", max_retries=0, timeout=60) as client:
        yield client


def test_openai_chat(gpt):
    whole = gpt.chat.completions.create(**chat_body("chat")).choices[0].message.content
    chunks = gpt.chat.completions.create(**chat_body("chat"), stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole != ""


def test_openai_responses(gpt):
    ask = {"model": "chat", "input": "hello", "max_output_tokens": 4, "temperature": 0}
    whole, events = gpt.responses.create(**ask).output_text, gpt.responses.create(**ask, stream=True)
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole != ""


def test_anthropic_messages(claude):
    ask = {"model": "chat", "messages": HELLO, "max_tokens": 4} | GREEDY
    with claude.messages.stream(**ask) as stream:
        assert stream.get_final_text() == claude.messages.create(**ask).content[0].text != ""


def test_openai_models_and_embeddings(gpt):
    assert "embed" in [model.id for model in gpt.models.list()]
    assert [len(item.embedding) for item in gpt.embeddings.create(model="embed", input=["a", "b"]).data] == [64, 64]


@pytest.mark.parametrize("stream", [False, True])
def test_errors_raise(gpt, claude, stream):
    with pytest.raises(openai.NotFoundError, match="valid names") as raised:
        gpt.chat.completions.create(**chat_body("nope"), stream=stream)
    assert raised.value.code == "model_not_found"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.create(model="nope", messages=HELLO, max_tokens=4, stream=stream)
    with pytest.raises(openai.BadRequestError, match="context"):
        gpt.chat.completions.create(**chat_body("org", "cat " * 600), stream=stream)


UNSAFE = {
    "grammar": {"grammar": "root ::= [a-z ]{1500} [a-z ]{1500}"},
    "schema": {"json_schema": {"type": "string", "minLength": 1500}},
    "choices": {"n": 2},
}


@pytest.mark.parametrize(
    ("api", "how"),
    [(api, signal.SIGKILL) for api in (*UNSAFE, "responses")] + [("grammar", signal.SIGTERM)],
)
def test_a_cut_stream_that_cannot_be_continued_raises(daemon, gpt, api, how):
    daemon.act(MANY_SLOTS, "reset")
    server = psutil.Process(daemon.act(MANY_SLOTS, "start").json["pid"])
    extra = {"n_probs": 100} | UNSAFE.get(api, {"grammar": "root ::= [a-z] root"})
    ask = {"model": MANY_SLOTS, "stream": True, "extra_body": extra}
    # With its probabilities, a stream is more than the sockets hold, and waits for us. This API sends none.
    if api == "responses":
        stream = gpt.responses.create(input="hello", max_output_tokens=ENDLESS["max_tokens"], **ask)
    elif api == "schema":  # in a chat, the server cannot apply one to this model's vocabulary
        stream = gpt.completions.create(prompt="hello", max_tokens=2000, **ask)
    else:
        stream = gpt.chat.completions.create(messages=HELLO, max_tokens=2000, **ask)
    next(stream)
    server.send_signal(how)
    if psutil.wait_procs([server], 1)[1]:
        server.kill()  # with a stream open, the server sometimes hangs on SIGTERM
    with pytest.raises(openai.APIError, match="died while answering"):
        list(stream)


def test_a_stream_cut_inside_a_tool_call_raises(serve):
    daemon = serve({"m": standin("llama")})
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0) as gpt:
        stream = gpt.chat.completions.create(**chat_body("m", "die in tool call"), stream=True)
        with pytest.raises(openai.APIError, match=r"m died while answering.*inside a tool call"):
            list(stream)
    assert daemon.events("request")[0]["replays"] == 0


def test_anthropics_sdk_raises_for_a_stream_that_the_server_would_not_continue(serve):
    daemon = serve({"m": llama("-np 1 --context-shift --no-prefill-assistant")})
    with anthropic.Anthropic(base_url=daemon.url, api_key="none", max_retries=0) as claude:
        stream = claude.messages.create(model="m", messages=HELLO, max_tokens=ENDLESS["max_tokens"], stream=True)
        next(stream)
        psutil.Process(daemon.unit("m")["pid"]).kill()
        with pytest.raises(anthropic.APIError, match=r"died while answering.*prefill turned off"):
            list(stream)
