"""Who would have to leave a GPU if a unit were asked for now. Nothing is changed."""

from msgspec import Struct

from supervisor.core import room
from supervisor.core.lifecycle import DOWN
from supervisor.core.unit import Unit
from supervisor.core.world import World


class Eviction(Struct):
    """A start of `unit` takes the GPU memory of the units in `evicts`, or waits for as long as `blocked_by` lasts."""

    unit: str
    evicts: list[str]
    blocked_by: str | None


class Evictions(Struct):
    """One for each unit that is not running."""

    evictions: list[Eviction]


def foresee_evictions(world: World, now: float) -> Evictions:
    return Evictions([_eviction_for(world, unit, now) for unit in world.units.values() if unit.state in DOWN])


def _eviction_for(world: World, unit: Unit, now: float) -> Eviction:
    plan = room.plan_for_full_profile(world, unit, now) or room.plan_eviction(world, room.unit_demand(world, unit), now)
    return Eviction(unit.name, [victim.name for victim in plan.victims], plan.obstacle)
