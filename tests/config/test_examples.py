from urllib.parse import urlsplit

import pytest

from supervisor.config.reader import load_config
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
