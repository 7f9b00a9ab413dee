"""When the conversation in a slot is saved: once it is idle, before it is overwritten, and before its process ends."""

from collections import deque

from supervisor.core import cache_policy as policy
from supervisor.core.conversations import Chain, Conversation
from supervisor.core.profile import Observed
from supervisor.engines.llama.slot_files import SlotFiles
from supervisor.engines.llama.slot_table import KeptSlot

UNUSED_SAVES_WHEN_BUSY, UNUSED_SAVES = 8, 64
"""After so many first turns were saved, and none came back, the work is taken for a batch job, which has no second."""
LEFT_IN_RAM_KEPT = 64


class Saver:
    def __init__(self, files: SlotFiles, observed: Observed) -> None:
        self._files, self._observed = files, observed
        self.left_in_ram: deque[Conversation] = deque(maxlen=LEFT_IN_RAM_KEPT)
        """Conversations that were not saved, and that the server was left to move to its own RAM cache."""
        self._unused_saves = 0

    def comes_back(self, chain: Chain) -> bool:
        """Whether the request goes on with a conversation that has had to leave its slot."""
        away = (*self.left_in_ram, *(saved.conversation for saved in self._files.cache.manifest.saved))
        if is_back := any(conversation.is_continued_by(chain) for conversation in away):
            self._unused_saves = 0
        return is_back

    async def save_if_due(self, slot: KeptSlot) -> None:
        """For a slot that has been idle for `save_after`."""
        if policy.is_due_for_idle_save(slot.tokens, self._unsaved(slot), self._files.costs):
            await self._files.save(slot)

    async def save_before_overwriting(self, slot: KeptSlot, successor: Chain | None, *, is_busy: bool) -> bool:
        """Whether it may now be overwritten. If not, it needs the server's RAM cache.

        `is_busy` means that a save would hold up other requests.
        """
        kept = slot.tokens_shared_with(successor) if successor else 0
        if not slot.held or slot.tokens < policy.FEWEST_TOKENS or not self._is_worth_saving(slot, kept):
            return True
        held, most_unused = slot.held, UNUSED_SAVES_WHEN_BUSY if is_busy else UNUSED_SAVES
        if not (slot.is_first_turn and self._unused_saves >= most_unused) and await self._files.save(slot):
            self._unused_saves += slot.is_first_turn
            # The RAM cache has the checkpoints that such a build's files lack.
            if not (self._files.is_before_1_0 and self._files.has_wasted_a_restore and self._observed.has_cache_ram):
                return True
        if self._observed.has_cache_ram and held not in self.left_in_ram:
            self.left_in_ram.append(held)
        return False

    async def save_before_stop(self, slot: KeptSlot) -> None:
        if self._is_worth_saving(slot, kept=0):
            await self._files.save(slot)

    def _is_worth_saving(self, slot: KeptSlot, kept: int) -> bool:
        """Before all but the first `kept` of its tokens are lost."""
        if kept == slot.tokens or not (lost := min(slot.tokens - kept, self._unsaved(slot))):
            return False
        if not policy.is_worth_saving(slot.tokens, slot.tokens, self._files.costs):
            self._files.note_skipped_save(slot.tokens)
            return False
        return policy.is_worth_saving(slot.tokens, lost, self._files.costs)

    def _unsaved(self, slot: KeptSlot) -> int:
        """None are, of a conversation that could not be found again, or that the owner has cleared."""
        if not (slot.held and slot.held.chain.links) or slot.used_at <= self._files.cache.cleared_at:
            return 0
        return slot.tokens - self._files.tokens_on_disk(slot.held)
