"""The real whisper-server, through the real OpenAI SDK."""

import http.client
import os
import shutil
from contextlib import closing

import psutil
import pytest
from openai import BadRequestError, InternalServerError, OpenAI

from supervisor.engines.command import NO_DEBUGGER
from tests.support import tools
from tests.support.daemon import llama, wait_for

SAID = "Hello, how are you today?"
NOISE = ("noise.wav", b"not a sound")


def whisper(**keys):
    command = f"{tools.whisper_server()} -m {tools.whisper_model()} -t 1 -ac 256 -nf"
    return {"kind": "whisper", "command": command, "aliases": ["whisper-1"]} | keys


def transcribe(daemon, file=tools.SPEECH, **options):
    with OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0) as sdk:
        return sdk.audio.transcriptions.create(model="whisper-1", file=file, **options)


@pytest.fixture
def daemon(serve):
    return serve({"ears": whisper(gpus=[]), "llm": llama()})


def test_it_is_measured_and_stays_beside_a_model(serve, simgpu):
    card = simgpu(600)
    daemon = serve({"ears": whisper(), "llm": llama("-ngl 99")}, card)
    assert daemon.chat("llm").status == 200
    assert transcribe(daemon).text.strip() == SAID
    assert card.free_mib() < 600 - 77
    assert daemon.chat("llm").status == 200
    assert [daemon.unit(name)["state"] for name in ("ears", "llm")] == ["ready", "ready"]
    assert not daemon.events("crash")


def test_bad_input_is_an_error_and_its_options_do_not_stick(daemon):
    with pytest.raises(BadRequestError, match="failed to read audio"):
        transcribe(daemon, NOISE, response_format="srt")
    with pytest.raises(BadRequestError, match="not a valid number"):
        transcribe(daemon, response_format="srt", extra_body={"temperature": "warm"})
    assert transcribe(daemon).text.strip() == SAID
    assert not daemon.events("crash")


def test_options_do_not_reach_a_request_that_was_already_waiting(daemon, background):
    first = background(transcribe, daemon, response_format="srt")
    wait_for(lambda: "processing" in daemon.get("/control/units/ears/logs").body.decode())
    bad = background(transcribe, daemon, NOISE, response_format="srt")
    wait_for(lambda: first.done() or daemon.unit("ears")["queued"])
    assert transcribe(daemon).text.strip() == SAID
    assert "-->" in first.result()
    assert isinstance(bad.exception(), BadRequestError)


def test_options_of_an_abandoned_request_do_not_stick(daemon):
    part = b'--x\r\nContent-Disposition: form-data; name="%s\r\n\r\n%s\r\n'
    form = part % (b'response_format"', b"srt") + part % (b'file"; filename="a.wav"', tools.SPEECH.read_bytes())
    with closing(http.client.HTTPConnection("127.0.0.1", daemon.port)) as connection:
        headers = {"Content-Type": "multipart/form-data; boundary=x"}
        connection.request("POST", "/v1/audio/transcriptions?model=ears", form + b"--x--\r\n", headers)
        wait_for(lambda: "processing" in daemon.get("/control/units/ears/logs").body.decode())
    assert transcribe(daemon).text.strip() == SAID


def test_load_is_not_exposed(daemon):
    for path in ("load", "load/", "%6coad", "x/../load"):
        assert daemon.post(f"/upstream/ears/{path}").status == 403
    assert daemon.post("/load").status == 404
    assert daemon.unit("ears")["state"] == "asleep"


def test_whisper_converts_uploads_when_started_in_a_read_only_folder(serve, tmp_path):
    ffmpeg = tmp_path / "ffmpeg"  # a stand-in: the upload is already in the format that whisper asks for
    ffmpeg.write_text('#!/bin/sh\nfor output; do :; done\n[ "$1" = -version ] || cp "$2" "$output"\n')
    ffmpeg.chmod(0o755)
    command = f"{tools.whisper_server()} -m {tools.whisper_model()} -t 1 -ac 256 -nf --convert"
    unit = {"kind": "whisper", "command": command, "cwd": "/proc", "env": {"PATH": f"{tmp_path}:{os.defpath}"}}
    with OpenAI(base_url=f"{serve({'ears': unit}).url}/v1", api_key="none", max_retries=0) as sdk:
        assert "how are you" in sdk.audio.transcriptions.create(model="ears", file=tools.SPEECH).text


def test_a_missing_model_is_named(serve):
    daemon = serve({"ears": whisper(command=f"{tools.whisper_server()} -m /nowhere/ears.bin")})
    with pytest.raises(InternalServerError, match=r"config_error.*/nowhere/ears\.bin"):
        transcribe(daemon)


def test_it_forks_no_debugger_when_it_aborts(daemon):
    path = psutil.Process(daemon.act("ears", "start").json["pid"]).environ()["PATH"]
    assert shutil.which("gdb", path=path) == str(NO_DEBUGGER / "gdb")
