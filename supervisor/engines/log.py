"""What the runtime asks of a server's output."""

from typing import Protocol

from supervisor.core.events import Event
from supervisor.core.profile import Observed
from supervisor.engines.crashes import CrashReader
from supervisor.engines.logline import strip_ansi


class Log(Protocol):
    """Reads one process's output."""

    observed: Observed
    crashes: CrashReader
    progress: int
    """Rises with every line that shows work."""

    def feed(self, line: str) -> list[Event]: ...
    def flush(self) -> list[Event]: ...
    def close(self) -> list[Event]: ...


class PlainLog:
    """For a server whose log tells no more than why it died, and whatever `read` finds."""

    def __init__(self) -> None:
        self.observed = Observed()
        self.crashes = CrashReader()
        self.progress = 0

    def feed(self, line: str) -> list[Event]:
        self.progress += 1
        self.crashes.feed(text := strip_ansi(line))
        return self.read(text)

    def read(self, text: str) -> list[Event]:
        return []

    def flush(self) -> list[Event]:
        return []

    def close(self) -> list[Event]:
        return []
