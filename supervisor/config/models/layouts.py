"""Where the files are in a plain folder, in Hugging Face's cache and in LM Studio's home. Lists folders only."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from supervisor.config.models.files import ModelFile, Role, may_be_a_model
from supervisor.host.stamps import head_of

MAX_FOLDERS = 20_000
_CONTROL_FILES = (".aria2", ".st", ".lftp-pget-status", ".part")
"""What aria2, axel, lftp and browsers keep beside a file until it is whole. It may have its full size long before."""
_REPOSITORY = re.compile(r"models--(.+)")
_OTHER_REPOSITORIES = ("datasets--", "spaces--")
_LM_STUDIO_HOMES = (".lmstudio", "lm-studio")
_QUANTIZATION = re.compile(r"[-.](\w+)$")
_OLLAMA = "it is Ollama's store, whose files are often in a format that only Ollama loads; download the models as GGUF"

Note = Callable[[str], None]


@dataclass
class Shelf:
    """Files that belong together, so that a projector among them may be for a model among them."""

    folder: Path
    files: list[Path] = field(default_factory=list)
    being_downloaded: set[Path] = field(default_factory=set)

    def add(self, folder: Path, names: list[str]) -> None:
        present = set(names)
        for name in sorted(filter(may_be_a_model, names)):
            self.files.append(folder / name)
            if any(name + suffix in present for suffix in _CONTROL_FILES):
                self.being_downloaded.add(folder / name)

    def place_of(self, file: Path) -> Path:
        """The same for every revision of a file."""
        return file

    def names_of(self, model: ModelFile, root: Path) -> tuple[str, str]:
        """A name for its unit, and a longer one in case another model wants the first."""
        name = _short_name(model)
        return name, "/".join((*map(_slug, self.folder.relative_to(root).parts), name))

    def may_pair(self, model: ModelFile, projector: ModelFile, *, is_one_family: bool) -> bool:
        return model.family.startswith(projector.family) if projector.family else is_one_family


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
        tag = _QUANTIZATION.search(model.name)
        return f"{repository}:{tag[1].upper()}" if tag else repository, long_name

    def may_pair(self, model: ModelFile, projector: ModelFile, *, is_one_family: bool) -> bool:
        return is_one_family or super().may_pair(model, projector, is_one_family=False)


def where_the_models_are(folder: Path) -> Path:
    """The folder itself, unless it is LM Studio's home."""
    if (settings := folder / "settings.json").is_file():
        with suppress(OSError, ValueError, RecursionError, LookupError, TypeError):
            return Path(folder, json.loads(head_of(settings))["downloadsFolder"])
    return folder / "models" if folder.name in _LM_STUDIO_HOMES and (folder / "models").is_dir() else folder


class Walk:
    """Follows links, but visits no folder twice. Raises ValueError if there are too many."""

    def __init__(self, note: Note, on_step: Callable[[], None]) -> None:
        self._note, self._on_step = note, on_step
        self._visited: set[tuple[int, int]] = set()

    def shelves(self, root: Path) -> Iterator[Shelf]:
        for folder, inner, names in self._folders(root):
            if _REPOSITORY.fullmatch(folder.name) and "snapshots" in inner:
                inner.clear()
                yield self._repository(folder)
                continue
            if "blobs" in inner and "manifests" in inner:
                inner[:] = [name for name in inner if name not in ("blobs", "manifests")]
                self._note(f"left out {folder}: {_OLLAMA}")
            (shelf := Shelf(folder)).add(folder, names)
            yield shelf

    def _repository(self, folder: Path) -> Repository:
        """A snapshot has only the files that were fetched at its revision, so an older one may have others."""
        repository, current = Repository(folder), ""
        with suppress(OSError):
            current = head_of(folder / "refs/main").decode(errors="replace").strip()
        try:
            snapshots = [each for each in (folder / "snapshots").iterdir() if each.is_dir()]
            snapshots.sort(key=lambda each: (each.name != current, -each.stat().st_mtime_ns, each.name))
        except OSError as error:
            self._cannot_read(error)
            return repository
        for snapshot in snapshots:
            for inside, _, names in self._folders(snapshot):
                repository.add(inside, names)
        return repository

    def _folders(self, top: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
        """As `os.walk`, which recurses and so fails on a deep tree. The caller may shorten the list of inner ones."""
        waiting = [top]
        while waiting:
            self._on_step()
            try:
                inner, names = self._entries(folder := waiting.pop())
            except OSError as error:
                self._cannot_read(error)
                continue
            yield folder, inner, names
            waiting += (folder / name for name in sorted(inner, reverse=True))

    def _entries(self, folder: Path) -> tuple[list[str], list[str]]:
        """The names of its folders and of its files; none on a second visit."""
        inner: list[str] = []
        names: list[str] = []
        if (identity := ((stat := folder.stat()).st_dev, stat.st_ino)) in self._visited:
            return inner, names
        self._visited.add(identity)
        if len(self._visited) > MAX_FOLDERS:
            raise ValueError(f"it has more than {MAX_FOLDERS} folders; name the one with the models")
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith((".", *_OTHER_REPOSITORIES)):
                    (inner if _is_folder(entry) else names).append(entry.name)
        return inner, names

    def _cannot_read(self, error: OSError) -> None:
        self._note(f"left out {error.filename}: {error.strerror}")


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        return entry.is_dir()
    return False


def _short_name(model: ModelFile) -> str:
    name = _slug(model.name)
    if model.role is Role.WHISPER:
        name = re.sub(r"^ggml-|-ggml$", "", name)
        return name if "whisper" in name else f"whisper-{name}"
    return name


def _slug(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", name.lower()).strip("-.") or "model"
