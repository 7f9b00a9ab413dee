import json
import os
import subprocess

import pytest

from supervisor.config.discover import discover
from supervisor.config.reader import load_config
from tests.support import tools
from tests.support.daemon import ctl
from tests.support.model_files import write_gguf


def commands(folder):
    draft = discover(folder)
    (folder / "config.toml").write_text(draft.as_toml())
    units = load_config(folder / "config.toml").units
    return {name: " ".join(unit.command[2:]).replace(f"{folder}/", "") for name, unit in units.items()}, draft.warnings


def test_the_header_or_the_name_gives_the_flags(tmp_path):
    write_gguf(tmp_path / "chat.gguf", context_length=131072)
    write_gguf(tmp_path / "vectors.gguf", "bert", pooling_type=2, context_length=512)
    write_gguf(tmp_path / "judge.gguf", "bert", pooling_type=4, context_length=256)
    write_gguf(tmp_path / "bge-reranker.gguf", "bert", context_length=128)
    assert commands(tmp_path)[0] == {
        "chat": "chat.gguf -c 16384",
        "vectors": "vectors.gguf -c 512 -b 512 -ub 512 --embeddings",
        "judge": "judge.gguf -c 256 -b 256 -ub 256 --reranking",
        "bge-reranker": "bge-reranker.gguf -c 128 -b 128 -ub 128 --reranking",
    }


def test_a_projector_goes_only_to_its_own_model(tmp_path):
    for name in ("own/eye-Q4_K_M", "own/eye-Q8_0", "see-4b-Q4_0", "blind"):
        write_gguf(tmp_path / f"{name}.gguf")
    for name in ("own/mmproj-model-f16", "mmproj-see-4b-BF16", "mmproj-F16"):
        write_gguf(tmp_path / f"{name}.gguf", "clip")
    units, (warning,) = commands(tmp_path)
    assert {name: command.partition("--mmproj ")[2] for name, command in units.items()} == {
        "eye-q4_k_m": "own/mmproj-model-f16.gguf",
        "eye-q8_0": "own/mmproj-model-f16.gguf",
        "see-4b-q4_0": "mmproj-see-4b-BF16.gguf",
        "blind": "",
    }
    assert "mmproj-F16.gguf" in warning


def test_awkward_names_and_files(tmp_path):
    odd = "it's '''$HOME\"\n[server] é"
    for name in ("a/m", "b/m", "b/M", "all", odd, "${env.HOME}", "half-00001-of-00002", ".cache/x"):
        write_gguf(tmp_path / f"{name}.gguf")
    write_gguf(tmp_path / "adapter.gguf", block_count=0)
    (tmp_path / "page.gguf").write_text("<html>")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.gguf")
    units, warnings = commands(tmp_path)
    assert units.keys() == {"a/m", "b/m", "b/m-2", "all-2", "it-s-home-server-é"}
    assert units["it-s-home-server-é"] == f"{odd}.gguf -c 16384"
    causes = ["rename it", "no language model", "part 2 of 2 is missing", "not a GGUF", "not a file"]
    assert all(cause in warning for cause, warning in zip(causes, warnings, strict=True))


@pytest.mark.parametrize(("folder", "cause"), [(".", "no GGUF model"), ("absent", "not a folder")])
def test_nothing_to_serve_is_an_error(tmp_path, folder, cause):
    result = ctl("init", tmp_path / folder, "--json")
    assert result.returncode == 1
    assert cause in json.loads(result.stdout)["error"]


def test_a_split_model_and_an_embedder_serve(tmp_path, new_daemon):
    models, programs = tmp_path / "my models", tools.llama_server().parent
    (models / "big").mkdir(parents=True)
    split = [
        tools.llama_prefix() / "bin/llama-gguf-split",
        "--split-max-tensors",
        "8",
        tools.fast_model(),
        models / "big/Chat",
    ]
    subprocess.run(split, check=True, capture_output=True)
    assert len(list(models.glob("big/*"))) > 1
    (models / "embed.gguf").symlink_to(tools.fast_model())
    daemon = new_daemon({"PATH": f"{programs}:{os.environ['PATH']}", "LLAMA_ARG_THREADS": "1"})
    daemon.config.write_text(ctl("init", models).stdout)
    assert daemon.ctl("check", daemon.config).stdout.endswith("ok: embed, chat\n")
    daemon.start("--config", daemon.config, "--listen", "127.0.0.1:0")
    assert daemon.chat("chat").json["usage"]["completion_tokens"] == 4
    assert any(daemon.post("/v1/embeddings", {"model": "embed", "input": "hi"}).json["data"][0]["embedding"])
