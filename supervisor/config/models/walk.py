"""Where the files are in a plain folder, in Hugging Face's cache, and in LM Studio's and Ollama's. Opens no model."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from supervisor.config.models import ollama
from supervisor.config.models.files import names_a_quantization
from supervisor.config.models.shelves import OllamaModel, Repository, Shelf
from supervisor.host.stamps import head_of

MAX_FOLDERS = 20_000
_OTHER_REPOSITORIES = ("datasets--", "spaces--")
_LM_STUDIO_HOMES = (".lmstudio", "lm-studio")

Note = Callable[[str], None]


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
        self._visited: set[str] = set()

    def shelves(self, root: Path) -> list[Shelf]:
        """A large model lies in a folder such as `Q4_K_M`, and its projector in the one above."""
        shelves: list[Shelf] = []
        plain: dict[Path, Shelf] = {}
        for folder, inner, names in self._folders(root):
            if folder.name.startswith("models--") and "snapshots" in inner:
                inner.clear()
                shelves.append(self._repository(folder))
                continue
            if "blobs" in inner and "manifests" in inner:
                inner[:] = [name for name in inner if name not in ("blobs", "manifests")]
                shelves += self._ollama_models(folder)
            above = plain.get(folder.parent) if names_a_quantization(folder.name) else None
            if above and not any("mmproj" in name.lower() for name in names):
                above.add(folder, names)
            else:
                plain[folder] = Shelf(folder)
                plain[folder].add(folder, names)
                shelves.append(plain[folder])
        return shelves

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

    def _ollama_models(self, store: Path) -> Iterator[OllamaModel]:
        folders = self._folders(store / "manifests")
        for manifest in (folder / name for folder, _, names in folders for name in sorted(names)):
            try:
                layers = ollama.read_layers(store, manifest) if manifest.is_file() else {}
            except (OSError, ValueError) as error:
                self._note(f"left out {manifest}: {getattr(error, 'strerror', None) or error}")
                continue
            if "model" not in layers or "adapter" in layers:
                self._note(f"left out {manifest}: it is in Ollama's cloud, is not GGUF, or needs an adapter")
                continue
            name = ollama.model_name(store, manifest)
            if "system" in layers or "messages" in layers:
                self._note(f"{name} does not get the system prompt or the messages that Ollama has for it")
            yield OllamaModel(manifest, name, [layers[kind] for kind in ("model", "projector") if kind in layers])

    def _folders(self, top: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
        """As `os.walk`, but with no recursion for a deep tree to exhaust. The caller may shorten `inner`."""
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
        if (real := os.path.realpath(folder)) in self._visited:
            return inner, names
        self._visited.add(real)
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
