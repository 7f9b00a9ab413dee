"""Which news one [[notify]] rule passes on, and when. docs/notifications.md has the rules."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from supervisor.core import sentences
from supervisor.core.events import Event, WarningEvent
from supervisor.core.news import Condition, News

RELAPSE_GAP = 120.0
"""Seconds from a message until a repeated trouble may correct it."""
FIRST_HOLD, LONGEST_HOLD = 300.0, 3600.0
"""How long a repeated recovery must last before it is believed. Each one doubles that."""
FORGET_AFTER = 2 * LONGEST_HOLD
WARNING_GAP = 6 * 3600.0
RETRY_AFTER = (60.0, 300.0, 1800.0)
"""The last is repeated until the message gets through, or a newer one outdates it."""


class Notification(Struct, frozen=True):
    word: str
    """The word of `on` that asked for it."""
    sentence: str
    event: Event
    failures: int = 0

    @property
    def subject(self) -> tuple[str | None, str]:
        """A notification outdates the earlier ones on its subject."""
        is_warning = isinstance(self.event, WarningEvent) and self.event.code != "reduced"
        return self.event.unit, self.word if is_warning else ""


@dataclass
class _Story:
    """What a rule knows of one unit. It follows the changes that the rule does not ask for too, in silence."""

    on: Collection[str]
    told: News
    latest: News
    since: float = -math.inf
    was_sent: bool = False
    """Whether `told` went out, or was only noted."""
    sent_at: float = -math.inf
    hold: float = FIRST_HOLD
    conditions_seen: set[Condition] = field(default_factory=set)
    recovered_from: set[Condition] = field(default_factory=set)

    def hear(self, news: News, now: float) -> None:
        if not self._follows(news):
            return
        if (news.condition, news.detail) != (self.latest.condition, self.latest.detail):
            if now - self.since >= FORGET_AFTER:
                self.hold, self.conditions_seen, self.recovered_from = FIRST_HOLD, set(), set()
            self.since = now
        self.latest = news

    def _follows(self, news: News) -> bool:
        """A failure is reported twice, as a crash and as a state. A rule takes the one that it asks for."""
        takes_failures_as_crashes = "crash" in self.on and "failed" not in self.on
        if news.is_fatal:
            return takes_failures_as_crashes
        if news.condition is Condition.FAILED:
            return not takes_failures_as_crashes
        if news.condition is Condition.CRASHED:
            return self.latest.condition is not Condition.FAILED and ("crash" in self.on or not news.is_passing)
        return True

    @property
    def _is_recovery(self) -> bool:
        return self.latest.condition < min(self.told.condition, Condition.CRASHED)

    @property
    def _word(self) -> str | None:
        words = (*self.latest.words, *(["recovered"] if self._is_recovery else []))
        return next((word for word in words if word in self.on), None)

    @property
    def _is_worse(self) -> bool:
        """Trouble that the rule asks for is worse than the same trouble that was only noted."""
        return (self.latest.condition, bool(self._word)) > (self.told.condition, self.was_sent)

    @property
    def _is_first(self) -> bool:
        is_new_trouble = self.latest.condition not in {Condition.WELL, *self.conditions_seen}
        is_new_recovery = self._is_recovery and self.told.condition not in self.recovered_from
        return is_new_trouble or (is_new_recovery and "recovered" in self.on)

    @property
    def due_at(self) -> float:
        has_heard_nothing = self.since == -math.inf
        is_same = (self.latest.condition, self.latest.detail) == (self.told.condition, self.told.detail)
        if has_heard_nothing or (is_same and not self._is_worse):
            return math.inf
        if self._is_first:
            return self.since
        return max(self.since, self.sent_at + RELAPSE_GAP) if self._is_worse else self.since + self.hold

    def tell(self, name: str, now: float) -> Notification | None:
        word, news, before = self._word, self.latest, self.told.condition
        if not (self._is_first or self._is_worse):
            self.hold = min(2 * self.hold, LONGEST_HOLD)
        if self._is_recovery:
            self.recovered_from.add(before)
        self.conditions_seen.add(news.condition)
        self.told, self.was_sent = news, bool(word)
        if not word:
            return None
        self.sent_at = now
        return Notification(word, news.sentence or _recovered(name, before), news.event)


def _recovered(name: str, before: Condition) -> str:
    if before is Condition.CRASHED:
        return sentences.recovered_from_crash(name)
    return sentences.recovered(name, "its failure" if before is Condition.FAILED else "running reduced")


class NotifyPolicy:
    """Give it news and warnings, and call `take_due` after each, and at `next_deadline`."""

    def __init__(self, on: Collection[str], troubles: Mapping[str, Condition]) -> None:
        """`troubles` are those from before this rule or this daemon, whose end is still news."""
        self._on = on
        self._stories = {name: self._story(condition) for name, condition in troubles.items()}
        self._warned_at: dict[tuple[str | None, str], float] = {}
        self._scheduled: dict[tuple[str | None, str], tuple[float, Notification]] = {}
        """By subject: the latest notification, and when to send it; never, once it has been taken."""

    def _story(self, condition: Condition) -> _Story:
        return _Story(self._on, News(condition, Event()), News(condition, Event()))

    def hear(self, name: str, news: News, now: float) -> None:
        self._stories.setdefault(name, self._story(Condition.WELL)).hear(news, now)

    def hear_warning(self, warning: WarningEvent, now: float) -> None:
        subject = warning.unit, warning.code
        if warning.code in self._on and now - self._warned_at.get(subject, -math.inf) >= WARNING_GAP:
            self._warned_at[subject] = now
            self._scheduled[subject] = now, Notification(warning.code, sentences.warned(warning), warning)

    def not_delivered(self, notification: Notification, now: float) -> None:
        _, latest = self._scheduled.get(notification.subject, (now, None))
        if latest is notification:
            again = replace(notification, failures=notification.failures + 1)
            self._scheduled[notification.subject] = (
                now + RETRY_AFTER[min(notification.failures, len(RETRY_AFTER) - 1)],
                again,
            )

    def take_due(self, now: float, *, is_last_chance: bool = False) -> list[Notification]:
        for name, story in self._stories.items():
            is_due = story.due_at < math.inf if is_last_chance else story.due_at <= now
            if is_due and (notification := story.tell(name, now)):
                self._scheduled[notification.subject] = now, notification
        due = [notification for at, notification in self._scheduled.values() if at <= now]
        self._scheduled |= {notification.subject: (math.inf, notification) for notification in due}
        return due

    @property
    def next_deadline(self) -> float:
        times = [*(story.due_at for story in self._stories.values()), *(at for at, _ in self._scheduled.values())]
        return min(times, default=math.inf)

    @property
    def troubles(self) -> dict[str, Condition]:
        told = {name: story.told.condition for name, story in self._stories.items()}
        return {name: condition for name, condition in told.items() if condition is not Condition.WELL}

    def keep_only(self, units: Collection[str]) -> None:
        kept = {None, *units}
        self._stories = {name: story for name, story in self._stories.items() if name in kept}
        self._warned_at = {subject: at for subject, at in self._warned_at.items() if subject[0] in kept}
        self._scheduled = {subject: entry for subject, entry in self._scheduled.items() if subject[0] in kept}
