"""How long a unit that has just finished a request keeps its GPU, although another unit waits for it.

An agent is silent between two requests while it runs a tool. Swapping in each such gap costs more than waiting it out.
"""

import math

from supervisor.core.claim import Priority
from supervisor.core.lifecycle import SERVING, State
from supervisor.core.unit import Unit
from supervisor.core.world import World

GAPS_KEPT = 8
GAP_MARGIN, GAP_SLACK = 1.5, 0.25
"""The next gap is given so many times the longest of the recent ones, and so many seconds more."""


def gaps_after_arrival(world: World, unit: Unit, now: float) -> tuple[float, ...]:
    """The unit's recent gaps, once a request that arrives now is counted."""
    requests = unit.requests
    if requests.claims or requests.last_asked == -math.inf:
        return requests.gaps
    took_over = (
        other for other in world.units.values() if other.process and other.process.launched_at >= requests.last_used
    )
    others = (other.requests for other in took_over if other is not unit and unit.state not in SERVING)
    # A client that turns from one model to the other does not come back sooner for our waiting.
    was_elsewhere = any(other.last_asked > requests.last_used and not other.claims for other in others)
    return (*requests.gaps, math.inf if was_elsewhere else now - requests.last_used)[-GAPS_KEPT:]


def lingers_until(world: World, unit: Unit, asker: Unit) -> float:
    """Until then the idle `unit` counts as busy for `asker`, which needs its room."""
    if unit.state is not State.READY or unit.target.state or not asker.requests.waiting:
        return -math.inf
    if asker.requests.first.priority is Priority.LOW:
        return unit.requests.last_used + world.server.max_wait
    if asker.requests.first.priority > unit.requests.last_priority:
        return -math.inf
    gaps, round_trip = unit.requests.gaps, _load_seconds(unit) + _load_seconds(asker)
    short = [gap for gap in gaps if gap < round_trip]
    if not short or 2 * len(short) < len(gaps):
        return -math.inf
    return unit.requests.last_used + min(GAP_MARGIN * max(short) + GAP_SLACK, round_trip)


def _load_seconds(unit: Unit) -> float:
    loads = (each.ready_at - each.launched_at for each in (unit.process, unit.previous_process) if each)
    return next((seconds for seconds in loads if seconds < math.inf), 0.0)
