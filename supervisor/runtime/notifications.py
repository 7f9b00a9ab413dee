"""Tells the owner: gives the bus's events to each [[notify]] rule's policy, and sends what that lets through."""

import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import anyio
import msgspec
from anyio import current_time

from supervisor.core.events import CrashEvent, Event, ReloadEvent, StateEvent, WarningEvent
from supervisor.core.news import Condition, news_in
from supervisor.core.notify_policy import Notification, NotifyPolicy
from supervisor.core.spec import NotifySpec
from supervisor.host.blocking import in_thread
from supervisor.host.paths import write_atomically
from supervisor.runtime.feed import Signal
from supervisor.runtime.notify_command import deliver, program_name
from supervisor.runtime.supervisor import Supervisor

MOST_WAITING = 64
TIME_TO_FINISH = 3.0


class _Saved(msgspec.Struct):
    version: Literal[1]
    troubles: dict[str, Condition]


@dataclass
class _Rule:
    spec: NotifySpec
    policy: NotifyPolicy
    waiting: deque[Notification] = field(default_factory=deque)
    """The first is being sent."""


class Notifications:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._path = supervisor.store.folder / "notified.json"
        self._rules: dict[NotifySpec, _Rule] = {}
        self._troubles: dict[str, Condition] = {}
        """Kept on disk, since an owner often mends a failure with a restart, and still waits for "recovered"."""
        self._saved = self._troubles
        self._alarm = anyio.CancelScope()
        self._sent = Signal()

    async def keep_sending(self) -> None:
        """Runs for as long as the daemon does."""
        with suppress(OSError, ValueError):
            content = await in_thread(str(self._path), self._path.read_bytes)
            self._troubles = self._saved = msgspec.json.decode(content, type=_Saved).troubles
        self._supervisor.bus.listen(self._hear)
        while True:
            await self._save()
            with anyio.CancelScope() as self._alarm:
                self._send_due()
                deadline = min((rule.policy.next_deadline for rule in self._rules.values()), default=math.inf)
                await anyio.sleep_until(deadline if self._troubles == self._saved else 0)

    async def finish(self) -> None:
        """Sends what was held back, and gives the commands a moment."""
        self._send_due(is_last_chance=True)
        with anyio.move_on_after(TIME_TO_FINISH):
            await self._save()
            while any(rule.waiting for rule in self._rules.values()):
                await self._sent.wait()

    def _hear(self, event: Event) -> None:
        if not isinstance(event, StateEvent | CrashEvent | WarningEvent | ReloadEvent):
            return
        self._follow_config()
        world, now = self._supervisor.world, current_time()
        unit = world.units.get(event.unit or "")
        news = news_in(event, unit, world) if unit and self._rules else None
        for rule in self._rules.values():
            if unit and news:
                rule.policy.hear(unit.name, news, now)
            elif isinstance(event, WarningEvent):
                rule.policy.hear_warning(event, now)
            rule.policy.keep_only(self._supervisor.config.units)
        self._send_due()
        self._alarm.cancel()

    def _follow_config(self) -> None:
        self._rules = {
            spec: self._rules.get(spec) or _Rule(spec, NotifyPolicy(spec.on, self._troubles))
            for spec in self._supervisor.config.notify
        }

    def _send_due(self, *, is_last_chance: bool = False) -> None:
        for rule in self._rules.values():
            for notification in rule.policy.take_due(current_time(), is_last_chance=is_last_chance):
                if not rule.waiting:
                    self._supervisor.tasks.start_soon(self._send_waiting, rule)
                if len(rule.waiting) < MOST_WAITING:
                    rule.waiting.append(notification)
                else:
                    rule.policy.not_delivered(notification, current_time())
        if self._rules:
            told = [item for rule in self._rules.values() for item in rule.policy.troubles.items()]
            self._troubles = dict(sorted(told))  # so that a unit's worst comes last, and stays

    async def _send_waiting(self, rule: _Rule) -> None:
        while rule.waiting:
            if problem := await deliver(rule.spec, rule.waiting[0]):
                rule.policy.not_delivered(rule.waiting[0], current_time())
                message = f"{program_name(rule.spec)} could not send a notification ({problem.partition(': ')[0]})"
                self._supervisor.bus.warn("notify_failed", f"{message}; try `supervisorctl check --notify PATH`")
            rule.waiting.popleft()
            self._sent.fire()

    async def _save(self) -> None:
        if (troubles := self._troubles) != self._saved:
            content = msgspec.json.encode(_Saved(1, troubles))
            with suppress(OSError):  # the store, which writes to the same folder, warns of that
                await in_thread(str(self._path), partial(write_atomically, self._path, content))
            self._saved = troubles
