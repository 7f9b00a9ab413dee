"""Looks at each unit's program and model on a thread, because one unit's may be on a mount that hangs."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from supervisor.core.crash import Crash
from supervisor.core.spec import Config, UnitSpec
from supervisor.core.unit import Definition
from supervisor.engines.base import Engine
from supervisor.engines.llama.engine import LlamaEngine
from supervisor.engines.registry import engine_for
from supervisor.engines.unserved import Unserved, may_serve_more, why_unserved
from supervisor.host.blocking import SLOW_DISK, in_thread
from supervisor.runtime.store import Store

T = TypeVar("T")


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
        return None if may_serve_more(current) else why_unserved(current, path)

    if why_unserved(engine, path):
        with anyio.move_on_after(SLOW_DISK), suppress(OSError):
            return await with_files_of(engine.spec.name, look_again)
    return None


def certain_problems(engine: Engine) -> tuple[str, ...]:
    """Those with which no start can succeed. Under `env`, the server may look for its files elsewhere than we do."""
    looks_elsewhere = any(word.startswith(("PATH=", "-C", "--chdir")) for word in engine.command.launcher)
    return () if looks_elsewhere else tuple(engine.file_problems())


def _definition(engine: Engine) -> Definition:
    definition = replace(engine.definition(), file_problems=certain_problems(engine))
    if isinstance(engine, LlamaEngine) and (downloads := engine.downloads).names:
        return replace(definition, downloads=downloads.names, downloaded=downloads.fingerprint())
    return definition


def _last_definition(engine: Engine, store: Store) -> Definition:
    downloads = engine.downloads.names if isinstance(engine, LlamaEngine) else ""
    return Definition(engine.spec, engine.traits, store.identity(engine.spec), downloads=downloads)


async def examine_all(config: Config, store: Store) -> dict[str, Examined]:
    """A unit whose disk is slow is taken to have the files that it last had. Raises HungError."""
    specs = config.units.values()
    engines = await in_thread("the disk with llama.cpp's config", lambda: [engine_for(spec) for spec in specs])
    slow = [f"its disk has not answered within {SLOW_DISK:g} s, so its files are checked when it starts"]
    examined = {engine.spec.name: Examined(engine, _last_definition(engine, store), slow) for engine in engines}

    async def examine(engine: Engine) -> None:
        def look() -> Examined:
            return Examined(engine, _definition(engine), engine.notes(has_config_file=not config.standalone_unit))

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

    async def recheck(self, specs: Iterable[UnitSpec]) -> None:
        """Waits for `SLOW_DISK` at most. A slower check goes on, and still reports."""
        new = {spec.name: spec for spec in specs if spec.name not in self._under_way}
        for name, spec in new.items():
            self._under_way[name] = anyio.Event()
            self._tasks.start_soon(self._check, spec)
        with anyio.move_on_after(SLOW_DISK):
            for done in [self._under_way[name] for name in new]:
                await done.wait()

    async def _check(self, spec: UnitSpec) -> None:
        def look() -> tuple[Engine, Definition]:
            return (engine := engine_for(spec)), _definition(engine)

        with suppress(OSError):  # the start meets it too, and fails with it
            self._on_checked(*await with_files_of(spec.name, look))
        self._under_way.pop(spec.name).set()
