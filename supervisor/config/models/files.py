"""What one file is, and which flags it needs."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from supervisor.host.ggml import CutShortError
from supervisor.host.gguf import Header, as_part, read_header
from supervisor.host.whisper_file import is_multilingual

CHAT_CONTEXT, EMBEDDING_CONTEXT = 16384, 4096
_RANK_POOLING = 4
_CANDIDATE = re.compile(r"(?!\.)(?:.*\.gguf|.*(?:ggml|whisper).*\.bin)", re.IGNORECASE | re.DOTALL)
_VARIANT_MARKS = re.compile(r"(?<![a-z0-9])(?:mmproj|model|ud|i1|b?fp?\d\d|mxfp4|[it]?q\d\w*)(?![a-z0-9])|[\W_]")
_EMBEDS = re.compile(r"embed|minilm|(?<![a-z0-9])(?:bge|gte|e5)-")
_DRAFT_NAMES = ("mtp-", "dflash-", "eagle3-", "dspark-")
_DRAFT_ARCHITECTURES = ("dflash", "eagle3", "gemma4-assistant")
_HELPER_ARCHITECTURES = ("t5encoder", "wavtokenizer-dec")
_OLLAMA_ARCHITECTURES = ("gptoss", "glm4moelite", "qwen25vl", "deepseekocr", "glmocr")
_PACKED_IN_BY_OLLAMA = ("v.", "a.", "mm.", "mtp.")


class Role(Enum):
    LLAMA = auto()
    WHISPER = auto()
    PROJECTOR = auto()
    LATER_PART = auto()


@dataclass(frozen=True)
class ModelFile:
    path: Path
    real_path: Path
    role: Role
    flags: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return part.model if (part := as_part(self.path)) else self.path.stem

    @property
    def family(self) -> str:
        """The name without its quantization."""
        return _VARIANT_MARKS.sub("", self.name.lower())


def may_be_a_model(file_name: str) -> bool:
    return bool(_CANDIDATE.fullmatch(file_name))


def read_model_file(path: Path) -> ModelFile:
    """Raises OSError, CutShortError unless the file is whole, or another ValueError that says why it is of no use."""
    if "${" in str(path) or re.search("[\ud800-\udfff]", str(path)):
        raise ValueError("its name cannot be written in a config; rename it")
    real_path = path.resolve()
    if path.suffix.lower() == ".bin":
        # Without -l, whisper-server takes all speech for English.
        return ModelFile(path, real_path, Role.WHISPER, ("-l", "auto") if is_multilingual(path) else ())
    name, header = path.stem.lower(), read_header(path)
    if not header.is_whole:
        raise CutShortError
    if (part := as_part(path)) and part.number != 1:
        return ModelFile(path, real_path, Role.LATER_PART)
    if "mmproj" in name or any(key.startswith("clip.") for key in header.figures):
        return ModelFile(path, real_path, Role.PROJECTOR)
    _check_that_it_serves(path, header)
    if real_path.name.startswith("sha256-") and _is_only_for_ollama(header):
        raise ValueError("it is a link to a file in Ollama's own format, which llama.cpp cannot load")
    return ModelFile(path, real_path, Role.LLAMA, _flags(name, header))


def _check_that_it_serves(path: Path, header: Header) -> None:
    architecture = header.texts.get("general.architecture")
    if not header.figure("block_count") or architecture in _HELPER_ARCHITECTURES:
        raise ValueError("it is no language model, but perhaps an adapter or a part of an image model")
    if architecture in _DRAFT_ARCHITECTURES or path.name.startswith(_DRAFT_NAMES):
        raise ValueError("it only drafts for another model; add it to that one with -md")
    if "tokenizer.ggml.tokens" in header.figures and not header.tensors and not as_part(path):
        raise ValueError("it has a vocabulary, but no weights")


def _is_only_for_ollama(header: Header) -> bool:
    is_packed = any(name.startswith(_PACKED_IN_BY_OLLAMA) for name in header.tensors)
    return is_packed or header.texts.get("general.architecture") in _OLLAMA_ARCHITECTURES


def _flags(name: str, header: Header) -> tuple[str, ...]:
    pooling = header.figure("pooling_type")
    reranks = "rerank" in name or pooling == _RANK_POOLING
    embeds = reranks or pooling or _EMBEDS.search(name)
    most = EMBEDDING_CONTEXT if embeds else CHAT_CONTEXT
    context = str(min(header.figure("context_length") or most, most))
    if not embeds:
        return "-c", context
    # An input has to fit one batch, and /v1/embeddings refuses a model that does not pool.
    mode = ["--reranking"] if reranks else ["--embeddings", *([] if pooling else ["--pooling", "mean"])]
    return "-c", context, "-b", context, "-ub", context, *mode
