"""Out of memory, swaps, a kill, a lease, a game and sizes on an NVIDIA card, beside the bare server and router mode.

It fills the card at times, so close what else uses it. The models have random weights, and take 15 GB in the cache.
"""

import argparse
import http.client
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from contrib.bench.compare import said, timed
from contrib.bench.parts import fronts
from contrib.bench.parts.card import MIB, Card, real_card, rerun_on_a_simulated_card, simulated_card
from contrib.bench.parts.fronts import Front, Options
from tests.support import tools

ON_THE_CARD = {"n-gpu-layers": 99, "parallel": 1}
IDLE_SECONDS = 15
"""Longer than the default `save_after` and a save."""
SWAPS = 4
STREAM_TOKENS = 400
GIVE_UP_AFTER = 10
FAILURES = (RuntimeError, OSError, http.client.HTTPException)


def words(tokens: int) -> str:
    return " ".join(f"w{number * 7 % 1000}" for number in range(tokens))


def as_flags(options: Options) -> str:
    return " ".join(f"--{name} {value}" for name, value in options.items())


class Benchmark:
    def __init__(self, card: Card, folder: Path) -> None:
        self.card, self.scale, self._folder = card, card.scale, folder
        self.failures: list[str] = []
        """Where the supervisor did not do what it promises."""

    def contenders(self, options: Options) -> dict[str, Callable[[], AbstractContextManager[Front]]]:
        model, options = self.card.dense, ON_THE_CARD | options
        return {
            "bare": lambda: fronts.bare(model, options),
            "router mode": lambda: fronts.router(model, self._new_folder(), options),
            "supervisor": partial(self.supervisor, model, options),
        }

    def supervisor(self, model: Path, options: Options) -> AbstractContextManager[Front]:
        return fronts.supervisor(model, self._new_folder(), options, gpu={"headroom": f"{self.scale.headroom}MiB"})

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))

    def begin(self, title: str, needs_mib: int) -> bool:
        has_room = self.card.free_mib() >= needs_mib
        print(f"\n{title}" + ("" if has_room else f"\n  skipped: it needs {needs_mib} MiB free"))
        return has_room

    def show(self, name: str, outcome: str, *, as_promised: bool = True) -> None:
        print(f"  {name:<12} {outcome}")
        if name == "supervisor" and not as_promised:
            self.failures.append(outcome)

    def oom(self) -> None:
        scale = self.scale
        huge_batch = {"ctx-size": 16384, "batch-size": 8192, "ubatch-size": 8192, "flash-attn": "off"}
        for free, options in (
            (scale.free_for_a_small_context, {"ctx-size": 65536}),
            (scale.free_for_a_small_context, huge_batch),
            (scale.free_for_part_of_the_weights, {"ctx-size": 8192}),
            (scale.free_for_no_cuda_context, {"ctx-size": 4096}),
        ):
            if self.begin(f"{free} MiB free, {as_flags(options)}", free):
                with self.card.leaving_free(free):
                    self._try_each(options, "w1")
        options = {"ctx-size": 16384, "batch-size": 4096, "ubatch-size": 4096}
        title = f"Nothing free once loaded, {as_flags(options)}, then a prompt of {scale.prompt} tokens"
        if self.begin(title, scale.free_for_everything):
            self._try_each(options, words(scale.prompt), fill_once_loaded=True)

    def _try_each(self, options: Options, prompt: str, *, fill_once_loaded: bool = False) -> None:
        for name, start in self.contenders(options).items():
            with ExitStack() as stack:
                front, began = None, time.perf_counter()
                try:
                    front = stack.enter_context(start())
                    if fill_once_loaded:
                        front.chat("a", said("w1"))
                        stack.enter_context(self.card.leaving_free(0))
                        began = time.perf_counter()
                    front.chat("a", said(prompt))
                    outcome = f"answered after {time.perf_counter() - began:.1f} s"
                except FAILURES as error:
                    outcome = f"failed: {str(error)[:100]}"
                left = f"; {self.card.free_mib()} MiB stay free" if front and front.daemon else ""
                self.show(name, outcome + recovery_of(front) + left, as_promised=outcome.startswith("answered"))

    def swap(self) -> None:
        scale, options = self.scale, {"ctx-size": 32768}
        if not self.begin(
            f"Swaps, {as_flags(options)}, with a conversation of {scale.conversation} tokens", scale.free_for_everything
        ):
            return
        starts = self.contenders(options)
        bare_start, answered = starts.pop("bare"), []
        for _ in range(SWAPS + 1):  # the first reads the model into the page cache
            began = time.perf_counter()
            with bare_start() as front:
                front.chat("a", said("w1"))
                answered.append(time.perf_counter() - began)
        self.show("bare", f"start to first token {statistics.median(answered[1:]):.2f} s")
        talk = said(words(scale.conversation))
        for name, start in starts.items():
            with start() as front:
                swaps = [timed(front.chat, "ba"[n % 2], said(f"w{n}"), cache_prompt=False) for n in range(SWAPS + 2)]
                front.chat("a", talk)
                time.sleep(IDLE_SECONDS)
                away = timed(front.chat, "b", said("w1"))
                back = timed(front.chat, "a", [*talk, {"role": "assistant", "content": "w1"}, *said("w2")])
            swap = statistics.median(swaps[2:])
            self.show(
                name, f"swap to first token {swap:.2f} s; away from the idle chat {away:.2f} s; back {back:.2f} s"
            )

    def kill(self) -> None:
        if not self.begin(f"SIGKILL in a stream of {STREAM_TOKENS} tokens", self.scale.free_for_a_small_context):
            return
        for name, start in self.contenders({"ctx-size": 4096}).items():
            with start() as front:
                tokens = 0
                for tokens, _ in enumerate(streamed_words(front), 1):
                    if tokens == 5:
                        kill_the_server_of(front)
                self.show(name, f"{tokens} tokens arrived{recovery_of(front)}", as_promised=tokens == STREAM_TOKENS)

    def lease(self) -> None:
        free = self.scale.free_for_a_small_context
        if not self.begin(f"A job that needs the memory of a loaded unit, with {free} MiB free", free):
            return
        with self.card.leaving_free(free), self.supervisor(self.card.dense, ON_THE_CARD | {"ctx-size": 8192}) as front:
            assert front.daemon
            front.chat("a", said("w1"))
            job = self.card.job(needed := (self.card.free_mib() + free) // 2)
            alone = subprocess.run(job, capture_output=True, check=False).returncode
            leased = front.daemon.ctl("lease", "--memory", f"{needed}MiB", "--", *job).returncode
            outcome = f"a job of {needed} MiB exits with {alone} by itself, and with {leased} under a lease"
            self.show("supervisor", outcome, as_promised=alone != 0 and leased == 0)

    def game(self) -> None:
        scale, title = self.scale, "A program that leaves half the headroom free beside an idle unit"
        if not self.begin(title, scale.free_for_a_small_context):
            return
        with self.supervisor(self.card.dense, ON_THE_CARD | {"ctx-size": 8192}) as front:
            for _ in range(3):
                front.chat("a", said("w1"))
                with self.card.leaving_free(scale.headroom // 2):
                    began = time.perf_counter()
                    while self.card.free_mib() < scale.headroom and time.perf_counter() - began < GIVE_UP_AFTER:
                        time.sleep(0.01)
                    took, free = time.perf_counter() - began, self.card.free_mib()
                self.show("supervisor", f"{free} MiB are free after {took:.2f} s", as_promised=free >= scale.headroom)

    def sizes(self) -> None:
        prompt = words(self.scale.prompt * 3 // 4)
        for model, options in (
            (self.card.dense, {"ctx-size": 32768}),
            (self.card.dense, {"ctx-size": 8192, "ubatch-size": 4096}),
            (self.card.dense, {"ctx-size": 8192, "n-gpu-layers": 28}),
            (self.card.moe, {"ctx-size": 32768, "n-cpu-moe": 12}),
            (self.card.moe, {"ctx-size": 32768, "ubatch-size": 2048, "n-cpu-moe": 12}),
        ):
            if not self.begin(f"MiB held by {model.name}, {as_flags(options)}", self.scale.free_for_everything):
                continue
            options, before = ON_THE_CARD | options, self.card.free_mib()
            with self.supervisor(model, options) as front:
                assert front.daemon
                self.show("plan", planned(front.daemon.get("/control/plan").json["units"][0]))
                for moment, text in (("once loaded", "w1"), ("after a long prompt", prompt)):
                    front.chat("a", said(text))
                    ours = front.daemon.unit("a")["memory_bytes"] // MIB
                    self.show(
                        "supervisor",
                        f"{moment}: {ours}; the card's free memory fell by {before - self.card.free_mib()}",
                    )


def recovery_of(front: Front | None) -> str:
    if not (front and front.daemon):
        return ""
    causes = ", ".join(crash["cause"] for crash in front.daemon.events("crash")) or "none"
    return f"; crashes: {causes}; profile: {front.daemon.unit('a')['profile']['name']}"


def streamed_words(front: Front) -> Iterator[str]:
    """Ends early if the stream is cut."""
    request = {"model": "a", "messages": said("w1"), "max_tokens": STREAM_TOKENS, "temperature": 0, "stream": True}
    front.connection.request("POST", "/v1/chat/completions", json.dumps(request), {"Content-Type": "application/json"})
    try:
        for line in front.connection.getresponse():
            yield from re.findall(r'"content": ?"( ?w\d+)"', line.decode())
    except FAILURES:
        return


def kill_the_server_of(front: Front) -> None:
    # The daemon may also be running a llama-server that only measures the model.
    process = psutil.Process(front.daemon.unit("a")["pid"] if front.daemon else front.pid)
    family = [process, *process.children(recursive=True)]
    [each for each in family if each.name() == tools.llama_server().name[:15]][-1].kill()


def planned(unit: dict[str, Any]) -> str:
    parts = (unit[f"{part}_bytes"] // MIB for part in ("weights", "kv", "rest", "memory"))
    return "{}: weights {} + KV {} + the rest {} = {}".format(unit["source"], *parts)


def main() -> None:
    parts = ("oom", "swap", "kill", "lease", "game", "sizes")
    parser = argparse.ArgumentParser(prog="contrib/bench/run gpu", description=__doc__)
    parser.add_argument("--card", type=int, default=0, help="in nvidia-smi's numbering")
    parser.add_argument(
        "--simulated", action="store_true", help="small models on the simulated GPU; its times mean nothing"
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bench") as temporary:
        if args.simulated and "SIMGPU_DIR" not in os.environ:
            sys.exit(rerun_on_a_simulated_card(Path(temporary)))
        card = simulated_card() if args.simulated else real_card(args.card)
        version = subprocess.run([tools.llama_server(), "--version"], capture_output=True, text=True, check=True)
        print(f"{card.name}, {card.free_mib()} MiB free; llama-server", *re.findall("version: .*", version.stderr))
        benchmark = Benchmark(card, Path(temporary))
        for part in args.only:
            getattr(benchmark, part)()
    if benchmark.failures:
        sys.exit(f"\nThe supervisor fell short in {len(benchmark.failures)} of these.")


if __name__ == "__main__":
    main()
