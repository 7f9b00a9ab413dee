"""The real whisper-server, through the real OpenAI SDK."""

import http.client
import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from openai import BadRequestError, InternalServerError, OpenAI

from supervisor.core.spec import UnitSpec
from supervisor.engines.command import NO_DEBUGGER
from supervisor.engines.whisper import WhisperEngine
from tests.support import tools
from tests.support.daemon import llama, needs_program, wait_for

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
    with pytest.raises(BadRequestError, match=r"failed to read audio|conversion failed"):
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


@needs_program("ffmpeg")
def test_what_browsers_and_phones_record_is_converted_also_in_a_read_only_folder(serve, tmp_path):
    daemon, trap = serve({"ears": whisper(cwd="/proc")}), tmp_path / "ran"
    for suffix in ("webm", "m4a", "opus"):
        recording = tmp_path / f"speech.{suffix}"
        subprocess.run(["ffmpeg", "-v", "error", "-i", tools.SPEECH, recording], check=True)
        name = f"$(touch {trap}) `touch {trap}`.{suffix}"
        assert transcribe(daemon, (name, recording.read_bytes())).text.strip() == SAID
    assert not trap.exists()
    assert not daemon.events("warning", code="config")
    with pytest.raises(BadRequestError, match="conversion failed"):
        transcribe(daemon, NOISE)
    wait_for(lambda: len(daemon.events("state", state="ready")) == 2)
    assert not list(Path(daemon.runtime_dir).rglob("*.wav"))


def test_without_ffmpeg_the_check_and_the_error_say_so(serve, tmp_path):
    daemon = serve({"ears": whisper(env={"PATH": str(tmp_path)})})
    assert "install ffmpeg" in daemon.ctl("check", daemon.config).stdout
    with pytest.raises(BadRequestError, match=r"without ffmpeg .* webm"):
        transcribe(daemon, ("speech.webm", b"\x1a\x45\xdf\xa3"))


@needs_program("ffmpeg")
@pytest.mark.parametrize(
    ("its_help", "flags", "converts"), [("--tmp-dir", (), True), ("", (), False), ("--tmp-dir", ("-di",), False)]
)
def test_convert_is_added_only_where_it_breaks_nothing(tmp_path, its_help, flags, converts):
    (program := tmp_path / "whisper-server").write_text(f"#!/bin/sh\necho --convert {its_help}")
    program.chmod(0o755)
    engine = WhisperEngine(UnitSpec("ears", "whisper", (str(program), *flags)))
    assert ("--convert" in engine.argv((), tmp_path), not engine.notes()) == (converts, converts)


def test_translations_and_the_spelling_without_v1(serve):
    daemon = serve({"ears": whisper(command=f"{whisper()['command']} -l en", model="its-own-name")})
    with OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0) as sdk:
        assert "how are you" in sdk.audio.translations.create(model="ears", file=tools.SPEECH).text
    with OpenAI(base_url=daemon.url, api_key="none", max_retries=0) as sdk:
        assert sdk.audio.transcriptions.create(model="ears", file=tools.SPEECH).text.strip() == SAID
    log = daemon.get("/control/units/ears/logs").body.decode()
    assert re.findall(r"task = (\w+)", log) == ["translate", "transcribe"]
    assert daemon.events("request")[0]["route"] == "/v1/audio/translations"


def test_a_translation_whose_form_begins_with_a_blank_line(serve):
    daemon = serve({"ears": whisper(command=f"{whisper()['command']} -l de")})
    form = b'\r\n--x\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n%s\r\n--x--\r\n'
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    assert daemon.post("/v1/audio/translations?model=ears", form % tools.SPEECH.read_bytes(), headers).status == 200
    assert "lang = de, task = translate" in daemon.get("/control/units/ears/logs").body.decode()


def test_the_language_of_a_translation_is_detected_unless_the_command_names_one():
    engines = [WhisperEngine(UnitSpec("ears", "whisper", ("whisper-server", *flags))) for flags in ((), ("-l", "de"))]
    assert [engine.own_route("/v1/audio/translations").form_fields["language"] for engine in engines] == ["auto", "de"]


def test_a_missing_model_is_named(serve):
    daemon = serve({"ears": whisper(command=f"{tools.whisper_server()} -m /nowhere/ears.bin")})
    with pytest.raises(InternalServerError, match=r"cannot run.*/nowhere/ears\.bin"):
        transcribe(daemon)


def test_it_forks_no_debugger_when_it_aborts(daemon):
    path = psutil.Process(daemon.act("ears", "start").json["pid"]).environ()["PATH"]
    assert shutil.which("gdb", path=path) == str(NO_DEBUGGER / "gdb")
