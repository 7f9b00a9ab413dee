"""How much of a conversation is read again, and what keeping it costs, beside the bare server and its router mode."""

import argparse
import json
import os
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from contrib.bench.compare import LOG, Times, bare_start, said, show_ratios, shuffled, timed
from contrib.bench.parts import fronts
from contrib.bench.parts.card import SMALL
from contrib.bench.parts.fronts import Front, Options
from tests.support import tools
from tests.support.daemon import is_running, wait_for
from tests.support.talk import NUMBERED_WORDS, words

ONE_SLOT: Options = {"ctx-size": 8192, "parallel": 1, "cache-ram": 0}
DEFAULT_FLAGS: Options = {"ctx-size": 8192}
SAVE_AFTER = 0.2
CONVERSATIONS, ROUNDS, OPENING_WORDS = 12, 3, 1500
QUICK_SAVES = {"defaults": {"save_after": SAVE_AFTER}}


class Conversation:
    def __init__(self, topic: int, length: int = OPENING_WORDS) -> None:
        self._messages: list[Any] = said(words(topic, length, NUMBERED_WORDS))

    def turn(self, front: Front, new_words: int = 10) -> float:
        """Returns the share of the prompt that was reused."""
        reply = json.loads(front.chat("a", self._messages, 8))
        self._messages += [reply["choices"][0]["message"], *said(words(len(self._messages), new_words, NUMBERED_WORDS))]
        return reply["timings"]["cache_n"] / reply["usage"]["prompt_tokens"]


class Restartable(Front):
    """The bare server, which somebody starts again whenever it is gone."""

    def __init__(self, stack: ExitStack, options: Options) -> None:
        self._stack, self._options = stack, options
        self.start()

    def start(self) -> None:
        self._stack.close()
        server = self._stack.enter_context(fronts.bare(tools.hybrid_model(), self._options))
        super().__init__(server.name, server.port, server.pid)


def contenders(options: Options, **tables: object) -> Iterator[Front]:
    """One at a time, with the hybrid model."""
    with ExitStack() as stack:
        yield Restartable(stack, options)
    with tempfile.TemporaryDirectory(prefix="bench") as folder:
        with fronts.router(tools.hybrid_model(), Path(folder), options) as front:
            yield front
        with fronts.supervisor(tools.hybrid_model(), Path(folder), options, **tables) as front:
            yield front


def put_to_sleep(front: Front) -> None:
    if isinstance(front, Restartable):
        front.start()
    elif front.daemon:
        front.daemon.act("a", "sleep")
    else:
        front.chat("b", said("w1"))


def kill_server(front: Front) -> None:
    servers = [each.pid for each in psutil.Process(front.pid).children() if each.name() == "llama-server"] or [
        front.pid
    ]
    os.kill(servers[0], signal.SIGKILL)
    wait_for(lambda: not is_running(servers[0]))
    if isinstance(front, Restartable):
        front.start()
    wait_for(lambda: answers(front))  # the router fails a request until it has seen the death


def answers(front: Front) -> bool:
    with suppress(RuntimeError, OSError):
        return bool(front.post("/tokenize", b'{"model": "a", "content": "w1"}'))
    return False


def in_turn(options: Options, between_rounds: Callable[[Front], None]) -> None:
    for front in contenders(options):
        conversations, shares = [Conversation(topic) for topic in range(CONVERSATIONS)], []
        for number in range(ROUNDS):
            if number:
                between_rounds(front)
            shares += [conversation.turn(front) for conversation in conversations]
        later = shares[CONVERSATIONS:]
        warm = sum(share > 0.9 for share in later)
        print(f"  {front.name:<14} {warm} of {len(later)} later turns reused over 90%; the least was {min(later):.1%}")


def twelve() -> None:
    print("Twelve conversations in turn, on -np 1 --cache-ram 0")
    in_turn(ONE_SLOT, lambda front: None)


def sleeps() -> None:
    print("Twelve conversations in turn, with default flags and a sleep between rounds")
    in_turn(DEFAULT_FLAGS, put_to_sleep)


def kill() -> None:
    print("The next turn after SIGKILL, once the conversation had been idle for save_after")
    for front in contenders(DEFAULT_FLAGS, **QUICK_SAVES):
        conversation = Conversation(0)
        for _ in range(5):
            conversation.turn(front)
            time.sleep(3 * SAVE_AFTER)
        kill_server(front)
        print(f"  {front.name:<14} reused {conversation.turn(front):.1%}")


@contextmanager
def supervised(model: Path, options: Options, **tables: object) -> Iterator[Front]:
    with (
        tempfile.TemporaryDirectory(prefix="bench") as folder,
        fronts.supervisor(model, Path(folder), options, **tables) as front,
    ):
        yield front


def writes() -> None:
    print("Bytes written by 50 turns, each followed by save_after, over the final cache. The others write none")
    for name, model in (
        ("hybrid", tools.hybrid_model()),
        ("attention only", tools.model_file("large", "dense.gguf", **SMALL.dense)),
    ):
        with supervised(model, ONE_SLOT, **QUICK_SAVES) as front:
            assert front.daemon
            conversation = Conversation(0, 500)
            for _ in range(50):
                conversation.turn(front, 100)
                time.sleep(2 * SAVE_AFTER)
            front.daemon.act("a", "sleep")
            sizes = [event["size_bytes"] for event in front.daemon.events("cache", action="saved")]
            print(f"  {name:<14} {len(sizes)} saves, the last of {sizes[-1] >> 20} MiB: {sum(sizes) / sizes[-1]:.1f}x")


def away(rounds: int = 15) -> None:
    times: Times = defaultdict(list)
    model = tools.smol_model()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench")))
        both = [fronts.router(model, folder), fronts.supervisor(model, folder, **QUICK_SAVES)]
        swappers = [stack.enter_context(front) for front in both]
        for number in range(rounds):
            question = said(f"{number}: what is the capital of France?")
            bare_start(times, lambda server, question=question: server.chat("a", question))  # type: ignore[misc]
            for front in shuffled(swappers):
                front.chat("a", said(LOG))
                time.sleep(5 * SAVE_AFTER)
                times[front.name].append(timed(front.chat, "b", question, cache_prompt=False))
    show_ratios("Swap away from a 2,000-token conversation that has been idle, over a bare start", times, "bare")


PARTS: dict[str, Callable[[], None]] = {part.__name__: part for part in (twelve, sleeps, kill, writes, away)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="contrib/bench/run conversations", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    for part in parser.parse_args().only:
        PARTS[part]()


if __name__ == "__main__":
    main()
