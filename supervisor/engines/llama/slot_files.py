"""Moves conversations between a server's slots and the disk, measures what that costs, and stops if it does not pay."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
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
from supervisor.host.cache_dir import Saved
from supervisor.host.cache_store import UnitCache

MOST_FUTILE_RESTORES = 3
SAVING_IS_OFF_FOR = 7 * 86400.0
PAUSE_AFTER_FAILURE = 300.0
COUNT_TOLERANCE = 0.1
DOUBTFUL_BEFORE_FAULT = 5.0
"""Seconds. A fault shows in the log or in a reply sooner than this, and what was saved after it may be wrong."""


@dataclass
class SlotFiles:
    cache: UnitCache
    slots: Slots
    publish: Callable[[Event], None]
    context: int
    is_before_1_0: bool
    """Such a build's files have no context checkpoints, and a slot's own outlast a restore."""
    has_wasted_a_restore: bool = False
    _futile_partial_restores: int = 0
    """In a row, for requests that shared only a beginning with the file, such as its tools."""
    _checking_seconds: float = 0.0
    """Since the last restore. The checksum is what reads a file from the disk, so it is part of that cost."""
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
        """False if the slot holds a conversation that could not be saved."""
        if not (held := slot.held) or current_time() < self._saves_resume_at or self._is_over_a_limit(held.tokens):
            return False
        self.cache.count_written(expected := self.costs.file_size(held.tokens))  # it is written even if we hang up
        with self.cache.new_file() as file:
            try:
                tokens, size, seconds = await self.slots.save(slot.id, file)
            except SlotError as error:
                self._note_failed_save(error)
                return False
            self.cache.count_written(size - expected)
            self.costs.note_save(tokens, size, seconds)
            is_another = slot.is_counted and abs(tokens - held.tokens) > COUNT_TOLERANCE * held.tokens
            slot.held = None if is_another or not tokens else replace(held, tokens=tokens)
            if size > self.cache.store.size:
                self._warn_of_size()
                return False
            if slot.held and slot.used_at > self.cache.cleared_at:
                saved = Saved(file, tokens, size, None, held.chain, held.prompt_tokens, slot.client)
                self._add(replace(saved, used_at=time.time(), saved_on=date.today().isoformat()))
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
        # A much smaller file may have been mostly fixed overhead, and says little of this one's size.
        if size > store.size and 2 * self.costs.bytes_per_token.per >= tokens:
            self._warn_of_size()
        elif store.written_today + size > store.writes_a_day:
            self._warn_once(f"the {format_size(store.writes_a_day)} that cache_writes allows have been written today")
        else:
            return False
        return True

    def _warn_of_size(self) -> None:
        self._warn_once(f"it is larger than the {format_size(self.cache.store.size)} that cache_size allows")

    def _warn_once(self, limit: str) -> None:
        if limit not in self._limits_met:
            self._limits_met.add(limit)
            self.publish(WarningEvent("cache_not_saved", f"a conversation is not saved: {limit}"))

    def _note_failed_save(self, error: SlotError) -> None:
        self._saves_resume_at = current_time() + PAUSE_AFTER_FAILURE
        if error.status == HTTPStatus.NOT_IMPLEMENTED:  # as beside a projector, on some builds
            self._turn_saving_off()
        if error.status:
            message = f"a conversation was not saved, so it will be read again: {error}"
            self.publish(WarningEvent("cache_not_saved", message))

    def _turn_saving_off(self) -> None:
        manifest = self.cache.manifest
        manifest.saving_off_until, manifest.futile_restores = time.time() + SAVING_IS_OFF_FOR, 0
        self.cache.drop(*manifest.saved)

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
        parts_are_reused = self._futile_partial_restores < MOST_FUTILE_RESTORES

        def gain(saved: Saved) -> float:
            conversation = saved.conversation
            more = conversation.tokens_shared_with(chain) - tokens_at_hand
            is_usable = saved.tokens < self.context and (parts_are_reused or conversation.is_continued_by(chain))
            return policy.seconds_gained_by_restore(more, saved.size, self.costs) if is_usable else 0.0

        for saved in sorted((saved for saved in manifest.saved if gain(saved) > 0), key=gain, reverse=True):
            if await self.is_intact(saved):
                return saved
        if any(saved.tokens > 2 * tokens_at_hand and saved.chain.is_continued_by(chain) for saved in manifest.saved):
            self.costs.restore_seconds_per_byte.amount *= 0.75  # one slow restore must not rule out all later ones
        return None

    async def is_intact(self, saved: Saved) -> bool:
        began = current_time()
        try:
            return await self.cache.is_intact(saved)
        except OSError as error:
            message = f"a conversation is read again, as its saved copy is unreadable: {error}"
            self.publish(WarningEvent("cache_not_saved", message))
            return False
        finally:
            self._checking_seconds += current_time() - began

    async def restore(self, slot: KeptSlot, saved: Saved, *, is_new_server: bool, may_lack_room: bool) -> float | None:
        """Returns the seconds that it took, or None if it failed."""
        slot.held, saved.used_at = None, time.time()
        try:
            if self.is_before_1_0 and not is_new_server:
                await self.slots.drop_checkpoints(slot.id)
        except SlotError:
            return None
        try:
            seconds = await self.slots.restore(slot.id, saved.file)
        except SlotError as error:
            # With no answer, the file may have killed the server, and the next one must not be given it.
            if not (may_lack_room and error.status):
                self.cache.drop(saved)
            message = f"a conversation is read again, as the server refused its saved copy: {error}"
            self.publish(WarningEvent("cache_refused", message))
            return None
        seconds, self._checking_seconds = seconds + self._checking_seconds, 0.0
        slot.held, slot.client, slot.is_counted, slot.used_at = saved.conversation, saved.client, True, current_time()
        self.costs.note_restore(saved.size, seconds)
        self.publish(CacheEvent("restored", 1, saved.tokens, saved.size, round(seconds, 3)))
        return seconds

    def judge(self, restore: Restore, chain: Chain, cached_tokens: int) -> None:
        """Call once the server has said how much of the prompt it reused."""
        manifest, conversation = self.cache.manifest, restore.saved.conversation
        manifest.restores += 1
        manifest.seconds_saved += self.costs.prefill(max(cached_tokens - restore.tokens_without, 0)) - restore.seconds
        self.cache.has_changed = True
        self.has_wasted_a_restore |= not cached_tokens
        if not conversation.is_continued_by(chain):
            was_reused = cached_tokens >= conversation.tokens_shared_with(chain) / 10
            self._futile_partial_restores = 0 if was_reused else self._futile_partial_restores + 1
        elif cached_tokens:
            manifest.futile_restores = 0
        elif restore.saved.saved_on == date.today().isoformat():
            manifest.futile_restores += 1
            if manifest.futile_restores >= MOST_FUTILE_RESTORES:
                self._turn_saving_off()
                unused = f"the server used none of the last {MOST_FUTILE_RESTORES} saved conversations"
                message = f"{unused}, so saving is off for a week; try llama.cpp 1.0 or later"
                self.publish(WarningEvent("cache_useless", message))
