"""Looks into the folders of `models_dir`, each on a thread of its own, because one may be on a mount that hangs."""

import math
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup

from supervisor.config.models import names
from supervisor.config.models.folder import Listing, ModelFolder
from supervisor.config.models.units import files_used_by, with_found_units
from supervisor.core.spec import Config, UnitSpec
from supervisor.host.blocking import DISK_TIMEOUT, SLOW_DISK, HungError, in_thread
from supervisor.runtime.bus import Bus
from supervisor.runtime.feed import Signal
from supervisor.runtime.unit_files import with_files_of

SHORTEST_PAUSE, LONGEST_PAUSE = 2.0, 60.0
HANGS_AFTER = 5.0
"""Seconds in which a look gets no further."""
MOST_OF_A_CORE = 0.02
"""A large tree is looked at less often, so that it takes no more than this."""


class _Completed(NamedTuple):
    written: Config | None
    listings: list[Listing]
    config: Config


class _Watched:
    def __init__(self, path: str) -> None:
        self._folder = ModelFolder(Path(path))
        self._finished: anyio.Event | None = None
        self._costs = (0.0, 0.0)

    @property
    def cost(self) -> float:
        """The seconds of CPU time that a look takes, when it has no new file to read."""
        return min(self._costs)

    async def look(self, tasks: TaskGroup, let_settle: bool) -> Listing:
        """A look that hangs, or takes very long, goes on. Until it ends, the folder has the models that it had."""
        if not (finished := self._finished):
            finished = self._finished = anyio.Event()
            self._folder.last_step = time.monotonic()
            tasks.start_soon(self._look_to_the_end, finished, let_settle)
        with anyio.move_on_after(DISK_TIMEOUT):
            while not finished.is_set():
                if (patience := self._folder.last_step + HANGS_AFTER - time.monotonic()) <= 0:
                    note = f"the folder {self._folder.path} does not answer, so its units stay as they are for now"
                    return self._folder.listing._replace(notes=(*self._folder.listing.notes, note))
                with anyio.move_on_after(patience):
                    await finished.wait()
        return self._folder.listing

    async def _look_to_the_end(self, finished: anyio.Event, let_settle: bool) -> None:
        def look() -> None:
            self._folder.look(let_settle=let_settle)
            self._costs = (self._costs[-1], time.thread_time())

        with suppress(HungError):  # no thread could be had
            await in_thread(f"the models in {self._folder.path}", look, math.inf)
        self._finished = None
        finished.set()


class ModelFolders:
    def __init__(self, state_dir: Path, bus: Bus, tasks: TaskGroup) -> None:
        self._state_dir, self._bus, self._tasks = state_dir, bus, tasks
        self._watched: dict[str, _Watched] = {}
        self._has_folders = Signal()
        self._names = self._read_names()
        self._files_of: dict[str, set[Path]] = {}
        """By configured unit, as last known."""
        self._last = _Completed(None, [], Config({}))

    async def until_next_look(self) -> None:
        if not self._watched:
            await self._has_folders.wait()
        affordable = sum(each.cost for each in self._watched.values()) / MOST_OF_A_CORE
        await anyio.sleep(min(max(SHORTEST_PAUSE, affordable), LONGEST_PAUSE))

    async def complete(self, written: Config, *, let_settle: bool = False) -> Config:
        """Adds the units that the folders give now, and warns of each note that is new. Raises HungError."""
        listings = await self._look(written.server.models_dir, let_settle)
        if written is self._last.written and listings == self._last.listings:
            return self._last.config
        config = await self._with_units(written, listings) if listings else written
        for note in dict.fromkeys(config.notes):
            if note not in self._last.config.notes:
                self._bus.warn("models_dir", note)
        self._last = _Completed(written, listings, config)
        return config

    async def _look(self, paths: tuple[str, ...], let_settle: bool) -> list[Listing]:
        self._watched = {path: self._watched.get(path) or _Watched(path) for path in paths}
        if paths:
            self._has_folders.fire()
        listings = dict.fromkeys(paths, Listing())

        async def look(path: str) -> None:
            listings[path] = await self._watched[path].look(self._tasks, let_settle)

        async with anyio.create_task_group() as tasks:
            for path in listings:
                tasks.start_soon(look, path)
        return list(listings.values())

    async def _with_units(self, written: Config, listings: list[Listing]) -> Config:
        named = names.give_names((model for listing in listings for model in listing.models), self._names)
        await self._remember(names.to_remember(named, self._names))
        notes = [note for listing in listings for note in listing.notes]
        add = partial(with_found_units, written, named, await self._files_used(written), notes)
        return await in_thread("the disk with the programs for models_dir", add)

    async def _files_used(self, written: Config) -> set[Path]:
        self._files_of = {name: self._files_of.get(name, set()) for name in written.units}

        async def ask(spec: UnitSpec) -> None:
            with anyio.move_on_after(SLOW_DISK), suppress(OSError, ValueError):
                self._files_of[spec.name] = await with_files_of(spec.name, partial(files_used_by, spec))

        async with anyio.create_task_group() as tasks:
            for spec in written.units.values():
                tasks.start_soon(ask, spec)
        return set().union(*self._files_of.values())

    def _read_names(self) -> dict[str, str]:
        try:
            return names.read_names(self._state_dir)
        except (OSError, ValueError) as error:
            path = self._state_dir / names.FILE_NAME
            self._bus.warn("state_unreadable", f"{path} cannot be read ({error}), so models are named anew")
            return {}

    async def _remember(self, new: dict[str, str]) -> None:
        if new != self._names:
            self._names, path = new, self._state_dir / names.FILE_NAME
            try:
                await in_thread(f"the disk with {path}", partial(names.write_names, self._state_dir, new), HANGS_AFTER)
            except OSError as error:
                self._bus.warn("state_not_saved", f"{path} cannot be written: {error}")
