"""Whether a request whose reply broke off is tried again."""

import pytest

from supervisor.core.claim import SHUTTING_DOWN, Claim, Interruption, Refusal
from supervisor.core.crash import Cause, Crash
from supervisor.core.recovery import BrokenReply, why_not_retry


def interruption(cause=Cause.KILLED, *, next_start_differs=False, ran_alone=True):
    return Interruption(Crash(cause, "1"), "restart unchanged", next_start_differs, ran_alone, backoff=4.0)


ALONE = interruption()
TOGETHER = interruption(ran_alone=False)
UNKNOWN = interruption(Cause.UNKNOWN)
REMEDIED = interruption(Cause.OOM_RUNTIME, next_start_differs=True)

DIED = BrokenReply("reset", server_died=True)
DIED_IN_A_TOOL_CALL = BrokenReply("reset", server_died=True, cannot_continue="a tool call was under way")
BROKE_OFF = BrokenReply("reset", server_died=False)
BROKE_OFF_AGAIN = BrokenReply("reset", server_died=False, is_repeat=True)
BROKE_OFF_IN_A_TOOL_CALL = BrokenReply("reset", server_died=False, cannot_continue="a tool call was under way")

CASES = {
    "a live server breaks off once": ((), BROKE_OFF, None),
    "a live server breaks off twice": ((), BROKE_OFF_AGAIN, "upstream_error"),
    "a live server breaks off what cannot be continued": ((), BROKE_OFF_IN_A_TOOL_CALL, "upstream_error"),
    "earlier crashes are not held against a live server": ((ALONE, ALONE), BROKE_OFF, None),
    "an earlier crash is not blamed for a live server": ((ALONE,), BROKE_OFF_AGAIN, "upstream_error"),
    "a first crash": ((ALONE,), DIED, None),
    "a first crash after the same process broke off": ((ALONE,), BrokenReply("reset", True, is_repeat=True), None),
    "a second crash": ((ALONE, ALONE), DIED, "killed"),
    "a second crash beside others": ((ALONE, TOGETHER), DIED, None),
    "a crash alone after one beside others": ((TOGETHER, ALONE), DIED, "killed"),
    "a third unknown crash": ((UNKNOWN,) * 3, DIED, None),
    "a fourth unknown crash": ((UNKNOWN,) * 4, DIED, "unknown"),
    "the last cause sets the limit": ((UNKNOWN, ALONE), DIED, "killed"),
    "a new remedy each time": ((REMEDIED,) * 10, DIED, None),
    "a new remedy at the limit": ((TOGETHER, TOGETHER, REMEDIED), DIED, None),
    "crashes with a remedy are not counted": ((REMEDIED, REMEDIED, ALONE), DIED, None),
    "a remedy does not clear the count": ((ALONE, REMEDIED, ALONE), DIED, "killed"),
    "a crash in what cannot be continued": ((REMEDIED,), DIED_IN_A_TOOL_CALL, "oom_runtime"),
}


@pytest.mark.parametrize(("interruptions", "reply", "code"), CASES.values(), ids=CASES.keys())
def test_whether_a_request_is_tried_again(interruptions, reply, code):
    refusal = why_not_retry(Claim("m", 0.0, interruptions=interruptions), reply)
    assert (refusal and refusal.code) == code


@pytest.mark.parametrize("reply", [DIED, DIED_IN_A_TOOL_CALL, BROKE_OFF, BROKE_OFF_AGAIN])
def test_a_refusal_by_the_fleet_stands(reply):
    assert why_not_retry(Claim("m", 0.0, interruptions=(ALONE,), refusal=SHUTTING_DOWN), reply) is SHUTTING_DOWN


def test_a_request_that_crashes_the_server_each_time_is_told_the_crash_and_the_backoff():
    message = "m crashed each time it ran this request: it was ended from outside; restart unchanged"
    assert why_not_retry(Claim("m", 0.0, interruptions=(ALONE, ALONE)), DIED) == Refusal("killed", message, 4.0)


@pytest.mark.parametrize(
    ("reply", "opening"),
    [
        (DIED_IN_A_TOOL_CALL, "m died while answering: it was ended from outside"),
        (BROKE_OFF_IN_A_TOOL_CALL, "m is running, but broke off its reply: reset"),
    ],
)
def test_a_refusal_says_why_the_answer_cannot_be_continued(reply, opening):
    refusal = why_not_retry(Claim("m", 0.0, interruptions=(ALONE,)), reply)
    assert refusal.message == f"{opening} (the answer cannot be continued: a tool call was under way)"
