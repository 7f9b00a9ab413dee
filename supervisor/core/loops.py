"""Notices text that has begun to repeat itself exactly."""

from collections import deque
from itertools import islice

REPEATS = 4
SHORTEST_LOOP = 200
"""In tokens, for all the repeats together."""
SHORTEST_LOOP_OF_FIGURES = 1000
"""A matrix of zeros or an empty table repeats itself for a while, and means it."""
REMEMBERED = 4000
LOOK_EVERY = 16


class LoopWatch:
    """The rows of a table, a list or ordinary code are alike but not equal, so they never make a period."""

    def __init__(self) -> None:
        self._tokens: deque[str] = deque(maxlen=REMEMBERED)
        self._count = 0

    def is_looping_after(self, token: str) -> bool:
        self._tokens.append(token)
        self._count += 1
        if self._count < SHORTEST_LOOP or self._count % LOOK_EVERY:
            return False
        # By character, since the same text can be split into tokens in many ways.
        text = "".join(self._tokens)
        probe = text[-self._length_of(SHORTEST_LOOP // 2) :]
        if (earlier := text.rfind(probe, 0, -1)) < 0:
            return False
        period = len(text) - len(probe) - earlier
        is_figures = period > 1 and not any(character.isalpha() for character in text[-period:])
        tokens = SHORTEST_LOOP_OF_FIGURES if is_figures else SHORTEST_LOOP
        span = max(REPEATS * period, self._length_of(tokens))
        return self._count >= tokens and span <= len(text) and text[-span:-period] == text[period - span :]

    def _length_of(self, last_tokens: int) -> int:
        return sum(map(len, islice(reversed(self._tokens), last_tokens)))
