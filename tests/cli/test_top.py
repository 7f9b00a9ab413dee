import json
import os
import pty
import select
import signal
import subprocess
import termios
from contextlib import contextmanager

import pytest

from supervisor.cli.top_frame import frame
from tests.support import tools
from tests.support.daemon import BIN, free_port, llama, wait_for

ODD = "[red]x[/b]:smile:"


class Terminal:
    def __init__(self, keyboard, process):
        self.keyboard, self.process, self.output = keyboard, process, b""

    def read(self):
        while select.select([self.keyboard], [], [], 0)[0]:
            self.output += os.read(self.keyboard, 1 << 16)
        return self.output

    def until(self, text):
        self.output = b""
        wait_for(lambda: text.encode() in self.read())


@contextmanager
def top(daemon):
    """On leaving, `top` must have ended well and put the terminal back."""
    keyboard, screen = pty.openpty()
    termios.tcsetwinsize(screen, (24, 80))
    before = termios.tcgetattr(screen)
    argv, env = ["setsid", "--ctty", BIN / "supervisorctl", "top"], daemon.env | {"TERM": "xterm"}
    terminal = Terminal(keyboard, subprocess.Popen(argv, env=env, stdin=screen, stdout=screen, stderr=screen))
    try:
        terminal.until("q to leave")
        yield terminal
        wait_for(lambda: (terminal.read(), terminal.process.poll())[1] is not None)
        assert terminal.process.returncode == 0
        assert termios.tcgetattr(screen) == before
        assert b"\x1b[?1049l" in terminal.read()[-30:]
        assert b"\x1b[?25h" in terminal.output[-30:]
    finally:
        terminal.process.kill()
        terminal.process.wait()
        os.close(keyboard)
        os.close(screen)


@pytest.fixture
def daemon(serve, simgpu):
    command = llama("-ub 128 -ngl 99", tools.tiny_model())
    units = {f"idle{number}": command for number in range(30)} | {ODD: command}
    return serve(units, simgpu(280), server={"listen": f"127.0.0.1:{free_port()}"})


def test_it_follows_the_daemon_through_a_restart_and_a_freeze(daemon):
    with top(daemon) as terminal:
        with daemon.busy(ODD):
            terminal.until("REQUEST")
            terminal.until(f" {ODD} ")
        daemon.stop()
        terminal.until("retrying")
        daemon.start()
        terminal.until("q to leave")
        daemon.process.send_signal(signal.SIGSTOP)
        terminal.until("no answer yet")
        os.write(terminal.keyboard, b"q")


def test_ctrl_c_and_sigterm_leave_the_terminal_as_it_was(daemon):
    with top(daemon) as terminal:
        os.write(terminal.keyboard, b"\x03")
    with top(daemon) as terminal:
        terminal.process.terminate()


def test_one_frame_and_its_data(daemon):
    assert daemon.chat(ODD).status == 200
    wait_for(lambda: daemon.unit(ODD)["memory_bytes"])
    daemon.post("/control/leases", {"memory": "16MiB", "note": "\x1b[2J[/b]"})
    daemon.env |= {"COLUMNS": "80"}
    with daemon.busy(ODD):
        text, data = daemon.ctl("top").stdout, json.loads(daemon.ctl("top", "--json").stdout)
    lines = text.splitlines()
    assert lines[1].split()[:4] == [ODD, "ready", "1", "0"]
    assert "\x1b" not in text
    assert max(map(len, lines)) == 80
    bar = next(line for line in lines if line.endswith("·"))
    assert bar.count("█") == pytest.approx(80 * daemon.unit(ODD)["memory_bytes"] / (280 << 20), abs=2)
    assert [request["unit"] for request in data["requests"]] == [ODD]

    fitted = ["".join(piece for piece, _ in line) for line in frame(data, 80, 23)]
    assert len(fitted) == 23
    for start in (ODD, "… ", "GPU 0", "REQUEST", "EVENTS"):
        assert any(line.startswith(start) for line in fitted)
    assert all(len(frame(data, 10, height)) <= height for height in range(30))
