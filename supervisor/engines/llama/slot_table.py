"""Which conversation each of a server's slots holds, and which request is in it. The server does not say."""

from collections.abc import Callable
from dataclasses import dataclass

import anyio

from supervisor.core.cache_policy import Slot
from supervisor.core.conversations import Conversation
from supervisor.engines.llama.slot_log import SlotLog
from supervisor.engines.plan import Visit
from supervisor.host.cache_dir import Saved

LOG_ARRIVES_WITHIN = 0.005


@dataclass(eq=False)
class KeptSlot(Slot):
    client: str | None = None
    is_first_turn: bool = True
    """No request has gone on from this conversation, as far as we know."""
    awaits_idle_save: bool = False
    may_still_work: bool = False
    """Its request was not a stream. The server misses such a hang-up for as long as it streams to another client."""
    is_counted: bool = False
    """`held.tokens` is the server's figure, and not our estimate for a request that was cut short."""


@dataclass(eq=False)
class Restore:
    saved: Saved
    seconds: float
    tokens_without: int
    """What the request would have reused without it."""


@dataclass(eq=False)
class Stay:
    """One request's use of a slot."""

    visit: Visit
    slot: KeptSlot | None = None
    """None for a request that takes several, or whose prompt we cannot read."""
    tokens: int = 0
    is_certain: bool = False
    """The server uses `slot`: it has been told to, it has nothing better, or its log says so."""
    is_first_turn: bool = True
    restore: Restore | None = None
    has_ended: bool = False
    leaves: Conversation | None = None
    is_counted: bool = False


class SlotTable:
    def __init__(self, count: int, log: SlotLog, read_log_now: Callable[[], None]) -> None:
        self.slots = [KeptSlot(number) for number in range(count)]
        self.stays: dict[Visit, Stay] = {}
        self._log, self._read_log_now = log, read_log_now
        self._explained_tasks: dict[KeptSlot, int] = {}
        """By slot: the log's number of the latest task that is known to be of a stay that is over."""

    def idle(self) -> list[KeptSlot]:
        """Those that no request is in, as far as the log has been read."""
        for number in self._log.take_emptied().intersection(range(len(self.slots))):
            self.slots[number].held = None
        for stay in [stay for stay in self.stays.values() if not stay.is_certain]:
            self._locate(stay)
        taken = {stay.slot for stay in self.stays.values()}
        if not all(stay.is_certain for stay in self.stays.values()):
            taken |= {slot for slot in self.slots if self._log.is_working(slot.id) and self._has_new_task(slot, 0)}
        if self.stays:
            taken |= {slot for slot in self.slots if slot.may_still_work and self._log.is_working(slot.id)}
        return [slot for slot in self.slots if slot not in taken]

    @property
    def is_settled(self) -> bool:
        """False while a request is in a slot of the server's choosing, which may be one that seems idle."""
        uncertain = (stay for stay in self.stays.values() if not stay.is_certain)
        return all(not stay.slot and self._log.tasks_begun > stay.visit.after_task for stay in uncertain)

    @property
    def tokens_in_use(self) -> int:
        return sum(stay.tokens for stay in self.stays.values())

    async def settle(self, within: float) -> bool:
        """Waits for the log to show where such requests are. One that has ended by then is taken to be as expected."""
        self.idle()
        if not self.is_settled:
            with anyio.move_on_after(within):
                while not self.is_settled:
                    await self.read_log()
            for stay in [stay for stay in self.stays.values() if stay.has_ended]:
                self._vacate(stay)
        return self.is_settled

    async def read_log(self) -> None:
        self._read_log_now()
        await anyio.sleep(LOG_ARRIVES_WITHIN)
        self.idle()

    def leave(self, stay: Stay, leaves: Conversation | None, *, is_counted: bool) -> None:
        stay.has_ended, stay.leaves, stay.is_counted = True, leaves, is_counted
        if stay.is_certain:
            self._vacate(stay)

    def _vacate(self, stay: Stay) -> None:
        del self.stays[stay.visit]
        if slot := stay.slot:
            slot.held, slot.client, slot.is_counted = stay.leaves, stay.visit.client, stay.is_counted
            slot.used_at, slot.awaits_idle_save, slot.is_first_turn = anyio.current_time(), True, stay.is_first_turn
            slot.may_still_work = not (stay.is_counted or stay.visit.is_stream)
            self._explained_tasks[slot] = self._log.latest_task(slot.id)

    def _locate(self, stay: Stay) -> None:
        taken = {other.slot for other in self.stays.values() if other is not stay}
        found = [slot for slot in self.slots if slot not in taken and self._has_new_task(slot, stay.visit.after_task)]
        if stay.slot and found:
            stay.slot = stay.slot if stay.slot in found else min(found, key=lambda slot: self._log.latest_task(slot.id))
            stay.is_certain = True
            if stay.has_ended:
                self._vacate(stay)

    def _has_new_task(self, slot: KeptSlot, after_task: int) -> bool:
        return self._log.latest_task(slot.id) > max(self._explained_tasks.get(slot, 0), after_task)
