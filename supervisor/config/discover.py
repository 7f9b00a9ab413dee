"""Units for a folder of GGUF files."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from supervisor.config.generated import GeneratedConfig
from supervisor.config.tables import errors_in
from supervisor.host.gguf import Header, as_part, read_header

MAX_FOLDERS = 20_000
CHAT_CONTEXT, EMBEDDING_CONTEXT = 16384, 4096
_RANK_POOLING = 4
_VARIANT_MARKS = re.compile(r"(?<![a-z0-9])(?:mmproj|model|ud|i1|b?fp?\d\d|mxfp4|[it]?q\d\w*)(?![a-z0-9])|[\W_]")
_EMBEDS = re.compile(r"embed|minilm|(?<![a-z0-9])(?:bge|gte|e5)-")


@dataclass(frozen=True)
class _File:
    path: Path
    name: str
    header: Header

    @property
    def is_projector(self) -> bool:
        return "mmproj" in self.name.lower() or any(key.startswith("clip.") for key in self.header.figures)

    @property
    def family(self) -> str:
        """The name without its quantization."""
        return _VARIANT_MARKS.sub("", self.name.lower())


def discover(folder: Path) -> GeneratedConfig:
    """Raises ConfigError."""
    config = GeneratedConfig()
    with errors_in(str(folder)):
        if not folder.is_dir():
            raise ValueError("it is not a folder")
        root = folder.absolute()
        found = [unit for paths in _gguf_files_by_folder(root, config) for unit in _commands(paths, config)]
        uses = Counter(_slug(model.name) for model, _ in found)
        for model, command in found:
            stem = _slug(model.name)
            if uses[stem] > 1:
                stem = "/".join(map(_slug, (*model.path.parent.relative_to(root).parts, model.name)))
            name, copy = stem, 1
            while name in config.units or name == "all":
                name = f"{stem}-{(copy := copy + 1)}"
            config.units[name] = {"command": command}
        if not found:
            raise ValueError("; ".join(["there is no GGUF model in it", *list(config.warnings)[:5]]))
        config.comment_out_invalid_units()
    return config


def _gguf_files_by_folder(root: Path, config: GeneratedConfig) -> Iterator[list[Path]]:
    """Follows links, but visits no folder twice."""
    seen: set[Path] = set()
    walk = os.walk(root, onerror=lambda error: config.warn(f"{error.filename}: {error.strerror}"), followlinks=True)
    for folder, inner, names in walk:
        if (real := Path(folder).resolve()) in seen:
            inner.clear()
            continue
        seen.add(real)
        if len(seen) > MAX_FOLDERS:
            raise ValueError(f"it has more than {MAX_FOLDERS} folders; name the one with the models")
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        yield [Path(folder, name) for name in sorted(names) if name.lower().endswith(".gguf") and name[0] != "."]


def _commands(paths: list[Path], config: GeneratedConfig) -> Iterator[tuple[_File, list[str]]]:
    files: list[_File] = []
    for path in paths:
        try:
            files += filter(None, [_read(path)])
        except (OSError, ValueError) as error:
            config.warn(f"left out {path}: {str(error).replace(str(path), 'it')}")
    models, projectors = [f for f in files if not f.is_projector], [f for f in files if f.is_projector]
    is_one_family = len({model.family for model in models}) == 1
    unused = {projector.path for projector in projectors}
    for model in models:
        command = ["llama-server", "-m", str(model.path), *_flags(model)]
        matching = [p for p in projectors if (model.family.startswith(p.family) if p.family else is_one_family)]
        if matching:
            command += ["--mmproj", str(max(matching, key=lambda projector: len(projector.family)).path)]
            unused -= {projector.path for projector in matching}
        yield model, command
    for path in sorted(unused):
        config.warn(f"left out {path}: its name does not say which model it is for; add it with --mmproj")


def _read(path: Path) -> _File | None:
    """Returns None for all but the first part of a split model."""
    if "${" in str(path) or re.search("[\ud800-\udfff]", str(path)):
        raise ValueError("its name cannot be written in a config; rename it")
    if not path.is_file():
        raise ValueError("it is not a file, or is a broken link")
    if part := as_part(path):
        needed = range(2, part.count + 1) if part.number == 1 else [1]
        if missing := next((number for number in needed if not part.sibling(number).is_file()), None):
            raise ValueError(f"part {missing} of {part.count} is missing")
        if part.number != 1:
            return None
    file = _File(path, part.model if part else path.stem, read_header(path))
    if not (file.is_projector or file.header.figure("block_count")):
        raise ValueError("it is no language model, but perhaps an adapter or an image model")
    return file


def _flags(model: _File) -> list[str]:
    name, pooling = model.name.lower(), model.header.figure("pooling_type")
    reranks = "rerank" in name or pooling == _RANK_POOLING
    embeds = reranks or pooling or _EMBEDS.search(name)
    most = EMBEDDING_CONTEXT if embeds else CHAT_CONTEXT
    context = str(min(model.header.figure("context_length") or most, most))
    if not embeds:
        return ["-c", context]
    # An input has to fit one batch, and /v1/embeddings refuses a model that does not pool.
    mode = ["--reranking"] if reranks else ["--embeddings", *([] if pooling else ["--pooling", "mean"])]
    return ["-c", context, "-b", context, "-ub", context, *mode]


def _slug(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", name.lower()).strip("-.") or "model"
