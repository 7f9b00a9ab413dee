"""The blocks of timings that llama.cpp prints when a task ends."""

import math
import re

from msgspec.structs import replace

from supervisor.core.events import Event, PerfEvent
from supervisor.engines.logline import decimal

_MAX_OPEN_BLOCKS = 256

_NUMBER = r"\d{1,15}(?:[.,]\d+)?"
_ROW = re.compile(
    r"(?:slot +print_timing: id +(?P<slot>\d+) \| task -?\d+ \| *|\w+: +)?"
    rf"(?:(?P<name>prompt eval|eval|total|unaccounted) time = *(?P<ms>{_NUMBER}) ms"
    r"(?: / *(?P<tokens>\d{1,15}) (?:tokens|runs))?(?:.* per token, *(?P<tps>\S+) tokens per second)?"
    r"|draft acceptance[^(]*\( *(?P<accepted>\d{1,15}) accepted / *(?P<drafted>\d{1,15}) generated"
    r"|graphs? re(?:used|allocs)|$)"
)
_EMPTY = PerfEvent(
    prompt_tokens=0, prompt_ms=0.0, prompt_tps=None, completion_tokens=0, completion_ms=0.0, completion_tps=None
)


def speed(text: str | None) -> float | None:
    """Tokens per second; None where llama.cpp divided by zero."""
    try:
        value = decimal(text or "")
    except ValueError:
        return None
    return value if math.isfinite(value) else None


class Timings:
    """Gathers rows by slot. A block has no end marker: more rows may follow its total."""

    def __init__(self) -> None:
        self._slot = ""
        self._open: dict[str, PerfEvent] = {}
        self._totalled: dict[str, PerfEvent] = {}

    def read(self, text: str) -> list[Event] | None:
        """The blocks that this row ends, or None if the line is not part of a block."""
        if not (" time =" in text or "print_timing" in text or "draft acc" in text or "graphs reused" in text):
            return None
        if not (row := _ROW.match(text)):
            return None
        tokens, ms, tps = int(row["tokens"] or 0), decimal(row["ms"] or "0"), speed(row["tps"])
        slot = self._slot = row["slot"] or self._slot
        match row["name"]:
            case "prompt eval":
                earlier = self._end(slot)
                self._update(slot, prompt_tokens=tokens, prompt_ms=ms, prompt_tps=tps)
                return earlier
            case "eval":
                self._update(slot, completion_tokens=tokens, completion_ms=ms, completion_tps=tps)
            case "total" if slot in self._open:
                self._totalled[slot] = self._open.pop(slot)
            case "unaccounted":
                return self._end(slot, unaccounted_ms=ms)
            case None if row["drafted"]:
                return self._end(slot, draft_tokens=int(row["drafted"]), draft_accepted=int(row["accepted"]))
        return []

    def flush(self) -> list[Event]:
        """The blocks that have reached their total."""
        if not self._totalled:
            return []
        blocks, self._totalled = self._totalled, {}
        return list(blocks.values())

    def close(self) -> list[Event]:
        """As `flush`, plus the blocks that were cut short after their second row."""
        blocks, self._open = self._open, {}
        return [*self.flush(), *(block for block in blocks.values() if block.completion_tokens)]

    def _update(self, slot: str, **figures: float | None) -> None:
        if slot in self._open or len(self._open) + len(self._totalled) < _MAX_OPEN_BLOCKS:
            self._open[slot] = replace(self._open.get(slot, _EMPTY), **figures)

    def _end(self, slot: str, **figures: float) -> list[Event]:
        block = self._totalled.pop(slot, None)
        return [replace(block, **figures)] if block else []
