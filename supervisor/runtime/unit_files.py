"""Looks at each unit's program and model on a thread, because one unit's may be on a mount that hangs."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from supervisor.core.crash import Crash
from supervisor.core.spec import Config, UnitSpec
from supervisor.core.unit import Definition
from supervisor.engines.base import Engine, Unserved
from supervisor.engines.registry import engine_for
from supervisor.host.blocking import SLOW_DISK, in_thread

T = TypeVar("T")
LOOK_FOR_MISSING_EVERY, WAIT_FOR_MISSING = 1.0, 0.1


class Examined(NamedTuple):
    engine: Engine
    definition: Definition
    notes: list[str]


async def with_files_of(unit: str, work: Callable[[], T]) -> T:
    return await in_thread(f"the disk with the files of {unit}", work)


async def with_file_problems(crash: Crash, engine: Engine) -> Crash:
    """A server says "Permission denied", but not which folder keeps it out."""
    with anyio.move_on_after(SLOW_DISK), suppress(OSError):
        problems = await with_files_of(engine.spec.name, engine.file_problems)
        return replace(crash, evidence=tuple(dict.fromkeys((*crash.evidence, *problems))))
    return crash


async def why_doomed(engine: Engine, path: str) -> Unserved | None:
    """Why a POST cannot succeed. Only one that the command rules out waits for the disk, and in doubt it is let by."""

    def look_again() -> Unserved | None:
        current = engine_for(engine.spec)  # its config.ini may have changed
        return None if current.may_serve_more() else current.why_unserved(path)

    if engine.why_unserved(path):
        with anyio.move_on_after(SLOW_DISK), suppress(OSError):
            return await with_files_of(engine.spec.name, look_again)
    return None


async def examine_all(config: Config, last_identity: Callable[[UnitSpec], str]) -> dict[str, Examined]:
    """A unit whose disk is slow is taken to have the files that it last had. Raises HungError."""
    specs = config.units.values()
    engines = await in_thread("the disk with llama.cpp's config", lambda: [engine_for(spec) for spec in specs])
    slow = [f"its disk has not answered within {SLOW_DISK:g} s, so its files are checked when it starts"]

    def as_it_was(engine: Engine) -> Definition:
        return Definition(engine.spec, engine.traits, last_identity(engine.spec), downloads=engine.to_download)

    examined = {engine.spec.name: Examined(engine, as_it_was(engine), slow) for engine in engines}

    async def examine(engine: Engine) -> None:
        def look() -> Examined:
            return Examined(engine, engine.definition(), engine.notes(has_config_file=not config.standalone_unit))

        with anyio.move_on_after(SLOW_DISK), suppress(OSError):
            examined[engine.spec.name] = await with_files_of(engine.spec.name, look)

    async with anyio.create_task_group() as tasks:
        for engine in engines:
            tasks.start_soon(examine, engine)
    return examined


class Rechecker:
    """Looks again at the files of units that are about to start, so that none starts with an outdated profile."""

    def __init__(self, tasks: TaskGroup, on_checked: Callable[[Engine, Definition], None]) -> None:
        self._tasks, self._on_checked = tasks, on_checked
        self._under_way: dict[str, anyio.Event] = {}
        self._looked_for_missing_at = -math.inf

    async def recheck(self, specs: Iterable[UnitSpec]) -> None:
        """Waits for `SLOW_DISK` at most. A slower check goes on, and still reports."""
        new = {spec.name: spec for spec in specs if spec.name not in self._under_way}
        for name, spec in new.items():
            self._under_way[name] = anyio.Event()
            self._tasks.start_soon(self._check, spec)
        with anyio.move_on_after(SLOW_DISK):
            for done in [self._under_way[name] for name in new]:
                await done.wait()

    async def look_for_missing(self, specs: Iterable[UnitSpec]) -> None:
        """For units that lack a file and that nobody has asked for, so it holds up no other unit for long."""
        if anyio.current_time() >= self._looked_for_missing_at + LOOK_FOR_MISSING_EVERY:
            self._looked_for_missing_at = anyio.current_time()
            with anyio.move_on_after(WAIT_FOR_MISSING):
                await self.recheck(specs)

    async def _check(self, spec: UnitSpec) -> None:
        def look() -> tuple[Engine, Definition]:
            return (engine := engine_for(spec)), engine.definition()

        with suppress(OSError):  # the start meets it too, and fails with it
            self._on_checked(*await with_files_of(spec.name, look))
        self._under_way.pop(spec.name).set()
