"""Gives each request a slot with as much of its conversation in it as there is, and keeps what was there before."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import anyio
from anyio import current_time

from supervisor.core import cache_policy as policy
from supervisor.core.conversations import Chain, Conversation
from supervisor.core.events import Event, WarningEvent
from supervisor.engines.llama.build import Build
from supervisor.engines.llama.caches_without_chains import restore_without_chains
from supervisor.engines.llama.log import LlamaLog
from supervisor.engines.llama.saver import Saver
from supervisor.engines.llama.slot_files import SlotFiles
from supervisor.engines.llama.slot_table import KeptSlot, Restore, SlotTable, Stay
from supervisor.engines.llama.slots import Slots
from supervisor.engines.plan import Aftermath, CacheKeeper, Visit
from supervisor.host.blocking import in_thread
from supervisor.host.cache_dir import Saved
from supervisor.host.cache_store import UnitCache
from supervisor.host.upstream import Upstream

MIN_SAVE_TIMEOUT, MAX_SAVE_TIMEOUT = 3.0, 120.0
WAIT_FOR_LOG, WAIT_FOR_LOG_TO_RESTORE = 0.1, 1.0
"""Seconds to learn which slots are at work. A restore into one that is would wait for the end of its answer."""
ANSWER_SHARE = 1 / 16
"""Of a shared KV cache, which is kept free for the answers."""
SURE_SHARE = 1 / 5
"""The server takes by itself a slot that has over a tenth of a prompt. Our estimates get this margin."""
STALE_AFTER = 60.0
"""Seconds. An idle conversation in a shared KV cache slows the others, so it then leaves when a request comes."""


class LlamaCacheKeeper(CacheKeeper):
    _files: SlotFiles
    _saver: Saver
    _table: SlotTable
    """These three are set by `open`."""

    def __init__(
        self, cache: UnitCache, log: LlamaLog, build: Build, key_of: Callable[[object], str], stall: float
    ) -> None:
        """`key_of` takes the server's /props."""
        self._cache, self._log, self._build, self._key_of = cache, log, build, key_of
        self._longest_save = min(stall, MAX_SAVE_TIMEOUT)
        self._one_at_a_time = anyio.Lock(fast_acquire=True)
        self._has_news, self._next_due = anyio.Event(), math.inf
        self._keeps_idle_slots = not cache.manifest.is_saving_off
        """The server was started with the flag for that."""
        self._without_chains: list[Saved] = []
        self._is_open = self._has_served = self._adapters_changed = False

    @property
    def _is_on(self) -> bool:
        return self._is_open and not (self._adapters_changed or self._cache.manifest.is_saving_off)

    async def open(
        self, upstream: Upstream, publish: Callable[[Event], None], read_log_now: Callable[[], None]
    ) -> None:
        observed, is_before_1_0 = self._log.observed, not self._build.is_1_0_or_later
        if not (observed.slots and observed.served_context):
            return
        try:
            key = await in_thread(f"the model of {self._cache.manifest.unit}", partial(self._key_of, observed.props))
        except OSError:
            return
        self._cache.use_key(key)
        self._files = SlotFiles(self._cache, Slots(upstream), publish, observed.served_context, is_before_1_0)
        self._saver, self._table = (
            Saver(self._files, observed),
            SlotTable(observed.slots, self._log.slots, read_log_now),
        )
        self._without_chains = await restore_without_chains(self._files, self._table.slots, observed)
        self._is_open = self._keeps_idle_slots or not observed.shared_cells

    async def attend(self, save_after: Callable[[], float]) -> None:
        if latest := max(self._cache.manifest.saved, key=lambda saved: saved.used_at, default=None):
            with suppress(OSError):  # it is the likeliest to be asked for, and is checked while the server loads
                await self._cache.is_intact(latest)
        while True:
            self._has_news, self._next_due = anyio.Event(), math.inf
            async with self._one_at_a_time:
                self._next_due = await self._save_idle_slots(save_after()) if self._is_on else math.inf
            if self._cache.has_changed:
                await self._cache.store.commit()
            with anyio.CancelScope(deadline=self._next_due):
                await self._has_news.wait()

    async def _save_idle_slots(self, save_after: float) -> float:
        """Returns when the next is due."""
        if not await self._table.settle(WAIT_FOR_LOG):
            return current_time() + WAIT_FOR_LOG_TO_RESTORE
        waiting = [slot for slot in self._idle() if slot.awaits_idle_save]
        for slot in waiting:
            if self._is_on and current_time() >= slot.used_at + save_after:
                slot.awaits_idle_save = False
                await self._saver.save_if_due(slot)
        return min((slot.used_at + save_after for slot in waiting if slot.awaits_idle_save), default=math.inf)

    async def begin(self, visit: Visit) -> None:
        if visit.sets_adapters:
            self._adapters_changed = True
            async with self._one_at_a_time:  # or a save that is under way might get what the adapters made
                return
        if not (self._is_on and visit.takes_slots):
            return
        if (chain := visit.chain) is not None and self._cache.manifest.saved:
            # A checksum can take seconds, for which other requests need not wait.
            await self._files.best_for(chain, max(slot.tokens_shared_with(chain) for slot in self._table.slots))
        async with self._one_at_a_time:
            await self._table.settle(WAIT_FOR_LOG)
            idle = self._idle()
            if visit.named_slot is not None:
                idle = [slot for slot in idle if slot.id == visit.named_slot % len(self._table.slots)]
            if visit.chain is not None and idle and self._is_on:
                stay = await self._prepare(visit, visit.chain, idle)
            else:
                stay = await self._prepare_for_any_slots(visit)
            self._table.stays[visit] = stay
        if self._cache.has_changed:
            self._has_news.set()

    async def _prepare(self, visit: Visit, chain: Chain, idle: list[KeptSlot]) -> Stay:
        files, table, slot = self._files, self._table, policy.slot_for(chain, idle, self._files.costs)
        at_hand = slot.tokens_shared_with(chain)
        in_ram = max((each.tokens_shared_with(chain) for each in self._saver.left_in_ram), default=0)
        is_first_turn = not (self._saver.comes_back(chain) or slot.is_continued_by(chain))
        saved = await files.best_for(chain, max(at_hand, in_ram))
        if saved and await table.settle(WAIT_FOR_LOG_TO_RESTORE) and (still_idle := set(self._idle()) & set(idle)):
            slot = policy.slot_for_restore(chain, [each for each in idle if each in still_idle])
        else:
            saved = None
        tokens = max(files.costs.prompt_tokens(chain), saved.tokens if saved else 0)
        stay = Stay(visit, slot, tokens, is_first_turn=is_first_turn)

        may_overwrite = await self._save_before_overwriting(slot, chain) or not self._log.observed.has_cache_ram
        await self._free_cells(stay)
        if saved and (may_overwrite or await self._give_way(slot, saved)):
            stay.restore = await self._restore(slot, saved, at_hand)

        needs_ram_cache = not stay.restore and (in_ram > at_hand or not may_overwrite)
        stay.is_certain = self._steer(stay, slot, chain, needs_ram_cache=needs_ram_cache)
        if not stay.is_certain:
            for other in idle:
                await self._save_before_overwriting(other, chain)
            await table.read_log()  # so that the next task in it is this request's
        return stay

    async def _give_way(self, slot: KeptSlot, saved: Saved) -> bool:
        """Whether a conversation that needs the RAM cache makes way for a restore, which does not move it there."""
        if len(self._table.slots) == 1:
            await self._files.slots.move_to_ram_cache()
            return True
        if (is_smaller := slot.tokens < saved.tokens / 2) and slot.held and slot.held in self._saver.left_in_ram:
            self._saver.left_in_ram.remove(slot.held)
        return is_smaller

    def _steer(self, stay: Stay, slot: KeptSlot, chain: Chain, *, needs_ram_cache: bool) -> bool:
        """Has the request name the slot, where it can. Returns whether the server is sure to use that one."""
        visit = stay.visit
        if len(self._table.slots) == 1 or visit.named_slot is not None:
            return True
        is_ignored = visit.path == "/v1/messages" and not self._build.is_1_0_or_later
        # A request that names its slot gets no help from the RAM cache, nor from a slot whose content we cannot match.
        if self._table.is_settled and not (is_ignored or needs_ram_cache or self._without_chains):
            visit.slot = slot.id
            return True
        is_best_match = bool(stay.restore) or slot.is_continued_by(chain)
        return is_best_match and slot.tokens_shared_with(chain) >= SURE_SHARE * stay.tokens

    async def _prepare_for_any_slots(self, visit: Visit) -> Stay:
        for slot in self._idle():
            await self._save_before_overwriting(slot)
            slot.held = None
        return Stay(visit)

    async def _save_before_overwriting(self, slot: KeptSlot, successor: Chain | None = None) -> bool:
        """Whether it may now be overwritten."""
        table = self._table
        if not (self._is_on and table.is_settled):
            return not slot.held
        return await self._saver.save_before_overwriting(slot, successor, is_busy=bool(table.stays))

    async def _free_cells(self, stay: Stay) -> None:
        """In a shared KV cache. Left to itself, the server would empty idle slots unsaved, in the middle of a batch."""
        if not (cells := self._log.observed.shared_cells):
            return
        for other in sorted(
            (slot for slot in self._idle() if slot.held and slot.held.chain.size), key=lambda slot: slot.used_at
        ):
            is_stale = other.tokens >= policy.FEWEST_TOKENS and current_time() >= other.used_at + STALE_AFTER
            is_crowded = self._tokens_beside(stay.slot) + stay.tokens > cells * (1 - ANSWER_SHARE)
            if other is not stay.slot and (is_stale or is_crowded) and await self._save_before_overwriting(other):
                other.held = None
                await self._files.slots.erase(other.id)

    async def _restore(self, slot: KeptSlot, saved: Saved, tokens_without: int) -> Restore | None:
        cells = self._log.observed.shared_cells or math.inf
        if self._tokens_beside(slot) + saved.tokens > cells or not self._is_on:
            return None
        is_new_server = not (self._has_served or self._table.stays or self._without_chains)
        may_lack_room = cells < math.inf and not is_new_server
        seconds = await self._files.restore(slot, saved, is_new_server=is_new_server, may_lack_room=may_lack_room)
        return None if seconds is None else Restore(saved, seconds, tokens_without)

    def _tokens_beside(self, slot: KeptSlot | None) -> int:
        return self._table.tokens_in_use + sum(other.tokens for other in self._idle() if other is not slot)

    def _idle(self) -> list[KeptSlot]:
        """Also takes in what else the log has told since the last call."""
        while self._log.slots.prefills:
            tokens, seconds = self._log.slots.prefills.popleft()
            self._files.costs.prefill_seconds_per_token.add(seconds, tokens)
        if self._log.observed.self_sleeping:
            self._saver.left_in_ram.clear()
            for slot in self._table.slots:
                slot.held = None
        return self._table.idle()

    def end(self, visit: Visit, aftermath: Aftermath) -> None:
        if not (stay := self._table.stays.get(visit) if self._is_open else None):
            return
        self._has_served |= visit.is_sent
        if self._next_due == math.inf or stay.restore:  # or it is enough that `attend` looks when the earlier is due
            self._has_news.set()
        if not (stay.slot and visit.is_sent) or (chain := visit.chain) is None or aftermath.was_refused:
            del self._table.stays[visit]
            return
        prompt_tokens = aftermath.prompt_tokens or self._files.costs.prompt_tokens(chain)
        tokens = prompt_tokens + max(aftermath.answer_tokens - 1, 0)  # the last one has not been read back in
        leaves = None if aftermath.has_failed else Conversation(chain, prompt_tokens, tokens)
        self._table.leave(stay, leaves, is_counted=aftermath.is_counted)
        if aftermath.prompt_tokens and chain.size:
            self._files.costs.tokens_per_prompt_byte.add(aftermath.prompt_tokens, chain.size)
        if stay.restore and aftermath.cached_tokens is not None:
            self._files.judge(stay.restore, chain, aftermath.cached_tokens)

    async def save_before_stop(self) -> None:
        if not self._is_on:
            return
        prefill = self._files.costs.prefill(sum(slot.tokens for slot in self._idle()) + self._table.tokens_in_use)
        with anyio.move_on_after(min(max(prefill, MIN_SAVE_TIMEOUT), self._longest_save)) as saving:
            async with self._one_at_a_time:
                await self._table.settle(WAIT_FOR_LOG)
                for slot in sorted(self._idle(), key=lambda slot: -slot.used_at):
                    await self._saver.save_before_stop(slot)
                    slot.held = None
        if saving.cancelled_caught:
            message = "a conversation was not saved, as saving took longer than reading it again will"
            self._files.publish(WarningEvent("cache_not_saved", message))

    def discard_saves_since(self, fault_seen_at: float) -> None:
        if self._is_open:
            self._files.discard_saves_since(fault_seen_at)

    async def close(self) -> None:
        if self._has_served:
            self._idle()
            self._cache.drop(*self._without_chains)
        await self._cache.store.commit()
