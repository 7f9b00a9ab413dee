"""GGUF files: the metadata at their start, and the parts of a model that is split. No weights are read."""

import math
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from supervisor.host.ggml import CutShortError, least_bytes, take

MAGIC = b"GGUF"
MAX_KEYS = 4096
MAX_TENSORS = 1 << 16
MAX_DIMENSIONS = 4
MAX_STRINGS_IN_ARRAYS = 1 << 21
"""The largest tokenizers have under a million."""
LONGEST_KEY = 1024
LONGEST_TEXT = 256 << 10
DEFAULT_ALIGNMENT = 32
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})")


@dataclass(frozen=True)
class Header:
    figures: dict[str, int]
    """Each integer value by its key; for an array, its length."""
    tensors: dict[str, int]
    """The bytes of each, by name."""
    texts: dict[str, str]
    """Each string value by its key, up to `LONGEST_TEXT` bytes."""
    parameters: int
    is_whole: bool
    """Whether the file reaches to the end of its last tensor."""

    def figure(self, name: str) -> int:
        """Ignores the key's first part, so `block_count` finds `llama.block_count`. 0 if the key is absent."""
        return next((value for key, value in self.figures.items() if key.partition(".")[2] == name), 0)


@dataclass(frozen=True)
class SplitModelPart:
    path: Path
    model: str
    number: int
    count: int

    def sibling(self, number: int) -> Path:
        return self.path.with_stem(f"{self.model}-{number:05}-of-{self.count:05}")


def as_part(path: Path) -> SplitModelPart | None:
    found = _PART.fullmatch(path.stem)
    return SplitModelPart(path, found[1], int(found[2]), int(found[3])) if found else None


def parts_of(model: Path) -> list[Path]:
    """All files of a split model, given its first; otherwise just `model`."""
    first = as_part(model)
    return [first.sibling(number) for number in range(1, first.count + 1)] if first and first.number == 1 else [model]


def read_header(path: Path) -> Header:
    """Raises OSError, or ValueError if the file is not valid GGUF."""
    with path.open("rb") as file:
        try:
            if not MAGIC.startswith(file.read(len(MAGIC))):
                raise ValueError(f"{path} is not a GGUF file")
            _version, tensors, keys = take(file, "IQQ")
            figures, texts = _metadata(file, min(keys, MAX_KEYS))
            starts, end, parameters = _tensor_starts(file, min(tensors, MAX_TENSORS))
            after_header = os.fstat(file.fileno()).st_size - file.tell()
            padding = -file.tell() % (figures.get("general.alignment") or DEFAULT_ALIGNMENT) if starts else 0
            return Header(figures, _sizes(starts, after_header), texts, parameters, padding + end <= after_header)
        except CutShortError:
            raise CutShortError(f"{path} ends inside its header") from None
        except (KeyError, OverflowError) as error:
            raise ValueError(f"{path} has a damaged header") from error


def _take_name(file: BinaryIO) -> str:
    if (length := take(file, "Q")[0]) > LONGEST_KEY:
        raise OverflowError
    return file.read(length).decode(errors="replace")


def _metadata(file: BinaryIO, count: int) -> tuple[dict[str, int], dict[str, str]]:
    figures, texts, items = {}, {}, 0
    for _ in range(count):
        key, (kind,) = _take_name(file), take(file, "I")
        if kind == _STRING:
            if (length := take(file, "Q")[0]) <= LONGEST_TEXT:
                texts[key] = file.read(length).decode(errors="replace")
            else:
                file.seek(length, 1)
        elif kind == _ARRAY:
            kind, figures[key] = take(file, "IQ")
            if kind != _STRING:
                file.seek(figures[key] * struct.calcsize(_SCALARS[kind]), 1)
            elif (items := items + figures[key]) > MAX_STRINGS_IN_ARRAYS:
                raise OverflowError
            else:
                for _ in range(figures[key]):
                    file.seek(int.from_bytes(file.read(8), "little"), 1)
        elif isinstance(value := take(file, _SCALARS[kind])[0], int):
            figures[key] = value
    return figures, texts


def _tensor_starts(file: BinaryIO, count: int) -> tuple[dict[str, int], int, int]:
    """Where each tensor's data starts and where the last ends, from the start of the first; and their parameters."""
    starts, end, parameters = {}, 0, 0
    for _ in range(count):
        name, (dimensions,) = _take_name(file), take(file, "I")
        *shape, kind, starts[name] = take(file, f"{min(dimensions, MAX_DIMENSIONS)}QIQ")
        end = max(end, starts[name] + least_bytes(kind, math.prod(shape)))
        parameters += math.prod(shape)
    return starts, end, parameters


def _sizes(starts: dict[str, int], end: int) -> dict[str, int]:
    """Each tensor's data reaches to the next one's, which also holds for a type that we do not know."""
    names = sorted(starts, key=starts.__getitem__)
    ends = [*(starts[name] for name in names[1:]), end]
    return {name: max(end - starts[name], 0) for name, end in zip(names, ends, strict=False)}
