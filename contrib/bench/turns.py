"""Many clients at once: throughput, the wait of an urgent request, and swaps between two agents."""

import argparse
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count, pairwise
from pathlib import Path

from contrib.bench.compare import Times, said, show_ratios, shuffled, timed
from contrib.bench.parts import fronts
from contrib.bench.parts.fronts import Front
from tests.support import tools
from tests.support.talk import words

CLIENTS, TURNS = 8, 2
PAUSE, LOOP_SECONDS = 0.2, 40


@contextmanager
def contenders() -> Iterator[list[Front]]:
    """The bare server, the router and the supervisor, with default flags."""
    model = tools.smol_model()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench")))
        three = (fronts.bare(model), fronts.router(model, folder), fronts.supervisor(model, folder))
        yield [stack.enter_context(front) for front in three]


def another_client(front: Front, **headers: str) -> Front:
    return Front(front.name, front.port, headers=headers)


def throughput(rounds: int = 15) -> None:
    def chat(front: Front, topic: int) -> None:
        client, messages = another_client(front), said(words(topic, 60))
        for turn in range(TURNS):
            client.chat("a", messages, 32, stream=True, ignore_eos=True)
            messages += [{"role": "assistant", "content": "I see."}, *said(words(turn, 10))]

    def load(front: Front, number: int) -> None:
        with ThreadPoolExecutor(CLIENTS) as threads:
            list(threads.map(chat, [front] * CLIENTS, range(number * CLIENTS, (number + 1) * CLIENTS)))

    times: Times = defaultdict(list)
    with contenders() as three:
        for number in range(rounds + 1):
            for front in shuffled(three):
                seconds = timed(load, front, number)
                times[front.name] += [seconds] if number else []
    show_ratios(f"Time for {CLIENTS} clients of {TURNS} turns each on four slots, over the bare server", times, "bare")


def urgent(rounds: int = 3) -> None:
    print("\nA high request's first token, beside four answers of 200 tokens that fill the slots")
    with contenders() as three, ThreadPoolExecutor(4) as threads:
        for front, model in (
            (front, model) for model in "ab" for front in three if model == "a" or front.name != "bare"
        ):
            waits, high = [], another_client(front, **{"X-Supervisor-Priority": "high"})
            for number in range(rounds):
                front.chat("a", said("Hello"))
                story = said(f"Tell me story {number}.")
                others = [
                    threads.submit(another_client(front).chat, "a", story, 200, stream=True, ignore_eos=True)
                    for _ in range(4)
                ]
                time.sleep(1)
                waits.append(timed(high.chat, model, said("Hello")))
                for other in others:
                    other.result()
            where = "the same model" if model == "a" else "another model"
            print(f"  {front.name:<14} for {where:<14} {statistics.median(waits):6.2f} s")


def agents() -> None:
    print(f"\nTwo agents on two models for {LOOP_SECONDS} s, each with {PAUSE} s between its requests")

    def loop(client: Front, model: str, answered: list[tuple[str, float]], over: threading.Event) -> None:
        for number in count():
            answered.append((model, timed(client.chat, model, said(f"Step {number}."), 8)))
            if over.wait(PAUSE):
                return

    with contenders() as (_, *swappers):
        for front in swappers:
            answered, over = list[tuple[str, float]](), threading.Event()
            with ThreadPoolExecutor(2) as threads:
                loops = [threads.submit(loop, another_client(front), model, answered, over) for model in "ab"]
                time.sleep(LOOP_SECONDS)
                over.set()
            for each in loops:
                each.result()
            swaps = sum(one != other for (one, _), (other, _) in pairwise(answered))
            longest = max(seconds for _, seconds in answered)
            print(f"  {front.name:<14} {len(answered)} requests, {swaps} swaps; the slowest took {longest:.1f} s")


PARTS: dict[str, Callable[[], None]] = {part.__name__: part for part in (throughput, urgent, agents)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="contrib/bench/run turns", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    for part in parser.parse_args().only:
        PARTS[part]()


if __name__ == "__main__":
    main()
