"""Which slot a conversation gets, and when a save or a restore is quicker than reading the tokens again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from msgspec import Struct, field

from supervisor.core.conversations import Chain, Conversation
from supervisor.core.quantities import GIB, MIB

FEWEST_TOKENS = 64
"""Fewer are not worth a slot of their own, and are saved only when their process ends."""
UNSAVED_SHARE = 1 / 5
"""An idle conversation is saved again once this much of it is new. All its copies then add up to 5 times the last."""
ASSUMED_PREFILL_SPEED = 50.0
ASSUMED_DISK_SPEED = GIB
SMALLEST_FILE_TO_TIME = 16 * MIB
"""The time for a smaller one is mostly fixed, or chance, and says nothing of a large one."""
ASSUMED_TOKENS_PER_BYTE = 1 / 4
FEWEST_TOKENS_TO_MEASURE = 256
"""A hybrid model's file has a large fixed part, however few its tokens."""
MEASUREMENTS_KEPT = 8


class Rate(Struct):
    """So much of one thing for each of another, as seconds for each token. Large and recent measurements weigh most."""

    amount: float = 0.0
    per: float = 0.0

    def add(self, amount: float, per: float) -> None:
        kept = 1 - min(per / max(self.per, per), 1 / MEASUREMENTS_KEPT)
        self.amount, self.per = kept * self.amount + amount, kept * self.per + per

    def times(self, count: float, assumed: float = 0.0) -> float:
        return count * (self.amount / self.per if self.per else assumed)


class Costs(Struct):
    """As measured on one unit."""

    prefill_seconds_per_token: Rate = field(default_factory=Rate)
    save_seconds_per_token: Rate = field(default_factory=Rate)
    restore_seconds_per_byte: Rate = field(default_factory=Rate)
    bytes_per_token: Rate = field(default_factory=Rate)
    tokens_per_prompt_byte: Rate = field(default_factory=Rate)

    def prefill(self, tokens: int) -> float:
        return self.prefill_seconds_per_token.times(tokens, 1 / ASSUMED_PREFILL_SPEED)

    def save(self, tokens: int) -> float:
        return self.save_seconds_per_token.times(tokens, self.bytes_per_token.times(1) / ASSUMED_DISK_SPEED)

    def restore(self, size: float) -> float:
        return self.restore_seconds_per_byte.times(size, 1 / ASSUMED_DISK_SPEED)

    def note_save(self, tokens: int, size: int, seconds: float) -> None:
        if tokens >= FEWEST_TOKENS_TO_MEASURE:
            self.bytes_per_token.add(size, tokens)
            if size >= SMALLEST_FILE_TO_TIME:
                self.save_seconds_per_token.add(seconds, tokens)

    def note_restore(self, size: int, seconds: float) -> None:
        if size >= SMALLEST_FILE_TO_TIME:
            self.restore_seconds_per_byte.add(seconds, size)

    def file_size(self, tokens: int) -> int:
        return round(self.bytes_per_token.times(tokens))

    def prompt_tokens(self, chain: Chain) -> int:
        return round(self.tokens_per_prompt_byte.times(chain.size, ASSUMED_TOKENS_PER_BYTE))


@dataclass(eq=False)
class Slot:
    id: int
    held: Conversation | None = None
    used_at: float = -math.inf

    @property
    def tokens(self) -> int:
        return self.held.tokens if self.held else 0

    def tokens_shared_with(self, chain: Chain) -> int:
        return self.held.tokens_shared_with(chain) if self.held else 0

    def is_continued_by(self, chain: Chain) -> bool:
        return bool(self.held and self.held.is_continued_by(chain))


S = TypeVar("S", bound=Slot)


def is_due_for_idle_save(tokens: int, unsaved: int, costs: Costs) -> bool:
    return tokens >= FEWEST_TOKENS and unsaved >= UNSAVED_SHARE * tokens and is_worth_saving(tokens, tokens, costs)


def is_worth_saving(tokens: int, about_to_be_lost: int, costs: Costs) -> bool:
    """A save writes all of a conversation, however little of it is new."""
    return costs.prefill(about_to_be_lost) > costs.save(tokens)


def seconds_gained_by_restore(more_tokens: int, size: int, costs: Costs) -> float:
    """`more_tokens` is what the file spares the request, beyond what its slot would."""
    return costs.prefill(more_tokens) - costs.restore(size)


def slot_for(chain: Chain, idle: Sequence[S], costs: Costs) -> S:
    """The one with most in common, unless that would cut another conversation short for a small gain."""
    best = max(idle, key=lambda slot: (slot.tokens_shared_with(chain), slot.used_at))
    shared = best.tokens_shared_with(chain)
    there_and_back = costs.save(best.tokens) + costs.restore(costs.file_size(best.tokens))
    is_worth_it = 2 * shared >= best.tokens or (shared >= FEWEST_TOKENS and costs.prefill(shared) > there_and_back)
    return best if shared and is_worth_it else _spare(idle)


def slot_for_restore(chain: Chain, idle: Sequence[S]) -> S:
    """One that holds an earlier turn of the same conversation has nothing to lose."""
    return next((slot for slot in idle if slot.is_continued_by(chain)), None) or _spare(idle)


def _spare(idle: Sequence[S]) -> S:
    return min(idle, key=lambda slot: (slot.tokens >= FEWEST_TOKENS, slot.used_at))
