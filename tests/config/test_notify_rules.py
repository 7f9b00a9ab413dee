import os
import re

import pytest

from supervisor.config.reader import load_config
from supervisor.config.tables import ConfigError
from supervisor.config.without_daemon import secrets_beside
from supervisor.config.writer import unit_as_toml
from supervisor.core.spec import NotifySpec, UnitSpec
from supervisor.core.warning_codes import WARNING_CODES
from tests.support.daemon import ROOT, ctl

UNIT = 'units.chat.command = "llama-server"\n'


def test_the_rules_of_a_folder_add_up(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "a b")
    (tmp_path / "a.toml").write_text(UNIT + "[[notify]]\ncommand = 'curl -H \"X: y\" ${env.TOKEN}'")
    (tmp_path / "b.toml").write_text('[[notify]]\non = ["crash", "gpu_lost"]\ncommand = ["bin/tell", 1]')
    assert load_config(tmp_path).notify == (
        NotifySpec(("curl", "-H", "X: y", "a b"), ("failed", "reduced", "recovered")),
        NotifySpec((str(tmp_path / "bin/tell"), "1"), ("crash", "gpu_lost")),
    )


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ('[notify]\ncommand = "tell hunter2"', "write [[notify]], with two brackets"),
        ('[[notify]]\non = ["failed"]', "[[notify]] command: it is missing or empty"),
        ('[[notify]]\ncommand = "tell"\n[[notify]]\ncommand = " "', "number 2 command: it is missing or empty"),
        ('[[notify]]\ncommand = "TOKEN=hunter2 tell"', "must start with a program"),
        ('[[notify]]\ncommand = "tell hunter2 | mail"', "needs a shell"),
        ('[[notify]]\ncmd = "tell"', 'the nearest valid one is "command"'),
        ('[[notify]]\ncommand = "tell"\non = ["crashed"]', 'word "crashed"; the nearest valid one is "crash"'),
        ('[[notify]]\ncommand = "tell"\non = ["gpu-lost"]', 'the nearest valid one is "gpu_lost"'),
        ('[[notify]]\ncommand = "tell"\non = "failed"', "on: expected a [list]"),
        ('[[notify]]\ncommand = "tell"\non = []', "on: it is empty"),
    ],
)
def test_a_mistake_says_where_and_what(tmp_path, rule, message):
    (tmp_path / "a.toml").write_text(UNIT + rule)
    with pytest.raises(ConfigError, match=rf"a\.toml.*{re.escape(message)}") as refusal:
        load_config(tmp_path)
    assert "hunter2" not in str(refusal.value)


def test_the_list_of_warning_codes_is_that_of_the_source():
    made = r'(?:\bwarn\(|_warning\(|WarningEvent\(|\bcode=|problems\[|problems=\{|NO_PROCESS_FIGURES = \()\s*"(\w+)"'
    source = "".join(file.read_text() for file in ROOT.glob("supervisor/**/*.py"))
    assert set(re.findall(made, source)) == set(WARNING_CODES)


def test_check_tries_the_commands_only_when_asked(tmp_path):
    def check(command, *flags):
        (tmp_path / "a.toml").write_text(f"{UNIT}[[notify]]\ncommand = '''{command}'''")
        return ctl("check", tmp_path, *flags, env=os.environ | {"PYTHONPATH": str(ROOT)})

    (tmp_path / "secrets.env").write_text("TOKEN=hunter2")
    assert "note: [[notify]] no-such: there is no such program" in check("no-such").stdout
    assert check(f"tee {tmp_path}/got").returncode == 0
    assert not (tmp_path / "got").exists()
    assert check(f"tee {tmp_path}/got", "--notify").returncode == 0
    assert (tmp_path / "got").read_text().startswith("This is a test message")

    refused = check("sh -c 'echo bad $0; exit 7' ${env.TOKEN}", "--notify")
    assert (refused.returncode, refused.stderr) == (1, "error: [[notify]] sh: exit 7: bad ***\n")


def test_a_tuned_unit_names_a_value_of_the_secrets_file_whatever_it_is_called(tmp_path):
    (tmp_path / "secrets.env").write_text("HUB=hunter2-hunter2\nN=4")
    text = unit_as_toml(
        UnitSpec("a", command=("serve", "-t", "4", "--login", "hunter2-hunter2")), secrets_beside(tmp_path)
    )
    assert "serve -t 4 --login ${env.HUB}" in text
