"""Builds small models with random weights, in which only some layers have a KV cache that grows with the context.

A hybrid model (Qwen3.5's architecture) has three recurrent layers before each attention layer. A sliding-window model
(Gemma 3's) has five layers that keep only a window before each one that keeps everything. Both speak as large.py's do.
"""

from pathlib import Path

import gguf
import numpy as np

from tests.support.models.large import SPECIAL, add_tokenizer, vocabulary

WIDTH, FEED, HEADS, HEAD = 128, 256, 8, 128
ATTENTION = HEADS * HEAD
STATE_HEADS, STATE = 32, 128
INNER = STATE_HEADS * STATE
Tensors = dict[str, np.ndarray]


def write(path: Path, *, window: int = 0) -> None:
    """A sliding-window model, or with no `window` a hybrid one. Either way a token takes 8 KiB of KV cache."""
    dice, tokens, layers = np.random.RandomState(0), vocabulary(1000), 12 if window else 8

    def matrices(**shapes: tuple[int, int]) -> Tensors:
        return {f"{name}.weight": dice.normal(scale=shape[1] ** -0.5, size=shape) for name, shape in shapes.items()}

    def norms(length: int, *names: str) -> Tensors:
        return {f"{name}.weight": np.ones(length) for name in names}

    def attention() -> Tensors:
        query = (ATTENTION * (1 if window else 2), WIDTH)  # Qwen's has a gate beside it
        return norms(HEAD, "attn_q_norm", "attn_k_norm") | matrices(
            attn_q=query, attn_k=(ATTENTION, WIDTH), attn_v=(ATTENTION, WIDTH), attn_output=(WIDTH, ATTENTION)
        )

    def recurrence() -> Tensors:
        gates = matrices(attn_gate=(INNER, WIDTH), ssm_beta=(STATE_HEADS, WIDTH), ssm_alpha=(STATE_HEADS, WIDTH))
        paths = matrices(attn_qkv=(3 * INNER, WIDTH), ssm_conv1d=(3 * INNER, 4), ssm_out=(WIDTH, INNER))
        decay = {"ssm_dt.bias": np.zeros(STATE_HEADS), "ssm_a": np.full(STATE_HEADS, -0.01)}
        return gates | paths | decay | norms(STATE, "ssm_norm")

    tensors = matrices(token_embd=(len(tokens), WIDTH), output=(len(tokens), WIDTH)) | norms(WIDTH, "output_norm")
    tensors["output.weight"][: len(SPECIAL)] = 0
    for layer in range(layers):
        parts = attention() if window or layer % 4 == 3 else recurrence()
        parts |= norms(WIDTH, "attn_norm", "post_attention_norm", *(("ffn_norm", "post_ffw_norm") if window else ()))
        parts |= matrices(ffn_gate=(FEED, WIDTH), ffn_up=(FEED, WIDTH), ffn_down=(WIDTH, FEED))
        tensors |= {f"blk.{layer}.{name}": part for name, part in parts.items()}

    writer = gguf.GGUFWriter(path, "gemma3" if window else "qwen35")
    add_shape(writer, layers, window)
    add_tokenizer(writer, tokens)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_shape(writer: gguf.GGUFWriter, layers: int, window: int) -> None:
    writer.add_context_length(65536)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(FEED)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_key_length(HEAD)
    writer.add_value_length(HEAD)
    writer.add_layer_norm_rms_eps(1e-6)
    if window:
        writer.add_sliding_window(window)
        return
    writer.add_rope_dimension_count(16)
    writer.add_rope_dimension_sections([3, 3, 2, 0])
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(INNER)
    writer.add_ssm_state_size(STATE)
    writer.add_ssm_time_step_rank(STATE_HEADS)
    writer.add_ssm_group_count(STATE_HEADS)
