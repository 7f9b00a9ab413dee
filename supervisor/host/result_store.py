"""The results of finished jobs, kept for clients that come for them when the server's process is gone.

Each is a private folder with a file for each of its parts, and a manifest that is written last.
"""

import os
import secrets
import shutil
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import anyio
import msgspec
from msgspec import Struct

from supervisor.core.quantities import GIB, MIB
from supervisor.host.blocking import SLOW_DISK, in_thread
from supervisor.host.cache_dir import make_private
from supervisor.host.cache_store import Warn
from supervisor.host.paths import write_atomically

MOST_RESULTS, MOST_BYTES, KEPT_FOR = 1000, 2 * GIB, 7 * 24 * 3600.0
"""For all units together. The oldest go first."""
LARGEST_RESULT = 512 * MIB
EXPIRE_EVERY = 3600.0
CHUNK = MIB
_MANIFEST = "manifest.json"
T = TypeVar("T")


class Part(Struct):
    file: str
    size: int
    headers: dict[str, str]


class Result(Struct, eq=False):
    version: Literal[1]
    unit: str
    job: str
    folder: str
    ended_at: float
    """Unix time."""
    parts: dict[str, Part] = {}

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts.values())


class ResultStore:
    """Whatever reads or adds a result may raise OSError."""

    def __init__(self, root: Path, warn: Warn) -> None:
        self._root, self._warn = root, warn
        self._results: list[Result] = []
        """The oldest first."""
        self._loaded = anyio.Event()
        self._is_failing = False
        self.deletions = 0
        """How often a client has had results forgotten."""

    async def keep_within_limits(self) -> None:
        """Finds what earlier daemons kept, and runs for as long as this one does."""
        with suppress(OSError):
            self._results = await self._on_disk(partial(_load, self._root))
        self._loaded.set()
        while True:
            await self._remove(beyond_limits(self._results, time.time()))
            await anyio.sleep(EXPIRE_EVERY)

    async def of(self, unit: str) -> dict[str, Result]:
        """By job, the oldest first."""
        await self._loaded.wait()
        return {result.job: result for result in self._results if result.unit == unit}

    async def read(self, results: Iterable[Result], name: str) -> dict[str, bytes]:
        """By job: the part of that name, of those that have it."""
        files = {each.job: self._path(each, each.parts[name]) for each in results if name in each.parts}
        return await self._on_disk(partial(_read_those_present, files)) if files else {}

    async def read_chunk(self, result: Result, part: Part, start: int, stop: int) -> bytes:
        return await self._on_disk(partial(_read, self._path(result, part), start, min(stop - start, CHUNK)))

    async def forget(self, unit: str, jobs: Collection[str] | None) -> None:
        """None stands for all."""
        self.deletions += 1
        await self._remove([each for job, each in (await self.of(unit)).items() if jobs is None or job in jobs])

    @asynccontextmanager
    async def draft(self, unit: str, job: str) -> AsyncIterator[Result]:
        """A result to add parts to. Unless it has been kept by the end of the block, it leaves nothing behind."""
        await self._loaded.wait()
        result = Result(1, unit, job, secrets.token_hex(8), time.time())
        try:
            await self._write(partial(make_private, self._root / result.folder))
            yield result
        finally:
            if result not in self._results:
                with anyio.move_on_after(SLOW_DISK, shield=True):
                    await self._remove([result])

    async def add_part(self, draft: Result, name: str, content: AsyncIterable[bytes], headers: dict[str, str]) -> None:
        """Leaves out one that would make the result too large."""
        part, room = Part(secrets.token_hex(4), 0, headers), LARGEST_RESULT - draft.size
        path = self._path(draft, part)
        try:
            async for chunk in content:
                part.size += len(chunk)
                if part.size > room:
                    return
                await self._write(partial(_append, path, chunk))
            if part.size:
                draft.parts[name] = part
        finally:
            if name not in draft.parts:
                await self._write(partial(path.unlink, missing_ok=True))

    async def keep(self, draft: Result) -> None:
        replaced = [each for each in self._results if (each.unit, each.job) == (draft.unit, draft.job)]
        self._results.append(draft)
        await self._remove(replaced)
        await self._write(partial(write_atomically, self._root / draft.folder / _MANIFEST, msgspec.json.encode(draft)))
        self._is_failing = False
        await self._remove(beyond_limits(self._results, time.time()))

    async def _remove(self, results: list[Result]) -> None:
        if results:
            gone = set(results)
            self._results = [each for each in self._results if each not in gone]
            with suppress(OSError):
                await self._write(partial(_delete, [self._root / each.folder for each in results]))

    def _path(self, result: Result, part: Part) -> Path:
        return self._root / result.folder / part.file

    async def _write(self, work: Callable[[], None]) -> None:
        try:
            await self._on_disk(work)
        except OSError as error:
            if not self._is_failing:
                self._warn("state_not_saved", f"the results of jobs cannot be kept in {self._root}: {error}", None)
            self._is_failing = True
            raise

    async def _on_disk(self, work: Callable[[], T]) -> T:
        return await in_thread(f"the disk with {self._root}", work)


def beyond_limits(results: list[Result], now: float) -> list[Result]:
    """`results` has the oldest first."""
    size = 0
    for count, result in enumerate(reversed(results)):
        size += result.size
        if count >= MOST_RESULTS or size > MOST_BYTES or now - result.ended_at > KEPT_FOR:
            return results[: len(results) - count]
    return []


def _load(root: Path) -> list[Result]:
    found = {folder: _intact_result_in(folder) for folder in root.glob("*/")}
    _delete([folder for folder, result in found.items() if not result])
    return sorted(filter(None, found.values()), key=lambda result: result.ended_at)


def _intact_result_in(folder: Path) -> Result | None:
    """After a power cut, its files may be shorter than the manifest says."""
    with suppress(OSError, ValueError):
        result = msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=Result)
        is_whole = all((folder / part.file).stat().st_size == part.size for part in result.parts.values())
        return result if is_whole and result.folder == folder.name else None
    return None


def _delete(folders: list[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _append(path: Path, chunk: bytes) -> None:
    with open(path, "ab", opener=partial(os.open, mode=0o600)) as file:
        file.write(chunk)


def _read(path: Path, start: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(size)


def _read_those_present(files: dict[str, Path]) -> dict[str, bytes]:
    contents = {}
    for job, path in files.items():
        with suppress(FileNotFoundError):
            contents[job] = path.read_bytes()
    return contents
