"""From files to models: one with all its parts, in one revision, and with its projector."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from supervisor.config.models.files import ModelFile, Role
from supervisor.config.models.shelves import Shelf
from supervisor.config.models.walk import Note
from supervisor.host.gguf import as_part

NOT_WHOLE = "it is not whole; its download or copy has not finished"

Verdict = ModelFile | str | None
"""What a file is, or why it is of no use. None for a new file, until it is known to be at rest."""


@dataclass(frozen=True)
class Model:
    file: ModelFile
    place: str
    """What its name is remembered by."""
    short_name: str
    long_name: str
    projector: Path | None = None

    def unit_keys(self) -> dict[str, Any]:
        flags = ["-m", str(self.file.path), *self.file.flags]
        if self.file.role is Role.WHISPER:
            return {"kind": "whisper", "command": ["whisper-server", *flags]}
        return {"command": ["llama-server", *flags, *(["--mmproj", str(self.projector)] if self.projector else [])]}


def models_on(shelf: Shelf, verdicts: Mapping[Path, Verdict], root: Path, note: Note) -> Iterator[Model]:
    files = _usable(shelf, verdicts, note)
    projectors = [file for file in files if file.role is Role.PROJECTOR]
    served_by = {projector: _models_for(projector, files, shelf) for projector in projectors}
    for file in (file for file in files if file.role is not Role.PROJECTOR):
        matching = (projector for projector in projectors if file in served_by[projector])
        best = max(matching, key=lambda each: len(each.family), default=None)
        yield Model(file, str(shelf.place_of(file.path)), *shelf.names_of(file, root), best.path if best else None)
    for path in (each.path for each in projectors if not served_by[each]):
        note(f"left out {path}: it is a projector, and neither its name nor its size picks out a model beside it")


def _models_for(projector: ModelFile, files: list[ModelFile], shelf: Shelf) -> set[ModelFile]:
    """A server does not start with a projector of another width. Only the very same name outweighs that doubt."""
    models = [file for file in files if file.role is Role.LLAMA]
    fitting = [model for model in models if projector.width in (0, model.width) or model.family == projector.family]
    is_one_family = len({model.family for model in fitting}) == 1
    return {model for model in fitting if shelf.may_pair(model, projector, is_one_family=is_one_family)}


def _usable(shelf: Shelf, verdicts: Mapping[Path, Verdict], note: Note) -> list[ModelFile]:
    """The models and projectors, each in its best revision that is whole."""
    by_first_part: dict[Path, Path] = {}
    for path in verdicts:
        by_first_part.setdefault(part.sibling(1) if (part := as_part(path)) else path, path)
    usable: dict[Path, ModelFile] = {}
    for path in by_first_part.values():
        if (verdict := verdicts[path]) is None or shelf.place_of(path) in usable:
            continue
        if isinstance(verdict, str):
            note(f"left out {shelf.shown_as(path)}: {verdict}")
        elif problem := _problem_with_parts(path, verdicts):
            note(f"left out {path}: {problem}")
        elif verdict.role is not Role.LATER_PART:
            usable[shelf.place_of(path)] = verdict
    return list(usable.values())


def _problem_with_parts(path: Path, verdicts: Mapping[Path, Verdict]) -> str | None:
    if not (part := as_part(path)):
        return None
    for number in range(1, part.count + 1):
        if not isinstance(verdict := verdicts.get(part.sibling(number)), ModelFile):
            problem = " is missing, or not whole" if verdict in (None, NOT_WHOLE) else f": {verdict}"
            return f"part {number} of {part.count}{problem}"
    return None
