"""Builds Q8_0 models of any size with random weights, dense or a mixture of experts.

Their memory and speed are those of trained models of the same shape. Each of "w0", "w1" and so on is one token after a
space, and at temperature 0 they say nothing else.
"""

from pathlib import Path

import gguf
import numpy as np
from gguf import TokenType

Q8_0 = gguf.GGMLQuantizationType.Q8_0
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SPECIAL = {
    "<unk>": TokenType.UNKNOWN,
    **dict.fromkeys(("<s>", "<|im_end|>", "<|im_start|>"), TokenType.CONTROL),
    **{f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)},
    **dict.fromkeys(("▁", "w", "▁w", *"0123456789"), TokenType.NORMAL),
}


def vocabulary(words: int) -> dict[str, TokenType]:
    return SPECIAL | {f"▁w{n}": TokenType.NORMAL for n in range(words)}


def add_tokenizer(writer: gguf.GGUFWriter, tokens: dict[str, TokenType]) -> None:
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHATML)


def write(path: Path, *, words: int, layers: int, width: int, feed: int, kv_heads: int, experts: int = 0) -> None:
    dice = np.random.default_rng(0)
    tokens = vocabulary(words)
    blocks = max(len(tokens), feed * max(experts, 1)) * width // 32
    pool = dice.integers(0, 256, (blocks + 4096, 34), np.uint8)
    pool[:, :2] = np.frombuffer(np.float16(1 / 74 / width**0.5).tobytes(), np.uint8)

    def matrix(*shape: int) -> np.ndarray:
        start = int(dice.integers(4096))
        return pool[start : start + int(np.prod(shape)) // 32].reshape(*shape[:-1], -1)

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(131072)
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(feed)
    writer.add_head_count(width // 128)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_dimension_count(128)
    writer.add_layer_norm_rms_eps(1e-5)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(8)
    add_tokenizer(writer, tokens)

    output = matrix(len(tokens), width).copy()
    output[: len(SPECIAL)] = 0
    tensors = {"token_embd": matrix(len(tokens), width), "output": output, "output_norm": np.ones(width, np.float32)}
    for layer in range(layers):
        each, many = ("_exps", (experts,)) if experts else ("", ())
        parts = {
            "attn_norm": np.ones(width, np.float32),
            "ffn_norm": np.ones(width, np.float32),
            "attn_q": matrix(width, width),
            "attn_k": matrix(kv_heads * 128, width),
            "attn_v": matrix(kv_heads * 128, width),
            "attn_output": matrix(width, width),
            f"ffn_gate{each}": matrix(*many, feed, width),
            f"ffn_up{each}": matrix(*many, feed, width),
            f"ffn_down{each}": matrix(*many, width, feed),
        }
        if experts:
            parts["ffn_gate_inp"] = dice.normal(0, 0.02, (experts, width)).astype(np.float32)
        tensors |= {f"blk.{layer}.{name}": part for name, part in parts.items()}
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor, raw_dtype=Q8_0 if tensor.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
