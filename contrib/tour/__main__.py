"""Gathers the server and the model, starts a daemon and plays the scenes."""

import json
import os
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from contrib.tour.config import config_text
from contrib.tour.daemon import COMMANDS, Daemon, DemoError, free_port, running_daemon
from contrib.tour.scenes import SCENES, heading
from tests.support import tools


def keep_serving(daemon: Daemon, log: Path) -> None:
    body = json.dumps({"model": "greedy", "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})
    heading("Still serving, until Ctrl-C. In another terminal:")
    print(f"curl {daemon.url}/v1/chat/completions -H 'Content-Type: application/json' -d {shlex.quote(body)}")
    print(f'export LLAMA_SUPERVISOR_URL={daemon.url} PATH={shlex.quote(str(COMMANDS))}:"$PATH"')
    for words in ("status", "events -f", "logs greedy", "reset greedy"):
        print(f"supervisorctl {words}")
    print(f"tail -f {shlex.quote(str(log))}")
    with suppress(KeyboardInterrupt):
        if status := daemon.process.wait():
            raise DemoError(f"the daemon exited with status {status}")


def play(folder: Path, log: Path) -> None:
    server = Path(shutil.which("llama-server") or tools.llama_server()).absolute()
    config, port = folder / "demo.toml", free_port()
    text = config_text(server, tools.smol_model(), folder / "state", port)
    config.write_text(text, encoding="utf-8")
    heading(f"llama-supervisor --config {config}")
    print(text, end="")
    with running_daemon(config, port, log) as daemon:
        for scene in SCENES:
            scene(daemon)
        if os.isatty(0):
            keep_serving(daemon, log)


def main() -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that the daemon and the folder go too
        signal.signal(ending, lambda number, _frame: sys.exit(128 + number))
    with TemporaryDirectory(prefix="llama-demo-") as folder:
        log = Path(folder, "daemon.log")
        try:
            play(Path(folder), log)
        except DemoError as error:
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-30:])
            sys.exit(f"\nThe end of the daemon's log:\n{tail}\n\nTHE DEMO FAILED: {error}")
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
