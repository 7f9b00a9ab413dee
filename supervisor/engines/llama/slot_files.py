"""Moves conversations between a server's slots and the disk, measures what that costs, and stops if it does not pay."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus

from anyio import current_time
from msgspec.structs import replace

from supervisor.core import cache_policy as policy
from supervisor.core.cache_policy import Costs
from supervisor.core.conversations import Chain, Conversation
from supervisor.core.events import CacheEvent, Event, WarningEvent
from supervisor.core.quantities import format_size
from supervisor.engines.llama.slot_table import KeptSlot, Restore
from supervisor.engines.llama.slots import SlotError, Slots
from supervisor.host.cache_dir import Manifest, Saved
from supervisor.host.cache_store import UnitCache

MOST_FUTILE_RESTORES = 3
PAUSE_AFTER_FAILURE = 300.0
FEWEST_TOKENS_TO_MEASURE = 256
"""The cost of a smaller save is mostly fixed, and says nothing of a large one."""
COUNT_TOLERANCE = 0.1
DOUBTFUL_BEFORE_FAULT = 5.0
"""Seconds. A fault shows in the log or in a reply sooner than this, and what was saved after it may be wrong."""


def is_futile(manifest: Manifest) -> bool:
    return manifest.futile_restores >= MOST_FUTILE_RESTORES


@dataclass
class SlotFiles:
    cache: UnitCache
    slots: Slots
    publish: Callable[[Event], None]
    context: int
    restore_keeps_checkpoints: bool
    _saves_resume_at: float = -math.inf
    _limits_met: set[str] = field(default_factory=set)
    _latest_saves: dict[Saved, float] = field(default_factory=dict)

    @property
    def costs(self) -> Costs:
        return self.cache.manifest.costs

    def tokens_on_disk(self, conversation: Conversation) -> int:
        shared = (saved.conversation.tokens_shared_with(conversation.chain) for saved in self.cache.manifest.saved)
        return min(max(shared, default=0), conversation.tokens)

    async def save(self, slot: KeptSlot) -> bool:
        """False if it could not be saved."""
        if not (held := slot.held) or current_time() < self._saves_resume_at or self._is_over_a_limit(held.tokens):
            return False
        with self.cache.new_file() as file:
            try:
                tokens, size, seconds = await self.slots.save(slot.id, file)
            except SlotError as error:
                self._note_failed_save(error)
                return False
            self.cache.count_written(size)
            if tokens >= FEWEST_TOKENS_TO_MEASURE:
                self.costs.save_seconds_per_token.add(seconds, tokens)
                self.costs.bytes_per_token.add(size, tokens)
            is_another = slot.is_counted and abs(tokens - held.tokens) > COUNT_TOLERANCE * held.tokens
            if is_another or not tokens:
                slot.held = None
                return True
            slot.held = replace(held, tokens=tokens)
            if slot.used_at > self.cache.cleared_at:
                self._add(Saved(file, tokens, size, None, held.chain, held.prompt_tokens, slot.client, time.time()))
                self.publish(CacheEvent("saved", 1, tokens, size, round(seconds, 3)))
        return True

    def _add(self, saved: Saved) -> None:
        now, latest = current_time(), self._latest_saves
        self.cache.manifest.saved.append(saved)
        self._latest_saves = {each: at for each, at in latest.items() if each in self.cache.manifest.saved} | {
            saved: now
        }

    def _is_over_a_limit(self, tokens: int) -> bool:
        store, size = self.cache.store, max(self.costs.file_size(tokens), 1)
        if size > store.size:
            # The estimate may come from a file that was mostly fixed overhead, so it is put to the test now and then.
            self.costs.bytes_per_token.amount *= 0.9
            limit = f"it is larger than the {format_size(store.size)} that cache_size allows"
        elif store.written_today + size > store.writes_a_day:
            limit = f"the {format_size(store.writes_a_day)} that cache_writes allows have been written today"
        else:
            return False
        if limit not in self._limits_met:
            self._limits_met.add(limit)
            self.publish(WarningEvent("cache_not_saved", f"a conversation is not saved: {limit}"))
        return True

    def _note_failed_save(self, error: SlotError) -> None:
        is_for_good = error.status == HTTPStatus.NOT_IMPLEMENTED  # as beside a projector, before llama.cpp 1.0
        self._saves_resume_at = math.inf if is_for_good else current_time() + PAUSE_AFTER_FAILURE
        if error.status:
            self.publish(WarningEvent("cache_not_saved", f"a conversation will start cold: {error}"))

    def note_skipped_save(self, tokens: int) -> None:
        """Saving it would take longer than reading all of it again."""
        self.costs.save_seconds_per_token.amount /= 2  # one slow save must not rule out all later ones
        self.publish(CacheEvent("skipped", 1, tokens, size_bytes=0, seconds=0))

    def discard_saves_since(self, fault_seen_at: float) -> None:
        since = fault_seen_at - DOUBTFUL_BEFORE_FAULT
        self.cache.drop(*(saved for saved, at in self._latest_saves.items() if at >= since))

    async def best_for(self, chain: Chain, tokens_at_hand: int) -> Saved | None:
        """The intact file that gains most over reusing so many tokens, if any gains."""
        manifest = self.cache.manifest
        parts_are_reused = manifest.futile_partial_restores < MOST_FUTILE_RESTORES

        def gain(saved: Saved) -> float:
            conversation = saved.conversation
            more = conversation.tokens_shared_with(chain) - tokens_at_hand
            is_usable = saved.tokens < self.context and (parts_are_reused or conversation.is_continued_by(chain))
            return policy.seconds_gained_by_restore(more, saved.size, self.costs) if is_usable else 0.0

        for saved in sorted((saved for saved in manifest.saved if gain(saved) > 0), key=gain, reverse=True):
            if await self.is_intact(saved):
                return saved
        return None

    async def is_intact(self, saved: Saved) -> bool:
        try:
            return await self.cache.is_intact(saved)
        except OSError as error:
            self.publish(WarningEvent("cache_not_saved", f"a conversation starts cold: {error}"))
            return False

    async def restore(self, slot: KeptSlot, saved: Saved, *, is_new_server: bool, may_lack_room: bool) -> bool:
        slot.held, saved.used_at = None, time.time()
        try:
            if self.restore_keeps_checkpoints and not is_new_server:
                await self.slots.drop_checkpoints(slot.id)
        except SlotError:
            return False
        try:
            seconds = await self.slots.restore(slot.id, saved.file)
        except SlotError as error:
            # With no answer, the file may have killed the server, and the next one must not be given it.
            if not (may_lack_room and error.status):
                self.cache.drop(saved)
            self.publish(WarningEvent("cache_refused", f"a conversation starts cold; the server says: {error}"))
            return False
        slot.held, slot.client, slot.is_counted, slot.used_at = saved.conversation, saved.client, True, current_time()
        self.costs.restore_seconds_per_byte.add(seconds, saved.size)
        self.publish(CacheEvent("restored", 1, saved.tokens, saved.size, round(seconds, 3)))
        return True

    def judge(self, restore: Restore, chain: Chain, cached_tokens: int) -> None:
        """Call once the server has said how much of the prompt it reused."""
        manifest, conversation = self.cache.manifest, restore.saved.conversation
        was_reused = cached_tokens >= conversation.tokens_shared_with(chain) // 10
        manifest.restores += 1
        manifest.seconds_saved += self.costs.prefill(max(cached_tokens - restore.tokens_without, 0)) - restore.seconds
        self.cache.has_changed = True
        if not conversation.is_continued_by(chain):
            manifest.futile_partial_restores = 0 if was_reused else manifest.futile_partial_restores + 1
        elif not is_futile(manifest):
            manifest.futile_restores = 0 if was_reused else manifest.futile_restores + 1
            if is_futile(manifest):
                self.cache.drop(*manifest.saved)
                how = "as with hybrid and sliding-window models before llama.cpp 1.0"
                message = f"{MOST_FUTILE_RESTORES} restored caches in a row were not reused, {how}; saving is off"
                self.publish(WarningEvent("cache_useless", message))
