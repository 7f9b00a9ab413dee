"""The one entry point that changes the state of units and leases."""

import math
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol

from supervisor.core.events import WarningEvent
from supervisor.core.ledger import Ledger
from supervisor.core.scheduler import decide, next_deadline
from supervisor.core.step import Effect, Step
from supervisor.core.world import World

MOST_DECISIONS = 10_000
"""In one step. Only a fault in the scheduler reaches this, and it must not freeze the daemon."""
PAUSE_AFTER_FAULT = 5.0
P = ParamSpec("P")


class Tell(Protocol):
    """`Supervisor.tell`, for the parts of the runtime that report to it."""

    def __call__(self, change: Callable[Concatenate[Step, P], None], *args: P.args, **kwargs: P.kwargs) -> None: ...


class Fleet:
    def __init__(self, world: World, random: Callable[[], float], unix_time: Callable[[], float]) -> None:
        self.world = world
        self.next_deadline = math.inf
        """When to tell it that time has passed."""
        self._ledger = Ledger(world)
        self._random, self._unix_time = random, unix_time

    def tell(self, now: float, change: Callable[[Step], None]) -> list[Effect]:
        """Apply a fact or a command, and then every decision that follows. Returns what the runtime has to do."""
        step = Step(self.world, self._ledger, now, self._random, self._unix_time)
        change(step)
        for _ in range(MOST_DECISIONS):
            if (decision := decide(self.world, now)) is None:
                self.next_deadline = next_deadline(self.world, now)
                return step.effects
            decision.apply(step)
        self.next_deadline = now + PAUSE_AFTER_FAULT
        message = f"the scheduler keeps deciding {type(decision).__name__}; this is a bug in llama-supervisor"
        return [*step.effects, WarningEvent(code="scheduler_loop", message=message)]
