"""Builds a vision projector of Gemma 3's kind, with seeded random weights, for the models of `tiny.py`."""

from pathlib import Path

import gguf
import numpy as np

from tests.support.models import tiny

WIDTH, PATCH, IMAGE = 32, 14, 112


def write(output: Path) -> None:
    writer, dice = gguf.GGUFWriter(output, "clip"), np.random.RandomState(0)
    writer.add_type("mmproj")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.projector_type", "gemma3")
    figures = {"image_size": IMAGE, "patch_size": PATCH, "projection_dim": tiny.WIDTH, "block_count": 1}
    figures |= {"embedding_length": WIDTH, "feed_forward_length": 2 * WIDTH, "attention.head_count": 2}
    for key, value in figures.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)

    shapes = {"v.patch_embd": (WIDTH, 3, PATCH, PATCH), "v.position_embd": ((IMAGE // PATCH) ** 2, WIDTH)}
    shapes |= {f"v.blk.0.attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "out")}
    shapes |= {"v.blk.0.ffn_up": (2 * WIDTH, WIDTH), "v.blk.0.ffn_down": (WIDTH, 2 * WIDTH)}
    shapes |= {"mm.input_projection": (WIDTH, tiny.WIDTH)}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", dice.normal(scale=WIDTH**-0.5, size=shape).astype(np.float32))
    for name in ("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln", "mm.soft_emb_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
