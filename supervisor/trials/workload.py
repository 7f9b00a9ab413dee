"""The prompts of a trial: the same every time, and sized to the model's own tokens."""

import random
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from supervisor.config.tables import ConfigError, errors_in
from supervisor.core.spec import Positive
from supervisor.trials.trial import SEED, Answer, Server

LARGEST_FILE = 64 << 20
TEMPLATE_ROOM = 128
"""Tokens left for the chat template and the question."""
Message = dict[str, Any]

_THINGS = ("pump", "valve", "boiler", "conveyor", "crane", "filter", "turbine", "press")
_ACTIONS = ("cleaned", "inspected", "repaired", "replaced", "restarted", "tested")
_PLACES = ("north hall", "cellar", "loading bay", "workshop", "roof")
_PUZZLE = (
    "A tank holds 240 litres. One pipe fills it in 6 hours and another in 4, while a leak empties it in 12. "
    "Both pipes are opened on the empty tank. Think step by step: when is it full?"
)
_CONVERSATION = (
    ("I want to grow tomatoes on a balcony that faces east. Will that work?", "Yes, if it gets five hours of sun."),
    ("What size of pot do they need?", "About twenty litres a plant, with holes for drainage."),
    ("And how often should I water them in July?", ""),
)


class Prompt(Struct, frozen=True):
    kind: str
    turns: tuple[list[Message], ...]
    """Requests in order. Each but the first may reuse the cache of the one before, as a conversation does."""
    max_tokens: int

    async def run(self, server: Server) -> list[Answer]:
        return [await server.chat(turn, self.max_tokens, cache_prompt=at > 0) for at, turn in enumerate(self.turns)]


class _Line(Struct):
    prompt: Annotated[str, Meta(min_length=1)] | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    kind: str = "own"
    max_tokens: Positive = 256


def user_message(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


async def document(server: Server, tokens: int) -> str:
    """A maintenance log of nearly `tokens` tokens, and no more."""
    rng = random.Random(SEED)
    lines = [
        f"On day {day} the {rng.choice(_THINGS)} in the {rng.choice(_PLACES)} was {rng.choice(_ACTIONS)}.\n"
        for day in range(1, tokens // 8 + 2)
    ]
    while len(lines) > 1 and (length := await server.count_tokens("".join(lines))) > tokens:
        del lines[max(min(len(lines) * tokens // length, len(lines) - 1), 1) :]
    return "".join(lines)


async def standard_workload(server: Server, context: int, *, quick: bool) -> list[Prompt]:
    short, long = (16, 32) if quick else (128, 512)
    long = min(long, context // 4)
    room = max(context - long - TEMPLATE_ROOM, 1)
    turns, history = [], list[Message]()
    for question, answer in _CONVERSATION:
        turns.append(history := [*history, *user_message(question)])
        history = [*history, {"role": "assistant", "content": answer}]
    log = await document(server, min(room // 2, 192 if quick else 4096))
    full_log = await document(server, min(room, 512) if quick else room)
    about_the_log = f"Here is a log.\n{full_log}\nWhat was done on day 2?"
    return [
        Prompt("chat", (user_message("Suggest three names for a bakery, with a line about each."),), short),
        Prompt("reasoning", (user_message(_PUZZLE),), long),
        Prompt("document", (user_message(f"{log}\nCopy out this log word for word, from day 1."),), long),
        Prompt("multi_turn", tuple(turns), short // 2),
        Prompt("near_limit", (user_message(about_the_log),), min(short // 2, long)),
    ]


def read_workload(path: Path) -> list[Prompt]:
    """Raises ConfigError, which names the line."""
    with errors_in(str(path)):
        if path.stat().st_size > LARGEST_FILE:
            raise ValueError(f"it is larger than {LARGEST_FILE >> 20} MiB")
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    prompts = []
    for number, text in enumerate(lines, 1):
        if text.strip():
            with errors_in(f"{path}, line {number}"):
                line = msgspec.json.decode(text, type=_Line)
                if not (messages := line.messages or (line.prompt and user_message(line.prompt))):
                    raise ValueError('it needs "prompt" or "messages"')
                prompts.append(Prompt(line.kind, (messages,), line.max_tokens))
    if not prompts:
        raise ConfigError(f'{path} has no prompt; write one object a line, such as {{"prompt": "Hello"}}')
    return prompts
