"""Files that belong together, and what their models are called, in each layout that we know."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from supervisor.config.models.files import ModelFile, Role, may_be_a_model
from supervisor.host.gguf import as_part

_CONTROL_FILES = (".aria2", ".st", ".lftp-pget-status", ".part")
"""What aria2, axel, lftp and browsers keep beside a file until it is whole. It may have its full size long before."""
_QUANTIZATION = re.compile(r"[-.](\w+)$")


@dataclass
class Shelf:
    """The files of a plain folder, and of its folders such as `Q4_K_M`. A projector among them may be for a model."""

    folder: Path
    files: list[Path] = field(default_factory=list)
    being_downloaded: set[Path] = field(default_factory=set)

    def add(self, folder: Path, names: list[str]) -> None:
        present = set(names)
        for name in sorted(filter(may_be_a_model, names)):
            self.files.append(folder / name)
            if any(name + suffix in present for suffix in _CONTROL_FILES):
                self.being_downloaded.add(folder / name)

    def title_of(self, file: Path) -> str:
        """What a file is called, without its extension or the number of its part."""
        return part.model if (part := as_part(file)) else file.stem

    def place_of(self, file: Path) -> Path:
        """The same for every revision of a file."""
        return file

    def shown_as(self, file: Path) -> Path:
        """By which its owner knows a file."""
        return file

    def names_of(self, model: ModelFile, root: Path) -> tuple[str, str]:
        """A name for its unit, and a longer one in case another model wants the first."""
        name = _short_name(model)
        return name, "/".join((*map(_slug, model.path.parent.relative_to(root).parts), name))

    def may_pair(self, model: ModelFile, projector: ModelFile, *, is_one_family: bool) -> bool:
        """To go by their names. Many a projector's has only a part of its model's, or none of it."""
        if is_one_family:
            return projector.family in model.family
        return bool(projector.family) and model.family.startswith(projector.family)


class Repository(Shelf):
    """All snapshots of a repository in Hugging Face's cache, the current one first."""

    def place_of(self, file: Path) -> Path:
        return self.folder.joinpath(*file.relative_to(self.folder / "snapshots").parts[1:])

    def names_of(self, model: ModelFile, root: Path) -> tuple[str, str]:
        """As llama-server's -hf and its router have it."""
        repository = self.folder.name.removeprefix("models--").replace("--", "/")
        long_name = f"{repository}:{_short_name(model)}"
        if model.role is Role.WHISPER:
            return _short_name(model), long_name
        tag = _QUANTIZATION.search(model.title)
        return f"{repository}:{tag[1].upper()}" if tag else repository, long_name

    def may_pair(self, model: ModelFile, projector: ModelFile, *, is_one_family: bool) -> bool:
        return is_one_family or super().may_pair(model, projector, is_one_family=False)


class OllamaModel(Shelf):
    """The blobs of one manifest, the model's first. The manifest stands in for the folder."""

    def __init__(self, manifest: Path, name: str, blobs: list[Path]) -> None:
        super().__init__(manifest, blobs)
        self._name = name

    def title_of(self, file: Path) -> str:
        return self._name

    def place_of(self, file: Path) -> Path:
        return self.folder if file == self.files[0] else file

    def shown_as(self, file: Path) -> Path:
        return self.folder

    def names_of(self, model: ModelFile, root: Path) -> tuple[str, str]:
        return self._name, f"ollama/{self._name}"


def _short_name(model: ModelFile) -> str:
    name = _slug(model.title)
    if model.role is Role.WHISPER:
        name = re.sub(r"^ggml-|-ggml$", "", name)
        return name if "whisper" in name else f"whisper-{name}"
    return name


def _slug(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", name.lower()).strip("-.") or "model"
