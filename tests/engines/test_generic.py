"""Any command with a port."""

import pytest
from openai import OpenAI

from tests.support.daemon import standin
from tests.support.standins.generic import AUDIO


def unit(*args, **keys):
    return {"kind": "generic", "command": standin("generic", *args), "health": "/ready", "gpus": []} | keys


@pytest.fixture
def daemon(serve):
    return serve({"a": unit("a"), "b": unit("b", aliases=["dall-e-2"])})


def test_speech_and_images_are_routed_by_model(daemon):
    assert daemon.get("/upstream/a/ready").error["code"] == "not_running"
    with OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0) as sdk:
        speech = sdk.audio.speech.create(model="a", input="hello", voice="alloy")
        assert (speech.content, speech.response.headers["Content-Type"]) == (AUDIO, "audio/wav")
        assert daemon.unit("b")["state"] == "asleep"
        replies = [
            sdk.images.generate(model="a", prompt="a cat"),
            sdk.images.generate(model="dall-e-2", prompt="a dog"),
            sdk.images.edit(model="b", prompt="a hat", image=("cat.png", AUDIO)),
            sdk.images.edit(model="a", prompt="a hat", image=("cat.png", AUDIO)),
        ]
    said = [reply.data[0].revised_prompt for reply in replies]
    assert said == ["a: a cat", "b: a dog", f"b: {len(AUDIO)} bytes", f"a: {len(AUDIO)} bytes"]


def test_streams_are_passed_on_as_they_come(daemon):
    with daemon.open("POST", "/v1/audio/speech", {"model": "a", "stream_format": "audio"}) as reply:
        assert reply.read(len(AUDIO)) == AUDIO
        daemon.post("/upstream/a/proceed")
        assert reply.read() == AUDIO
    reply = daemon.post("/v1/images/generations", {"model": "a", "stream": True})
    assert reply.events == [{"type": "partial_image"}, {"type": "completed"}]


def test_stop_command_runs_before_a_start_and_at_a_stop(serve, tmp_path):
    record = tmp_path / "stops"
    daemon = serve({"a": unit("a", stop_command=["sh", "-c", f"echo stop >> {record}"])})
    daemon.act("a", "start")
    assert record.read_text() == "stop\n" * 2  # the first as the daemon started
    assert daemon.act("a", "sleep").json["pid"] is None
    assert record.read_text() == "stop\n" * 3


def test_a_pytorch_oom_moves_to_the_next_fallback(serve, simgpu):
    fallbacks = [{"name": "small", "args": "--small"}]
    daemon = serve({"a": unit("a", "--too-large", "${PROFILE_ARGS}", fallbacks=fallbacks, gpus=[0])}, simgpu(100))
    reply = daemon.post("/v1/audio/speech", {"model": "a"})
    assert (reply.body, reply.headers["X-Supervisor-Profile"]) == (AUDIO, "small")
    (crash,) = daemon.events("crash")
    assert crash["cause"].startswith("oom")
    assert "Tried to allocate 2.00 GiB" in " ".join(crash["evidence"])
