import os
import subprocess

import pytest

from tests.support.daemon import BIN

PRESS_TAB = """
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
$(complete -p "$1" | sed -E 's/.*-F ([^ ]+).*/\\1/') "$1"
echo "${COMPREPLY[*]}"
"""
SHOWN = 'script=$("$1" --show-completion; true); eval "$script"'
INSTALLED = '"$1" --install-completion >&2; source ~/.bashrc'


@pytest.mark.parametrize(
    ("set_up", "typed", "offered"),
    [
        (SHOWN, "supervisorctl imp", "import"),
        (INSTALLED, "supervisorctl init --js", "--json"),
        (INSTALLED, "llama-supervisorctl imp", "import"),
        (INSTALLED, "llama-supervisor --lis", "--listen"),
        (SHOWN, "llama-supervisor --con", "--config"),
        (SHOWN, "supervisorctl import ", ""),  # which leaves file names to bash
    ],
)
def test_bash_completes(tmp_path, set_up, typed, offered):
    env = os.environ | {"HOME": str(tmp_path), "PATH": f"{BIN}:{os.environ['PATH']}"}
    argv = ["bash", "-c", set_up + PRESS_TAB, "bash", *typed.split(" ")]
    result = subprocess.run(argv, env=env, capture_output=True, text=True, check=True)
    assert result.stdout == f"{offered}\n", result.stderr
