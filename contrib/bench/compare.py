"""The supervisor beside the bare server, its router mode, a minimal relay and llama-swap, interleaved."""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from contrib.bench.parts import fronts
from contrib.bench.parts.fronts import Front
from tests.support import tools

LOG = " ".join(f"Item {number} is a small red box." for number in range(187))
AGENT_MESSAGES = [
    {"role": ("user", "assistant")[turn % 2], "content": 'def main():\n    print("a line of some file")\n' * 41}
    for turn in range(200)
]
TOKENS = 16
CHAT = "/v1/chat/completions"
BLIND_TEMPLATE = "{{ messages[-1].role }}: {{ messages[-1].content[:20] }}"
dice = random.Random(1)
Times = defaultdict[str, list[float]]


def timed(action: Callable[..., object], *args: object, **fields: object) -> float:
    began = time.perf_counter()
    action(*args, **fields)
    return time.perf_counter() - began


def said(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def shuffled(contenders: list[Front]) -> list[Front]:
    return dice.sample(contenders, len(contenders))


def show_ratios(title: str, times: Times, floor: str) -> None:
    print(f"\n{title}")
    for name, seconds in times.items():
        ratios = sorted(own / other for own, other in zip(seconds, times[floor], strict=True))
        spread = f"(rounds from {ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"  {name:<14} {statistics.median(seconds):7.3f} s  {statistics.median(ratios):.3f}x {spread}")


def bare_start(times: Times, then: Callable[[Front], object]) -> None:
    began = time.perf_counter()
    with fronts.bare(tools.smol_model()) as server:
        then(server)
        times["bare"].append(time.perf_counter() - began)


def swap(swappers: list[Front], rounds: int) -> None:
    """Each question has a first word of its own and is not cached, so that only the swap differs."""
    times: Times = defaultdict(list)
    for front in swappers:
        for model in "ab":
            front.chat(model, said("Hello"))
    for number in range(rounds):
        question = said(f"{number}: what is the capital of France?")
        bare_start(times, lambda server, question=question: server.chat("a", question))  # type: ignore[misc]
        for front in shuffled(swappers):
            times[front.name].append(timed(front.chat, "ab"[number % 2], question, cache_prompt=False))
    show_ratios("Swap to first token, over a bare start", times, "bare")


def come_back(swappers: list[Front], rounds: int) -> None:
    times: Times = defaultdict(list)
    talk = said(LOG)
    with fronts.bare(tools.smol_model()) as resident:
        for front in (resident, *swappers):
            front.chat("a", talk)
        for number in range(rounds):
            talk = [*talk, {"role": "assistant", "content": "I see."}, *said(f"What is item {number}?")]
            bare_start(times, lambda server: None)
            times["bare"][-1] += timed(resident.chat, "a", talk)
            for front in shuffled(swappers):
                front.chat("b", said("Hello"))
                times[front.name].append(timed(front.chat, "a", talk))
    show_ratios("Return to a 2,000-token conversation, over a bare start plus the same turn", times, "bare")


def added_time(contenders: list[Front], requests: int) -> None:
    """With `BLIND_TEMPLATE`, so that the server's tokenizer does not drown the proxies' share."""
    small = {"model": "a", "messages": said("word"), "max_tokens": 1}
    sizes = {"a small request": small, "a 400 KB agent request": small | {"messages": AGENT_MESSAGES}}
    for (title, request), pause in product(sizes.items(), (0.005, 0)):
        body, times = json.dumps(request).encode(), defaultdict[str, list[float]](list)
        for _ in range(requests // 10):
            for front in shuffled(contenders):
                front.post(CHAT, body)
                for _ in range(10):
                    time.sleep(pause)
                    times[front.name].append(timed(front.post, CHAT, body))
        medians = {name: 1000 * statistics.median(seconds) for name, seconds in times.items()}
        print(f"\nTime for {title}, {'5 ms apart' if pause else 'back to back'}, and over the minimal relay")
        for front in contenders:
            own, mean = medians[front.name], 1000 * statistics.fmean(times[front.name])
            print(f"  {front.name:<14} {own:7.2f} ms {own - medians['minimal relay']:+.2f} ms (mean {mean:.2f} ms)")


def throughput(contenders: list[Front], rounds: int) -> None:
    times: Times = defaultdict(list)
    for number in range(rounds + 1):
        for front in shuffled(contenders):
            seconds = timed(front.chat, "a", said("Tell me a story."), TOKENS, stream=True, ignore_eos=True)
            times[front.name] += [seconds] if number else []
    print("\nTokens a second in a stream, over direct")
    for front in contenders:
        ratio = statistics.median(bare / own for own, bare in zip(times[front.name], times["bare"], strict=True))
        print(f"  {front.name:<14} {TOKENS / statistics.median(times[front.name]):7.1f}  {ratio:.3f}x")


def main() -> None:
    parts = ("swap", "return", "added", "throughput")
    parser = argparse.ArgumentParser(prog="contrib/bench/run compare", description=__doc__)
    parser.add_argument("--llama-swap", type=Path, metavar="BINARY")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bench") as temporary:
        for part in args.only:
            folder, model = Path(temporary, part), tools.fast_model() if part == "added" else tools.smol_model()
            (template := Path(temporary, "blind.jinja")).write_text(BLIND_TEMPLATE)
            options = fronts.OPTIONS | ({"chat-template-file": template} if part == "added" else {})
            with ExitStack() as stack:
                swappers = fronts.swappers(stack, model, folder, args.llama_swap, options)
                if part in ("swap", "return"):
                    swap(swappers, 40) if part == "swap" else come_back(swappers, 7)
                    continue
                plain = (fronts.bare(model, options), fronts.relay(model, folder, options))
                floors = [stack.enter_context(each) for each in plain]
                added_time(floors + swappers, 1000) if part == "added" else throughput(floors + swappers, 60)


if __name__ == "__main__":
    main()
