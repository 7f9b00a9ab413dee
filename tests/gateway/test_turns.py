"""Slots, priorities and pauses, on the real server."""

import json
import os
import signal
from contextlib import contextmanager

import anthropic
import openai
import pytest

from tests.support import tools
from tests.support.daemon import ENDLESS, chat_body, llama, standin, wait_for
from tests.support.talk import CHAT, MESSAGES, RESPONSES, Talk, words

HIGH, LOW = ({"X-Supervisor-Priority": name} for name in ("high", "low"))
LONG_ANSWER = 2500
ONE_SLOT = "-np 1 --cache-ram 0"


def requests(daemon):
    return daemon.get("/control/requests").json["requests"]


def until_answering(daemon):
    return wait_for(lambda: [each for each in requests(daemon) if each["tokens"]])[0]


@contextmanager
def interrupted_by_high(daemon, background, model):
    """The server is frozen until the pause has been decided, so that the answer cannot end first."""
    until_answering(daemon)
    with daemon.frozen("m"):
        high = background(daemon.post, CHAT, chat_body(model), HIGH)
        wait_for(lambda: requests(daemon)[0]["pauses"])
    yield
    assert high.result().status == 200


def test_requests_beyond_the_slots_wait_where_they_can_be_seen(serve, background):
    daemon = serve({"m": llama("-np 2 --context-shift")})
    body = chat_body("m", **ENDLESS)
    with daemon.unanswered("POST", CHAT, body), daemon.unanswered("POST", CHAT, body):
        daemon.until("m", in_flight=2)
        queued = background(daemon.post, "/upstream/m/completion", {"prompt": "a", "n_predict": 1})
        daemon.until("m", slots=2, in_flight=2, queued=1, waiting_for="a free slot")
        assert daemon.post("/tokenize", {"content": "a"}).status == 200
        assert [(each["state"], each["waiting_for"]) for each in requests(daemon)][2:] == [("waiting", "a free slot")]
        assert "2 running; 1 waiting for a free slot" in daemon.ctl("status").stdout
        for verb in ("requests", "top"):
            assert "waits for a free slot" in daemon.ctl(verb).stdout
        waited = requests(daemon)[2]["seconds"]
    assert queued.result().status == 200
    (event,) = wait_for(lambda: daemon.events("request", route="/completion"))
    assert (event["waited_for"], event["queued_seconds"] >= waited - 0.1) == ("a free slot", True)
    wait_for(lambda: "waiting for a free slot" in daemon.ctl("report").stdout)


def test_a_client_that_stops_reading_does_not_keep_a_slot_that_the_server_has_freed(serve):
    daemon = serve({"m": llama("-np 1")})
    with daemon.open("POST", CHAT, chat_body("m", stream=True, max_tokens=2000, n_probs=100)):
        assert daemon.chat("m").status == 200
        assert [each["id"] for each in requests(daemon)][:1] == ["1"]


def test_parallel_limits_a_server_of_any_kind(serve, background):
    daemon = serve({"m": {"kind": "generic", "command": standin("llama"), "parallel": 1}})
    with daemon.frozen("m"):
        answers = [background(daemon.chat, "m") for _ in range(2)]
        daemon.until("m", in_flight=1, queued=1)
        answers.append(background(daemon.post, CHAT, chat_body("m"), HIGH))
        daemon.until("m", in_flight=1, queued=2)
        assert not any(each["pauses"] for each in requests(daemon))
    assert {each.result().status for each in answers} == {200}


@pytest.mark.parametrize(("stream", "keep_cache"), [(True, True), (False, False)])
def test_a_running_request_shows_its_prefill(serve, stream, keep_cache):
    daemon = serve({"m": {"command": llama("-b 64", tools.smol_model()), "keep_cache": keep_cache}})
    with daemon.unanswered("POST", CHAT, chat_body("m", "word " * 3000, stream=stream)):
        first = wait_for(lambda: requests(daemon) and requests(daemon)[0]["prefill_fraction"])
        wait_for(lambda: first < requests(daemon)[0]["prefill_fraction"] < 1)
        assert "% of its prompt" in daemon.ctl("requests").stdout


@pytest.mark.parametrize("stream", [False, True])
def test_requests_that_overflow_a_shared_cache_run_again_one_at_a_time(serve, background, stream):
    daemon = serve({"m": llama("-c 2048")})
    with daemon.frozen("m"):
        answers = [background(daemon.chat, "m", words(n, 200), max_tokens=1200, stream=stream) for n in range(3)]
        daemon.until("m", in_flight=3)
    for reply in (each.result() for each in answers):
        choices = [event["choices"][0]["delta"] for event in reply.events] or [reply.json["choices"][0]["message"]]
        assert len("".join(choice.get("content") or "" for choice in choices).split()) == 1200
    assert daemon.events("warning", code="kv_cache_full")
    assert not daemon.events("crash")


def whole_answer(daemon, talk, stream):
    """Its text and its tokens, as the real SDK puts them together."""
    body = talk.body(max_tokens=LONG_ANSWER)
    if talk.route == MESSAGES:
        del body["temperature"]
        client = anthropic.Anthropic(base_url=daemon.url, api_key="none", default_headers=LOW, max_retries=0)
        if stream:
            with client.messages.stream(**body) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**body)
        (block,) = message.content
        return block.text, message.usage.output_tokens
    client = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", default_headers=LOW, max_retries=0)
    if talk.route == RESPONSES:
        body["max_output_tokens"] = body.pop("max_tokens")
        response = client.responses.create(**body, stream=stream)
        if stream:
            events = list(response)
            response = events[-1].response
            assert "".join(each.delta for each in events if each.type.endswith("delta")) == response.output_text
        return response.output_text, response.usage.output_tokens
    if not stream:
        completion = client.chat.completions.create(**body)
        return completion.choices[0].message.content, completion.usage.completion_tokens
    chunks = list(client.chat.completions.create(**body, stream=True, stream_options={"include_usage": True}))
    return "".join(each.choices[0].delta.content or "" for each in chunks[:-1]), chunks[-1].usage.completion_tokens


@pytest.mark.parametrize(
    ("route", "stream", "high_model"),
    [
        (CHAT, True, "m"),
        (CHAT, False, "other"),
        (MESSAGES, True, "other"),
        (MESSAGES, False, "m"),
        (RESPONSES, True, "m"),
        (RESPONSES, False, "other"),
    ],
)
def test_a_paused_request_goes_on_warm_and_its_client_sees_one_answer(serve, background, route, stream, high_model):
    daemon = serve({"m": llama(ONE_SLOT), "other": llama()}, server={"max_wait": "0s"})
    answer = background(whole_answer, daemon, Talk(daemon, length=100, route=route), stream)
    with interrupted_by_high(daemon, background, high_model):
        text, tokens = answer.result()
    assert len(text.split()) == tokens == LONG_ANSWER
    high, paused = wait_for(lambda: len(events := daemon.events("request")) == 2 and events)
    assert (high["priority"], paused["priority"], paused["pauses"], paused["replays"]) == ("high", "low", 1, 0)
    assert paused["recovery_seconds"] == 0
    last = wait_for(lambda: [each for each in daemon.events("perf", unit="m") if each["completion_tokens"] > 10])[-1]
    assert last["prompt_tokens"] < 100
    assert last["completion_tokens"] < LONG_ANSWER


def test_a_paused_prefill_keeps_its_progress(serve, background):
    daemon = serve({"m": llama("-np 1 -b 64 --cache-ram 0", tools.smol_model())})
    answer = background(daemon.chat, "m", "word " * 700)
    wait_for(lambda: requests(daemon) and (requests(daemon)[0]["prefill_fraction"] or 0) > 0.2)
    with daemon.frozen("m"):
        high = background(daemon.post, "/completion", {"prompt": "Paris", "n_predict": 1}, HIGH)
        wait_for(lambda: requests(daemon)[0]["pauses"])
    assert high.result().status == 200
    assert answer.result().json["timings"]["cache_n"] > 140


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("", {"grammar": "root ::= [a-z] root", "ignore_eos": False}),
        ("--grammar 'root ::= [a-z] root'", {"ignore_eos": False}),
        ("--no-prefill-assistant", {}),
    ],
)
def test_an_answer_that_could_not_go_on_is_not_paused(serve, background, flags, fields):
    daemon = serve({"m": llama(f"-np 1 --context-shift {flags}")})
    with daemon.open("POST", CHAT, chat_body("m", stream=True, **ENDLESS | fields)):
        until_answering(daemon)
        high = background(daemon.post, CHAT, chat_body("m"), HIGH)
        daemon.until("m", queued=1)
        assert [(each["priority"], each["state"]) for each in requests(daemon)] == [
            ("normal", "running"),
            ("high", "waiting"),
        ]
    assert high.result().status == 200


def test_a_script_is_paused_too_and_a_deadline_stands_still_meanwhile(serve, background, tmp_path):
    (script := tmp_path / "serve.sh").write_text(f'exec {llama("-np 1 -c 32768")} --port "$1"\n')
    daemon = serve({"m": {"command": f"sh {script} ${{PORT}}", "deadline": "3s"}, "other": llama("--context-shift")})
    answer = background(daemon.chat, "m", **ENDLESS)
    until_answering(daemon)
    with daemon.open("POST", CHAT, chat_body("other", stream=True, **ENDLESS), HIGH):
        before = wait_for(lambda: requests(daemon)[1]["seconds"] > 3.5 and requests(daemon)[0])
        assert (before["state"], before["waiting_for"]) == ("waiting", "the work on other")
    assert answer.result().json["usage"]["completion_tokens"] > before["tokens"]


def test_a_paused_request_outlives_a_crash_of_the_one_that_paused_it(serve, background):
    daemon = serve({"m": llama(ONE_SLOT)})
    answer = background(whole_answer, daemon, Talk(daemon, length=100), True)
    until_answering(daemon)
    with daemon.frozen("m") as pid:
        high = background(daemon.post, CHAT, chat_body("m"), HIGH)
        wait_for(lambda: requests(daemon)[0]["pauses"])
        os.kill(pid, signal.SIGKILL)
    assert (high.result().status, len(answer.result()[0].split())) == (200, LONG_ANSWER)


def test_an_answer_that_has_outgrown_a_shifting_context_is_not_paused(serve, background):
    daemon = serve({"m": llama("-np 1 -c 256 --context-shift")})
    background(daemon.post, CHAT, chat_body("m", **ENDLESS), LOW)
    wait_for(lambda: until_answering(daemon)["tokens"] > 256)
    with daemon.unanswered("POST", CHAT, chat_body("m"), HIGH):
        daemon.until("m", queued=1)
        assert requests(daemon)[0]["state"] == "running"


def test_a_request_that_the_server_would_refuse_as_a_stream_is_not_made_one(daemon):
    tools = [{"type": "function", "function": {"name": "ls", "parameters": {}}}]
    assert daemon.post(CHAT, chat_body("chat", tools=tools, logprobs=True), LOW).status == 200


def test_the_times_of_a_request_that_ends_while_paused_add_up(serve, background):
    daemon = serve({"m": llama("-np 1 -c 32768")})
    answer = background(daemon.post, CHAT, chat_body("m", **ENDLESS), LOW)
    until_answering(daemon)
    with daemon.unanswered("POST", CHAT, chat_body("m", stream=True, **ENDLESS), HIGH):
        wait_for(lambda: requests(daemon)[1:] and requests(daemon)[1]["seconds"] > 1)
        daemon.request("DELETE", "/control/requests/1")
        assert answer.result().status == 410
    event = daemon.events("request", priority="low")[0]
    phases = sum(event[f"{phase}_seconds"] for phase in ("queued", "loading", "cache", "prefill", "generation"))
    assert event["queued_seconds"] > 1
    assert phases == pytest.approx(event["end_time"] - event["start_time"], rel=0.1)


def test_a_priority_that_does_not_exist_is_refused(daemon):
    reply = daemon.post(CHAT, chat_body("chat"), {"X-Supervisor-Priority": "urgent"})
    assert (reply.status, reply.error["message"]) == (
        400,
        "X-Supervisor-Priority must be high, normal or low, not 'urgent'",
    )
    assert daemon.post(CHAT, chat_body("chat"), {"X-Supervisor-Priority": " High"}).status == 200


def test_report_and_doctor_name_the_client_that_changes_an_early_message(serve):
    daemon = serve({"m": llama()})
    stamped, steady = Talk(daemon, 0, route=MESSAGES), Talk(daemon, 1, length=500)
    stamped.headers, steady.headers = {"User-Agent": "clock-app/1.2 (Linux)"}, {"User-Agent": "steady/1"}
    for minute in range(4):
        stamped.system = f"It is 12:0{minute}."
        stamped.turn(), steady.turn()
    wait_for(lambda: daemon.get("/control/report").json["requests"] == 8)
    report = json.loads(daemon.ctl("report", "--by", "client", "--json").stdout)
    assert {group["key"]: group["requests"] for group in report["groups"]} == {"clock-app": 4, "steady": 4}
    (change,) = report["early_changes"]
    assert (change["client"], change["message"], change["requests"]) == ("clock-app", "the system prompt", 3)
    assert 3 * 1700 < change["tokens"] < 3 * 1900
    (group,) = (group for group in report["groups"] if group["key"] == "clock-app")
    assert 0.2 * group["seconds"]["prefill"] < change["seconds"] < group["seconds"]["prefill"]
    assert "the system prompt" in daemon.ctl("report").stdout
    assert "clock-app keeps changing the system prompt" in daemon.ctl("doctor").stdout
    daemon.stop()
    assert b"It is 12" not in (daemon.state_dir / "recorder.sqlite").read_bytes()
