"""What the runtime asks of a server's output."""

from typing import NamedTuple

from supervisor.core.events import Event
from supervisor.core.profile import Observed
from supervisor.engines.crashes import CrashReader
from supervisor.engines.logline import strip_ansi


class Prefill(NamedTuple):
    fraction: float = 0.0
    is_in_last_batch: bool = False
    """Or past it: the log does not say when the answer begins."""
    has_begun: bool = True
    """False while the server may still find the prompt too long."""


class Log:
    """Reads one process's output. By itself it finds only why the server died; a subclass can `read` more."""

    def __init__(self) -> None:
        self.observed = Observed()
        self.crashes = CrashReader()
        self.progress = 0
        """Rises with every line that shows work."""

    def feed(self, line: str) -> list[Event]:
        self.progress += 1
        self.crashes.feed(text := strip_ansi(line))
        return self.read(text)

    def read(self, text: str) -> list[Event]:
        return []

    @property
    def tasks_begun(self) -> int:
        return 0

    def prefill(self, slot: int | None, after_task: int) -> Prefill | None:
        """How far the server has read the prompt of a request that was sent when `tasks_begun` was `after_task`."""
        return None

    def flush(self) -> list[Event]:
        """Called when the log falls quiet. Returns the events that were held in case more lines followed."""
        return []

    def close(self) -> list[Event]:
        """Called when the log ends. Returns all events that are still held."""
        return []
