"""Builds a whisper.cpp model file from openai/whisper-tiny's safetensors.

Layout (little-endian): magic, 11 hyperparameters, mel filters, vocabulary, tensors.
"""

import json
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

REPO = "openai/whisper-tiny"
MAGIC = int.from_bytes(b"ggml", "big")
F32, F16 = 0, 1
HYPERPARAMETERS = (
    "vocab_size", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers",
    "max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers", "num_mel_bins",
)  # fmt: skip
# Substring replacements, applied in order, from Hugging Face's names to whisper.cpp's.
RENAMES = (
    ("model.", ""), (".layers.", ".blocks."), ("self_attn", "attn"), ("encoder_attn", "cross_attn"),
    ("final_layer_norm", "mlp_ln"), ("encoder.layer_norm", "encoder.ln_post"), ("layer_norm", "ln"),
    ("q_proj", "query"), ("k_proj", "key"), ("v_proj", "value"), ("out_proj", "out"),
    ("fc1", "mlp.0"), ("fc2", "mlp.2"),
    ("embed_positions.weight", "positional_embedding"), ("embed_tokens", "token_embedding"),
)  # fmt: skip


def read_json(filename: str) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(Path(hf_hub_download(REPO, filename)).read_bytes())
    return content


def int32s(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


def write_vocabulary(out: BinaryIO, vocabulary: dict[str, int]) -> None:
    # Byte-level BPE spells each unprintable byte as a code point counted up from 256.
    unprintable = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    to_latin1 = dict(enumerate(unprintable, start=256))
    out.write(int32s(len(vocabulary)))
    for token in sorted(vocabulary, key=vocabulary.__getitem__):
        raw = token.translate(to_latin1).encode("latin-1")
        out.write(int32s(len(raw)) + raw)


def write_tensor(out: BinaryIO, name: str, tensor: NDArray[Any]) -> None:
    for old, new in RENAMES:
        name = name.replace(old, new)
    half = tensor.ndim > 1 and name.endswith(".weight")
    if ".conv" in name and name.endswith(".bias"):
        tensor = tensor[:, np.newaxis]
    out.write(int32s(tensor.ndim, len(name), F16 if half else F32, *reversed(tensor.shape)))
    out.write(name.encode() + tensor.astype("<f2" if half else "<f4").tobytes())


def write(output: Path) -> None:
    config = read_json("config.json")
    mel_filters = np.array(read_json("preprocessor_config.json")["mel_filters"], dtype="<f4")
    tensors = load_file(hf_hub_download(REPO, "model.safetensors"))
    with output.open("wb") as out:
        out.write(int32s(MAGIC, *(config[key] for key in HYPERPARAMETERS), F16))
        out.write(int32s(*mel_filters.shape) + mel_filters.tobytes())
        write_vocabulary(out, read_json("vocab.json"))
        for name, tensor in tensors.items():
            write_tensor(out, name, tensor)
