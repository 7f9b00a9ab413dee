"""The latest states of a unit, which say what a request that waited for it was waiting for."""

from collections import deque
from typing import NamedTuple

from supervisor.core.lifecycle import State

STATES_KEPT = 256


class Wait(NamedTuple):
    """Seconds."""

    queued: float
    loading: float
    recovery: float


class StateLog:
    def __init__(self) -> None:
        self._changes: deque[tuple[float, str]] = deque(maxlen=STATES_KEPT)

    def add(self, state: str, now: float) -> None:
        self._changes.append((now, state))

    def split_wait(self, began: float, ended: float) -> Wait:
        """Of a wait that has just ended. A start that crashed is no load, but part of the recovery."""
        loading = recovery = 0.0
        until, next_state = ended, None
        for since, state in reversed(self._changes):
            seconds = until - max(since, began)
            if state == State.BACKOFF or (state == State.STARTING and next_state in (State.BACKOFF, State.FAILED)):
                recovery += seconds
            elif state == State.STARTING:
                loading += seconds
            if since <= began:
                break
            until, next_state = since, state
        return Wait(max(ended - began - loading - recovery, 0), loading, recovery)
