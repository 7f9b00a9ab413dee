"""GGUF files: the metadata at their start, and the parts of a model that is split. No weights are read."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

MAX_KEYS = 4096
MAX_STRINGS_IN_ARRAYS = 1 << 21
"""The largest tokenizers have under a million."""
LONGEST_KEY = 1024
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})")


@dataclass(frozen=True)
class Header:
    figures: dict[str, int]
    """Each integer value by its key; for an array, its length."""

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
            return Header(_figures(file))
        except (struct.error, KeyError, OverflowError) as error:
            raise ValueError(f"{path} has a damaged header") from error


def _figures(file: BinaryIO) -> dict[str, int]:
    def take(layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))

    if file.read(4) != b"GGUF":
        raise ValueError(f"{file.name} is not a GGUF file")
    _version, _tensors, keys = take("IQQ")
    figures, items = {}, 0
    for _ in range(min(keys, MAX_KEYS)):
        (length,) = take("Q")
        if length > LONGEST_KEY:
            raise OverflowError
        key, (kind,) = file.read(length).decode(), take("I")
        if kind == _STRING:
            file.seek(take("Q")[0], 1)
        elif kind == _ARRAY:
            kind, figures[key] = take("IQ")
            if kind != _STRING:
                file.seek(figures[key] * struct.calcsize(_SCALARS[kind]), 1)
            elif (items := items + figures[key]) > MAX_STRINGS_IN_ARRAYS:
                raise OverflowError
            else:
                for _ in range(figures[key]):
                    file.seek(take("Q")[0], 1)
        elif isinstance(value := take(_SCALARS[kind])[0], int):
            figures[key] = value
    return figures
