"""What has been released is still offered. Additions pass."""

import json
import os
import tomllib
from pathlib import Path

import pytest

from tests.released import snapshot, survey
from tests.support.daemon import ROOT, ctl

EVERY_KEY = Path(__file__).with_name("every_key.toml")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with survey.daemon_with_a_past(tmp_path_factory.mktemp("interface")) as daemon:
        yield daemon
    assert "Traceback" not in daemon.log.read_text()


@pytest.mark.parametrize("area", survey.AREAS)
def test_nothing_released_is_lost(daemon, area):
    losses = snapshot.losses(area, survey.AREAS[area](daemon))
    assert not losses, "\n".join(losses)


def test_every_released_key_and_kind_loads():
    checked = ctl("check", EVERY_KEY, "--json", env=os.environ | {"PYTHONPATH": str(ROOT), "ADMIN_KEY": "admin"})
    assert checked.returncode == 0, checked.stdout + checked.stderr
    kinds = [unit["kind"] for unit in json.loads(checked.stdout)["units"]]
    assert sorted(kinds) == sorted(tomllib.loads(EVERY_KEY.read_text())["units"])
