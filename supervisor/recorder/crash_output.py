"""What a unit's server printed before its last crash, less what may be a prompt."""

import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

from msgspec import Struct

from supervisor.core.events import CrashEvent
from supervisor.engines.base import Engine
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.engine import LlamaEngine
from supervisor.engines.logline import LONGEST_LINE, Author, Framing
from supervisor.runtime.feed import Feed

MOST_LINES = 200
MOST_CHARACTERS = 32_000
NOT_KEPT = "[the output was not kept, because a server with a log level of its own may print prompts]"


class CrashOutput(Struct):
    time: float
    cause: str
    lines: list[str]


@dataclass(frozen=True)
class RunOutput:
    """The part of a unit's output that one run printed."""

    engine: Engine
    output: Feed[str]
    lines_before: int

    def to_keep(self, crash: CrashEvent) -> list[str]:
        lines = self.output.after(self.lines_before)
        if isinstance(self.engine, LlamaEngine):
            lines = [NOT_KEPT] if _is_verbose(self.engine) else list(_without_client_text(lines, crash.evidence))
        newest = [line[:LONGEST_LINE] for line in reversed(lines[-MOST_LINES:])]
        fitting = sum(total <= MOST_CHARACTERS for total in accumulate(map(len, newest)))
        return newest[:fitting][::-1]


def read_crash_output(history: sqlite3.Connection, unit: str) -> CrashOutput | None:
    row = history.execute("SELECT time, cause, output FROM crash_output WHERE unit = ?", (unit,)).fetchone()
    return CrashOutput(row[0], row[1], row[2].split("\n") if row[2] else []) if row else None


def _is_verbose(engine: LlamaEngine) -> bool:
    # A shell takes its whole script as one word.
    flags = replace(engine.flags, args=[part for word in engine.flags.args for part in word.split()])
    return flags.has(f.VERBOSE) or flags.has(f.VERBOSITY)


def _without_client_text(lines: Sequence[str], evidence: Sequence[str]) -> Iterator[str]:
    """Even a quiet llama-server quotes a request that it refuses, and a script may make it verbose unseen."""
    framing = Framing()

    def is_the_servers(line: str) -> bool:
        text, author = framing.split(line)
        return author is Author.PROGRAM or text in evidence

    for is_kept, group in groupby(lines, is_the_servers):
        together = list(group)
        yield from together if is_kept else [f"[lines left out, as they may quote a request: {len(together)}]"]
