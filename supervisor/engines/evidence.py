"""Which lines of a log are shown as the evidence for a crash."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from supervisor.engines.crash_signs import Sign

EVIDENCE_LINES = 4
EVIDENCE_WIDTH = 300
_ROUTINE = re.compile(r"(?:srv|slot|cmn|spec) |(?:main|load|operator\(\)|[a-z]+_\w+): |\.+$|\w+ = ")


class Finding(NamedTuple):
    sign: Sign
    text: str
    certain: bool
    """False if a client could have written the line."""


def choose_evidence(findings: list[Finding], first: Collection[Sign] = ()) -> tuple[str, ...]:
    """Picks one line of each sign before any second one, preferring the signs in `first`. Keeps the log's order."""
    specific = [finding for finding in findings if finding.sign is not Sign.LOAD_FAILED] or findings

    def rank(index: int) -> tuple[int, bool]:
        sign = specific[index].sign
        return sum(earlier.sign is sign for earlier in specific[:index]), sign not in first

    chosen = sorted(sorted(range(len(specific)), key=rank)[:EVIDENCE_LINES])
    return tuple(dict.fromkeys(specific[index].text.lstrip(".")[:EVIDENCE_WIDTH] for index in chosen))


def non_routine_lines(lines: Iterable[str]) -> tuple[str, ...]:
    """The evidence for a crash that no rule explains."""
    return tuple(text[:EVIDENCE_WIDTH] for text in lines if not _ROUTINE.match(text))
