"""Gives each request a slot with as much of its conversation in it as there is, and saves what would be lost."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import anyio
from anyio import current_time

from supervisor.core import cache_policy as policy
from supervisor.core.conversations import Chain, Conversation
from supervisor.core.events import Event, WarningEvent
from supervisor.engines.llama.build import Build
from supervisor.engines.llama.first_version import restore_without_chains
from supervisor.engines.llama.log import LlamaLog
from supervisor.engines.llama.slot_files import SlotFiles, is_futile
from supervisor.engines.llama.slot_table import KeptSlot, Restore, SlotTable, Stay
from supervisor.engines.llama.slots import Slots
from supervisor.engines.plan import CacheKeeper, Outcome, Visit
from supervisor.host.blocking import in_thread
from supervisor.host.cache_dir import Saved
from supervisor.host.cache_store import UnitCache
from supervisor.host.upstream import Upstream

MIN_SAVE_TIMEOUT, MAX_SAVE_TIMEOUT = 3.0, 120.0
SETTLES_WITHIN = 1.0
ANSWER_SHARE = 1 / 16
"""Of a shared KV cache, which is kept free for the answers."""
STALE_AFTER = 60.0
"""Seconds. An idle conversation in a shared KV cache slows the others, so it then leaves when a request comes."""
UNUSED_SAVES_WHEN_BUSY, UNUSED_SAVES = 8, 64
"""After so many first turns were saved, and none came back, the work is taken for a batch job, which has no second."""
LEFT_IN_RAM_KEPT = 64


class LlamaCacheKeeper(CacheKeeper):
    _files: SlotFiles
    """Set by `open`, with the slots of the table."""

    def __init__(
        self, cache: UnitCache, log: LlamaLog, build: Build, key_of: Callable[[object], str], stall: float
    ) -> None:
        """`key_of` takes the server's /props."""
        self._cache, self._log, self._observed, self._build, self._key_of = (
            cache,
            log.slots,
            log.observed,
            build,
            key_of,
        )
        self._longest_save = min(stall, MAX_SAVE_TIMEOUT)
        self._table = SlotTable(0, log.slots)
        self._one_at_a_time = anyio.Lock(fast_acquire=True)
        self._has_news = anyio.Event()
        self._left_in_ram: deque[Conversation] = deque(maxlen=LEFT_IN_RAM_KEPT)
        """Conversations that we could not save, and so had the server move to its own RAM cache."""
        self._without_chains: list[Saved] = []
        self._unused_saves = 0
        self._has_served = self._adapters_changed = False

    @property
    def _is_on(self) -> bool:
        return bool(self._table.slots) and not (self._adapters_changed or is_futile(self._cache.manifest))

    async def open(self, upstream: Upstream, publish: Callable[[Event], None]) -> None:
        observed = self._observed
        if not (observed.slots and observed.served_context):
            return
        try:
            key = await in_thread(f"the disk with {self._cache.folder}'s model", partial(self._key_of, observed.props))
        except OSError:
            return
        self._cache.use_key(key)
        is_old = not self._build.is_1_0_or_later
        self._files = SlotFiles(self._cache, Slots(upstream), publish, observed.served_context, is_old)
        self._table = SlotTable(observed.slots, self._log)
        self._without_chains = await restore_without_chains(self._files, self._table.slots, observed)

    async def attend(self, save_after: Callable[[], float]) -> None:
        if latest := max(self._cache.manifest.saved, key=lambda saved: saved.used_at, default=None):
            with suppress(OSError):  # it is the likeliest to be asked for, and is checked while the server loads
                await self._cache.is_intact(latest)
        while True:
            self._has_news = anyio.Event()
            async with self._one_at_a_time:
                next_due = await self._save_idle_slots(save_after())
            if self._cache.has_changed:
                await self._cache.store.commit()
            with anyio.CancelScope(deadline=next_due):
                await self._has_news.wait()

    async def _save_idle_slots(self, save_after: float) -> float:
        """Returns when the next is due."""
        if not self._is_on or self._observed.self_sleeping:
            return math.inf
        for slot in [slot for slot in self._idle() if slot.awaits_idle_save and self._table.is_settled]:
            if current_time() >= slot.used_at + save_after:
                slot.awaits_idle_save = False
                if self._is_worth(slot, policy.is_due_for_idle_save):
                    await self._files.save(slot)
        due = (slot.used_at + save_after for slot in self._table.slots if slot.awaits_idle_save)
        return min((at for at in due if at > current_time()), default=math.inf)

    async def begin(self, visit: Visit) -> None:
        self._adapters_changed |= visit.sets_adapters
        if not (self._is_on and visit.takes_slots):
            return
        async with self._one_at_a_time:
            if not self._is_on:
                return
            idle = self._idle()
            if visit.named_slot is not None:
                idle = [slot for slot in idle if slot.id == visit.named_slot % len(self._table.slots)]
            if visit.chain is not None and idle:
                stay = await self._prepare(visit, visit.chain, idle)
            else:
                stay = Stay(visit)
                await self._let_go_of(self._idle())
            self._table.stays[visit] = stay
        if self._cache.has_changed:
            self._has_news.set()

    async def _prepare(self, visit: Visit, chain: Chain, idle: list[KeptSlot]) -> Stay:
        files, slot = self._files, policy.slot_for(chain, idle, self._files.costs)
        at_hand = slot.tokens_shared_with(chain)
        in_ram = max((each.tokens_shared_with(chain) for each in self._left_in_ram), default=0)
        stay = Stay(visit, slot, files.costs.prompt_tokens(chain), is_first_turn=not self._is_next_turn(chain, slot))
        if saved := await files.best_for(chain, max(at_hand, in_ram)):
            if await self._has_settled() and (still_idle := [each for each in self._idle() if each in idle]):
                slot = stay.slot = policy.slot_for_restore(chain, still_idle)
                stay.tokens = max(stay.tokens, saved.tokens)
            else:
                saved = None
        is_left_to_ram = not await self._save_before_loss(slot, chain) and self._observed.has_cache_ram
        await self._free_cells(stay)
        if saved and not is_left_to_ram:
            stay.restore = await self._restore(stay, slot, saved, at_hand)
        needs_ram_cache = is_left_to_ram or (in_ram > at_hand and not stay.restore)
        is_only_choice = len(self._table.slots) == 1 or visit.named_slot is not None
        if not (is_only_choice or needs_ram_cache) and self._can_name_a_slot(visit):
            visit.slot = slot.id
        stay.is_certain = is_only_choice or visit.slot is not None or bool(stay.restore) or slot.is_continued_by(chain)
        if not stay.is_certain:
            for other in idle:
                await self._save_before_loss(other, chain)
        return stay

    def _is_next_turn(self, chain: Chain, slot: KeptSlot) -> bool:
        was_away = any(each.is_continued_by(chain) for each in self._left_in_ram) or self._files.has_earlier_turn_of(
            chain
        )
        if was_away:
            self._unused_saves = 0
        return was_away or slot.is_continued_by(chain)

    def _can_name_a_slot(self, visit: Visit) -> bool:
        is_ignored = visit.path == "/v1/messages" and not self._build.is_1_0_or_later
        return self._table.is_settled and not (is_ignored or self._without_chains)

    async def _has_settled(self) -> bool:
        """A restore into a slot that is at work would wait for the end of its answer."""
        with anyio.move_on_after(SETTLES_WITHIN):
            while not self._table.is_settled:
                await anyio.sleep(0.005)
        return self._table.is_settled

    async def _restore(self, stay: Stay, slot: KeptSlot, saved: Saved, tokens_without: int) -> Restore | None:
        cells, others = self._observed.shared_cells or math.inf, self._tokens_beside(slot)
        if others + saved.tokens > cells:
            return None
        began, is_new_server = current_time(), not (self._has_served or self._table.stays or self._without_chains)
        may_lack_room = cells < math.inf and not is_new_server
        if await self._files.restore(slot, saved, is_new_server=is_new_server, may_lack_room=may_lack_room):
            return Restore(saved, current_time() - began, tokens_without)
        return None

    async def _free_cells(self, stay: Stay) -> None:
        """In a shared KV cache. Left to itself, the server would empty idle slots unsaved, in the middle of a batch."""
        if not (cells := self._observed.shared_cells) or not self._table.is_settled:
            return
        for other in sorted(self._idle(), key=lambda slot: slot.used_at):
            is_stale = other.tokens >= policy.FEWEST_TOKENS and current_time() >= other.used_at + STALE_AFTER
            is_crowded = self._tokens_beside(stay.slot) + stay.tokens > cells * (1 - ANSWER_SHARE)
            if (
                other is not stay.slot
                and other.held
                and (is_stale or is_crowded)
                and await self._save_before_loss(other)
            ):
                other.held = None
                await self._files.slots.erase(other.id)

    def _tokens_beside(self, slot: KeptSlot | None) -> int:
        return self._table.tokens_in_use + sum(other.tokens for other in self._idle() if other is not slot)

    async def _let_go_of(self, slots: list[KeptSlot]) -> None:
        """Before a request that may overwrite any of them."""
        for slot in slots:
            if self._table.is_settled:
                await self._save_before_loss(slot)
            slot.held = None

    async def _save_before_loss(self, slot: KeptSlot, successor: Chain | None = None) -> bool:
        """False if it was worth saving, and is not saved. It is then taken to go to the server's RAM cache."""
        if not (held := slot.held) or not self._is_worth(slot, policy.is_worth_saving, successor):
            return True
        most_unused = UNUSED_SAVES_WHEN_BUSY if self._table.stays else UNUSED_SAVES
        if not (slot.is_first_turn and self._unused_saves >= most_unused) and await self._files.save(slot):
            self._unused_saves += slot.is_first_turn
            return True
        if self._observed.has_cache_ram and held not in self._left_in_ram:
            self._left_in_ram.append(held)
        return False

    def _is_worth(
        self, slot: KeptSlot, rule: Callable[[int, int, policy.Costs], bool], successor: Chain | None = None
    ) -> bool:
        """Asks `rule` about the slot's tokens that are neither on disk, nor kept by the request that comes next."""
        held, files = slot.held, self._files
        if not (held and held.chain.links) or slot.used_at <= self._cache.cleared_at:
            return False
        unsaved = held.tokens - (held.tokens_shared_with(successor) if successor else 0)
        if unsaved:
            unsaved = min(unsaved, held.tokens - files.tokens_on_disk(held))
        if unsaved == held.tokens >= policy.FEWEST_TOKENS and not policy.is_worth_saving(unsaved, unsaved, files.costs):
            files.note_skipped_save(held.tokens)
            return False
        return unsaved > 0 and rule(held.tokens, unsaved, files.costs)

    def _idle(self) -> list[KeptSlot]:
        while self._log.prefills:
            tokens, seconds = self._log.prefills.popleft()
            self._files.costs.prefill_seconds_per_token.add(seconds, tokens)
        if self._observed.self_sleeping:
            self._left_in_ram.clear()
            for slot in self._table.slots:
                slot.held = None
        return self._table.idle()

    def end(self, visit: Visit, outcome: Outcome) -> None:
        if not (stay := self._table.stays.get(visit)):
            return
        self._table.locate(stay)
        del self._table.stays[visit]
        self._has_served |= visit.is_sent
        self._has_news.set()
        if not (slot := stay.slot) or visit.chain is None or not visit.is_sent or outcome.was_refused:
            return
        costs, chain = self._files.costs, visit.chain
        prompt_tokens = outcome.prompt_tokens or costs.prompt_tokens(chain)
        slot.held = (
            None if outcome.has_failed else Conversation(chain, prompt_tokens, prompt_tokens + outcome.answer_tokens)
        )
        slot.used_at, slot.awaits_idle_save, slot.accounted_task = current_time(), True, self._log.latest_task(slot.id)
        slot.client, slot.is_first_turn, slot.is_counted = visit.client, stay.is_first_turn, outcome.is_counted
        if outcome.prompt_tokens and chain.size:
            costs.tokens_per_prompt_byte.add(outcome.prompt_tokens, chain.size)
        if stay.restore and outcome.cached_tokens is not None:
            self._files.judge(stay.restore, chain, outcome.cached_tokens)

    async def save_before_stop(self) -> None:
        if not self._is_on:
            return
        files, tokens = self._files, sum(slot.tokens for slot in self._idle()) + self._table.tokens_in_use
        with anyio.move_on_after(min(max(files.costs.prefill(tokens), MIN_SAVE_TIMEOUT), self._longest_save)) as saving:
            async with self._one_at_a_time:
                for slot in sorted(self._idle(), key=lambda slot: -slot.used_at):
                    if self._is_worth(slot, policy.is_worth_saving):
                        await files.save(slot)
                    slot.held = None
        if saving.cancelled_caught:
            message = "a conversation will start cold: saving took longer than a prefill would"
            files.publish(WarningEvent("cache_not_saved", message))

    def discard_saves_since(self, fault_seen_at: float) -> None:
        if self._table.slots:
            self._files.discard_saves_since(fault_seen_at)

    async def close(self) -> None:
        if self._has_served:
            self._cache.drop(*self._without_chains)
        await self._cache.store.commit()
