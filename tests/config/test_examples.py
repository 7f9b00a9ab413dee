from urllib.parse import urlsplit

import pytest

from supervisor.config.reader import load_config
from supervisor.config.tables import ConfigError
from supervisor.engines.registry import engine_for
from tests.support.daemon import ROOT


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for name in ("CLIENT_KEY", "WORKER_KEY", "SMALL_BOX_KEY"):
        monkeypatch.setenv(name, name.lower())


@pytest.mark.parametrize("example", sorted(ROOT.glob("units/**/*.toml")), ids=lambda path: path.name)
def test_every_shipped_example_loads(example):
    assert load_config(example).units


def test_the_three_machines_agree_on_names_and_keys():
    folder = ROOT / "units/6-three-machines"
    for unit in load_config(folder / "orchestrator.toml").units.values():
        machine = load_config((folder / urlsplit(unit.url).hostname).with_suffix(".toml"))
        assert (unit.model or unit.name) in machine.units
        assert unit.api_key in machine.server.api_keys


def test_the_worker_example_is_always_up_and_says_that_it_is_unguarded():
    worker = load_config(ROOT / "units/7-one-model-three-machines/worker.toml").units["worker"]
    main = load_config(ROOT / "units/7-one-model-three-machines/main.toml").units["large"]
    assert (worker.preload, worker.pinned, worker.unlisted) == (True, True, True)
    assert engine_for(worker).traits.worker_address in engine_for(main).traits.workers
    assert "no authentication" in engine_for(worker).notes()[-1]


@pytest.mark.parametrize("port", ["${PORT}", "http", "0", "70000"])
def test_a_worker_needs_a_fixed_port(tmp_path, port):
    (file := tmp_path / "worker.toml").write_text(f'[units.w]\nkind = "rpc"\ncommand = "ggml-rpc-server -p {port}"')
    with pytest.raises(ConfigError, match="port"):
        load_config(file)
