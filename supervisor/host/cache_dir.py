"""Saved KV caches on disk: a private folder for each unit, with a manifest of checksums. Every call blocks."""

import mmap
import shutil
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, field

from supervisor.core.cache_policy import Costs
from supervisor.core.conversations import Chain, Conversation
from supervisor.core.quantities import GIB
from supervisor.host.paths import write_atomically

DEFAULT_SIZE = 8 * GIB
_CHUNK = 1 << 20
_MANIFEST = "manifest.json"


class Saved(Struct, eq=False):
    file: str
    tokens: int
    size: int
    crc32: int | None = None
    """None until the file has been checksummed, and only then is it listed on disk."""
    chain: Chain = Chain()
    """Version 1 has none."""
    prompt_tokens: int = 0
    client: str | None = None
    used_at: float = 0.0
    """Unix time."""
    saved_on: str = ""
    """The date, which some chat templates put at the top of the prompt."""

    @property
    def conversation(self) -> Conversation:
        return Conversation(self.chain, self.prompt_tokens, self.tokens)


class Manifest(Struct):
    version: Literal[1, 2]
    key: str = ""
    """A fingerprint of the model and settings that the caches are valid for."""
    saved: list[Saved] = []
    futile_restores: int = 0
    """How many restores in a row, each for the next turn of its conversation, the server did not reuse."""
    saving_off_until: float = 0.0
    """Unix time. The server cannot save, or did not reuse what was restored."""
    costs: Costs = field(default_factory=Costs)
    unit: str = ""
    restores: int = 0
    seconds_saved: float = 0.0
    written_bytes: int = 0
    written_on: str = ""
    """The date that `written_bytes` is of."""

    @property
    def is_saving_off(self) -> bool:
        return time.time() < self.saving_off_until


def make_private(folder: Path) -> None:
    for each in (folder.parent, folder):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
        each.chmod(0o700)


def read_manifests(root: Path) -> dict[Path, Manifest | str]:
    """By folder: its manifest without the files that are gone, or why that cannot be read."""
    return {folder: _read_manifest(folder / _MANIFEST) for folder in root.glob("*/")}


def _read_manifest(file: Path) -> Manifest | str:
    try:
        manifest = msgspec.json.decode(file.read_bytes(), type=Manifest)
        present = files_in(file.parent)
        manifest.saved = [saved for saved in manifest.saved if saved.file in present and saved.crc32 is not None]
        for saved in (saved for saved in manifest.saved if not saved.used_at):
            with suppress(FileNotFoundError):
                saved.used_at = (file.parent / saved.file).stat().st_mtime
    except FileNotFoundError:
        return Manifest(2)
    except (OSError, ValueError) as error:
        return str(error)
    manifest.version = 2
    return manifest


def files_in(folder: Path) -> set[str]:
    return {file.name for file in folder.glob("*.kv")}


def write_manifest(folder: Path, content: bytes, to_delete: Iterable[str]) -> None:
    """Deletes first, since the disk may be full."""
    for name in to_delete:
        (folder / name).unlink(missing_ok=True)
    write_atomically(folder / _MANIFEST, content)


def default_size(root: Path, in_use: int) -> int:
    return min(DEFAULT_SIZE, (shutil.disk_usage(root).free + in_use) // 4) if root.exists() else DEFAULT_SIZE


def checksum(file: Path, size: int) -> int | None:
    """None if the file cannot be read, or has another size."""
    crc = 0
    # mmap, because malloc would keep a freed buffer of this size for each thread that ever did this.
    buffer = memoryview(mmap.mmap(-1, _CHUNK))
    with suppress(OSError), file.open("rb", buffering=0) as opened:
        while count := opened.readinto(buffer):
            crc = zlib.crc32(buffer[:count], crc)
        return crc if opened.tell() == size else None
    return None
