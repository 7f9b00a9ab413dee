"""Times `supervisorctl report` on a large made-up history, and watches the daemon meanwhile."""

import argparse
import random
import sqlite3
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil

from supervisor.core.quantities import MIB
from supervisor.recorder.schema import FILE_NAME, MIGRATIONS
from tests.support.daemon import Daemon, llama

TARGET_SECONDS = 2.0
SPAN = 80 * 86400
SPEEDS = {"coder": 45, "coder:fast": 45, "coder:think": 45, "chat": 90, "big": 12, "vision": 30}
FAILURES = {"client_left": (499, None), "error": (503, "oom_runtime")}
QUESTIONS = ("", "--by profile", "--by flags", "--by mtp --csv", "--since 24h", "--unit big --json")


def requests(count: int) -> Iterator[tuple[object, ...]]:
    """In the order of the table's columns."""
    dice, began = random.Random(1), time.time() - SPAN
    models = dice.choices(list(SPEEDS), (40, 20, 10, 25, 1, 4), k=count)
    reasons = ("stop", "tool_calls", "length", "client_left", "loop", "error")
    stops = dice.choices(reasons, (60, 30, 6, 2, 1, 1), k=count)
    for number, (model, stop) in enumerate(zip(models, stops, strict=True)):
        unit, start, era = model.partition(":")[0], began + SPAN * number / count, 4 * number // count
        prompt, output = int(dice.lognormvariate(7.5, 1)), int(dice.lognormvariate(5, 1)) + 1
        cached, thinking, drafted = int(prompt * dice.random()), output // 2 * ("think" in model), output * (era % 2)
        queued, loading, recovery = (dice.expovariate(0.2) * (dice.random() < odds) for odds in (0.2, 0.03, 0.001))
        prefill, generation = (prompt - cached) / 900, output / SPEEDS[model] * dice.uniform(0.8, 1.3)
        first = start + queued + loading + recovery + prefill
        yield (
            *(None, model, unit, "/v1/chat/completions", *FAILURES.get(stop, (200, None)), number % 2),
            *("full" if dice.random() < 0.9 else "ctx-16384", 32768, f"{era}{unit:0>11}", "5e1f0c9a77b2", era % 2),
            *(start, first, first + generation, queued, loading, recovery, prefill, generation, 1 + number % 30, 0),
            *(prompt, cached, output, thinking, output - thinking, drafted, int(drafted * dice.random())),
            *(stop, int(recovery > 0), dice.randrange(8000, 9000) * MIB),
            *("OpenAI/Python", "normal", None, 0, 0.0, None, None),
        )


def fill(path: Path, count: int) -> None:
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"PRAGMA auto_vacuum = FULL; PRAGMA cache_size = -400000; {''.join(MIGRATIONS)}")
        connection.executemany(f"INSERT INTO requests VALUES ({', '.join('?' * 39)})", requests(count))
        connection.executescript(f"PRAGMA user_version = {len(MIGRATIONS)}; PRAGMA journal_mode = WAL")


def measure(daemon: Daemon, options: str) -> float:
    process, slowest_status, memory = psutil.Process(daemon.process.pid), 0.0, 0
    with ThreadPoolExecutor(1) as pool:
        began = time.monotonic()
        asking = pool.submit(lambda: (daemon.ctl("report", *options.split()), time.monotonic() - began))
        while not asking.done():
            asked = time.monotonic()
            daemon.status()
            slowest_status = max(slowest_status, time.monotonic() - asked)
            memory = max(memory, process.memory_info().rss)
            time.sleep(0.05)
    result, seconds = asking.result()
    if result.returncode:
        sys.exit(result.stderr)
    if not options:
        print(result.stdout)
    print(f"report {options:<18} {seconds:.2f} s; status in {slowest_status * 1000:.0f} ms; {memory / MIB:.0f} MiB")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="contrib/bench/run report", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    if rows < 1:
        parser.error("--rows must be above 0")
    with tempfile.TemporaryDirectory(prefix="report-") as folder, closing(Daemon(Path(folder))) as daemon:
        fill(history := daemon.state_dir / FILE_NAME, rows)
        daemon.configure({"big": llama()}, {"history_size": "1TiB"}).start()
        print(f"{rows} requests in {history.stat().st_size / MIB:.0f} MiB\n")
        longest = max(measure(daemon, options) for options in QUESTIONS)
    if longest >= TARGET_SECONDS:
        sys.exit(f"The target of {TARGET_SECONDS} s was missed.")


if __name__ == "__main__":
    main()
