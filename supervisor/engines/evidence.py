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
    """One line of each sign before any second one, the `first` signs ahead of the others; in printed order."""
    telling = [finding for finding in findings if finding.sign is not Sign.LOAD_FAILED] or findings

    def rank(index: int) -> tuple[int, bool]:
        sign = telling[index].sign
        return sum(earlier.sign is sign for earlier in telling[:index]), sign not in first

    chosen = sorted(sorted(range(len(telling)), key=rank)[:EVIDENCE_LINES])
    return tuple(dict.fromkeys(telling[index].text.lstrip(".")[:EVIDENCE_WIDTH] for index in chosen))


def last_words(lines: Iterable[str]) -> tuple[str, ...]:
    """For a death that no rule explains. The server's routine lines say nothing about it."""
    return tuple(text[:EVIDENCE_WIDTH] for text in lines if not _ROUTINE.match(text))
