"""The states of a unit, the moves between them, and how long a crashed one waits."""

from enum import Enum, StrEnum, auto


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
    COME_UP = auto()
    DRAIN = auto()
    RESUME = auto()
    HALT = auto()
    CRASH = auto()
    GIVE_UP = auto()
    REST = auto()
    DISABLE = auto()


SERVING = frozenset({State.READY, State.DRAINING})
RUNNING = SERVING | {State.STARTING}
ALIVE = RUNNING | {State.STOPPING}
DOWN = frozenset(State) - ALIVE

MOVES: dict[Move, tuple[frozenset[State], State]] = {
    Move.LAUNCH: (DOWN - {State.STOPPED}, State.STARTING),
    Move.COME_UP: (frozenset({State.STARTING}), State.READY),
    Move.DRAIN: (frozenset({State.READY}), State.DRAINING),
    Move.RESUME: (frozenset({State.DRAINING}), State.READY),
    Move.HALT: (RUNNING, State.STOPPING),
    Move.CRASH: (RUNNING, State.BACKOFF),
    Move.GIVE_UP: (RUNNING, State.FAILED),
    Move.REST: (DOWN | {State.STOPPING}, State.ASLEEP),
    Move.DISABLE: (DOWN | {State.STOPPING}, State.STOPPED),
}


def after(state: State, move: Move) -> State:
    sources, target = MOVES[move]
    if state not in sources:
        raise ValueError(f"a unit that is {state} cannot {move.name}")
    return target


HEALTHY_AFTER = 60.0


def backoff(failures: int, chance: float) -> float:
    """Seconds to wait after so many failures in a row. `chance`, from 0 to 1, spreads that by 20% either way."""
    return min(0.25 * 2.0 ** min(max(failures - 1, 0), 8), 60.0) * (0.8 + 0.4 * chance)
