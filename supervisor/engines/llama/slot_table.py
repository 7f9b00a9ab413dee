"""Which conversation each of a server's slots holds, and which request is in it. The server does not say."""

from dataclasses import dataclass

from supervisor.core.cache_policy import Slot
from supervisor.engines.llama.slot_log import SlotLog
from supervisor.engines.plan import Visit
from supervisor.host.cache_dir import Saved


@dataclass(eq=False)
class KeptSlot(Slot):
    client: str | None = None
    is_first_turn: bool = True
    """No request has gone on from this conversation, as far as we know."""
    awaits_idle_save: bool = False
    is_counted: bool = False
    """`held.tokens` is the server's figure, and not our estimate for a request that was cut short."""
    accounted_task: int = 0
    """The log's number of the latest task in it that we know to have ended."""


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
    """The server will use `slot`: it has been told to, or it has nothing better."""
    is_first_turn: bool = True
    restore: Restore | None = None


class SlotTable:
    def __init__(self, count: int, log: SlotLog) -> None:
        self.slots = [KeptSlot(number) for number in range(count)]
        self.stays: dict[Visit, Stay] = {}
        self._log = log

    def idle(self) -> list[KeptSlot]:
        """Those that no request is in, after catching up with the log."""
        log, emptied = self._log, self._log.take_emptied()
        for slot in self.slots:
            slot.held = None if slot.id in emptied else slot.held
        uncertain = [stay for stay in self.stays.values() if not stay.is_certain]
        for stay in uncertain:
            self.locate(stay)
        taken = {stay.slot for stay in self.stays.values()}
        if uncertain:
            taken |= {slot for slot in self.slots if log.is_working(slot.id) and self._has_unknown_task(slot, 0)}
        return [slot for slot in self.slots if slot not in taken]

    @property
    def is_settled(self) -> bool:
        """False while a request is on its way to a slot of the server's choosing, which may be one that seems idle."""
        return all(stay.is_certain or self._log.tasks_begun > stay.visit.after_task for stay in self.stays.values())

    @property
    def tokens_in_use(self) -> int:
        return sum(stay.tokens for stay in self.stays.values())

    def locate(self, stay: Stay) -> None:
        """Moves it to the slot in which the log shows that its task began, if that is not the one we expected."""
        if stay.slot is None or stay.visit.slot is not None or not stay.visit.is_sent:
            return
        taken = {other.slot for other in self.stays.values() if other is not stay}
        found = [
            slot for slot in self.slots if slot not in taken and self._has_unknown_task(slot, stay.visit.after_task)
        ]
        if found:
            stay.slot = stay.slot if stay.slot in found else min(found, key=lambda slot: self._log.latest_task(slot.id))
            stay.is_certain = True

    def _has_unknown_task(self, slot: KeptSlot, after_task: int) -> bool:
        return self._log.latest_task(slot.id) > max(slot.accounted_task, after_task)
