"""The models that clients can choose from, each with what is known of it. Nothing here wakes a unit."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import anyio

from supervisor.core.lifecycle import SERVING, State
from supervisor.core.model_facts import ModelFacts
from supervisor.core.spec import PoolSpec
from supervisor.core.unit import Unit
from supervisor.engines.base import Engine
from supervisor.gateway.names import ModelNames
from supervisor.runtime.run import Run
from supervisor.runtime.supervisor import Supervisor
from supervisor.runtime.unit_files import with_files_of

WAIT_FOR_FILES = 2.0
"""Seconds. Another supervisor's health check waits 3 for the list. A slower read goes on, and shows in a later list."""
READ_AT_ONCE = 2
"""Going through a header keeps the interpreter busy, at the expense of every stream."""


@dataclass(frozen=True)
class Listing:
    name: str
    unit: Unit
    """For a pool, the one that would answer now."""
    pool: PoolSpec | None
    facts: ModelFacts
    context: int | None
    """What one request gets; for a pool, the most that any of its units has."""


@dataclass
class _Reading:
    run: Run | None
    """The unit's at the time. While that lasts, a change in the files means nothing."""
    facts: ModelFacts
    done: anyio.Event = field(default_factory=anyio.Event)
    began: float = field(default_factory=anyio.current_time)


class Catalog:
    def __init__(self, supervisor: Supervisor, names: ModelNames) -> None:
        self._supervisor, self._names = supervisor, names
        self._readings: dict[str, _Reading] = {}
        self._readers = anyio.Semaphore(READ_AT_ONCE)
        self.started = time.time()

    def names(self, *, with_aliases: bool = False) -> list[str]:
        config = self._supervisor.config
        with_aliases |= config.server.list_aliases
        listed = [spec for spec in config.units.values() if not spec.unlisted]
        names = {
            name for spec in listed for name in (spec.name, *(spec.aliases if with_aliases else spec.alias_params))
        }
        return sorted(names | config.pools.keys())

    async def all(self, *, with_aliases: bool = False) -> list[Listing]:
        await self._read_files(self._supervisor.world.units.values())
        return [self._listing(name) for name in self.names(with_aliases=with_aliases)]

    async def find(self, name: str) -> Listing:
        """Raises ApiError."""
        await self._read_files(self._names.units_named(name))
        return self._listing(name)

    def _listing(self, name: str) -> Listing:
        pool = self._supervisor.config.pools.get(self._names.as_configured(name))
        unit, contexts = self._names.find_unit(name), map(self._context, self._names.units_named(name))
        return Listing(name, unit, pool, self._facts(unit), max(filter(None, contexts), default=None))

    def _context(self, unit: Unit) -> int | None:
        """Until a unit has run, only its file says that the model is trained for less than the command asks."""
        if not unit.context or unit.profile.name in unit.learned.served_context or unit.state in SERVING:
            return unit.context
        return min(unit.context, self._facts(unit).trained_context or unit.context)

    def _facts(self, unit: Unit) -> ModelFacts:
        facts = reading.facts if (reading := self._readings.get(unit.name)) else ModelFacts()
        if unit.observed.props and (unit.state in SERVING or not facts.is_known):
            facts = facts.with_props(unit.observed.props)
        return facts.as_declared(unit.spec.capabilities)

    async def _read_files(self, units: Iterable[Unit]) -> None:
        engines = self._supervisor.engines
        self._readings = {name: reading for name, reading in self._readings.items() if name in engines}
        readings = [self._reading_of(unit, engines[unit.name]) for unit in units if unit.name in engines]
        for reading in readings:
            if not reading.done.is_set():
                with anyio.CancelScope(deadline=reading.began + WAIT_FOR_FILES):
                    await reading.done.wait()

    def _reading_of(self, unit: Unit, engine: Engine) -> _Reading:
        run, reading = self._supervisor.serving_run(unit), self._readings.get(unit.name)
        if not reading or (reading.done.is_set() and not (run and reading.run is run)):
            reading = _Reading(run, reading.facts if reading else engine.model_facts())
            self._readings[unit.name] = reading
            self._supervisor.tasks.start_soon(self._read, reading, engine)
        return reading

    async def _read(self, reading: _Reading, engine: Engine) -> None:
        try:
            async with self._readers:
                reading.facts = await with_files_of(engine.spec.name, engine.read_model_facts)
        except (OSError, ValueError):  # the unit's start meets it too, and says why
            reading.facts = engine.model_facts()
        reading.done.set()


def load_status(unit: Unit) -> str:
    """In the words of llama.cpp's router."""
    if unit.state in SERVING:
        return "loaded"
    return "loading" if unit.state is State.STARTING or unit.requests.waiting else "unloaded"
