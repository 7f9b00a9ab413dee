"""The debug log of a llama-server that is run only for its download."""

import re
from contextlib import suppress
from pathlib import Path

from supervisor.engines.evidence import EVIDENCE_LINES, EVIDENCE_WIDTH
from supervisor.engines.logline import Author, Framing, strip_ansi

PARTIAL = ".downloadInProgress"
_TARGET = re.compile(rf"downloading from \S+ to (.+){PARTIAL} \(etag")
_TOTAL = re.compile(r'([^"]+)\\?":\{\\?"done\\?":\d+,\\?"total\\?":(\d{1,20})\}')
_HAS_MODEL = re.compile(r"llama_model_loader: loaded meta data")
_NOT_IN_REPO = re.compile(r"no GGUF files found|not found in repository")
_TROUBLE = re.compile(
    rf"{_NOT_IN_REPO.pattern}|(?:GET|HTTPLIB|download) failed|failed to download|invalid (?:repository|HF repo)"
    r"|non-successful status|error (?:opening local|writing to|closing) file"
)


class DownloadLog:
    def __init__(self) -> None:
        self._framing = Framing()
        self.files: set[str] = set()
        """Those that it has begun to write, by their final paths."""
        self.totals: dict[str, int] = {}
        """Bytes by URL. Servers before 1.0 do not tell."""
        self.trouble: list[str] = []
        """What it has said against the hub or the disk. It goes on without a hub if the model is in its cache."""
        self.has_model = False
        """It has opened the model, which it does only after every download."""

    @property
    def lacks_a_file(self) -> bool:
        """A repository does not have what the command asks for. If that is a draft model, the server goes on."""
        return any(map(_NOT_IN_REPO.search, self.trouble))

    def feed(self, line: str) -> bool:
        """Returns whether the line is one that the server would have printed without being made verbose."""
        text, author = self._framing.split(strip_ansi(line))
        if target := _TARGET.search(line):
            self.files.add(target[1])
        elif "download_progress" in line:
            self.totals |= {url: int(total) for url, total in _TOTAL.findall(line)}
        elif _TROUBLE.search(text) and text[:EVIDENCE_WIDTH] not in self.trouble:
            self.trouble = [*self.trouble, text[:EVIDENCE_WIDTH]][: EVIDENCE_LINES - 1]
        self.has_model |= bool(_HAS_MODEL.search(line))
        return author is Author.PROGRAM and not self.has_model


def bytes_written(files: set[str], folder: str | None) -> int:
    """`folder` is the server's working folder. Blocks."""

    def size_of(file: str) -> int:
        for name in (file + PARTIAL, file):
            with suppress(OSError):
                return Path(folder or "", name).stat().st_size
        return 0

    return sum(map(size_of, files))
