"""How the models that are found join a config."""

import json
import os

import pytest

from supervisor.config.models import units as units_module
from supervisor.config.models.names import write_names
from supervisor.config.tables import ConfigError
from supervisor.config.without_daemon import load_with_secrets
from tests.support import tools
from tests.support.daemon import ctl
from tests.support.model_files import put_in_hub_cache, write_gguf


@pytest.fixture
def load(tmp_path, monkeypatch):
    """For a folder with the models `a`, `b` and `c`."""
    for name in "abc":
        write_gguf(tmp_path / f"models/{name}.gguf")
    (tmp_path / "llama-server").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))

    def load(text="", models_dir='"models"'):
        (tmp_path / "config.toml").write_text(f'[server]\nstate_dir = "."\nmodels_dir = {models_dir}\n{text}')
        return load_with_secrets(tmp_path / "config.toml")[0]

    return load


@pytest.mark.parametrize("models_dir", ['"models"', '["~/models"]', '["models", "models", "."]'])
def test_each_model_gives_one_unit_with_the_defaults(load, tmp_path, models_dir):
    config = load('[defaults]\nidle = "1h"\nkind = "generic"\naliases = ["x"]\nenv.A = "1"', models_dir)
    assert (list(config.units), config.notes) == (["a", "b", "c"], ())
    unit = config.units["a"]
    assert unit.command == ("llama-server", "-m", f"{tmp_path}/models/a.gguf", "-c", "16384")
    assert (unit.idle, unit.env, unit.cwd, unit.kind, unit.aliases) == (3600, {"A": "1"}, str(tmp_path), "llama", ())


def test_a_mistake_in_the_key_is_named(load):
    with pytest.raises(ConfigError, match=r"\[server\] models_dir: expected a \[list\]"):
        load(models_dir="7")


def test_the_configs_own_names_win(load):
    config = load('[units.a]\ncommand = "llama-server -m other"\naliases = ["b"]\n[pools.c]\nunits = ["a"]')
    assert [unit.command[-1] for unit in config.units.values()] == ["other"]
    assert all(f'{name}.gguf: the config gives its name, "{name}"' in "".join(config.notes) for name in "abc")


def test_a_file_that_the_config_uses_gives_no_second_unit(load, tmp_path):
    (tmp_path / "link.gguf").symlink_to("models/a.gguf")
    put_in_hub_cache(tmp_path / "models", "org/repo", "c", "m-Q4_0.gguf", "m-Q8_0.gguf")
    config = load("""
        [units]
        linked.command = "llama-server -m link.gguf"
        script.command = "./run.sh ${PORT} models/b.gguf"
        hub.command = "LLAMA_CACHE=models llama-server -hf org/repo:Q4_0"
    """)
    assert (list(config.units), config.notes) == (["linked", "script", "hub", "c", "org/repo:Q8_0"], ())


def test_pools_and_the_default_model_can_name_what_is_found_or_is_yet_to_come(load):
    assert load('default_model = "a"').notes == ()
    config = load('default_model = "soon"\n[pools]\nany.units = ["later", "b"]\nnone.units = ["later"]')
    assert {name: pool.units for name, pool in config.pools.items()} == {"any": ("b",)}
    starts = ['the pool any goes without "later"', 'the pool none goes without "later"', 'default_model is "soon"']
    assert all(note.startswith(start) for note, start in zip(config.notes, starts, strict=True))


def test_the_names_are_those_that_the_daemon_gave(load, tmp_path):
    write_names(tmp_path, {f"{tmp_path}/models/b.gguf": "a"})
    assert {name: unit.command[2][-6] for name, unit in load().units.items()} == {"a-2": "a", "a": "b", "c": "c"}


def test_a_program_that_is_not_on_the_path_is_noted_once(load, tmp_path):
    (note,) = load('[defaults]\nenv.PATH = "/nowhere"').notes
    assert note.startswith("llama-server is not on PATH")


def test_found_units_offer_no_tools_to_the_network_without_a_key(load):
    config = load('listen = "0.0.0.0:8080"\nallow_open = true\n[defaults]\nenv.LLAMA_ARG_TOOLS = "all"')
    assert not config.units
    assert "can run commands" in config.notes[0]


def test_the_number_of_found_units_has_a_bound(load, monkeypatch):
    monkeypatch.setattr(units_module, "MOST_FOUND_UNITS", 2)
    config = load()
    assert (list(config.units), "all but the first 2" in config.notes[0]) == (["a", "b"], True)


def test_check_plan_and_doctor_see_found_units(tmp_path):
    (tmp_path / "chat.gguf").symlink_to(tools.fast_model())
    (tmp_path / os.fsdecode(b"\xff.gguf")).touch()
    (config := tmp_path / "config.toml").write_text('server = { models_dir = ".", state_dir = "state" }')
    env = os.environ | {"PATH": f"{tools.llama_server().parent}:{os.environ['PATH']}"}
    note, verdict = ctl("check", config, env=env).stdout.splitlines()
    assert (note.startswith(f"note: left out {tmp_path}/?.gguf"), verdict) == (True, "ok: chat")
    (unit,) = json.loads(ctl("plan", "--config", config, "--json", env=env).stdout)["units"]
    assert unit["name"] == "chat"
    assert ctl("doctor", "chat", "--config", config, env=env).returncode == 0


def test_a_setting_with_no_header_is_sent_to_its_table(tmp_path):
    (path := tmp_path / "config.toml").write_text('models_dir = "models"')
    with pytest.raises(ConfigError, match=r'"models_dir" belongs under a line \[server\]'):
        load_with_secrets(path)
