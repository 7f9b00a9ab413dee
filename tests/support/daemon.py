"""The real daemon, as a process of its own, and the ways that a test talks to it."""

import http.client
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
import weakref
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest
import tomli_w

from tests.support import tools

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
ENDLESS = {"max_tokens": 10**8, "ignore_eos": True}
"""The fields of a request that never ends, on a server with --context-shift."""


def llama(flags="", model=None):
    """A command for the real server, by default with the fast random-weight model."""
    program, weights = tools.llama_server(), model or tools.fast_model()
    context = "" if "-c " in flags or "--fit" in flags else "-c 4096"
    return f"{shlex.quote(str(program))} -m {shlex.quote(str(weights))} -t 1 {context} {flags}"


def wait_for(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(0.02)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def chat_body(model, prompt="hello", **fields):
    return {
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": 4,
        "temperature": 0,
    } | fields


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        lines = self.body.decode().splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: ") and line != "data: [DONE]"]


class Daemon:
    def __init__(self, folder, env=None):
        folder.mkdir(exist_ok=True)
        self.folder, self.config, self.state_dir = folder, folder / "config.toml", folder / "state"
        self.log = folder / "daemon.log"
        self.runtime_dir = tempfile.mkdtemp(prefix="run")  # short, for the sake of socket paths
        self._remove_runtime_dir = weakref.finalize(self, shutil.rmtree, self.runtime_dir, ignore_errors=True)
        own = {"XDG_RUNTIME_DIR": self.runtime_dir, "XDG_STATE_HOME": str(folder / "xdg"), "PYTHONPATH": str(ROOT)}
        self.env = os.environ | own | (env or {})
        self.process = None

    def configure(self, units, server=None, **tables):
        """A unit is a table, or just its command."""
        units = {name: {"command": unit} if isinstance(unit, str) else unit for name, unit in units.items()}
        server = {"listen": "127.0.0.1:0", "state_dir": str(self.state_dir)} | (server or {})
        self.config.write_text(tomli_w.dumps({"server": server, "units": units, **tables}))
        return self

    def amend(self, **server):
        """Changes these keys of [server] while it runs."""
        config = tomllib.loads(self.config.read_text())
        config["server"] |= server
        self.config.write_text(tomli_w.dumps(config))
        assert self.post("/control/reload").status == 200

    def start(self, *args, program=BIN / "llama-supervisor"):
        with self.log.open("wb") as log:
            argv = [program, *map(str, args or ("--config", self.config))]
            self.process = subprocess.Popen(argv, env=self.env, cwd=self.folder, stdout=log, stderr=log)

        def listening():
            assert self.process.poll() is None, self.log.read_text()
            return [entry for entry in self.log_entries() if entry["event"] == "listening"]

        self.port = wait_for(listening)[0]["port"]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def close(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self._remove_runtime_dir()

    def log_entries(self):
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1] if line.startswith("{")]

    @contextmanager
    def open(self, method, path, body=None, headers=None):
        """The reply with its body unread. Leaving hangs up."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=150)) as connection:
            connection.request(method, path, data, {"Content-Type": "application/json"} | (headers or {}))
            with connection.getresponse() as reply:
                yield reply

    @contextmanager
    def unanswered(self, method, path, body=None, headers=None):
        """Sends a request. Leaving hangs up, without having read a byte."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(
                method, path, body and json.dumps(body), {"Content-Type": "application/json"} | (headers or {})
            )
            yield

    def request(self, method, path, body=None, headers=None):
        with self.open(method, path, body, headers) as reply:
            return Reply(reply.status, reply.headers, reply.read())

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body=None, headers=None):
        return self.request("POST", path, body, headers)

    def chat(self, model, prompt="hello", **fields):
        return self.post("/v1/chat/completions", chat_body(model, prompt, **fields))

    @contextmanager
    def busy(self, model):
        """Keeps a stream running, or at least open, until the block ends."""
        body = chat_body(model, stream=True, max_tokens=-1, ignore_eos=True, n_probs=100)
        with self.open("POST", "/v1/chat/completions", body) as reply:
            assert reply.status == 200
            yield reply

    @contextmanager
    def frozen(self, unit):
        """Starts the unit and stops its process, so that no request ends before the block does. Gives its pid."""
        os.kill(pid := self.act(unit, "start").json["pid"], signal.SIGSTOP)
        try:
            yield pid
        finally:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    def act(self, unit, action, **options):
        return self.post(f"/control/units/{quote(unit, safe='')}/{action}", options)

    def status(self):
        return self.get("/control/status").json

    def unit(self, name):
        return next(unit for unit in self.status()["units"] if unit["name"] == name)

    def until(self, name, **fields):
        """Wait until the unit's status has these values."""
        return wait_for(lambda: fields.items() <= (unit := self.unit(name)).items() and unit)

    def events(self, kind, **fields):
        return [
            event
            for event in self.get(f"/control/events?type={kind}").json["events"]
            if fields.items() <= event.items()
        ]

    def server_args(self, name):
        return " ".join(psutil.Process(self.unit(name)["pid"]).cmdline())

    def ctl(self, *args, **options):
        return ctl(*args, env=self.env, **options)


def ctl(*args, **options):
    argv = [BIN / "supervisorctl", *map(str, args)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=150, check=False, **options)


def standin(name, *args):
    """The command for one of tests/support/standins."""
    return f"{shlex.quote(sys.executable)} -m tests.support.standins.{name} ${{PORT}} {' '.join(map(str, args))}"


def needs_program(name):
    """For one that conda-forge does not have. CI installs it, and so never skips."""
    return pytest.mark.skipif(not (shutil.which(name) or os.environ.get("CI")), reason=f"{name} is not on PATH")


def needs_llama_1_0(test):
    return pytest.mark.skipif(not tools.is_llama_1_0(), reason="LLAMA_SERVER is not llama.cpp 1.0")(test)
