"""For an elastic server, which works with no request open: follows its queue, and has it give its memory back."""

import math
from typing import Protocol

import anyio
from anyio import current_time

from supervisor.core.world import Unit
from supervisor.engines.base import Engine
from supervisor.host.upstream import Upstream

POLL_WHILE_BUSY = 0.1
POLL_WHILE_IDLE = 1.0
ANSWERS_WITHIN = 2.0
ASK_AGAIN_AFTER = 0.5
GIVE_UP_AFTER = 2.0
"""Without any memory coming back. Moving weights to the host may take much longer than this, step by step."""


class Keeper(Protocol):
    def jobs_seen(self, unit: Unit, *, any_left: bool) -> None: ...
    def parked(self, unit: Unit) -> None: ...


async def tend_jobs(unit: Unit, engine: Engine, upstream: Upstream, keeper: Keeper) -> None:
    least_held, gave_at, asked_at, polled_at = math.inf, 0.0, 0.0, 0.0
    while True:
        await anyio.sleep(POLL_WHILE_BUSY)
        now = current_time()
        if unit.has_jobs or unit.parking or now - polled_at >= POLL_WHILE_IDLE:
            polled_at, last_used = now, unit.last_used
            left = None
            with anyio.move_on_after(ANSWERS_WITHIN):
                left = await engine.jobs_left(upstream)
            # A count from before the latest submission would miss that job.
            if left is not None and not unit.running and unit.last_used == last_used:
                keeper.jobs_seen(unit, any_left=left > 0)
        if not unit.parking:
            least_held = math.inf
            continue
        if (held := sum(unit.held.values())) < least_held:
            least_held, gave_at = held, now
        if now - gave_at >= GIVE_UP_AFTER:
            keeper.parked(unit)
        elif now - asked_at >= ASK_AGAIN_AFTER:
            asked_at = now
            with anyio.move_on_after(ANSWERS_WITHIN):
                await engine.give_memory_back(upstream)
