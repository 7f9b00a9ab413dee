"""What a look into a folder finds."""

import errno
import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from supervisor.config.models import folder as folder_module
from supervisor.config.models import walk
from supervisor.config.models.folder import ModelFolder
from supervisor.config.models.names import give_names, to_remember
from tests.support.model_files import put_in_hub_cache, put_in_ollama_store, write_gguf


def look(folder, **options):
    """Each unit's command by its name, and the notes, with the folder's path left out."""
    models, notes = (folder := folder if isinstance(folder, ModelFolder) else ModelFolder(folder)).look(**options)
    commands = {name: " ".join(model.unit_keys()["command"][2:]) for name, model in give_names(models, {}).items()}
    return json.loads(json.dumps([commands, notes]).replace(f"{folder.path}/", "").replace(" -c 16384", ""))


def test_a_new_file_counts_once_it_is_whole_and_at_rest(tmp_path):
    content, folder = write_gguf(tmp_path / "whole.gguf").read_bytes(), ModelFolder(tmp_path / "models")
    folder.path.mkdir()
    assert look(folder) == [{}, [f"the folder {folder.path} holds no model"]]
    unfinished = [{}, ["left out m.gguf: it is not whole; its download or copy has not finished"]]
    for size, found in [(0, [{}, []]), (30, unfinished), (30, unfinished), (len(content) - 1, unfinished)]:
        if not (file := folder.path / "m.gguf").exists() or file.stat().st_size != size:
            file.write_bytes(content[:size])
        assert look(folder, let_settle=True) == found
    file.write_bytes(content)
    assert look(folder, let_settle=True) == unfinished
    assert look(folder, let_settle=True) == [{"m": "m.gguf"}, []]


def test_a_file_that_is_touched_stays_and_one_that_is_being_overwritten_goes(tmp_path):
    file, folder = write_gguf(tmp_path / "m.gguf"), ModelFolder(tmp_path)
    assert look(folder, let_settle=True)[0]
    os.utime(file, (1, 1))
    assert all(look(folder, let_settle=True)[0] for _ in range(3))
    for time in (2, 3):
        os.utime(file, (time, time))
        units, _ = look(folder, let_settle=True)
    assert not units


def test_each_version_of_a_file_is_read_once(tmp_path, monkeypatch):
    reads, read = [], folder_module.read_model_file
    monkeypatch.setattr(folder_module, "read_model_file", lambda path, *rest: reads.append(path) or read(path, *rest))
    good, bad, folder = write_gguf(tmp_path / "a.gguf"), tmp_path / "b.gguf", ModelFolder(tmp_path)
    bad.write_text("<html>")
    for _ in range(3):
        folder.look()
    write_gguf(bad)
    assert look(folder)[0].keys() == {"a", "b"}
    assert reads == [good, bad, bad]


@pytest.mark.parametrize("suffix", [".aria2", ".st", ".part"])
def test_a_file_of_full_size_waits_for_its_control_file_to_go(tmp_path, suffix):
    write_gguf(tmp_path / "m.gguf")
    (control := tmp_path / f"m.gguf{suffix}").touch()
    units, (note,) = look(folder := ModelFolder(tmp_path))
    assert (units, "not whole" in note) == ({}, True)
    control.unlink()
    assert look(folder) == [{"m": "m.gguf"}, []]


def test_a_split_model_needs_every_part_whole_and_is_explained_once(tmp_path):
    parts = [tmp_path / f"big-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    for part in parts[1:]:
        write_gguf(part, block_count=0)
    assert look(tmp_path) == [{}, [f"left out {parts[1].name}: part 1 of 3 is missing, or not whole"]]
    write_gguf(parts[0], tensors=())
    assert look(tmp_path) == [{"big": parts[0].name}, []]
    os.truncate(parts[2], parts[2].stat().st_size - 1)
    assert look(tmp_path) == [{}, [f"left out {parts[0].name}: part 3 of 3 is missing, or not whole"]]


def test_files_that_serve_no_request_are_explained(tmp_path):
    write_gguf(tmp_path / "mtp-big.gguf")
    write_gguf(tmp_path / "quick.gguf", "eagle3")
    write_gguf(tmp_path / "t5xxl.gguf", "t5encoder")
    write_gguf(tmp_path / "big-MTP-Q4_0.gguf")
    (tmp_path / "ggml-silero-v5.bin").write_bytes(b"lmgg" + b"silero-16k" * 9)
    (tmp_path / "pytorch_model.bin").touch()
    (tmp_path / "gone.gguf").symlink_to("nowhere")
    units, notes = look(tmp_path)
    assert units.keys() == {"big-mtp-q4_0"}
    causes = ["neither a Whisper model", "not there", "only drafts", "only drafts", "image model"]
    assert all(cause in note for cause, note in zip(causes, notes, strict=True))


def projectors_in(folder):
    return {name: command.partition("--mmproj ")[2] for name, command in look(folder)[0].items()}


@pytest.mark.parametrize(
    ("models", "projector"),
    [
        (["Eye-Q4_K_M", "Eye-MXFP4_MOE", "Eye-NVFP4", "Eye-IQ4_XS-imat"], "mmproj-F16"),
        (["UD-Q4_K_XL/Eye-UD-Q4_K_XL", "BF16/Eye-BF16", "Eye-Q2_K"], "mmproj-F16"),
        (["eye-3-27b-it-q4_0"], "mmproj-model-f16-27B"),
    ],
)
def test_a_repository_that_was_downloaded_as_it_is_keeps_its_projector(tmp_path, models, projector):
    for name in (*models, projector):
        write_gguf(tmp_path / f"{name}.gguf")
    assert list(projectors_in(tmp_path).values()) == [f"{projector}.gguf"] * len(models)


def test_folders_of_a_quantization_keep_their_names_and_their_own_projectors(tmp_path):
    for name in ("Q4_0/m", "Q8_0/m", "F16/eye", "F16/mmproj"):
        write_gguf(tmp_path / f"{name}.gguf")
    assert projectors_in(tmp_path) == {"q4_0/m": "", "q8_0/m": "", "eye": "F16/mmproj.gguf"}


@pytest.mark.parametrize("name", ["mmproj-F16.gguf", "mmproj-eye.gguf"])
def test_a_projector_goes_to_no_model_that_it_would_keep_from_starting(tmp_path, name):
    write_gguf(tmp_path / "eye-1b.gguf", embedding_length=1152)
    write_gguf(tmp_path / name, "clip", texts={"general.type": "mmproj"}, **{"vision.projection_dim": 2560})
    assert projectors_in(tmp_path) == {"eye-1b": ""}
    write_gguf(tmp_path / "eye-4b.gguf", embedding_length=2560)
    assert projectors_in(tmp_path) == {"eye-1b": "", "eye-4b": name}


def test_an_early_projector_says_nothing_of_its_models_width(tmp_path):
    write_gguf(tmp_path / "llava.gguf", embedding_length=4096)
    write_gguf(tmp_path / "mmproj.gguf", "clip", **{"vision.projection_dim": 768})
    assert projectors_in(tmp_path) == {"llava": "mmproj.gguf"}


def test_hugging_faces_cache_gives_each_file_once_by_llama_cpps_name(tmp_path):
    parts = [f"Q8_0/Eye-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    put_in_hub_cache(tmp_path, "Org/Eye-GGUF", "old", "Eye-UD-Q4_K_XL.gguf", "Eye-f16.gguf", "mmproj-F16.gguf", *parts)
    put_in_hub_cache(tmp_path, "Org/Eye-GGUF", "new", "Eye-UD-Q4_K_XL.gguf", parts[0])
    put_in_hub_cache(tmp_path, "Org/Two", "c", "a-Q4_0.gguf", "b-Q4_0.gguf", "model.gguf")
    write_gguf(tmp_path / "datasets--Org--Data/snapshots/c/data.gguf")
    units, (note,) = look(tmp_path)
    at = "models--Org--Eye-GGUF/snapshots"
    projector = f"--mmproj {at}/old/mmproj-F16.gguf"
    assert {name: command for name, command in units.items() if "Eye" in name} == {
        "Org/Eye-GGUF:Q4_K_XL": f"{at}/new/Eye-UD-Q4_K_XL.gguf {projector}",
        "Org/Eye-GGUF:F16": f"{at}/old/Eye-f16.gguf {projector}",
        "Org/Eye-GGUF:Q8_0": f"{at}/old/{parts[0]} {projector}",
    }
    assert [name for name in units if "Eye" not in name] == ["Org/Two:a-q4_0", "Org/Two:b-q4_0", "Org/Two"]
    assert note == f"left out {at}/new/{parts[0]}: part 2 of 2 is missing, or not whole"


def test_lm_studios_home_leads_to_its_models(tmp_path):
    home = tmp_path / ".lmstudio"
    write_gguf(home / "models/pub/Chat-GGUF/Chat-Q4_0.gguf")
    write_gguf(home / "extensions/backends/sample.gguf")
    (home / "models/pub/Chat-GGUF/downloading_Chat-Q8_0.gguf.part").touch()
    assert look(home) == [{"chat-q4_0": "models/pub/Chat-GGUF/Chat-Q4_0.gguf"}, []]
    write_gguf(tmp_path / "moved/pub/Other/other.gguf")
    (home / "settings.json").write_text(json.dumps({"downloadsFolder": str(tmp_path / "moved")}))
    assert look(home)[0].keys() == {"other"}


def test_ollamas_store_gives_the_models_that_llama_cpp_can_load(tmp_path):
    def pull(name, *more_layers, **header):
        model = write_gguf(tmp_path / "new", **{"texts": template} | header)
        others = {layer: write_gguf(tmp_path / layer, "clip") for layer in more_layers}
        return put_in_ollama_store(tmp_path, name, model=model, **others)

    template, library = {"tokenizer.chat_template": "{{ messages }}"}, "registry.ollama.ai/library"
    blobs = pull(f"{library}/llava/latest", "projector")
    pull(f"{library}/nomic-embed-text/v1.5", texts={})
    pull("registry.ollama.ai/me/mario/latest", "system")
    pull("hf.co/org/Gemma-GGUF/Q4_0", architecture="gemma3", texts=template | {"general.type": "model"})
    pull(f"{library}/gemma3/1b", architecture="gemma3")
    pull(f"{library}/gpt-oss/20b", architecture="gptoss")
    pull(f"{library}/llama2/7b", texts={})
    pull(f"{library}/tuned/latest", "adapter")
    packed = pull(f"{library}/packed/latest", tensors=["v.patch_embd.weight"])
    (tmp_path / "link.gguf").symlink_to(packed["model"])
    (tmp_path / "manifests/stray").write_text("?")

    units, notes = look(tmp_path)
    assert units.keys() == {"llava", "nomic-embed-text:v1.5", "me/mario", "hf.co/org/Gemma-GGUF:Q4_0"}
    assert units["llava"] == f"blobs/{blobs['model'].name} --mmproj blobs/{blobs['projector'].name}"
    assert "--embeddings" in units["nomic-embed-text:v1.5"]
    causes = {
        "stray": "not a manifest",
        "tuned": "needs an adapter",
        "mario": "does not get the system prompt",
        "llama2": "no chat template",
    } | dict.fromkeys(["gemma3", "gpt-oss", "packed", "link.gguf"], "Ollama's own format")
    assert {name: sum(name in note and cause in note for note in notes) for name, cause in causes.items()} == (
        dict.fromkeys(causes, 1)
    )


def test_a_name_stays_whatever_else_comes_and_goes(tmp_path):
    remembered = {}

    def names():
        named = give_names(ModelFolder(tmp_path).look().models, remembered)
        kept = to_remember(named, remembered)
        remembered.clear()
        remembered.update(kept)
        return {name: str(model.file.path.relative_to(tmp_path)) for name, model in named.items()}

    write_gguf(tmp_path / "b/m.gguf")
    assert names() == {"m": "b/m.gguf"}
    write_gguf(tmp_path / "a/m.gguf")
    assert names() == (both := {"m": "b/m.gguf", "a/m": "a/m.gguf"})
    (tmp_path / "b").rename(tmp_path / ".away")
    assert names() == {"a/m": "a/m.gguf"}
    (tmp_path / ".away").rename(tmp_path / "b")
    assert names() == both
    shutil.rmtree(tmp_path / "a")
    (tmp_path / "b").rename(tmp_path / "moved")
    assert names() == {"m": "moved/m.gguf"}


def test_models_stay_while_their_folder_cannot_be_read_and_go_when_it_is_gone(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    write_gguf(tmp_path / "nas/m.gguf")
    folder = ModelFolder(tmp_path / "nas")
    assert look(folder)[0]
    with monkeypatch.context() as patch:
        patch.setattr(folder_module, "where_the_models_are", fail)
        assert look(folder) == [{"m": "m.gguf"}, [f"the folder {folder.path} cannot be searched: Input/output error"]]
    shutil.rmtree(folder.path)
    assert look(folder) == [{}, [f"the folder {folder.path} does not exist, so it gives no units for now"]]


def test_a_tree_that_is_too_large_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(walk, "MAX_FOLDERS", 2)
    write_gguf(tmp_path / "a/b/m.gguf")
    units, (note,) = look(tmp_path)
    assert (units, "more than 2 folders" in note) == ({}, True)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    file = write_gguf(tmp_path_factory.mktemp("damaged") / "m.gguf", texts={"general.name": "m"})
    return file, file.read_bytes()


@given(st.integers(0, 200), st.binary(min_size=1, max_size=8))
def test_a_damaged_header_gives_a_unit_or_a_note(sample, at, damage):
    file, content = sample
    file.write_bytes(content[:at] + damage + content[at + len(damage) :])
    models, notes = ModelFolder(file.parent).search()
    assert len(models) + len(notes) == 1
