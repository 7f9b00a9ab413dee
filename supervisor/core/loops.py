"""Notices text that has begun to repeat itself exactly."""

from collections import deque
from itertools import islice

REPEATS = 4
SHORTEST_LOOP = 200
"""In tokens, for all the repeats together."""
SHORTEST_LOOP_WITHOUT_LETTERS = 1000
"""A matrix of zeros or an empty table legitimately repeats itself for a while."""
WINDOW_TOKENS = 4000
CHECK_INTERVAL = 16


class LoopWatch:
    """Only exact repetition counts, so the similar rows of a table, a list or code are not a loop."""

    def __init__(self) -> None:
        self._tokens: deque[str] = deque(maxlen=WINDOW_TOKENS)
        self._count = 0

    def is_looping_after(self, token: str) -> bool:
        self._tokens.append(token)
        self._count += 1
        if self._count < SHORTEST_LOOP or self._count % CHECK_INTERVAL:
            return False
        # By character, since the same text can be split into tokens in many ways.
        text = "".join(self._tokens)
        probe = text[-self._length_of(SHORTEST_LOOP // 2) :]
        if (earlier := text.rfind(probe, 0, -1)) < 0:
            return False
        period = len(text) - len(probe) - earlier
        has_no_letters = period > 1 and not any(character.isalpha() for character in text[-period:])
        tokens = SHORTEST_LOOP_WITHOUT_LETTERS if has_no_letters else SHORTEST_LOOP
        span = max(REPEATS * period, self._length_of(tokens))
        return self._count >= tokens and span <= len(text) and text[-span:-period] == text[period - span :]

    def _length_of(self, last_tokens: int) -> int:
        return sum(map(len, islice(reversed(self._tokens), last_tokens)))
