"""Ollama's store: its manifests, and which of its files llama.cpp cannot use."""

import re
from pathlib import Path

import msgspec
from msgspec import Struct

from supervisor.host.gguf import Header
from supervisor.host.stamps import head_of

_BLOB = re.compile(r"sha256-[0-9a-f]{64}")
_LAYER_PREFIX = "application/vnd.ollama.image."
_OWN_ARCHITECTURES = ("gptoss", "glm4moelite", "qwen25vl", "deepseekocr", "glmocr", "olmo3", "nemotron_h_omni")
_CONVERTED_ITS_OWN_WAY = (
    "gemma3", "gemma3n", "gemma4", "laguna", "lfm2", "llama4", "mistral3", "nemotron_h_moe",
    "qwen35", "qwen35moe", "qwen3next", "qwen3vl", "qwen3vlmoe",
)  # fmt: skip
_PACKED_IN = ("v.", "a.", "mm.", "mtp.")
"""Tensors that llama.cpp wants in a file of their own."""


class _Layer(Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(Struct):
    layers: list[_Layer] | None = None


def read_layers(store: Path, manifest: Path) -> dict[str, Path]:
    """The file of each layer, such as "model" or "projector". Raises OSError or ValueError."""
    try:
        layers = msgspec.json.decode(head_of(manifest), type=_Manifest).layers or []
    except (ValueError, RecursionError):
        raise ValueError("it is not a manifest of Ollama's") from None
    blobs = {layer.media_type.removeprefix(_LAYER_PREFIX): layer.digest.replace(":", "-") for layer in layers}
    return {kind: store / "blobs" / blob for kind, blob in blobs.items() if _BLOB.fullmatch(blob)}


def model_name(store: Path, manifest: Path) -> str:
    """As `ollama run` takes it."""
    name = str(manifest.parent.relative_to(store / "manifests"))
    name = name.removeprefix("registry.ollama.ai/").removeprefix("library/")
    return name if manifest.name == "latest" else f"{name}:{manifest.name}"


def is_blob(file: Path) -> bool:
    return bool(_BLOB.fullmatch(file.name))


def check_blob(header: Header, *, is_for_chat: bool) -> None:
    """Raises ValueError for a model that llama.cpp would refuse or misread."""
    cure = "download the model as a GGUF file, as from Hugging Face"
    architecture, is_from_llama_cpp = header.texts.get("general.architecture"), "general.type" in header.texts
    if (
        architecture in _OWN_ARCHITECTURES
        or (architecture in _CONVERTED_ITS_OWN_WAY and not is_from_llama_cpp)
        or any(name.startswith(_PACKED_IN) for name in header.tensors)
    ):
        raise ValueError(f"it is in Ollama's own format, which llama.cpp does not load; {cure}")
    if is_for_chat and "tokenizer.chat_template" not in header.texts:
        raise ValueError(f"it has no chat template but Ollama's, which llama.cpp does not read; {cure}")
