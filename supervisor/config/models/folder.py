"""The models that a folder holds now. A look after the first reads only the files that have changed."""

import stat
import time
from pathlib import Path
from typing import NamedTuple

from supervisor.config.models.files import read_model_file
from supervisor.config.models.model import NOT_WHOLE, Model, Verdict, models_on
from supervisor.config.models.shelves import Shelf
from supervisor.config.models.walk import Walk, where_the_models_are
from supervisor.host.file_problems import why_unreadable
from supervisor.host.ggml import CutShortError

MAX_FILES = 5000


class Listing(NamedTuple):
    models: tuple[Model, ...] = ()
    notes: tuple[str, ...] = ()


class _Seen(NamedTuple):
    version: tuple[int, int, int]
    verdict: Verdict
    is_at_rest: bool


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.listing = Listing()
        """What the last `look` found."""
        self.last_step = time.monotonic()
        """When a look last got any further, by which another thread can tell that the disk hangs."""
        self._seen: dict[tuple[Path, str], _Seen] = {}
        """By path and title, since Ollama has one file under several."""
        self._has_looked = False

    def look(self, *, let_settle: bool = False) -> Listing:
        """As `search`, with a note in place of an error. Models that are known to be gone go, and the others stay."""
        try:
            self.listing = self.search(let_settle=let_settle)
        except (FileNotFoundError, NotADirectoryError) as error:
            self.listing = Listing((), (f"{_why_not(Path(error.filename), error)}, so it gives no units for now",))
        except (OSError, ValueError) as error:
            self.listing = Listing(self.listing.models, (_why_not(self.path, error),))
        if not (self._seen or self.listing.notes):
            self.listing = Listing((), (f"the folder {self.path} holds no model",))
        return self.listing

    def search(self, *, let_settle: bool = False) -> Listing:
        """Blocks. Raises OSError or ValueError if the folder cannot be searched.

        With `let_settle`, a file counts only once two looks have found it the same, since a writer may set its size
        first. The first look has nothing to compare with, and takes each file as it is.
        """
        notes: list[str] = []
        root = where_the_models_are(self.path)
        next(root.iterdir(), None)  # raises what the walk would only note
        shelves = [shelf for shelf in Walk(notes.append, self._step).shelves(root) if shelf.files]
        if sum(len(shelf.files) for shelf in shelves) > MAX_FILES:
            raise ValueError(f"it has more than {MAX_FILES} model files; name a folder with fewer")
        models: list[Model] = []
        for shelf in shelves:
            verdicts = {path: self._verdict(path, shelf, let_settle and self._has_looked) for path in shelf.files}
            models += models_on(shelf, verdicts, root, notes.append)
        present = {(path, shelf.title_of(path)) for shelf in shelves for path in shelf.files}
        self._seen = {key: seen for key, seen in self._seen.items() if key in present}
        self._has_looked = True
        return Listing(tuple(models), tuple(notes))

    def _step(self) -> None:
        self.last_step = time.monotonic()

    def _verdict(self, path: Path, shelf: Shelf, let_settle: bool) -> Verdict:
        self._step()
        if path in shelf.being_downloaded:
            return NOT_WHOLE
        title = shelf.title_of(path)
        try:
            seen = self._seen[path, title] = _see(path, title, self._seen.get((path, title)), let_settle)
        except FileNotFoundError:
            return "it points to a file that is not there"
        except OSError as error:  # not remembered, since it may pass
            return (why_unreadable(path) or f"it cannot be read: {error.strerror}").replace(str(path), "it", 1)
        return seen.verdict


def _see(path: Path, title: str, earlier: _Seen | None, let_settle: bool) -> _Seen:
    now = path.stat()
    version = now.st_size, now.st_mtime_ns, now.st_ctime_ns
    is_unchanged = earlier and earlier.version == version
    if not stat.S_ISREG(now.st_mode):
        return _Seen(version, "it is not a file", is_at_rest=True)
    if earlier and is_unchanged and earlier.is_at_rest:
        return earlier
    if earlier and not is_unchanged and not earlier.is_at_rest:
        return _Seen(version, NOT_WHOLE, is_at_rest=False)
    if let_settle and not is_unchanged:  # the last verdict stands for one look, or a `touch` would unload the model
        return _Seen(version, earlier.verdict if earlier else None, is_at_rest=False)
    return _Seen(version, _read(path, title), is_at_rest=True)


def _why_not(folder: Path, error: Exception) -> str:
    cause = getattr(error, "strerror", None) or error
    return f"the folder {why_unreadable(folder, is_folder=True) or f'{folder} cannot be searched: {cause}'}"


def _read(path: Path, title: str) -> Verdict:
    try:
        return read_model_file(path, title)
    except CutShortError:
        return NOT_WHOLE
    except ValueError as error:
        return str(error).replace(str(path), "it")
