"""Gets files into the page cache before they are needed."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_STEP = 32 << 20


def read_ahead(files: Sequence[Path], is_wanted: Callable[[], bool]) -> None:
    """Blocks. Does nothing if the files would not fit in RAM, since their end would evict their start."""
    with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        if sum(file.stat().st_size for file in files) > psutil.virtual_memory().available:
            return
        for file in files:
            # Not fadvise, which reads no more than one read-ahead window for each call.
            with file.open("rb") as source:
                offset = 0
                while is_wanted() and (sent := os.sendfile(nowhere.fileno(), source.fileno(), offset, _STEP)):
                    offset += sent
