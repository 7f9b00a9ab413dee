"""The one way that anything is reported. The log, the event stream and the rest only listen."""

import logging
import time
from collections.abc import Callable

from supervisor.core.events import Event, WarningEvent
from supervisor.runtime.feed import Feed

EVENTS_KEPT = 5000


class Bus:
    def __init__(self) -> None:
        self.history: Feed[Event] = Feed(EVENTS_KEPT)
        self._listeners: list[Callable[[Event], None]] = []

    def listen(self, listener: Callable[[Event], None]) -> None:
        """A listener runs inside `publish`, so it must not block. It gets the events so far at once."""
        for event in self.history.after(0):
            listener(event)
        self._listeners.append(listener)

    def publish(self, event: Event, unit: str | None = None) -> None:
        event.id, event.time, event.unit = self.history.count + 1, time.time(), unit or event.unit
        self.history.append(event)
        for listener in self._listeners:
            try:
                listener(event)
            except Exception:  # a listener's bug must not reach the publisher, who has more to do
                logging.getLogger(__name__).exception("a listener failed on a %s event", event.type)

    def warn(self, code: str, message: str, unit: str | None = None) -> None:
        self.publish(WarningEvent(code, message), unit)
