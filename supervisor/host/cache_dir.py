"""Saved KV caches on disk: a private folder for each unit, with a manifest of checksums. Every call blocks."""

import mmap
import secrets
import shutil
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from supervisor.core.quantities import GIB
from supervisor.host.paths import write_atomically

DEFAULT_SIZE = 8 * GIB
_CHUNK = 1 << 20
_MANIFEST = "manifest.json"


class Saved(Struct):
    file: str
    conversation: int | None
    tokens: int
    size: int
    crc32: int | None = None
    """None until `CacheDir.close` has checksummed the file."""


class Manifest(Struct):
    version: Literal[1]
    key: str = ""
    """A fingerprint of the model and settings that the caches are valid for."""
    saved: list[Saved] = []
    """Newest first."""
    futile_restores: int = 0
    """How many restores in a row the server did not reuse."""
    bytes_per_token: float = 0.0
    keeping_seconds_per_token: float = 0.0
    """The estimated time to save, checksum and restore."""


@dataclass(frozen=True)
class CacheDir:
    folder: Path
    size: int | None = None
    """The limit in bytes for all units' folders together."""

    def make(self) -> None:
        for folder in (self.folder.parent, self.folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)

    def new_name(self) -> str:
        return f"{secrets.token_hex(8)}.kv"

    def open(self) -> tuple[Manifest, list[str]]:
        """Returns the manifest without its missing or damaged files, and a message for each damaged one."""
        try:
            manifest = msgspec.json.decode((self.folder / _MANIFEST).read_bytes(), type=Manifest)
        except FileNotFoundError:
            return Manifest(1), []
        except (OSError, ValueError) as error:
            return Manifest(1), [f"its manifest cannot be read ({error})"]
        present = [saved for saved in manifest.saved if (self.folder / saved.file).exists()]
        manifest.saved = [saved for saved in present if self._checksum(saved) == saved.crc32 is not None]
        return manifest, [f"{saved.file} is damaged" for saved in present if saved not in manifest.saved]

    def close(self, manifest: Manifest) -> None:
        """Checksums the new files and deletes unlisted ones. Writing the manifest afterwards commits the change."""
        for saved in manifest.saved:
            if saved.crc32 is None:
                (self.folder / saved.file).chmod(0o600)
                saved.crc32 = self._checksum(saved)
        for file in set(self.folder.glob("*.kv")) - {self.folder / saved.file for saved in manifest.saved}:
            file.unlink(missing_ok=True)
        write_atomically(self.folder / _MANIFEST, msgspec.json.encode(manifest))
        self._prune()

    def limit(self) -> int:
        if self.size is not None:
            return self.size
        ours = sum(size for _, size, _ in self._files_of_all_units())
        return min(DEFAULT_SIZE, (shutil.disk_usage(self.folder).free + ours) // 4)

    def _prune(self) -> None:
        room = self.limit()
        for _, size, file in sorted(self._files_of_all_units(), reverse=True):
            if (room := room - size) < 0:
                file.unlink(missing_ok=True)

    def _files_of_all_units(self) -> list[tuple[int, int, Path]]:
        files = []
        for file in self.folder.parent.glob("*/*.kv"):
            with suppress(FileNotFoundError):
                files.append(((stat := file.stat()).st_mtime_ns, stat.st_size, file))
        return files

    def _checksum(self, saved: Saved) -> int | None:
        crc = 0
        # mmap, because malloc would keep a freed buffer of this size for each thread that ever did this.
        buffer = memoryview(mmap.mmap(-1, _CHUNK))
        with suppress(OSError), (self.folder / saved.file).open("rb", buffering=0) as file:
            while size := file.readinto(buffer):
                crc = zlib.crc32(buffer[:size], crc)
            return crc if file.tell() == saved.size else None
        return None
