import json
import os
import subprocess

import pytest

from supervisor.config.env_file import read_env_file
from supervisor.config.tables import ConfigError
from tests.support.daemon import BIN, ROOT

CONFIG = """
[server]
listen = "0.0.0.0:8080"
api_keys = ["${env.CHAT_KEY}"]

[units.chat]
command = "llama-server -m $MODELS/chat.gguf"

[units.far]
kind = "remote"
url = "${env.FAR_URL}"
"""
SECRETS = "CHAT_KEY=hunter2-hunter2\nMODELS=/models\nFAR_URL=http://127.0.0.1:1\n"
WITHOUT_ROOTS_RIGHTS = [] if os.getuid() else ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.toml").write_text(CONFIG)
    (tmp_path / "secrets.env").write_text(SECRETS)
    return tmp_path


def ctl(*args, **variables):
    argv, env = [*WITHOUT_ROOTS_RIGHTS, BIN / "supervisorctl", *args], {"PYTHONPATH": str(ROOT)} | variables
    result = subprocess.run(argv, env=os.environ | env, capture_output=True, text=True, check=False)
    assert "hunter2" not in result.stdout + result.stderr
    return result


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("A=1\r\n  B = two words \t\r\nC=\nA=3", {"A": "3", "B": "two words", "C": ""}),
        ("#A='1\n ;B=2\nno assignment\nexport C=3\n4D=4\nE=5", {"E": "5"}),
        ('A=it\'s "so" # kept $HOME=', {"A": 'it\'s "so" # kept $HOME='}),
        ("A=one\\\ntwo\\\\\\n\\ ", {"A": "onetwo\\n "}),
        ("A= 'one\\\nB=two ' \n", {"A": "one\\\nB=two "}),
        ('A="\\"\\$\\n\\\\\\\n" \'b\' c', {"A": '"$\\n\\bc'}),
    ],
)
def test_the_file_is_read_as_systemd_reads_it(tmp_path, text, values):
    (tmp_path / "secrets.env").write_bytes(text.encode())
    assert read_env_file(tmp_path / "secrets.env") == values


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_an_encoding_that_systemd_cannot_read_is_refused(tmp_path, encoding):
    (tmp_path / "secrets.env").write_text("A=é", encoding=encoding)
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        read_env_file(tmp_path / "secrets.env")


def test_check_and_doctor_find_the_secrets_which_win_over_the_shell(folder):
    checked = ctl("check", folder, FAR_URL="not a URL")
    assert checked.returncode == 0, checked.stderr
    assert "/models/chat.gguf" in checked.stdout
    assert ctl("doctor", "--config", folder / "config.toml").returncode == 0


def test_check_notes_a_comment_that_would_become_part_of_a_key(folder):
    (folder / "secrets.env").write_text(SECRETS.replace("\n", "  # for my phone\n", 1))
    assert "takes the # after CHAT_KEY as part of its value" in ctl("check", folder).stdout


def test_a_missing_variable_says_where_to_set_it(folder):
    (folder / "secrets.env").write_text("export " + SECRETS)
    checked = ctl("check", folder)
    assert checked.returncode == 1
    assert f"give {folder}/secrets.env a line that starts with CHAT_KEY=" in checked.stderr


def test_check_names_the_variables_that_it_may_not_read(folder):
    (folder / "secrets.env").chmod(0)
    checked = ctl("check", folder)
    assert checked.returncode == 0, checked.stderr
    assert "cannot be read, so these were not checked: CHAT_KEY, MODELS, FAR_URL\n" in checked.stdout
    assert "chat.gguf" not in checked.stdout
    assert json.loads(ctl("check", folder, "--json", MODELS="/m").stdout)["unchecked_variables"] == [
        "CHAT_KEY",
        "FAR_URL",
    ]

    (folder / "more.toml").write_text('[units.b]\ncomand = "llama-server"')
    assert 'unknown key "comand"' in ctl("check", folder).stderr


def test_a_trial_never_runs_with_a_stand_in(folder):
    (folder / "secrets.env").chmod(0)
    refused = ctl("bench", "chat", "--config", folder)
    assert refused.returncode == 2
    assert "CHAT_KEY is not set, and" in refused.stderr
    assert "Permission denied" in refused.stderr
