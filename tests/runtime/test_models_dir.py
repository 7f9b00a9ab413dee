"""The daemon follows its folders of models."""

import json
import os
import shutil

import pytest
from openai import OpenAI

from tests.support import tools
from tests.support.daemon import llama, wait_for
from tests.support.faults import hung_mount

QUICKLY = {"audio_ctx": 256, "language": "en"}


@pytest.fixture
def models(tmp_path):
    (folder := tmp_path / "models").mkdir()
    return folder


@pytest.fixture
def daemon(new_daemon):
    programs = f"{tools.llama_server().parent}:{tools.whisper_server().parent}"
    return new_daemon({"PATH": f"{programs}:{os.environ['PATH']}", "LLAMA_ARG_THREADS": "1"})


def add(file, model=None):
    file.parent.mkdir(exist_ok=True)
    file.symlink_to(model or tools.fast_model())


def names(daemon):
    return {model["id"] for model in daemon.get("/v1/models").json["data"]}


def notes(daemon):
    return [event["message"] for event in daemon.events("warning", code="models_dir")]


def test_a_folder_alone_is_served_from_when_it_is_empty(daemon, models):
    daemon.start(models, "--listen", "127.0.0.1:0")
    assert (names(daemon), daemon.chat("chat").status, daemon.ctl("status").returncode) == (set(), 404, 0)
    content = tools.fast_model().read_bytes()
    (models / "chat.gguf").write_bytes(content[:-1000])
    add(models / "ggml-tiny.bin", tools.whisper_model())
    assert wait_for(lambda: names(daemon)) == {"whisper-tiny"}

    with (models / "chat.gguf").open("ab") as file:
        file.write(content[-1000:])
    with OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0) as sdk:
        heard = sdk.audio.transcriptions.create(model="whisper-tiny", file=tools.SPEECH, extra_body=QUICKLY)
    assert "how are you" in heard.text
    wait_for(lambda: "chat" in names(daemon))
    assert daemon.chat("chat").status == 200
    assert [event["added"] for event in daemon.events("reload")] == [["whisper-tiny"], ["chat"]]
    empty, unfinished = notes(daemon)
    assert ("holds no model" in empty, "chat.gguf: it is not whole" in unfinished) == (True, True)


def test_a_projector_that_comes_later_is_taken_up_by_the_model_that_it_fits(daemon, models):
    add(models / "eyes.gguf")
    add(models / "blind.gguf", tools.smol_model())
    daemon.start(models, "--listen", "127.0.0.1:0")
    assert daemon.chat("eyes").status == 200
    add(models / "mmproj-F16.gguf", tools.projector())
    assert wait_for(lambda: daemon.events("reload"))[0]["changed"] == ["eyes"]
    assert daemon.chat("eyes").status == 200
    assert "--mmproj" in daemon.server_args("eyes")
    listed = {model["name"]: "vision" in model["capabilities"] for model in daemon.get("/api/tags").json["models"]}
    assert listed == {"eyes:latest": True, "blind:latest": False}


def test_a_change_in_the_folder_cuts_no_work_and_takes_up_no_other_change(daemon, models, tmp_path):
    add(models / "old.gguf")
    shutil.copy(tools.fast_model(), own := tmp_path / "own.gguf")
    server, pools = {"models_dir": str(models), "default_model": "any"}, {"any": {"units": ["new", "old"]}}
    defaults = {"gpus": [], "env": {"LLAMA_ARG_CONTEXT_SHIFT": "1"}}
    daemon.configure({"own": llama(model=own)}, server, pools=pools, defaults=defaults).start()
    pid = daemon.act("own", "start").json["pid"]
    os.utime(own, (1, 1))
    daemon.config.write_text("[broken")

    with daemon.busy("old") as stream:
        (models / "old.gguf").unlink()
        add(models / "new.gguf")
        wait_for(lambda: "new" in names(daemon))
        assert daemon.unit("old")["state"] == "draining"
        assert b'"error"' not in stream.read(10_000)
    wait_for(lambda: names(daemon) == {"own", "new", "any"})
    assert daemon.chat("gpt-4o").status == 200
    assert (daemon.unit("own")["pid"], daemon.unit("own")["state"]) == (pid, "ready")
    assert daemon.status()["config_changed"]
    assert not daemon.events("warning", code="reload_failed")


def test_names_and_state_outlast_a_restart_and_a_folder_that_is_away(daemon, models, tmp_path):
    add(models / "b/m.gguf")
    daemon.configure({}, {"models_dir": [str(models)]}).start()
    daemon.act("m", "stop")
    assert daemon.stop() == 0

    add(models / "a/m.gguf")
    models.rename(tmp_path / "away")
    assert names(daemon.start()) == set()
    assert notes(daemon) == [f"the folder {models} does not exist, so it gives no units for now"]
    (tmp_path / "away").rename(models)
    assert daemon.post("/control/reload").status == 200
    assert {unit["name"]: unit["state"] for unit in daemon.status()["units"]} == {"a/m": "asleep", "m": "stopped"}

    daemon.configure({"only": llama()})
    assert daemon.post("/control/reload").json["removed"] == ["a/m", "m"]


def test_what_was_learned_of_a_unit_outlasts_a_time_without_its_file(serve, models):
    def record():
        return json.loads((daemon.state_dir / "state.json").read_text())["units"]["m"]

    add(file := models / "m.gguf")
    daemon = serve({"m": llama(model=file)})
    assert daemon.chat("m").status == 200
    assert daemon.stop() == 0
    learned = record()
    file.unlink()
    assert daemon.start().chat("m").status == 503
    assert (daemon.stop(), record()) == (0, learned)


def test_a_folder_that_hangs_keeps_its_units_and_holds_up_no_other(daemon, models, tmp_path):
    add(tmp_path / "nas/far.gguf")
    daemon.configure({}, {"models_dir": [str(tmp_path / "nas"), str(models)]}).start()
    with hung_mount(tmp_path / "nas"):
        add(models / "near.gguf")
        wait_for(lambda: names(daemon) == {"far", "near"})
        assert daemon.chat("near").status == 200
        assert sum("nas does not answer" in note for note in notes(daemon)) == 1
        assert daemon.stop() == 0
