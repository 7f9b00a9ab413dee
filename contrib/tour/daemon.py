"""A daemon of the demo's own, reached only as a user would: by HTTP and by supervisorctl."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

COMMANDS = Path(sys.executable).parent
PATIENCE_SECONDS = 300
_WITHOUT_PROXIES = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class DemoError(Exception):
    """Something that the demo was about to claim is not so."""


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    unit: str
    profile: str


@dataclass(frozen=True)
class Daemon:
    url: str
    process: subprocess.Popen[bytes]

    def ask(self, unit: str, question: str) -> Answer:
        """One request, with no retry."""
        messages = [{"role": "user", "content": question}]
        body = {"model": unit, "messages": messages, "max_tokens": 32, "temperature": 0}
        reply, headers = self._request("/v1/chat/completions", json.dumps(body).encode())
        text = reply["choices"][0]["message"]["content"]
        tokens = reply["usage"]["completion_tokens"]
        return Answer(text, tokens, headers["X-Supervisor-Unit"], headers["X-Supervisor-Profile"])

    def unit(self, name: str) -> dict[str, Any]:
        status, _ = self._request("/control/status")
        return dict(next(unit for unit in status["units"] if unit["name"] == name))

    def events(self, kind: str, unit: str) -> list[dict[str, Any]]:
        reply, _ = self._request(f"/control/events?type={kind}&unit={unit}")
        return list(reply["events"])

    def supervisorctl(self, *words: str) -> None:
        print(f"$ supervisorctl {' '.join(words)}", flush=True)
        command = [str(COMMANDS / "supervisorctl"), "--url", self.url, *words]
        if status := subprocess.run(command, env=_own_environment(), timeout=PATIENCE_SECONDS).returncode:
            raise DemoError(f"supervisorctl exited with status {status}")

    def is_listening(self) -> bool:
        if self.process.poll() is not None:
            raise DemoError(f"the daemon exited with status {self.process.returncode}")
        try:
            _WITHOUT_PROXIES.open(f"{self.url}/health", timeout=5).close()
        except OSError:
            return False
        return True

    def _request(self, path: str, body: bytes | None = None) -> tuple[Any, Any]:
        request = urllib.request.Request(self.url + path, body, {"Content-Type": "application/json"})
        try:
            with _WITHOUT_PROXIES.open(request, timeout=PATIENCE_SECONDS) as response:
                return json.load(response), response.headers
        except urllib.error.HTTPError as error:
            raise DemoError(f"{path} answered {error.code}: {error.read().decode(errors='replace')}") from error
        except OSError as error:
            raise DemoError(f"{path} did not answer: {error}") from error


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def comes_true(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


@contextmanager
def running_daemon(config: Path, port: int, log: Path) -> Iterator[Daemon]:
    with log.open("wb") as output:
        process = subprocess.Popen(
            [COMMANDS / "llama-supervisor", "--config", config],
            # Its control socket stays out of the way of a daemon that the user already runs.
            env=_own_environment() | {"RUNTIME_DIRECTORY": str(config.parent)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        daemon = Daemon(f"http://127.0.0.1:{port}", process)
        if not comes_true(daemon.is_listening, 60):
            raise DemoError("the daemon did not start listening")
        yield daemon
    finally:
        process.terminate()
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _own_environment() -> dict[str, str]:
    """LLAMA_ARG_*, keys and the like are meant for the user's real servers."""
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
