"""Follows docs/first-hour.md in the playground, as a reader would."""

import os
import re
import socket
import subprocess

from tests.support.daemon import ROOT, free_port

PAGE = (ROOT / "docs/first-hour.md").read_text()
CONFIG = re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1]
SESSION = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL))


def without_figures(text):
    """Times, speeds, ids and sizes vary, and so do the table's gaps and the server's own lines."""
    lines = (line for line in text.splitlines() if line.strip() and not line.startswith(("$ ", "> ", " " * 20)))
    return [" ".join(re.sub(r"~?\b[\da-f]*\d[\w.,:-]*( MiB| t/s)?|(?<= )-(?= )", "N", line).split()) for line in lines]


def test_each_step_prints_what_the_page_shows_and_leaving_stops_the_daemon():
    """On the playground's own build of llama.cpp, as the page is."""
    address = f"127.0.0.1:{(port := free_port())}"
    steps = "\n".join(re.findall(r"^[$>] (.*)", SESSION, re.MULTILINE)).replace("localhost:8080", address)
    steps = steps.replace(
        "2>daemon.log &",
        f"--listen {address} 2>daemon.log &\nuntil supervisorctl status >/dev/null 2>&1; do kill -0 $!; done",
    )
    followed = subprocess.run(
        [ROOT / "contrib/playground", "-ec", f'printf %s "$CONFIG" >models.toml\n{steps}'],
        env=os.environ | {"SHELL": "sh", "LLAMA_SERVER": "", "CONFIG": CONFIG},
        capture_output=True,
        text=True,
        check=False,
    )
    assert followed.returncode == 0, followed.stderr
    assert without_figures(followed.stdout) == without_figures(SESSION)
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", port))
