"""Which units can be loaded at the same time."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

MOST_SETS = 50
MOST_STEPS = 2000
T = TypeVar("T")


def largest_sets(members: Sequence[T], fits: Callable[[list[T]], bool]) -> tuple[list[list[T]], bool]:
    """The sets that fit and have no room for one more member, and whether those are all of them.

    Any part of a set that fits must fit too.
    """
    steps = _search([], [member for member in members if fits([member])], [], fits)
    found = list(islice(filter(None, islice(steps, MOST_STEPS)), MOST_SETS))
    return found, next(steps, None) is None


def _search(
    chosen: list[T], candidates: list[T], passed_over: list[T], fits: Callable[[list[T]], bool]
) -> Iterator[list[T]]:
    """Bron and Kerbosch's search. Each step yields a set, or else an empty list, so that the caller can bound them."""
    if fits(whole := chosen + candidates):
        yield [] if any(fits([*whole, member]) for member in passed_over) else whole
        return
    yield []
    for place, member in enumerate(candidates):
        more = [*chosen, member]
        later = [other for other in candidates[place + 1 :] if fits([*more, other])]
        yield from _search(more, later, passed_over + candidates[:place], fits)
        if fits(chosen + candidates[place:]):
            return
