"""What kind of model a unit runs: from the file's header, or failing that from its name."""

import re
from functools import lru_cache
from pathlib import Path

from supervisor.engines.llama import flags as f
from supervisor.engines.llama.engine import LlamaEngine
from supervisor.host.gguf import read_header
from supervisor.host.stamps import Stamp, stamps
from supervisor.recorder.advice.facts import Model

I_QUANTS = {
    19: "IQ2_XXS", 20: "IQ2_XS", 22: "IQ3_XS", 23: "IQ3_XXS", 24: "IQ1_S",
    26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M", 31: "IQ1_M",
}  # fmt: skip
"""By `general.file_type`. The IQ4 types are left out: they need no codebook, and are quick on a CPU."""
_I_QUANT_NAME = re.compile(r"IQ[123]_(?:XXS|XS|S|M)")
_EXPERTS_NAME = re.compile(r"\bA\d+(?:\.\d+)?B|\dX\d+B|MOE|GPT-OSS")


def model_of(engine: LlamaEngine) -> Model:
    name = engine.flags.value(f.MODEL) or engine.flags.value(f.HF_FILE) or engine.flags.value(f.HF_REPO) or ""
    helpers = {engine.command.resolve(engine.flags.value(flag) or "") for flag in (f.DRAFT_MODEL, f.MMPROJ)}
    try:
        parts = stamps([file for file in engine.model_files() if file not in helpers])
        return _from_header(tuple(parts)) if parts else _from_name(name)
    except (OSError, ValueError):
        return _from_name(name)


@lru_cache(maxsize=64)
def _from_header(parts: tuple[Stamp, ...]) -> Model:
    header = read_header(Path(parts[0][0]))
    return Model(
        size=sum(size for _, size, _ in parts),
        layers=header.figure("block_count"),
        vocabulary=header.figure("ggml.tokens"),
        width=header.figure("embedding_length"),
        feed_forward=header.figure("feed_forward_length"),
        has_experts=header.figure("expert_count") > 1,
        i_quant=I_QUANTS.get(header.figure("file_type")),
    )


def _from_name(path: str) -> Model:
    name = Path(path).name.upper()
    quant = _I_QUANT_NAME.search(name)
    return Model(has_experts=bool(_EXPERTS_NAME.search(name)), i_quant=quant[0] if quant else None)
