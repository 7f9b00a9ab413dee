"""Knows a conversation by its content, and keeps none of its text."""

from bisect import bisect_left
from collections import deque
from typing import NamedTuple

from msgspec import Struct

RECENT_KEPT = 32
SYSTEM_ROLES = frozenset({"system", "developer"})


class Chain(Struct, frozen=True):
    """Checksums of ever longer beginnings of a prompt. Two prompts begin alike for as long as their chains do."""

    links: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()
    """The bytes of text that each link covers, from the start."""
    size: int = 0

    def links_shared_with(self, other: "Chain") -> int:
        both = range(min(len(self.links), len(other.links)))
        return bisect_left(both, True, key=lambda at: self.links[at] != other.links[at])

    def is_continued_by(self, other: "Chain") -> bool:
        return 0 < len(self.links) <= len(other.links) and self.links[-1] == other.links[len(self.links) - 1]


class Conversation(Struct, frozen=True):
    """What a slot or a saved cache holds: a prompt, and the answer to it."""

    chain: Chain
    prompt_tokens: int
    tokens: int
    """With those of the answer. Fewer than `prompt_tokens` after a prefill that was cut short."""

    def is_continued_by(self, chain: Chain) -> bool:
        return self.chain.is_continued_by(chain)

    def tokens_shared_with(self, chain: Chain) -> int:
        """An estimate of how many a request with that chain could reuse."""
        own = self.chain
        if not (shared := own.links_shared_with(chain)):
            return 0
        if shared == len(own.links):
            return self.tokens
        return min(self.prompt_tokens * own.ends[shared - 1] // own.size, self.tokens)


class Message(NamedTuple):
    """A message, or the tools or the system prompt that come before the messages."""

    name: str
    checksum: int
    role: str | None = None


class Prompt(Struct, frozen=True):
    chain: Chain
    messages: tuple[Message, ...] = ()


class Turn(Struct, frozen=True):
    client: str | None
    prompt: Prompt
    prompt_tokens: int
    body_bytes: int = 0


class EarlyChange(NamedTuple):
    message: str
    tokens_before: int
    """The length of the earlier turn's prompt, all of which would have been reused."""


class RecentTurns:
    """The latest turn of each of a unit's latest conversations."""

    def __init__(self) -> None:
        self._turns: deque[Turn] = deque(maxlen=RECENT_KEPT)

    def before(self, prompt: Prompt) -> Turn | None:
        """The turn that this prompt goes on from unchanged."""
        continued = (turn for turn in self._turns if turn.prompt.chain.is_continued_by(prompt.chain))
        return max(continued, key=lambda turn: turn.prompt_tokens, default=None)

    def add(self, turn: Turn) -> EarlyChange | None:
        """Returns what changed, if this goes on from an earlier turn of its client, but not unchanged."""
        if earlier := self.before(turn.prompt):
            change = None
        else:
            changes = ((each, _early_change(each, turn)) for each in reversed(self._turns))
            earlier, change = next((pair for pair in changes if pair[1]), (None, None))
        if earlier:
            self._turns.remove(earlier)
        self._turns.append(turn)
        return change


def _early_change(earlier: Turn, later: Turn) -> EarlyChange | None:
    """It is the same conversation if it has grown, and most of the messages after the first change are as they were."""
    old, new = earlier.prompt.messages, later.prompt.messages
    if earlier.client != later.client or len(new) <= len(old):
        return None
    same = [before == after for before, after in zip(old, new, strict=False)]
    if all(same):
        return None
    rest = same[(first := same.index(False)) + 1 :]
    return EarlyChange(old[first].name, earlier.prompt_tokens) if 2 * sum(rest) > len(rest) else None
