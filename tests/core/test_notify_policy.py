"""What an owner is told of the real fleet's events, with time passed in."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from supervisor.core import commands, sentences
from supervisor.core.crash import Cause
from supervisor.core.events import Event, WarningEvent
from supervisor.core.lifecycle import State
from supervisor.core.news import Condition, News, news_in
from supervisor.core.notify_policy import LONGEST_HOLD, RELAPSE_GAP, WARNING_GAP, NotifyPolicy
from tests.core.rig import Rig

DEFAULT = ("failed", "reduced", "recovered")
HOUR = 3600


class Owner(Rig):
    def __init__(self, on=DEFAULT, troubles=None):
        super().__init__(1000)
        self.policy, self.notices = NotifyPolicy(on, troubles or {}), []
        self.unit = self.add("chat", idle=float("inf"))

    def perform(self, effect):
        super().perform(effect)
        if isinstance(effect, Event) and (news := news_in(effect, self.unit, self.world)):
            self.policy.hear("chat", news, self.now)
            self.notices += self.policy.take_due(self.now)

    def wait(self, seconds):
        end = self.now + seconds
        while (deadline := self.policy.next_deadline) <= end:
            self.step(max(deadline - self.now, 0) + 1e-6)
            self.notices += self.policy.take_due(self.now)
        self.step(max(end - self.now, 0))

    def start(self):
        self.act(commands.enable, self.unit)
        self.release(self.ask(self.unit))
        assert self.unit.state is State.STARTING

    def serve(self):
        self.start()
        self.come_up(self.unit)

    def rest(self):
        self.act(commands.sleep, self.unit)
        self.settle()

    def fail(self):
        self.rest()
        self.start()
        self.end(self.unit, Cause.CONFIG_ERROR, evidence=("no such file",))

    def crash(self, cause=Cause.KILLED):
        self.end(self.unit, cause)
        self.serve()

    @property
    def words(self):
        return [notice.word for notice in self.notices]


def test_a_unit_that_fails_at_every_request_is_one_message_and_its_recovery_another():
    owner = Owner((*DEFAULT, "crash"))
    for _ in range(50):
        owner.fail()
        assert owner.words == ["failed"]
        owner.wait(HOUR / 2)
    owner.serve()
    assert [notice.sentence for notice in owner.notices] == [
        "chat has failed and cannot serve because it has an error in its command or its files; correct that, "
        "then run 'supervisorctl reload' (details: no such file).",
        "chat has recovered from its failure and is serving at full size; there is nothing to do.",
    ]


@pytest.mark.parametrize(
    ("on", "during", "afterwards"),
    [
        (["crash"], ["crash"], []),
        (["failed"], ["failed"], []),
        (["recovered"], ["recovered"], ["recovered"]),
        (DEFAULT, ["recovered", "failed"], ["recovered"]),
        (["crash", "recovered"], ["crash", "recovered", "crash"], ["recovered"]),
    ],
)
def test_a_crash_loop_falls_silent_until_it_is_over(on, during, afterwards):
    owner = Owner(on)
    owner.serve()
    for _ in range(500):
        owner.crash()
        owner.wait(20)
    assert owner.words == during
    owner.wait(HOUR)
    assert owner.words == during + afterwards


def test_a_slow_crash_loop_falls_silent_too():
    owner = Owner(["crash"])
    owner.serve()
    for _ in range(96):
        owner.crash()
        owner.wait(HOUR / 4)
    assert owner.words == ["crash"] * 3


@pytest.mark.parametrize("minutes", [2, 10, 45])
def test_a_server_that_crashes_now_and_then_ends_with_a_message_that_it_keeps_crashing(minutes):
    owner = Owner()
    owner.serve()
    for _ in range(100):
        owner.crash()
        owner.wait(minutes * 60)
    assert "keeps crashing" in owner.notices[-1].sentence
    assert len(owner.notices) < 10


def test_a_crash_in_a_start_does_not_promise_a_restart():
    owner = Owner(["crash"])
    owner.start()
    owner.end(owner.unit)
    assert "may fail for good" in owner.notices[0].sentence


def test_reductions_in_a_row_are_one_message_and_later_one_with_the_size_that_stayed():
    owner = Owner()
    owner.start()
    owner.crash(Cause.OOM_KV)
    owner.crash(Cause.OOM_RUNTIME)
    owner.crash(Cause.OOM_RUNTIME)
    assert [notice.sentence for notice in owner.notices] == [
        "chat is serving, but it ran out of GPU memory: context lowered from 16,384 to 8,192 tokens; "
        "run 'supervisorctl plan' to see what fits, or free some memory and run 'supervisorctl reset chat'."
    ]
    for _ in range(48):
        owner.rest()
        owner.wait(HOUR / 2)
        owner.serve()
    assert owner.words == ["reduced", "reduced"]
    assert "slower reading of prompts" in owner.notices[-1].sentence


@pytest.mark.parametrize(("on", "word"), [(DEFAULT, "reduced"), (["failed", "recovered"], "recovered")])
def test_a_failed_unit_that_comes_back_reduced_is_one_message(on, word):
    owner = Owner(on)
    owner.fail()
    owner.start()
    owner.crash(Cause.OOM_KV)
    assert owner.words == ["failed", word]
    assert "context lowered from" in owner.notices[-1].sentence


@pytest.mark.parametrize("on", [DEFAULT, ["crash", "recovered"]])
def test_recovered_is_corrected_and_the_next_recovery_has_to_last(on):
    owner = Owner(on)
    for change in (owner.fail, owner.serve, owner.fail):
        change()
    assert owner.words == [on[0], "recovered"]
    owner.wait(RELAPSE_GAP)
    owner.serve()
    assert owner.words == [on[0], "recovered", on[0]]
    owner.wait(3 * HOUR)
    owner.fail()
    owner.serve()
    assert owner.words == [on[0], "recovered"] * 3


def test_what_is_held_back_goes_out_when_the_daemon_stops_and_the_next_daemon_tells_of_the_recovery():
    owner = Owner()
    for change in (owner.fail, owner.serve, owner.fail):
        change()
    assert [notice.word for notice in owner.policy.take_due(owner.now, is_last_chance=True)] == ["failed"]
    owner = Owner(troubles=owner.policy.troubles)
    owner.wait(HOUR)
    assert owner.words == []
    owner.serve()
    assert owner.words == ["recovered"]


@given(st.lists(st.tuples(st.sampled_from(Condition), st.sampled_from([0, 1, 100, 400, 4000, 9000])), max_size=40))
def test_the_last_message_is_never_wrong_for_long(changes):
    word_for = dict(zip(Condition, ("recovered", "reduced", "crash", "failed"), strict=True))
    policy, now, last, condition = NotifyPolicy(word_for.values(), {}), 0, "recovered", Condition.WELL
    for change, lasts in changes:
        condition = condition if (condition, change) == (Condition.FAILED, Condition.CRASHED) else change
        policy.hear("chat", News(change, Event(unit="chat"), (word_for[change],) if change else ()), now)
        for at in (now, now + lasts):
            last = [last, *(notice.word for notice in policy.take_due(at))][-1]
        now += lasts
        if lasts >= LONGEST_HOLD or (lasts >= RELAPSE_GAP and condition is Condition.FAILED):
            assert last == word_for[condition]


def test_a_warning_is_passed_on_once_for_each_unit_and_again_hours_later():
    policy, sent = NotifyPolicy(["kv_cache_full"], {}), []
    for now, code, unit in [
        (0, "oom", "a"),
        *((at, "kv_cache_full", u) for at in (1, 2, 1 + WARNING_GAP) for u in "ab"),
    ]:
        policy.hear_warning(WarningEvent(code, "it is full", unit=unit), now)
        sent += [(now, notice.event.unit) for notice in policy.take_due(now)]
    assert sent == [(1, "a"), (1, "b"), (1 + WARNING_GAP, "a"), (1 + WARNING_GAP, "b")]


def test_a_lost_message_is_tried_again_and_again_unless_it_is_outdated():
    owner = Owner()
    owner.fail()
    for _ in range(10):
        owner.policy.not_delivered(owner.notices[-1], owner.now)
        owner.wait(HOUR)
    assert owner.words == ["failed"] * 11

    owner = Owner()
    owner.fail()
    owner.policy.not_delivered(owner.notices[0], owner.now)
    owner.serve()
    owner.policy.not_delivered(owner.notices[0], owner.now)
    owner.wait(HOUR)
    assert owner.words == ["failed", "recovered"]


def test_a_servers_text_becomes_one_bounded_line():
    assert sentences.plain("\x1b[31mred\x1b[0m\0a\r\nb\udcff\u202ec é", 100) == "red a b c é"
    assert sentences.plain("x" * 5000, 10) == "xxxxxxx..."
