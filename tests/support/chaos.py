"""Clients at work on real servers and the simulated GPU, while things go wrong at random.

The seed fixes the order of the faults and of each client's requests, but not how they fall together in time.
Each fault waits for a few whole answers since the last, so a slow machine meets no more trouble than a fast one.
"""

import os
import random
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from tests.support import tools
from tests.support.daemon import BIN, Daemon, chat_body, is_running, llama, wait_for
from tests.support.faults import NEVER_READY, hung_mount
from tests.support.simgpu import SimGpu

UNITS = ("a", "b", "c")
"""A script starts the last one, in a process group and a session of its own."""
CLIENTS = 8
CARD_MIB = 180
"""Holds any two of the units, and not all three."""
HUNG_AFTER = 60
MOST_ANSWERS_BETWEEN_FAULTS = 6
OPEN_FILES = 1024
MAX_BUFFERED_MIB = 8


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)
    """Requests, by "whole" or the code of their error."""
    faults: Counter = field(default_factory=Counter)
    memory_mib: list[float] = field(default_factory=list)
    """The daemon's, at the start and after each fault."""
    notifications: int = 0
    violations: list[str] = field(default_factory=list)

    @property
    def growth_mib(self):
        """Since the end of the first quarter, by when most code has been imported and run."""
        return self.memory_mib[-1] - self.memory_mib[len(self.memory_mib) // 4]

    def __str__(self):
        def tally(counts):
            return f"{counts.total()} ({', '.join(f'{name} {count}' for name, count in counts.most_common())})"

        quarters = (self.memory_mib[(len(self.memory_mib) - 1) * quarter // 4] for quarter in range(5))
        return (
            f"requests: {tally(self.outcomes)}\nfaults: {tally(self.faults)}\n"
            f"the daemon's memory, by quarter: {', '.join(f'{mib:.1f}' for mib in quarters)} MiB\n"
            f"notifications: {self.notifications}\n"
            f"violations: {'; '.join(self.violations) or 'none'}"
        )


def outcome(reply, request):
    """Either "whole" or the code of a proper error. Raises for anything else."""
    if reply.status != 200:
        return str(reply.error["code"])
    parts = reply.events if request["stream"] else [reply.json]
    if "error" in parts[-1]:
        return str(parts[-1]["error"]["code"])
    endings = [choice["finish_reason"] for part in parts for choice in part["choices"] if choice["finish_reason"]]
    assert endings == ["length"], f"it ended with {endings}"
    assert len({part["id"] for part in parts}) == 1, "its id changed"
    assert parts[-1]["usage"]["completion_tokens"] == request["max_tokens"], f"{parts[-1]['usage']} for {request}"
    assert not request["stream"] or reply.body.endswith(b"data: [DONE]\n\n"), "it has no [DONE]"
    return "whole"


class Chaos:
    def __init__(self, folder, seed):
        self.card = SimGpu(folder / "gpu", CARD_MIB)
        self.daemon = Daemon(folder / "daemon", self.card.env)
        self.report = Report()
        self._seed, self._dice = seed, random.Random(seed)
        self._contexts = dict.fromkeys(UNITS, 4096)
        self._outsider = ExitStack()
        self._over = threading.Event()
        self._seen = set()
        self._mount, self._messages = folder / "mount", folder / "messages"
        self._mount.mkdir()
        self._whole_answers = threading.Semaphore(0)

    def run(self, until):
        """Makes each kind of fault once, over and over, until `until(report)` is true."""
        with ThreadPoolExecutor(CLIENTS + 1) as pool, ExitStack() as cleanup:
            cleanup.callback(self.daemon.close)
            cleanup.callback(self._over.set)
            self._configure()
            self._start(cleanup)
            assert self.daemon.chat("a").status == 200
            self._put_all_to_sleep()
            descriptors = self._process.num_fds()
            self._note_memory()

            clients = [pool.submit(self._keep_asking, number) for number in range(CLIENTS)]
            clients.append(pool.submit(self._keep_counting_tokens))
            with self._outsider:
                self._make_trouble(until)
            self._over.set()
            self._log_reader.resume()
            done, hung = wait(clients, HUNG_AFTER)
            for client in done:
                self.report.outcomes += client.result()
            if hung:
                self.report.violations.append(f"{len(hung)} requests hang: {self.daemon.status()}")
            else:
                self._check_what_is_left(descriptors)
        return self.report

    def _start(self, cleanup):
        """With a hard limit on open files, and with stderr on a pipe whose reader can be stopped."""
        os.mkfifo(pipe := self.daemon.folder / "stderr")
        reader = cleanup.enter_context(subprocess.Popen(["sh", "-c", f"exec cat {pipe} >>{self.daemon.log}"]))
        cleanup.callback(reader.kill)
        limited = f"ulimit -n {OPEN_FILES}; exec {BIN}/llama-supervisor --config {self.daemon.config} 2>{pipe}"
        self._process = psutil.Process(self.daemon.start("-c", limited, program="sh").process.pid)
        self._log_reader = psutil.Process(reader.pid)

    def _configure(self):
        commands = {
            name: llama(f"-c {size} -ub 128 -ngl 99", tools.tiny_model()) for name, size in self._contexts.items()
        }
        commands["c"] = f"sh -c 'setsid timeout 1d {commands['c']} --port ${{PORT}} ${{PROFILE_ARGS}}; exit'"
        units = {name: {"command": command, "stall": "3s"} for name, command in commands.items()}
        units["never"] = NEVER_READY | {"start_timeout": "3s"}
        units["lost"] = {"command": llama(model=self._mount / "model.gguf"), "gpus": [], "start_timeout": "1s"}
        server = {"max_wait": "1s", "keep_alive": "2s", "max_buffered": f"{MAX_BUFFERED_MIB}MiB"}
        slow_and_failing = {"command": ["sh", "-c", "sleep 2; exit 1"], "on": ["crash", "failed"]}
        notify = [{"command": ["tee", "-a", str(self._messages)]}, slow_and_failing]
        self.daemon.configure(units, server, gpu={"headroom": "32MiB"}, notify=notify)

    def _keep_asking(self, number):
        dice, outcomes = random.Random(f"{self._seed}/{number}"), Counter()
        while not self._over.wait(dice.uniform(0, 0.3)):
            request = {"stream": dice.random() < 0.5, "max_tokens": dice.randint(4, 64), "ignore_eos": True}
            if request["stream"]:
                request["stream_options"] = {"include_usage": True}
            unit, prompt = dice.choice(UNITS), f"client {number} says " + "word " * dice.randint(1, 20)
            began = time.monotonic()
            try:
                ending = outcome(self.daemon.chat(unit, prompt, **request), request)
            except Exception as error:
                ending = "broken"
                self.report.violations.append(f"a request to {unit} broke with no error: {error!r}")
            outcomes[ending] += 1
            if ending == "whole":
                self._whole_answers.release()
            if (waited := time.monotonic() - began) > HUNG_AFTER:
                self.report.violations.append(f"a request to {unit} hung for {waited:.0f} s")
        return outcomes

    def _keep_counting_tokens(self):
        """And gives up quickly. Neither may hide a server that is frozen."""
        dice = random.Random(f"{self._seed}/tokens")
        while not self._over.wait(0.5):
            with self.daemon.unanswered("POST", "/tokenize", {"model": dice.choice(UNITS), "content": "a"}):
                self._over.wait(0.2)
        return Counter()

    def _make_trouble(self, until):
        faults = [
            *(self.kill, self.terminate, self.freeze, self.sleep, self.reload, self.reload_a_broken_file),
            *(self.take_memory, self.remove_runtime_folder, self.stop_or_resume_reading_the_log, self.hang_a_mount),
            *(self.open_silent_connections, self.send_large_bodies, self.abandon_a_load, self.ask_for_a_stuck_load),
        ]
        while not until(self.report):
            for fault in self._dice.sample(faults, len(faults)):
                if not self._await_whole_answers(self._dice.randint(1, MOST_ANSWERS_BETWEEN_FAULTS)):
                    self.report.violations.append(f"no whole answer for {HUNG_AFTER} s: {self.daemon.status()}")
                    return
                self._seen = {each for each in (*self._seen, *self._process.children(True)) if each.is_running()}
                fault(self._dice.choice(UNITS))
                self.report.faults[fault.__name__] += 1
                self._note_memory()

    def _note_memory(self):
        self.report.memory_mib.append(self._process.memory_info().rss / 2**20)

    def _await_whole_answers(self, count):
        while self._whole_answers.acquire(blocking=False):
            pass
        return all(self._whole_answers.acquire(timeout=HUNG_AFTER) for _ in range(count))

    def kill(self, unit):
        self._signal(unit, signal.SIGKILL)

    def terminate(self, unit):
        self._signal(unit, signal.SIGTERM)

    def freeze(self, unit):
        self._signal(unit, signal.SIGSTOP)

    def sleep(self, unit):
        assert self.daemon.act(unit, "sleep", force=self._dice.random() < 0.3).status == 200

    def reload(self, unit):
        self._contexts[unit] = 4096 + 3840 - self._contexts[unit]
        self._configure()
        assert self.daemon.post("/control/reload").json["changed"] == [unit]

    def reload_a_broken_file(self, unit):
        self.daemon.config.write_text(f"[units.{unit}")
        assert self.daemon.post("/control/reload").status == 422

    def take_memory(self, _unit):
        """An outside program takes a share of what is free, in place of what it held before."""
        self._outsider.close()
        mib = int(min(self.card.free_mib(), CARD_MIB * 3 // 4) * self._dice.uniform(0.5, 1))
        with suppress(RuntimeError):  # a server took it first
            self._outsider.enter_context(self.card.hold(mib))

    def remove_runtime_folder(self, _unit):
        shutil.rmtree(Path(self.daemon.runtime_dir, "llama-supervisor"), ignore_errors=True)
        self._expect("supervisorctl finds the daemon again", lambda: self.daemon.ctl("requests").returncode == 0)

    def stop_or_resume_reading_the_log(self, _unit):
        self._log_reader.send_signal(self._dice.choice([signal.SIGSTOP, signal.SIGCONT]))

    def hang_a_mount(self, _unit):
        """Where no mount can be made, the model is only missing."""
        self._forget_failures("lost")
        with ExitStack() as hanging:
            with suppress(pytest.skip.Exception):
                hanging.enter_context(hung_mount(self._mount))
            assert self.daemon.chat("lost").status == 503

    def open_silent_connections(self, _unit):
        with ExitStack() as connections:
            for _ in range(OPEN_FILES // 2):
                connections.enter_context(socket.create_connection(("127.0.0.1", self.daemon.port)))
            assert self.daemon.get("/health").status == 200

    def send_large_bodies(self, unit):
        """Any two fit `max_buffered`, and leave room for the clients."""
        body = {"model": unit, "content": "a", "padding": "x" * (3 << 20)}
        with ThreadPoolExecutor(6) as pool:
            for reply in pool.map(lambda _: self.daemon.post("/tokenize", body), range(6)):
                assert reply.status == 200 or reply.error["code"]

    def abandon_a_load(self, _unit):
        self._forget_failures("never")
        with self.daemon.unanswered("POST", "/v1/chat/completions", chat_body("never")):
            self.daemon.until("never", state="starting")

    def ask_for_a_stuck_load(self, _unit):
        self._forget_failures("never")
        assert self.daemon.chat("never").error["code"] == "stalled"

    def _forget_failures(self, unit):
        """Or its requests would be refused, with no start, until its backoff is over."""
        assert self.daemon.act(unit, "sleep", force=True).status == self.daemon.act(unit, "reset").status == 200

    def _signal(self, unit, number):
        """To that unit's server if it runs, or else to another's."""

        def signalled():
            running = [status for status in self.daemon.status()["units"] if status["pid"] and status["name"] in UNITS]
            for status in sorted(running, key=lambda status: status["name"] != unit):
                with suppress(StopIteration, psutil.NoSuchProcess):
                    family = [leader := psutil.Process(status["pid"]), *leader.children(recursive=True)]
                    next(each for each in family if each.name() == "llama-server").send_signal(number)
                    return True
            return False

        wait_for(signalled)

    def _expect(self, promise, condition):
        try:
            wait_for(condition)
        except AssertionError:
            self.report.violations.append(f"not so: {promise}")

    def _put_all_to_sleep(self):
        assert self.daemon.post("/control/units/all/sleep").status == 200

    def _check_what_is_left(self, descriptors):
        daemon, report, expect = self.daemon, self.report, self._expect
        report.violations += [
            f"a request failed with no replay and no forced sleep: {request}"
            for request in daemon.events("request", replays=0)
            if request["error"] not in (None, "interrupted") and request["unit"] in UNITS
        ]
        expect("no claim is left", lambda: not any(u["in_flight"] or u["queued"] for u in daemon.status()["units"]))
        expect("every unit answers again", lambda: all(daemon.chat(unit).status == 200 for unit in UNITS))
        self._put_all_to_sleep()
        expect("no process is left", lambda: not any(p.is_running() for p in {*self._seen, *self._process.children()}))
        expect("the card is empty", lambda: self.card.free_mib() == CARD_MIB)
        expect("no descriptor is left", lambda: self._process.num_fds() <= descriptors)
        expect("the daemon stops cleanly", lambda: daemon.stop() == 0)
        expect("the log is whole", lambda: not is_running(self._log_reader.pid))
        report.notifications = len(self._messages.read_text().splitlines())
        if "Traceback" in daemon.log.read_text():
            report.violations.append(f"{daemon.log} has a traceback")
