import pytest

from supervisor.core.state_log import StateLog, Wait

RECOVERED = {0: "asleep", 2: "starting", 5: "backoff", 6: "starting", 16: "ready"}


@pytest.mark.parametrize(
    ("states", "began", "ended", "wait"),
    [
        ({}, 1, 3, Wait(queued=2, loading=0, recovery=0)),
        (RECOVERED, 1, 17, Wait(queued=2, loading=10, recovery=4)),
        (RECOVERED, 4, 16, Wait(queued=0, loading=10, recovery=2)),
        (RECOVERED, 20, 25, Wait(queued=5, loading=0, recovery=0)),
        ({2: "starting", 5: "backoff", 6: "starting", 9: "failed"}, 1, 9, Wait(queued=1, loading=0, recovery=7)),
        ({2: "starting"}, 1, 9, Wait(queued=1, loading=7, recovery=0)),
        ({2: "starting", 5: "stopping", 6: "stopped"}, 2, 6, Wait(queued=1, loading=3, recovery=0)),
    ],
    ids=[
        "no change",
        "recovered",
        "came late",
        "came after",
        "failed",
        "left during the load",
        "stopped by an operator",
    ],
)
def test_a_wait_is_split_by_what_the_unit_was_doing(states, began, ended, wait):
    log = StateLog()
    for moment, state in states.items():
        log.add(state, moment)
    assert log.split_wait(began, ended) == wait
