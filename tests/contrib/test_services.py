"""The service files, as systemd's own checker reads them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SERVICES = Path(__file__).parents[2] / "contrib" / "systemd"
NAME = "llama-supervisor.service"

pytestmark = [
    pytest.mark.skipif(not shutil.which("systemd-analyze") and "CI" not in os.environ, reason="needs systemd-analyze"),
    pytest.mark.parametrize("scope", ["system", "user"]),
]


def verify(scope: str, text: str, home: Path) -> subprocess.CompletedProcess[str]:
    # The checker wants the programs to exist, so they are put where a user's install would be.
    program = home / ".local" / "bin" / "llama-supervisor"
    program.parent.mkdir(parents=True)
    program.touch(0o755)
    program.with_name("llama-supervisorctl").touch(0o755)
    (home / NAME).write_text(text.replace("/usr/local/bin/llama-supervisor", str(program)))
    return subprocess.run(
        # Without --recursive-errors, a misspelt key is only a warning.
        ["systemd-analyze", f"--{scope}", "verify", "--man=no", "--recursive-errors=no", home / NAME],
        env={"PATH": os.environ["PATH"], "HOME": str(home), "XDG_RUNTIME_DIR": str(home)},
        capture_output=True,
        text=True,
    )


def test_systemd_accepts_the_service(scope: str, tmp_path: Path) -> None:
    result = verify(scope, (SERVICES / scope / NAME).read_text(), tmp_path)
    assert result.returncode == 0, result.stderr
    assert NAME not in result.stderr


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("OOMPolicy", "OomPolicy"), ("mixed", "mingled"), ("bin/llama-supervisor", "bin/absent")],
)
def test_the_check_notices_a_mistake(scope: str, right: str, wrong: str, tmp_path: Path) -> None:
    result = verify(scope, (SERVICES / scope / NAME).read_text().replace(right, wrong), tmp_path)
    assert result.returncode != 0
    assert wrong in result.stderr
