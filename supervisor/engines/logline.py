"""The framing of a ggml program's log: its timestamps, and who wrote the text of each line."""

import re
from enum import Enum, auto

LONGEST_LINE = 1000
"""Longer lines are cut, which bounds the cost of every pattern."""

_ANSI = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")
# Dots from the loader's progress bar may come first.
_STAMP = re.compile(r"\.*\d+\.\d\d\.\d{3}\.\d{3} ([IWED])(?: |$)")
_ECHO = re.compile(
    r"(?:srv|slot|res|que) [^:]{1,16}: (?:id +\d+ \| task -?\d+ \| )?"
    r"(?:(?:done )?request:|response:|got exception|task id = \d+, error: (?!Compute error\.$)|converted request"
    r"|prompt token|n_decoded = \d+, n_remaining|sending |data stream|http: |old: |new: "
    r"|downloading image|unsupported Responses|conv_id=|DELETE /v1/stream)"
    r"|parse: error parsing grammar|Pars(?:ing|ed) |Grammar|common_chat_|llama_model_loader: - kv"
    r"|got exception|Received request|WARNING: JSON schema|\{"
)
# Echoes of client text that end on the line where they begin.
_WHOLE_ECHO = re.compile(r"llama_model_loader: |\{.*\}$|[^{]*exception: \{.*\}$|srv .*request: [A-Z]+ \S+ \S* ?\d{3}$")
_SERVER_LINE = ("srv ", "slot ")


class Author(Enum):
    PROGRAM = auto()
    CLIENT = auto()
    """A debug line, or one that repeats what a client or a model file supplied."""
    EITHER = auto()
    """A bare line after a client's: more of that text, or an abort written straight to stderr."""


class Framing:
    def __init__(self) -> None:
        self._stamped = False
        self._quoting = False

    def split(self, line: str) -> tuple[str, Author]:
        """The next line's text, without its timestamp, and who wrote it."""
        stamp = _STAMP.match(line)
        text = line[stamp.end() if stamp else 0 : LONGEST_LINE].strip()
        self._stamped |= bool(stamp)
        if (stamp and stamp[1] == "D") or _ECHO.match(text):
            self._quoting = not _WHOLE_ECHO.match(text)
            return text, Author.CLIENT
        if stamp or (not self._stamped and text.startswith(_SERVER_LINE)):
            self._quoting = False
        return text, Author.EITHER if self._quoting else Author.PROGRAM


def strip_ansi(line: str) -> str:
    return _ANSI.sub("", line) if "\x1b" in line else line


def decimal(text: str) -> float:
    """A number as printf wrote it, in any locale."""
    return float(text.replace(",", "."))
