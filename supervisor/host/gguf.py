"""GGUF files: the metadata at their start, and the parts of a model that is split. No weights are read."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

MOST_KEYS = 4096
MOST_ITEMS = 1 << 21
"""In all lists of strings together. The largest tokenizers have under a million."""
LONGEST_KEY = 1024
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})")


@dataclass(frozen=True)
class Header:
    figures: dict[str, int]
    """The whole numbers by key, and for a list its length."""

    def figure(self, name: str) -> int:
        """Under any architecture, so `block_count` finds `llama.block_count`. 0 if there is none."""
        return next((value for key, value in self.figures.items() if key.partition(".")[2] == name), 0)


@dataclass(frozen=True)
class Part:
    """One file of a split model."""

    path: Path
    model: str
    number: int
    count: int

    def sibling(self, number: int) -> Path:
        return self.path.with_stem(f"{self.model}-{number:05}-of-{self.count:05}")


def as_part(path: Path) -> Part | None:
    found = _PART.fullmatch(path.stem)
    return Part(path, found[1], int(found[2]), int(found[3])) if found else None


def parts_of(model: Path) -> list[Path]:
    """A split model is named by its first file."""
    first = as_part(model)
    return [first.sibling(number) for number in range(1, first.count + 1)] if first and first.number == 1 else [model]


def read_header(path: Path) -> Header:
    """Raises OSError, or ValueError if it is no sound GGUF."""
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
    for _ in range(min(keys, MOST_KEYS)):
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
            elif (items := items + figures[key]) > MOST_ITEMS:
                raise OverflowError
            else:
                for _ in range(figures[key]):
                    file.seek(take("Q")[0], 1)
        elif isinstance(value := take(_SCALARS[kind])[0], int):
            figures[key] = value
    return figures
