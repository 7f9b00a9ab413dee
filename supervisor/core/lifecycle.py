"""The states of a unit, the moves between them and their reasons, and how long a crashed one waits."""

from enum import Enum, StrEnum, auto
from typing import NamedTuple


class State(StrEnum):
    ASLEEP = auto()
    STARTING = auto()
    READY = auto()
    DRAINING = auto()
    STOPPING = auto()
    BACKOFF = auto()
    FAILED = auto()
    STOPPED = auto()


class Move(Enum):
    LAUNCH = auto()
    BECOME_READY = auto()
    START_OVER = auto()
    DRAIN = auto()
    STOP_DRAINING = auto()
    TERMINATE = auto()
    CRASH = auto()
    GIVE_UP = auto()
    SLEEP = auto()
    DISABLE = auto()


SERVING = frozenset({State.READY, State.DRAINING})
RUNNING = SERVING | {State.STARTING}
ALIVE = RUNNING | {State.STOPPING}
DOWN = frozenset(State) - ALIVE

MOVES: dict[Move, tuple[frozenset[State], State]] = {
    Move.LAUNCH: (DOWN - {State.STOPPED}, State.STARTING),
    Move.BECOME_READY: (frozenset({State.STARTING}), State.READY),
    Move.START_OVER: (SERVING, State.STARTING),
    Move.DRAIN: (frozenset({State.READY}), State.DRAINING),
    Move.STOP_DRAINING: (frozenset({State.DRAINING}), State.READY),
    Move.TERMINATE: (RUNNING, State.STOPPING),
    Move.CRASH: (RUNNING, State.BACKOFF),
    Move.GIVE_UP: (RUNNING, State.FAILED),
    Move.SLEEP: (DOWN | {State.STOPPING}, State.ASLEEP),
    Move.DISABLE: (DOWN | {State.STOPPING}, State.STOPPED),
}


def after(state: State, move: Move) -> State:
    sources, target = MOVES[move]
    if state not in sources:
        raise ValueError(f"a unit that is {state} cannot {move.name}")
    return target


class Reason(StrEnum):
    """What moved a unit, for programs: the `reason` of a state event."""

    REQUESTED = auto()
    PRELOAD = auto()
    FILES = auto()
    LOADED = auto()
    IDLE = auto()
    EVICTED = auto()
    NOT_EVICTED = auto()
    NO_ROOM = auto()
    CRASH = auto()
    RESTART = auto()
    OPERATOR = auto()
    CONFIG = auto()
    SHUTDOWN = auto()


class Why(NamedTuple):
    reason: Reason
    text: str
    """What its state events say."""
    afterwards: str = ""
    """What its status says once the process is gone, where `text` would not be true or plain then."""


RESTARTING = Why(Reason.RESTART, "restarting", "ended for a restart")
DAEMON_STOPPING = Why(Reason.SHUTDOWN, "the daemon is stopping")


def making_room_for(name: str) -> Why:
    return Why(Reason.EVICTED, f"making room for {name}", f"made room for {name}")


SHORT_BACKOFF = 2.0
"""A unit that will retry within so many seconds keeps its turn on the GPU, and its place in a pool."""
HEALTHY_AFTER = 60.0
"""Seconds of serving after which a crash no longer counts as one in a row. A clean stop ends the row too."""
CRASHES_OF_A_LOOP, SPAN_OF_A_LOOP = 3, 2 * 3600.0
"""So many crashes within so many seconds are a crash loop, of which the owner is told as of a failure."""


def backoff(crashes: int, chance: float) -> float:
    """Seconds to wait after so many crashes in a row. `chance`, from 0 to 1, spreads that by 20% either way."""
    return min(0.25 * 2.0 ** min(max(crashes - 1, 0), 8), 60.0) * (0.8 + 0.4 * chance)
