"""Where a request may go: to one unit, or to the units of a pool, one after another until one answers."""

from dataclasses import dataclass, field

from anyio import current_time

from supervisor.core import pools
from supervisor.core.claim import RefusedError, unit_removed
from supervisor.core.fallback import PromptSize
from supervisor.core.spec import PoolSpec
from supervisor.core.unit import Unit
from supervisor.core.world import World
from supervisor.gateway.apis.base import PROMPT_TOO_LONG
from supervisor.gateway.errors import ApiError


@dataclass
class Destination:
    units: list[Unit]
    """Those that have not failed this request."""
    pool: PoolSpec | None = None
    stand_ins: dict[str, str] = field(default_factory=dict)
    """By unit: the name or alias under which it was found, if the request does not give that very name."""
    chosen: Unit | None = None

    @property
    def name(self) -> str:
        return self.pool.name if self.pool else self.units[0].name

    def choose(self, world: World, prompt: PromptSize) -> Unit:
        """Raises RefusedError if a reload has removed them all."""
        if not (present := [world.units[unit.name] for unit in self.units if unit.name in world.units]):
            raise RefusedError(unit_removed(self.units[0].name))
        if not self.pool:
            self.units, self.chosen = present, present[0]
        else:
            self.units, prefers_loaded = pools.large_enough(present, prompt), self.pool.prefer == "loaded"
            self.chosen = pools.choose(world, self.units, prompt, current_time(), prefers_loaded=prefers_loaded)
        return self.chosen

    def left_after(self, unit: Unit, error: ApiError) -> list[Unit]:
        """The units that are worth a try, after this one has given that error. None are if the request is at fault."""
        others = [other for other in self.units if other is not unit]
        if error.code == pools.HELD_OFF:
            return self.units
        if error.code == PROMPT_TOO_LONG:
            return [other for other in others if other.context is None or other.context > (unit.context or 0)]
        return others if error.status in (404, 429) or (error.status >= 500 and error.code != "deadline") else []
