"""What llama.cpp's and whisper.cpp's model files have in common."""

import struct
from typing import BinaryIO

_BLOCKS = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34), 10: (256, 84),
    11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 15: (256, 292), 16: (256, 66), 17: (256, 74),
    18: (256, 98), 19: (256, 50), 20: (32, 18), 21: (256, 110), 22: (256, 82), 23: (256, 136), 24: (1, 1), 25: (1, 2),
    26: (1, 4), 27: (1, 8), 28: (1, 8), 29: (256, 56), 30: (1, 2), 34: (256, 54), 35: (256, 66), 39: (32, 17),
    40: (64, 36), 41: (128, 18), 42: (64, 18), 43: (1, 1),
}  # fmt: skip
"""By a type's number: the weights in one block of it, and that block's bytes."""
_ONE_BIT_EACH = (8, 1)


class CutShortError(ValueError):
    """The file ends where more has to follow."""


def least_bytes(tensor_type: int, weights: int) -> int:
    """Exact, unless the type is a fork's or a later release's."""
    in_a_block, block_bytes = _BLOCKS.get(tensor_type, _ONE_BIT_EACH)
    return weights // in_a_block * block_bytes


def take(file: BinaryIO, layout: str) -> tuple[int, ...]:
    """Reads little-endian fields, laid out as for `struct`."""
    try:
        return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))
    except struct.error:
        raise CutShortError from None
