"""Each service's ExecReload, run against a daemon that has the environment which systemd would give it."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import BIN, ROOT

UNIT = {"kind": "generic", "command": "sleep ${PORT}"}


@pytest.mark.parametrize(("scope", "socket_name"), [("system", None), ("user", "elsewhere.sock")])
def test_reload_fails_with_the_reason_for_a_broken_config(scope, socket_name, new_daemon):
    daemon = new_daemon()
    service = (ROOT / "contrib/systemd" / scope / "llama-supervisor.service").read_text()
    settings = dict(re.findall(r"^(\w+)=(.*)", service.replace("%t", daemon.runtime_dir), re.MULTILINE))
    daemon.env["RUNTIME_DIRECTORY"] = f"{daemon.runtime_dir}/{settings['RuntimeDirectory']}"
    program, *args = settings["ExecReload"].split()
    assert Path(program).parent == Path(settings["ExecStart"].split()[0]).parent

    def reload():
        return subprocess.run([BIN / Path(program).name, *args], env=daemon.env, capture_output=True, text=True)

    server = {"socket": f"{daemon.runtime_dir}/{socket_name}"} if socket_name else {}
    daemon.configure({"first": UNIT}, server).start()
    daemon.configure({"first": UNIT | {"idel": "1m"}}, server)
    refused = reload()
    assert refused.returncode != 0
    assert "idel" in refused.stderr

    daemon.configure({"first": UNIT, "second": UNIT}, server)
    applied = reload()
    assert applied.returncode == 0, applied.stderr
    assert "second" in applied.stdout
