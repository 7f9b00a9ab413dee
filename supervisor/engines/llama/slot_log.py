"""What llama-server's log tells of its slots. Asking the server would wait for its batch, and wake it from a sleep."""

import re
from collections import deque
from dataclasses import dataclass

from supervisor.engines.log import Prefill
from supervisor.engines.logline import decimal

_SLOT_LINE = re.compile(r"slot +\S+ id +(\d{1,3}) \| task -?\d+ \| *(.*)")
_PURGE = re.compile(r"purging slot (\d{1,3}) ")
_PROMPT_LENGTH = re.compile(r"new prompt, .*(?:task\.n_tokens|n_prompt_tokens) = (\d{1,9})")
_READ_SO_FAR = re.compile(r"(?:cached )?n_tokens = (\d{1,9}), memory_seq_rm")
_FRACTION = re.compile(r"prompt processing.* progress = (\d[.,]\d+)")
_NOT_BEGUN = Prefill(has_begun=False)


@dataclass
class _Task:
    number: int
    """Counts the tasks of all slots, from 1."""
    prompt_tokens: int = 0
    prefill: Prefill = _NOT_BEGUN
    has_ended: bool = False


class SlotLog:
    def __init__(self) -> None:
        self.tasks_begun = 0
        self._latest: dict[int, _Task] = {}
        self._emptied: set[int] = set()
        self.has_just_purged = False
        """The server emptied an idle slot for room, which spares it a smaller batch."""
        self.prefills: deque[tuple[int, float]] = deque(maxlen=64)
        """The tokens and seconds of each, until they are taken."""

    def read(self, text: str) -> None:
        if text.startswith("slot ") and (line := _SLOT_LINE.match(text)):
            self._read_of_slot(int(line[1]), line[2])
        elif "purging slot" in text and (purge := _PURGE.search(text)):
            self._emptied.add(int(purge[1]))
            self.has_just_purged = True
        elif "entering sleeping state" in text:
            self._emptied.update(range(max(self._latest, default=0) + 1))

    def _read_of_slot(self, slot: int, text: str) -> None:
        if text.startswith("processing task"):
            self.tasks_begun += 1
            self._latest[slot] = _Task(self.tasks_begun)
            self._emptied.discard(slot)
        elif not (task := self._latest.get(slot)):
            return
        elif text.startswith("stop processing"):
            task.has_ended = True
        elif text.startswith(("init sampler", "prompt done", "prompt processing done")):
            task.prefill = task.prefill._replace(is_in_last_batch=True, has_begun=True)
        elif length := _PROMPT_LENGTH.match(text):
            task.prompt_tokens = int(length[1])
        elif (so_far := _READ_SO_FAR.match(text)) and task.prompt_tokens:
            task.prefill = Prefill(int(so_far[1]) / task.prompt_tokens)
        elif (fraction := _FRACTION.match(text)) and not task.prompt_tokens:
            task.prefill = Prefill(decimal(fraction[1]), is_in_last_batch=decimal(fraction[1]) >= 1)

    def take_emptied(self) -> set[int]:
        """The slots that the server has emptied by itself since the last call."""
        emptied, self._emptied = self._emptied, set()
        return emptied

    def latest_task(self, slot: int) -> int:
        return task.number if (task := self._latest.get(slot)) else 0

    def is_working(self, slot: int) -> bool:
        return (task := self._latest.get(slot)) is not None and not task.has_ended

    def prefill(self, slot: int | None, after_task: int) -> Prefill | None:
        """Of a request sent when `tasks_begun` was `after_task`. In no known slot, it is taken to have been next."""
        tasks = (task for number, task in self._latest.items() if slot in (None, number) and task.number > after_task)
        task = min((task for task in tasks if not task.has_ended), key=lambda task: task.number, default=None)
        return task.prefill if task else None
