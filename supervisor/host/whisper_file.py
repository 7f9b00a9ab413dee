"""whisper.cpp's model files. They have no index, so each tensor is stepped over. No weights are read."""

import math
import os
from pathlib import Path
from typing import BinaryIO

from supervisor.host.ggml import CutShortError, least_bytes, take

MAGIC = b"lmgg"
ENGLISH_VOCABULARY = 51864
MEL_BANDS = (80, 128)
MOST_TOKENS, MOST_LAYERS, MOST_DIMENSIONS = 1 << 17, 256, 4
_SHARED_TENSORS, _IN_AN_ENCODER_LAYER, _IN_A_DECODER_LAYER = 11, 15, 24


def is_multilingual(path: Path) -> bool:
    """Raises OSError, CutShortError unless the file is whole, or another ValueError if it is no Whisper model."""
    with path.open("rb") as file:
        is_ggml = MAGIC.startswith(file.read(len(MAGIC)))
        vocabulary, _, _, _, encoders, _, _, _, decoders, bands, _ = take(file, "11I") if is_ggml else (0,) * 11
        if bands not in MEL_BANDS or max(encoders, decoders) > MOST_LAYERS:
            raise ValueError(f"{path} is neither a Whisper model nor a GGUF file")
        try:
            _skip_to_the_tensors(file)
            for _ in range(_SHARED_TENSORS + encoders * _IN_AN_ENCODER_LAYER + decoders * _IN_A_DECODER_LAYER):
                _skip_a_tensor(file)
        except OverflowError:
            raise ValueError(f"{path} is damaged") from None
        if file.tell() > os.fstat(file.fileno()).st_size:
            raise CutShortError
        return vocabulary > ENGLISH_VOCABULARY


def _skip_to_the_tensors(file: BinaryIO) -> None:
    file.seek(4 * math.prod(take(file, "II")), os.SEEK_CUR)
    if (tokens := take(file, "I")[0]) > MOST_TOKENS:
        raise OverflowError
    for _ in range(tokens):
        file.seek(take(file, "I")[0], os.SEEK_CUR)


def _skip_a_tensor(file: BinaryIO) -> None:
    dimensions, name_length, tensor_type = take(file, "III")
    if not 0 < dimensions <= MOST_DIMENSIONS:
        raise OverflowError
    weights = math.prod(take(file, f"{dimensions}I"))
    file.seek(name_length + least_bytes(tensor_type, weights), os.SEEK_CUR)
