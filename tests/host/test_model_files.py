"""Whether a model's file is whole."""

import os
import shutil

import gguf
import pytest

from supervisor.host.ggml import CutShortError, least_bytes
from supervisor.host.gguf import read_header
from supervisor.host.whisper_file import is_multilingual
from tests.support import tools
from tests.support.model_files import write_gguf


def is_whole(path):
    try:
        return read_header(path).is_whole
    except CutShortError:
        return False


def test_a_gguf_file_that_is_cut_anywhere_is_not_whole(tmp_path):
    file = write_gguf(tmp_path / "m.gguf", tensors=("a", "b"), texts={"general.name": "é" * 9})
    assert is_whole(file)
    for size in reversed(range(file.stat().st_size)):
        os.truncate(file, size)
        assert not is_whole(file), size


def test_the_size_of_each_type_is_that_in_llama_cpps_own_package():
    stored = {kind: sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items() if kind.name != "Q8_1"}
    assert {kind: (weights, least_bytes(kind, weights)) for kind, (weights, _) in stored.items()} == stored


def test_a_type_that_is_not_known_takes_at_least_a_bit():
    assert least_bytes(144, 800) == 100


def test_a_whisper_file_that_is_cut_is_not_whole(tmp_path):
    file = tmp_path / "ggml-tiny.bin"
    shutil.copy(tools.whisper_model(), file)
    assert is_multilingual(file)
    for size in (file.stat().st_size - 1, 30_000_000, 100_000, 20, 0):
        os.truncate(file, size)
        with pytest.raises(CutShortError):
            is_multilingual(file)
