"""The saved conversations of all units: which there are, whether they are intact, and the limits that they share."""

import math
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from pathlib import Path
from typing import TypeVar

import anyio
import msgspec
from msgspec.structs import replace

from supervisor.core.spec import ServerSpec
from supervisor.host import cache_dir
from supervisor.host.blocking import in_thread
from supervisor.host.cache_dir import Manifest, Saved
from supervisor.host.stamps import exact_stamps, fingerprint

OPEN_TIMEOUT = 10.0
CHECKSUM_TIMEOUT = 100.0
CHECK_HOLDS_FOR = 600.0
"""Seconds for which a file whose size and times are unchanged is not checksummed again."""
T = TypeVar("T")
Warn = Callable[[str, str, str | None], None]
"""Takes a code, a message and a unit."""


@dataclass(eq=False)
class UnitCache:
    """One unit's folder. Changes are made in memory, and reach the disk with the store's next `commit`."""

    store: "CacheStore"
    folder: Path
    manifest: Manifest
    has_changed: bool = False
    cleared_at: float = -math.inf
    being_written: set[str] = field(default_factory=set)
    _checks: dict[str, tuple[object, float]] = field(default_factory=dict)
    """By file: its stamp when it was last checksummed, and when that was."""

    def use_key(self, key: str) -> None:
        """Drops what was saved and measured under another."""
        if (old := self.manifest).key != key:
            self.manifest = Manifest(2, key, unit=old.unit, written_bytes=old.written_bytes, written_on=old.written_on)
            self.has_changed |= bool(old.key)

    @contextmanager
    def new_file(self) -> Iterator[str]:
        """A name for the server to write to. The file is deleted later, unless it has been added."""
        self.being_written.add(name := f"{secrets.token_hex(8)}.kv")
        try:
            yield name
        finally:
            self.being_written.remove(name)
            self.has_changed = True

    def count_written(self, size: int) -> None:
        manifest = self.manifest
        manifest.written_bytes, manifest.written_on = max(self.written_today + size, 0), date.today().isoformat()

    @property
    def written_today(self) -> int:
        return self.manifest.written_bytes if self.manifest.written_on == date.today().isoformat() else 0

    def drop(self, *dropped: Saved) -> None:
        self.manifest.saved = [saved for saved in self.manifest.saved if saved not in dropped]
        self.has_changed |= bool(dropped)
        for saved in dropped:
            self._checks.pop(saved.file, None)

    def clear(self) -> None:
        self.drop(*self.manifest.saved)
        self.cleared_at, self.has_changed = anyio.current_time(), True
        self.manifest.futile_restores, self.manifest.saving_off_until = 0, 0.0

    async def is_intact(self, saved: Saved) -> bool:
        """Drops a file that is damaged or gone. Raises OSError if the disk hangs."""
        if saved.crc32 is None:  # written a moment ago
            return True
        is_there, crc = await self._with_file(saved, partial(self._checksum_unless_checked, saved))
        if crc != saved.crc32 and saved in self.manifest.saved:
            self.drop(saved)
            if is_there:
                message = f"a saved cache is dropped, because {saved.file} is damaged"
                self.store.warn("cache_damaged", message, self.manifest.unit)
        return saved in self.manifest.saved

    async def seal_new_files(self) -> None:
        """Checksums them. Only then does each replace the earlier copies of its conversation."""
        for new in [saved for saved in self.manifest.saved if saved.crc32 is None]:
            _, new.crc32 = await self._with_file(new, partial(self._checksum_unless_checked, new))
            if new.crc32 is None:
                self.drop(new)
            elif new in self.manifest.saved:
                shorter = (old for old in self.manifest.saved if old is not new and old.tokens <= new.tokens)
                self.drop(*(old for old in shorter if old.conversation.is_continued_by(new.chain)))
                self.has_changed = True

    async def write_if_changed(self) -> None:
        if not self.has_changed:
            return
        on_disk = partial(in_thread, f"the disk with {self.folder}")
        present = await on_disk(partial(cache_dir.files_in, self.folder))
        strays = present - self.being_written - {saved.file for saved in self.manifest.saved}
        sealed = [saved for saved in self.manifest.saved if saved.crc32 is not None]
        content, self.has_changed = msgspec.json.encode(replace(self.manifest, saved=sealed)), False
        try:
            await on_disk(partial(cache_dir.write_manifest, self.folder, content, strays))
        except BaseException:
            self.has_changed = True
            raise

    def _checksum_unless_checked(self, saved: Saved) -> tuple[bool, int | None]:
        """Whether the file is there, and its checksum. Blocks."""
        if not (file := self.folder / saved.file).exists():
            return False, None
        if saved.crc32 is None:
            file.chmod(0o600)
        stamp, (known, checked_at) = exact_stamps([file]), self._checks.get(saved.file, (None, -math.inf))
        if saved.crc32 is not None and stamp == known and time.monotonic() < checked_at + CHECK_HOLDS_FOR:
            return True, saved.crc32
        if (crc := cache_dir.checksum(file, saved.size)) == saved.crc32 or saved.crc32 is None:
            self._checks[saved.file] = stamp, time.monotonic()
        return True, crc

    async def _with_file(self, saved: Saved, work: Callable[[], T]) -> T:
        return await in_thread(f"the disk with {self.folder / saved.file}", work, CHECKSUM_TIMEOUT)


class CacheStore:
    def __init__(self, root: Path, limits: Callable[[], ServerSpec], warn: Warn) -> None:
        self._root, self._limits, self.warn = root, limits, warn
        self._caches: dict[Path, UnitCache] | None = None
        self._default_size = cache_dir.DEFAULT_SIZE
        self._committing = anyio.Lock()
        self._is_failing = False

    @property
    def size(self) -> int:
        return self._default_size if (given := self._limits().cache_size) is None else given

    @property
    def writes_a_day(self) -> int:
        return self._limits().cache_writes

    @property
    def written_today(self) -> int:
        return sum(cache.written_today for cache in (self._caches or {}).values())

    async def open(self, unit: str) -> UnitCache:
        """Makes its folder, if that is not there. Raises OSError."""
        folder = self.folder_of(unit)
        await self._at_the_root(partial(cache_dir.make_private, folder))
        cache = (await self.caches()).setdefault(folder, UnitCache(self, folder, Manifest(2)))
        cache.manifest.unit = unit
        return cache

    def folder_of(self, unit: str) -> Path:
        return self._root / fingerprint(unit)

    async def caches(self) -> dict[Path, UnitCache]:
        """By folder, also of units that have left the config. Raises OSError."""
        if self._caches is None:
            manifests = await self._at_the_root(partial(cache_dir.read_manifests, self._root))
            if self._caches is None:
                self._caches = {folder: self._cache_from(folder, read) for folder, read in manifests.items()}
                await self._measure_the_disk()
        return self._caches

    def _cache_from(self, folder: Path, manifest: Manifest | str) -> UnitCache:
        if isinstance(manifest, Manifest):  # with none listed, a daemon may have been killed before it listed any
            return UnitCache(self, folder, manifest, has_changed=not manifest.saved)
        self.warn("cache_damaged", f"saved caches are dropped: the manifest in {folder} is damaged ({manifest})", None)
        return UnitCache(self, folder, Manifest(2), has_changed=True)

    async def commit(self) -> OSError | None:
        """Checksums new files, deletes the least recently used as far as needed, and lists the rest. Never raises."""
        async with self._committing:
            caches = list((self._caches or {}).values())
            if not any(cache.has_changed for cache in caches):
                return None
            failures = [await _failure_of(cache.seal_new_files) for cache in caches]
            failures.append(await _failure_of(self._measure_the_disk))
            self._drop_beyond_size(caches)
            failures += [await _failure_of(cache.write_if_changed) for cache in caches]
            if (failure := next(filter(None, failures), None)) and not self._is_failing:
                self.warn("cache_not_saved", f"conversations cannot be saved for after a restart: {failure}", None)
            self._is_failing = bool(failure)
            return failure

    def _drop_beyond_size(self, caches: list[UnitCache]) -> None:
        room, files = self.size, [(cache, saved) for cache in caches for saved in cache.manifest.saved]
        for cache, saved in sorted(files, key=lambda pair: -pair[1].used_at):
            if saved.size > room:
                cache.drop(saved)
            else:
                room -= saved.size

    async def _measure_the_disk(self) -> None:
        in_use = sum(saved.size for cache in (self._caches or {}).values() for saved in cache.manifest.saved)
        if self._limits().cache_size is None:
            self._default_size = await self._at_the_root(partial(cache_dir.default_size, self._root, in_use))

    async def _at_the_root(self, work: Callable[[], T]) -> T:
        return await in_thread(f"the disk with {self._root}", work, OPEN_TIMEOUT)


async def _failure_of(work: Callable[[], Awaitable[None]]) -> OSError | None:
    """One unit's folder may be gone, which must not keep the others from being written."""
    try:
        await work()
    except OSError as error:
        return error
    return None
