"""Fits paragraphs and tables into the width of a terminal."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import TextIO

WIDTH = 120
WIDEST_NAME = 48
NARROWEST_TEXT = 24
"""The least width at which a column of sentences is still wrapped beside the others."""
_GAP = 2


def printable(text: str) -> str:
    """Replaces control characters, so that a server's output cannot control the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() or c == "\t" else "?" for c in text)


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[printable("-" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def wrapped(text: str, first: str = "", indent: str = "  ", *, splits_words: bool = True) -> list[str]:
    """Lines that fit `WIDTH`, the first after `first`. A command in backticks stays on one line, to be copied."""
    joined = re.sub("`[^`]*`", lambda command: command[0].replace(" ", "\0"), printable(text))
    lines = textwrap.wrap(
        joined,
        WIDTH,
        initial_indent=first,
        subsequent_indent=indent,
        break_long_words=splits_words,
        break_on_hyphens=False,
    )
    return [line.replace("\0", " ") for line in lines] or [first.rstrip()]


def paragraph(text: str, indent: int = 2) -> str:
    """`indent` is that of the lines after the first. No flag or path is split, so each can still be copied."""
    return "\n".join(wrapped(text, indent=" " * indent, splits_words=False))


def print_message(message: str, stream: TextIO) -> None:
    """Wraps the message on a terminal. A log or a pipe gets it unbroken, so that it can be searched."""
    print("\n".join(map(paragraph, message.split("\n"))) if stream.isatty() else message, file=stream)


def shortened(text: str, longest: int = WIDTH) -> str:
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def elided(name: str, longest: int = WIDEST_NAME) -> str:
    """Model names tend to differ at their ends."""
    half = longest // 2
    return name if len(name) <= longest else f"{name[: half - 1]}…{name[-half:]}"


def fitted_table(header: Sequence[str], rows: Sequence[Sequence[object]], keys: int = 1) -> str:
    """The last column is wrapped. Columns that still do not fit follow below, beside the first `keys` again."""
    columns = [["-" if cell is None else str(cell) for cell in column] for column in zip(header, *rows, strict=True)]
    blocks = [columns[:keys]]
    for column in columns[keys:]:
        needed = min(_width(column), NARROWEST_TEXT) if column is columns[-1] else _width(column)
        if needed > _room_beside(blocks[-1]) and len(blocks[-1]) > keys:
            blocks.append(columns[:keys])
        blocks[-1].append(column)
    return "\n\n".join(map(_block, blocks))


def _width(column: Sequence[str]) -> int:
    return max(map(len, column))


def _room_beside(columns: Sequence[Sequence[str]]) -> int:
    return WIDTH - sum(_width(column) + _GAP for column in columns)


def _block(columns: Sequence[Sequence[str]]) -> str:
    room = max(_room_beside(columns[:-1]), 1)
    lines: list[Sequence[str]] = []
    for *cells, text in zip(*columns, strict=True):
        parts = textwrap.wrap(printable(text), room, break_on_hyphens=False)
        lines += zip_longest(*([cell] for cell in cells), parts, fillvalue="")
    return table(lines)
