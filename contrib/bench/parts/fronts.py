"""The ways to put llama-server in front of a client. Each serves the models "a" and "b", one at a time."""

import http.client
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.support import tools
from tests.support.daemon import Daemon, free_port, is_running

Options = dict[str, object]
"""Flags by their long names, without the dashes."""
OPTIONS: Options = {"threads": 1, "ctx-size": 4096}
START_WITHIN = 300


@dataclass
class Front:
    name: str
    port: int
    pid: int = 0
    daemon: Daemon | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", self.port)

    def post(self, path: str, body: bytes) -> bytes:
        for is_last_try in (False, True):
            try:
                self.connection.request("POST", path, body, {"Content-Type": "application/json"} | self.headers)
                reply = self.connection.getresponse()
                break
            except ConnectionError:  # llama-server drops an idle connection
                self.connection.close()
                if is_last_try:
                    raise
        content = reply.read()
        if reply.status != 200:
            raise RuntimeError(f"{self.name} answered {reply.status}: {content[:300]!r}")
        return content

    def chat(self, model: str, messages: list[Any], tokens: int = 1, **fields: object) -> bytes:
        request = {"model": model, "messages": messages, "max_tokens": tokens, "temperature": 0} | fields
        return self.post("/v1/chat/completions", json.dumps(request).encode())

    def wait_until_healthy(self) -> "Front":
        deadline = time.monotonic() + START_WITHIN
        while time.monotonic() < deadline and is_running(self.pid):
            with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", self.port)) as probe:
                probe.request("GET", "/health")
                if probe.getresponse().status == 200:
                    return self
            time.sleep(0.002)
        raise RuntimeError(f"{self.name} did not start")


def server_command(model: Path, options: Options = OPTIONS) -> list[str]:
    flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    return [str(tools.llama_server()), "-m", str(model), *flags]


@contextmanager
def running(*argv: object) -> Iterator[int]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, argv)), stdout=quiet, stderr=quiet, start_new_session=True) as process:
        try:
            yield process.pid
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def bare(model: Path, options: Options = OPTIONS) -> Iterator[Front]:
    with running(*server_command(model, options), "--port", port := free_port()) as pid:
        yield Front("bare", port, pid).wait_until_healthy()


@contextmanager
def relay(model: Path, folder: Path, options: Options = OPTIONS) -> Iterator[Front]:
    with (
        running(*server_command(model, options), "--host", socket := folder / "relayed.sock"),
        running(sys.executable, "-m", "contrib.bench.parts.relay", port := free_port(), socket) as pid,
    ):
        yield Front("minimal relay", port, pid).wait_until_healthy()


@contextmanager
def router(model: Path, folder: Path, options: Options = OPTIONS) -> Iterator[Front]:
    settings = "".join(f"{name} = {value}\n" for name, value in ({"model": model} | options).items())
    (presets := folder / "presets.ini").write_text(f"[a]\n{settings}[b]\n{settings}")
    flags = ("--models-preset", presets, "--models-max", 1, "--port", port := free_port())
    with running(tools.llama_server(), *flags) as pid:
        yield Front("router mode", port, pid).wait_until_healthy()


@contextmanager
def llama_swap(binary: Path, model: Path, folder: Path, options: Options = OPTIONS) -> Iterator[Front]:
    unit = {"cmd": f"{shlex.join(server_command(model, options))} --port ${{PORT}}"}
    (config := folder / "llama-swap.yaml").write_text(json.dumps({"models": {"a": unit, "b": unit}}))
    with running(binary, "-config", config, "-listen", f"127.0.0.1:{(port := free_port())}") as pid:
        yield Front("llama-swap", port, pid).wait_until_healthy()


@contextmanager
def supervisor(model: Path, folder: Path, options: Options = OPTIONS, **tables: object) -> Iterator[Front]:
    unit = {"command": server_command(model, options), "group": "one at a time"}
    with closing(Daemon(folder / "supervisor")) as daemon:
        daemon.configure({"a": unit, "b": unit}, **tables).start()
        try:
            yield Front("supervisor", daemon.port, daemon.process.pid, daemon)
        finally:
            daemon.act("all", "stop", force=True)  # returns once the memory is free for the next contender


def swappers(
    stack: ExitStack, model: Path, folder: Path, llama_swap_binary: Path | None, options: Options = OPTIONS
) -> list[Front]:
    folder.mkdir()
    rivals = [llama_swap(llama_swap_binary, model, folder, options)] if llama_swap_binary else []
    all_of_them = (router(model, folder, options), *rivals, supervisor(model, folder, options))
    return [stack.enter_context(front) for front in all_of_them]
