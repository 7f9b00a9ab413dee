"""Sizes and durations, as people write them."""

import math
import re
from typing import Annotated

MIB = 1 << 20
GIB = 1 << 30

_NUMBER = r"(\d{1,15}(?:\.\d{1,9})?|\.\d{1,9})"
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(_NUMBER + r"\s*(ms|sec|s|min|m|h|d)\s*")
_SIZE = re.compile(_NUMBER + r"\s*(?:([kmgt])(?:i?b)?|b)")


def parse_duration(value: object) -> float:
    """Seconds, from a number of them, from text such as "1h30m", or from "never" (infinity)."""
    text = str(value).strip().lower()
    if text in ("never", "off"):
        return math.inf
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not text or _DURATION_PART.sub("", text):
        raise ValueError(f'{value!r} is not a duration; write it like "30s", "5m", "1h30m" or "never"')
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))


def parse_size(value: object) -> int:
    """Bytes. "8GB" is 8 GiB, as on the box of a graphics card; a bare number could be bytes or MiB, and is refused."""
    text = str(value).strip().lower()
    if text == "0":
        return 0
    if not (match := _SIZE.fullmatch(text)):
        raise ValueError(f'{value!r} is not a size; write it with a unit, like "512MiB" or "7.5GiB"')
    number, prefix = match.groups()
    return int(float(number) * (1 << 10 * " kmgt".index(prefix or " ")))


def format_size(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= 10 * GIB else f"{size / MIB:.0f} MiB"


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


Duration = Annotated[float, parse_duration]
Size = Annotated[int, parse_size]
