"""Builds a llama model with seeded random weights: quick to load and to run, and all it says is `WORDS`.

Each of `WORDS` is one token after a space; other text costs up to a token a byte. What it says depends on the
whole prompt. It never ends a reply by itself.
"""

import string
from pathlib import Path

import gguf
import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

LAYERS = 2
WIDTH = 64
FEED_FORWARD = 128
TRAINED_CONTEXT = 32768

WORDS = """
a about after again air all and animal answer apple are back be big bird blue boat book bread bring but by call can
cat city cloud cold come day do dog door down earth eat end eye far fast find fire fish for from garden give go good
green hand have hello here hill home horse house how in is it keep king lake land leaf light line little long look
make moon more name near new night now of old on one open over paper rain read red river road rock run say sea see
ship sky small snow song star stone story sun take tell that the three time to tree two under up walk warm water
what wind with word world write yes you
""".split()  # noqa: SIM905
SPACE = "▁"
UNKNOWN, BEGIN, END = "<unk>", "<s>", "<|im_end|>"
# llama.cpp knows the fill-in-the-middle tokens by these spellings.
CONTROL = (BEGIN, END, "<|im_start|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def vocabulary() -> dict[str, TokenType]:
    # SentencePiece reaches a word by merging, so each of its beginnings must be a token too.
    beginnings = [SPACE + word[:length] for word in WORDS for length in range(len(word) + 1)]
    return {
        UNKNOWN: TokenType.UNKNOWN,
        **dict.fromkeys(CONTROL, TokenType.CONTROL),
        **{f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)},
        **dict.fromkeys([*string.ascii_letters, *beginnings], TokenType.NORMAL),
    }


def add_shape(writer: gguf.GGUFWriter, heads: int, head_length: int) -> None:
    writer.add_name("tiny")
    writer.add_context_length(TRAINED_CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(heads)
    writer.add_head_count_kv(heads)
    writer.add_key_length(head_length)
    writer.add_value_length(head_length)
    writer.add_rope_dimension_count(head_length)
    writer.add_layer_norm_rms_eps(1e-5)


def add_tokenizer(writer: gguf.GGUFWriter, tokens: dict[str, TokenType]) -> None:
    ids = {token: index for index, token in enumerate(tokens)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_unk_token_id(ids[UNKNOWN])
    writer.add_bos_token_id(ids[BEGIN])
    writer.add_eos_token_id(ids[END])
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHATML)


def add_tensors(writer: gguf.GGUFWriter, tokens: list[str], attention: int) -> None:
    """Dimension 0 of the hidden state is a constant, which the output layer uses to rule out all but words."""
    dice = np.random.RandomState(0)  # the one generator whose stream NumPy promises to keep

    def matrix(rows: int, columns: int, gain: float = 1.0) -> NDArray[np.float64]:
        return dice.normal(scale=gain / columns**0.5, size=(rows, columns))

    def sparing_the_constant(weights: NDArray[np.float64]) -> NDArray[np.float64]:
        weights[0] = 0
        return weights

    embedding = dice.normal(size=(len(tokens), WIDTH))
    embedding[:, 0] = 1
    # Leaning away from a token's own embedding keeps it from following itself.
    output = matrix(len(tokens), WIDTH, gain=3) - 0.2 * embedding
    spoken = {SPACE + word for word in WORDS}
    output[:, 0] = [0 if token in spoken else -500 for token in tokens]

    matrices = {"token_embd": embedding, "output": output}
    norms = ["output_norm"]
    for layer in range(LAYERS):
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
        matrices |= {
            f"blk.{layer}.attn_q": matrix(attention, WIDTH, gain=3),
            f"blk.{layer}.attn_k": matrix(attention, WIDTH),
            f"blk.{layer}.attn_v": matrix(attention, WIDTH),
            f"blk.{layer}.attn_output": sparing_the_constant(matrix(WIDTH, attention)),
            f"blk.{layer}.ffn_gate": matrix(FEED_FORWARD, WIDTH),
            f"blk.{layer}.ffn_up": matrix(FEED_FORWARD, WIDTH),
            f"blk.{layer}.ffn_down": sparing_the_constant(matrix(WIDTH, FEED_FORWARD)),
        }
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    for name, weights in matrices.items():
        writer.add_tensor(f"{name}.weight", weights.astype(np.float32))


def write(output: Path, *, heads: int, head_length: int) -> None:
    """A token takes 8 bytes of KV cache for each of `heads * head_length`, and reading that sets the speed."""
    tokens = vocabulary()
    writer = gguf.GGUFWriter(output, "llama")
    add_shape(writer, heads, head_length)
    add_tokenizer(writer, tokens)
    add_tensors(writer, list(tokens), heads * head_length)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
