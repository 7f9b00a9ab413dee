"""The import of the preset that llama-server's router reads."""

import json
import math
import subprocess
from contextlib import suppress
from urllib.request import urlopen

import pytest

from supervisor.config.importing import import_config
from supervisor.config.reader import load_config
from supervisor.config.tables import ConfigError
from supervisor.engines.flags import flag
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.flags import LlamaFlags
from tests.support import tools
from tests.support.daemon import ctl, free_port, wait_for
from tests.support.logs import FOLDER


@pytest.fixture
def imported(tmp_path):
    server = tmp_path / "llama-server"
    server.write_text(f"#!/bin/sh\ncat {FOLDER / '1.0-help.txt'}\n")
    server.chmod(0o755)

    def write_and_import(text, name="models.ini", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        draft = import_config(tmp_path / name, str(server))
        (tmp_path / "config.toml").write_text(draft.as_toml())
        return draft, load_config(tmp_path / "config.toml").units

    return write_and_import


@pytest.mark.parametrize(
    ("lines", "args"),
    [
        ("c = 1\nC = ff", ["--ctx-size", "1", "--cpu-mask", "ff"]),
        ("LLAMA_ARG_CACHE_RAM=0", ["--cache-ram", "0"]),
        ("fa = true\nfit = off", ["--flash-attn", "true", "--fit", "off"]),
        ("jinja = 1\nkvo = off\nmetrics = false", ["--jinja", "--no-kv-offload"]),
        ("no-warmup = true\nnocb = false\nno-host = on", ["--no-warmup", "--cont-batching", "--no-host"]),
        ("np = 1   # one slot\nt = 2;two", ["--parallel", "1", "--threads", "2"]),
        ('chat-template-kwargs = {"a": "$b=c"}', ["--chat-template-kwargs", '{"a": "$b=c"}']),
        ("reasoning-budget-message = That's 100% of it.", ["--reasoning-budget-message", "That's 100% of it."]),
        ("host = 0.0.0.0\nport = 1", []),
    ],
)
def test_a_key_becomes_the_flag_that_it_stands_for(imported, lines, args):
    draft, units = imported(f"[a]\nm = a b.gguf\n{lines}")
    assert (list(units["a"].command[1:]), draft.warnings) == (["--model", "a b.gguf", *args, "--alias", "a"], [])


PRESET = """version = 1
; for all
[*]
ngl = 9
load-on-startup = true

[org/small:ud-q4_k_xl]
gpu-layers = 1
alias = small, tiny
sleep-idle-seconds = 60

[big@32k]
model = big.gguf
alias = tiny
load-on-startup = false
"""


@pytest.mark.parametrize(
    ("text", "name"), [(PRESET, "a.ini"), (PRESET, "presets.txt"), ("\ufeff" + PRESET.replace("\n", "\r\n"), "a.conf")]
)
def test_each_section_is_a_unit_with_the_names_that_the_router_gave_it(imported, text, name):
    draft, units = imported(text, name)
    small, big = units.values()
    assert list(units) == ["org/small:ud-q4_k_xl", "big@32k"]
    assert small.command[1:5] == ("--n-gpu-layers", "1", "-hf", "org/small:ud-q4_k_xl")
    assert (small.aliases, small.idle, small.preload) == (("small", "tiny", "org/small:Q4_K_XL"), 60, True)
    assert (big.command[1:3], big.aliases, big.idle, big.preload) == (("--n-gpu-layers", "9"), (), math.inf, False)
    assert draft.warnings == ["big@32k: left out the alias tiny, which already names org/small:ud-q4_k_xl"]


def test_every_loss_is_told_once(imported):
    keys = "mmap = false\ncache_type_k = f16\napi-key = secret\nstop-timeout = 5\njinja = no\ntags = 'x'\n"
    draft, units = imported(f"[a]\nm = a\n{keys}[b]\nm = b\n{keys}[from-a-folder]\nc = 1")
    losses = ["--load-mode none", "try --cache-type-k", "api_keys", "stop-timeout", "neither", "quotes", "add -m"]
    assert [loss in warning for loss, warning in zip(losses, draft.warnings, strict=True)] == [True] * len(losses)
    assert list(units) == ["a", "b"]
    assert "# [units.from-a-folder]" in draft.as_toml()
    assert "secret" not in draft.as_toml()


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("[a]\n--api-key = secret", "utf-8", "line 2 is neither"),
        ("[*]\nc = 1", "utf-8", "no [section] for a model"),
        ("[a]\nc = 1", "utf-8", "no section has a model"),
        (PRESET, "utf-16", "not UTF-8"),
    ],
)
def test_a_bad_preset_is_refused_with_the_cause(imported, text, encoding, cause):
    with pytest.raises(ConfigError) as refusal:
        imported(text, encoding=encoding)
    assert cause in str(refusal.value)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("server", ["/nowhere/llama-server", "docker run image", ""])
def test_without_the_server_it_says_how_to_name_it(tmp_path, server):
    (tmp_path / "a.ini").write_text(PRESET)
    with pytest.raises(ConfigError, match="--server PATH"):
        import_config(tmp_path / "a.ini", server)


def commands_of_the_router(preset):
    port = free_port()

    def models():
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/models") as reply:
            return json.load(reply)["data"]

    argv = [tools.llama_server(), "--models-preset", preset, "--port", str(port)]
    with subprocess.Popen(argv, env={"LLAMA_CACHE": str(preset.parent)}, stderr=subprocess.DEVNULL) as router:
        try:
            return {model["id"]: model["status"]["args"] for model in wait_for(models)}
        finally:
            router.terminate()


def test_the_units_get_the_flags_that_the_router_gives_and_serve(new_daemon, tmp_path):
    preset = tmp_path / "models.ini"
    preset.write_text(
        f"[*]\nm = {tools.fast_model()}\nt = 1\nc = 512\nwarmup = false\nfa = true ; always\nmetrics = 0\n"
        '[org/a:Q8_0]\nalias = short\nchat-template-kwargs = {"enable_thinking": false}\n'
        "[b@1k]\nLLAMA_ARG_CTX_SIZE = 1024\nno-warmup = false\nnp = 1\n"
    )
    result = ctl("import", preset, "--server", tools.llama_server())
    assert (result.returncode, result.stderr) == (0, "")
    daemon = new_daemon()
    daemon.config.write_text(result.stdout)

    def without_address(argv):
        return sorted(LlamaFlags(argv[1:]).without(f.HOST, f.PORT, flag("--log-colors")).args)

    routers = commands_of_the_router(preset)
    for name, unit in load_config(daemon.config).units.items():
        assert without_address(unit.command) == without_address(routers[name])
    daemon.start("--config", daemon.config, "--listen", "127.0.0.1:0")
    assert [daemon.chat(name).json["model"] for name in ("short", "b@1k")] == ["org/a:Q8_0", "b@1k"]
