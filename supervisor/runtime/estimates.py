"""Starts the dry runs that estimate how much GPU memory each unit needs."""

import anyio
from anyio.abc import TaskGroup

from supervisor.core import facts
from supervisor.core.fleet import Tell
from supervisor.core.footprints import has_no_size_yet, is_still_to_be_estimated
from supervisor.core.quantities import format_duration
from supervisor.core.sizes import Sizes
from supervisor.core.unit import Definition, Unit
from supervisor.core.world import World
from supervisor.engines.base import Engine
from supervisor.runtime.feed import Signal
from supervisor.runtime.unit_files import with_files_of

DRY_RUN_TIMEOUT = 20.0


async def estimate(engine: Engine, owner: str = "") -> Sizes | str:
    """The unit's sizes, or why there are none. `owner` is as for `spawn`."""
    with anyio.move_on_after(DRY_RUN_TIMEOUT):
        try:
            return await (await with_files_of(engine.spec.name, engine.dry_run)).sizes(owner)
        except (OSError, ValueError) as error:
            return str(error)
    return f"its dry run had not ended after {format_duration(DRY_RUN_TIMEOUT)}"


class Estimator:
    """Dry runs take turns, except those of units that wait to start."""

    def __init__(self, world: World, engines: dict[str, Engine], owner: str, tell: Tell, tasks: TaskGroup) -> None:
        self._world, self._engines, self._owner, self._tell, self._tasks = world, engines, owner, tell, tasks
        self._under_way: set[Unit] = set()
        self._ended = Signal()

    def catch_up(self) -> None:
        """Starts the dry runs that the scheduler needs."""
        for unit in self._world.units.values():
            is_its_turn = unit.requests.waiting or unit.target.restart or not self._under_way
            if is_its_turn and has_no_size_yet(self._world, unit):
                self._start(unit)

    async def estimate_all(self) -> None:
        """Also those that are measured or declared."""
        while unit := next(filter(is_still_to_be_estimated, self._world.units.values()), None):
            if not self._under_way:
                self._start(unit)
            await self._ended.wait()

    def _start(self, unit: Unit) -> None:
        if unit not in self._under_way:
            self._under_way.add(unit)
            self._tasks.start_soon(self._run, unit, unit.definition, self._engines[unit.name])

    async def _run(self, unit: Unit, definition: Definition, engine: Engine) -> None:
        self._tell(facts.estimated, unit, definition, await estimate(engine, self._owner))
        self._under_way.remove(unit)
        self._ended.fire()
        self.catch_up()
