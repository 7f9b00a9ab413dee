"""What one file is, and which flags it needs."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path

from supervisor.config.models import ollama
from supervisor.host.ggml import CutShortError
from supervisor.host.gguf import Header, as_part, read_header
from supervisor.host.whisper_file import is_multilingual

CHAT_CONTEXT, EMBEDDING_CONTEXT = 16384, 4096
_RANK_POOLING = 4
_CANDIDATE = re.compile(r"(?!\.)(?:.*\.gguf|.*(?:ggml|whisper).*\.bin)", re.IGNORECASE | re.DOTALL)
_QUANTIZATION = r"(?:ud-)?(?:b?fp?\d\d|(?:mx|nv)fp4(?:_moe)?|[it]?q\d\w*)"
_VARIANT_MARKS = re.compile(rf"(?<![a-z0-9])(?:mmproj|model|ud|i1|imat|{_QUANTIZATION})(?![a-z0-9])|[\W_]")
_EMBEDS = re.compile(r"embed|minilm|(?<![a-z0-9])(?:bge|gte|e5)-")
_DRAFT_NAMES = ("mtp-", "dflash-", "eagle3-", "dspark-")
_DRAFT_ARCHITECTURES = ("dflash", "eagle3", "gemma4-assistant")
_HELPER_ARCHITECTURES = ("t5encoder", "wavtokenizer-dec")


class Role(Enum):
    LLAMA = auto()
    WHISPER = auto()
    PROJECTOR = auto()
    LATER_PART = auto()


@dataclass(frozen=True)
class ModelFile:
    path: Path
    real_path: Path
    title: str
    role: Role
    flags: tuple[str, ...] = ()
    width: int = 0
    """Of the embeddings that a model takes, or that a projector gives. 0 if not known."""

    @property
    def family(self) -> str:
        """The title without its quantization."""
        return _VARIANT_MARKS.sub("", self.title.lower())


def may_be_a_model(file_name: str) -> bool:
    return bool(_CANDIDATE.fullmatch(file_name))


def names_a_quantization(folder_name: str) -> bool:
    return bool(re.fullmatch(_QUANTIZATION, folder_name.lower()))


def read_model_file(path: Path, title: str) -> ModelFile:
    """Raises OSError, CutShortError unless the file is whole, or another ValueError that says why it is of no use."""
    if "${" in str(path) or re.search("[\ud800-\udfff]", f"{path}{title}"):
        raise ValueError("its name cannot be written in a config; rename it")
    file = partial(ModelFile, path, real_path := path.resolve(), title)
    if path.suffix.lower() == ".bin":
        # Without -l, whisper-server takes all speech for English.
        return file(Role.WHISPER, ("-l", "auto") if is_multilingual(path) else ())
    if not (header := read_header(path)).is_whole:
        raise CutShortError
    if (part := as_part(path)) and part.number != 1:
        return file(Role.LATER_PART)
    if "mmproj" in title.lower() or any(key.startswith("clip.") for key in header.figures):
        return file(Role.PROJECTOR, width=_projected_width(header))
    _check_that_it_serves(path, header)
    flags = _flags(title.lower(), header)
    if ollama.is_blob(real_path):
        ollama.check_blob(header, is_for_chat={"--embeddings", "--reranking"}.isdisjoint(flags))
    return file(Role.LLAMA, flags, header.figure("embedding_length"))


def _projected_width(header: Header) -> int:
    """In early projectors, which have no general.type, the key means something else."""
    width = header.figure("vision.projection_dim") or header.figure("audio.projection_dim")
    return width if "general.type" in header.texts else 0


def _check_that_it_serves(path: Path, header: Header) -> None:
    architecture = header.texts.get("general.architecture")
    if not header.figure("block_count") or architecture in _HELPER_ARCHITECTURES:
        raise ValueError("it is no language model, but perhaps an adapter or a part of an image model")
    if architecture in _DRAFT_ARCHITECTURES or path.name.startswith(_DRAFT_NAMES):
        raise ValueError("it only drafts for another model; add it to that one with -md")
    if "tokenizer.ggml.tokens" in header.figures and not header.tensors and not as_part(path):
        raise ValueError("it has a vocabulary, but no weights")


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
