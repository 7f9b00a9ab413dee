"""What the daemon itself costs: under many streams, at rest, after a crash, at ten times the size, and under abuse."""

import argparse
import json
import os
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from contrib.bench.compare import AGENT_MESSAGES, timed
from contrib.bench.parts import paced
from contrib.bench.parts.fronts import Front
from tests.support import tools
from tests.support.daemon import Daemon, llama, wait_for
from tests.support.simgpu import SimGpu

PACED = {"command": [sys.executable, "-m", "contrib.bench.parts.paced", "${PORT}"], "gpus": []}


@contextmanager
def started(units: dict[str, object]) -> Iterator[tuple[Daemon, SimGpu]]:
    with tempfile.TemporaryDirectory(prefix="bench") as folder:
        card = SimGpu(Path(folder, "gpu"), 1000)
        with closing(Daemon(Path(folder, "daemon"), card.env)) as daemon:
            yield daemon.configure(units).start(), card
            daemon.stop()


def cpu_seconds(daemon: Daemon) -> float:
    threads = Path(f"/proc/{daemon.process.pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in threads) / 1e9


def peak_mib(daemon: Daemon) -> float:
    lines = Path(f"/proc/{daemon.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def describe(delays: list[float]) -> str:
    median, p99 = delays[len(delays) // 2], delays[len(delays) * 99 // 100]
    return f"median {1000 * median:.1f} ms, p99 {1000 * p99:.1f} ms, longest {1000 * delays[-1]:.1f} ms"


def streams() -> None:
    with started({"paced": PACED, "m": llama()}) as (daemon, _):
        front = Front("supervisor", daemon.port)
        agent = json.dumps({"model": "m", "prompt": "word", "n_predict": 1, "messages": AGENT_MESSAGES}).encode()
        for _ in range(1500):
            front.post("/completion", agent)
        daemon.act("paced", "start")
        print(f"200 streams of 100 tokens a second, delay: {describe(paced.delays(daemon.port, 'paced', 200, 10))}")
        print(f"Peak memory, with 1,500 requests of 400 KB before those: {peak_mib(daemon):.1f} MiB")


def idle() -> None:
    with started({"m": llama("-ngl 99")}) as (daemon, card):
        daemon.chat("m")
        daemon.act("m", "sleep")
        wait_for(lambda: not card.nvml_is_open)
        process, seconds = psutil.Process(daemon.process.pid), 20
        cpu, writes = cpu_seconds(daemon), process.io_counters().write_count
        time.sleep(seconds)
        share, writes = max(cpu_seconds(daemon) - cpu, 0) / seconds, process.io_counters().write_count - writes
        print(f"Idle for {seconds} s: {share:.4%} of a core, {writes} writes")
        status = [timed(daemon.ctl, "status") for _ in range(30)]
        print(f"supervisorctl status, whole process: median {1000 * statistics.median(status):.0f} ms")


def crash() -> None:
    """The backoff is in the crash's own event."""
    with started({"m": llama("-ngl 99")}) as (daemon, _):
        overheads = []
        for _ in range(10):
            daemon.act("m", "reset")
            old = psutil.Process(daemon.act("m", "start").json["pid"])
            known = set(psutil.pids())
            killed_at = time.perf_counter()
            os.kill(old.pid, signal.SIGKILL)
            while not any(_is_server(pid) for pid in set(psutil.pids()) - known):
                time.sleep(0.002)
            overheads.append(time.perf_counter() - killed_at - daemon.events("crash")[-1]["backoff_seconds"])
        median, longest = 1000 * statistics.median(overheads), 1000 * max(overheads)
        print(f"SIGKILL to the next process, less the backoff: median {median:.0f} ms, longest {longest:.0f} ms")


def _is_server(pid: int) -> bool:
    try:
        return psutil.Process(pid).name() == "llama-server"
    except psutil.NoSuchProcess:
        return False


def scale() -> None:
    for count in (10, 100):
        with started({f"m{number}": llama() for number in range(count)}) as (daemon, _):
            front, last = Front("supervisor", daemon.port), f"m{count - 1}"
            body = json.dumps({"model": last, "prompt": "word", "n_predict": 1}).encode()
            front.post("/completion", body)
            request = _cpu_ms(daemon, 500, front.post, "/completion", body)
            print(
                f"{count} units, CPU: {request:.2f} ms a request, {_cpu_ms(daemon, 100, daemon.status):.2f} ms a status"
            )
    with started({"paced": PACED}) as (daemon, _):
        for lines in (20_000, 200_000):
            print(f"{lines} log lines, CPU: {_cpu_ms(daemon, 1, daemon.chat, 'paced', log_lines=lines):.0f} ms")


def _cpu_ms(daemon: Daemon, times: int, action: Callable[..., object], *args: object, **fields: object) -> float:
    before = cpu_seconds(daemon)
    for _ in range(times):
        action(*args, **fields)
    return 1000 * (cpu_seconds(daemon) - before) / times


def isolation() -> None:
    with started({"paced": PACED, "noisy": PACED, "m": llama("-ngl 99", tools.tiny_model())}) as (daemon, card):

        def save_and_check() -> None:
            daemon.act("m", "restart")
            daemon.chat("m", "word " * 3900)

        def flood_a_deaf_subscriber() -> None:
            with daemon.open("GET", "/logs/stream"), daemon.open("GET", "/control/events", None, EVENT_STREAM):
                daemon.chat("noisy", log_lines=200_000)

        def check_a_large_file() -> None:
            daemon.act("m", "sleep")
            for file in daemon.state_dir.rglob("*.kv"):
                os.truncate(file, 4 << 30)
            daemon.act("m", "start")

        def hang_nvml() -> None:
            card.switch("hung")
            daemon.status()

        daemon.act("paced", "start")
        daemon.act("noisy", "start")
        daemon.chat("m", "word " * 3900)
        for name, trouble in (
            ("nothing", lambda: None),
            ("a save and a restore of 31 MiB", save_and_check),
            ("a checksum of 4 GiB", check_a_large_file),
            ("a log flood, with subscribers that do not read", flood_a_deaf_subscriber),
            ("a hung NVML call", hang_nvml),
        ):
            (thread := threading.Timer(0.3, trouble)).start()
            print(f"A stream beside {name}: {describe(paced.delays(daemon.port, 'paced', 1, 4))}")
            thread.join()


EVENT_STREAM = {"Accept": "text/event-stream"}
PARTS = {part.__name__: part for part in (streams, idle, crash, scale, isolation)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="contrib/bench/run costs", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    for part in parser.parse_args().only:
        PARTS[part]()


if __name__ == "__main__":
    main()
