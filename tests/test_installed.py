"""The main job, from a wheel in an environment that cannot see the checkout."""

import os
import subprocess
import sys
import sysconfig
import venv

from tests.support import tools
from tests.support.daemon import ROOT, llama


def test_a_built_wheel_recovers_from_an_oom(new_daemon, simgpu, tmp_path):
    home = tmp_path / "venv"
    venv.create(home)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT], check=True)
    subprocess.run([*pip, "--python", home / "bin/python", "install", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    # Lends it our dependencies. A .pth file's folder is not searched for others, so the checkout stays out.
    (next(home.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    daemon = new_daemon(simgpu(250).env | {"PYTHONPATH": ""})
    daemon.configure({"m": llama("-c 32768 -ngl 99", tools.tiny_model())}).start(program=home / "bin/llama-supervisor")
    assert daemon.chat("m").status == 200
    status = subprocess.run(
        [home / "bin/llama-supervisorctl", "status"], env=daemon.env, capture_output=True, text=True
    )
    assert "Ran out of GPU memory" in status.stdout
    assert os.access(next(home.glob("lib/*/site-packages/supervisor/engines/no_debugger/gdb")), os.X_OK)
