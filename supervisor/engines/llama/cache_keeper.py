"""Warm swap: which conversations are saved and restored, what a saved one is valid for, and whether it is worth it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import anyio
from anyio import current_time

from supervisor.core.events import CacheEvent, Event, WarningEvent
from supervisor.core.profile import Observed
from supervisor.core.quantities import MIB, format_size
from supervisor.engines.base import Engine
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.flags import LlamaFlags
from supervisor.engines.llama.slots import SlotError, Slots
from supervisor.engines.plan import CachedRequest, CacheKeeper
from supervisor.host.blocking import HungError, in_thread
from supervisor.host.cache_dir import CacheDir, Manifest, Saved
from supervisor.host.stamps import exact_stamps, fingerprint
from supervisor.host.upstream import Upstream, dig

MAX_CONVERSATIONS = 4
MAX_REQUEST_BODY = 8 * MIB
MAX_UNUSED_RESTORES = 3
TOKEN_TOLERANCE = 2
"""A slot holds a token or two fewer than its reply counted."""
NEGLIGIBLE_SECONDS = 0.05
MIN_SAVE_TIMEOUT, MAX_SAVE_TIMEOUT = 3.0, 120.0
CHECKSUM_TIMEOUT = 100.0
ASSUMED_PREFILL_SPEED = 50.0
MIN_TOKENS_TO_MEASURE = 256
"""The cost of a smaller save is mostly fixed, and says nothing of a large one."""
IO_PASSES = 3
"""A saved byte is written, checksummed and read back."""

T = TypeVar("T")
IRRELEVANT_TO_CACHE = (
    *(f.CONTEXT, f.BATCH, f.UBATCH, f.THREADS, f.THREADS_BATCH, f.CACHE_RAM, f.FIT, f.FIT_TARGET, *f.PLACEMENT),
    *(f.ALIAS, f.API_KEY, f.VERBOSITY),
)


class LlamaCacheKeeper(CacheKeeper):
    def __init__(
        self, cache_dir: CacheDir, observed: Observed, key_of: Callable[[object], str], shares_cells: bool, stall: float
    ) -> None:
        """`key_of` takes the server's /props."""
        self._cache_dir, self._observed, self._key_of, self._shares_cells = cache_dir, observed, key_of, shares_cells
        self._max_timeout = min(stall, MAX_SAVE_TIMEOUT)
        self._manifest: Manifest | None = None
        self._changed = False
        self._requests: list[CachedRequest] = []
        self._restored: set[int | None] = set()
        """The restored conversations. Cleared when the next request of one shows whether its cache was reused."""
        self._being_restored: list[Saved] = []
        self._adapters_changed = False

    async def open(self) -> list[Event]:
        try:
            self._manifest, faults = await self._on_disk(self._cache_dir.open)
        except HungError as error:
            return [WarningEvent("cache_not_saved", f"conversations start cold: {error}")]
        self._changed = bool(faults)
        return [WarningEvent("cache_damaged", f"a saved cache is dropped, because {fault}") for fault in faults]

    async def restore(self, upstream: Upstream) -> list[Event]:
        began, (_, props) = current_time(), await upstream.ask("/props")
        try:
            key = await self._on_disk(partial(self._key_of, props))
        except OSError:
            self._manifest = None
        if not self._manifest:
            return []
        if self._manifest.key != key:
            self._changed |= bool(self._manifest.saved)
            self._manifest = Manifest(1, key)
        manifest, slots, events = self._manifest, Slots(upstream), list[Event]()
        assignments = self._assign_slots(manifest.saved, dig(props, "total_slots") or 1)
        # If a file kills the server, the next one must not be given it.
        usable, manifest.saved, changed, self._changed = manifest.saved, [], self._changed, True
        restored: list[Saved] = []
        self._being_restored = usable
        for slot, saved in assignments:
            try:
                if restored and slot == 0:
                    await slots.move_to_ram_cache()
                await slots.restore(slot, saved.file)
                restored.append(saved)
            except SlotError as error:
                usable.remove(saved)
                events.append(WarningEvent("cache_refused", f"a conversation starts cold; the server says: {error}"))
        manifest.saved, self._changed, self._being_restored = usable, changed or bool(events), []
        self._restored = {saved.conversation for saved in restored}
        return events + _report("restored", restored, began)

    def _assign_slots(self, saved: list[Saved], slots: int) -> list[tuple[int, Saved]]:
        """A slot for each cache, newest first. With one slot, the older caches pass through it to the RAM cache."""
        room = self._observed.served_context or 0
        fitting = [each for each in saved if each.tokens < room]
        if slots == 1:
            return [(0, each) for each in reversed(fitting if self._observed.has_cache_ram else fitting[:1])]
        placed: list[Saved] = []
        for each in fitting:
            if len(placed) < slots and (each.tokens < room or not self._shares_cells):
                placed.append(each)
                room -= each.tokens
        return list(enumerate(placed))

    def note(self, request: CachedRequest) -> list[Event]:
        self._adapters_changed |= request.sets_adapters
        if len(request.body) > MAX_REQUEST_BODY:
            request = replace(request, body=b"")
        others = [other for other in self._requests if other.conversation != request.conversation]
        self._requests = _worth_keeping([request, *others], _length)
        if not self._manifest or request.conversation not in self._restored or request.cached_tokens is None:
            return []
        self._restored.clear()
        unused = self._manifest.futile_restores = 0 if request.cached_tokens else self._manifest.futile_restores + 1
        self._changed = True
        if unused < MAX_UNUSED_RESTORES:
            return []
        self._manifest.saved = []
        message = f"{unused} restored caches were not reused, as with hybrid and sliding-window models; saving is off"
        return [WarningEvent("cache_useless", message)]

    async def save(self, upstream: Upstream) -> list[Event]:
        manifest, tokens = self._manifest, sum(map(_length, self._requests))
        if manifest and self._being_restored:  # it is being stopped in mid-restore, and no file is to blame
            manifest.saved = self._being_restored
        if not (manifest and tokens) or manifest.futile_restores >= MAX_UNUSED_RESTORES:
            return []
        if self._observed.self_sleeping or self._adapters_changed:
            return []
        prefill_time = tokens / (self._observed.prefill_speed or ASSUMED_PREFILL_SPEED)
        if tokens * manifest.keeping_seconds_per_token > max(prefill_time, NEGLIGIBLE_SECONDS):
            manifest.keeping_seconds_per_token /= 2  # one slow save must not rule out all later ones
            self._changed = True
            return [CacheEvent("skipped", len(self._requests), tokens, size_bytes=0, seconds=0)]
        began, fresh = current_time(), list[Saved]()
        self._changed = True
        try:
            with anyio.fail_after(min(max(prefill_time, MIN_SAVE_TIMEOUT), self._max_timeout)):
                await self._save_all(Slots(upstream), manifest, fresh)
            events: list[Event] = []
        except (SlotError, OSError) as error:
            reason = "saving took longer than a prefill would" if isinstance(error, TimeoutError) else error
            events = [WarningEvent("cache_not_saved", f"a conversation will start cold: {reason}")]
        renewed = {saved.conversation for saved in fresh}
        older = [saved for saved in manifest.saved if saved.conversation not in renewed]
        manifest.saved = _worth_keeping(fresh + older, lambda saved: saved.tokens)
        return events + _report("saved", fresh, began)

    async def _save_all(self, slots: Slots, manifest: Manifest, fresh: list[Saved]) -> None:
        limit = await self._on_disk(self._cache_dir.limit)
        unsaved = list(self._requests)

        async def save_slot(slot: int, request: CachedRequest | None = None) -> None:
            if _length(request or self._requests[0]) * manifest.bytes_per_token > limit:
                manifest.bytes_per_token /= 2  # the estimate may come from a file that was mostly fixed overhead
                raise SlotError(f"it is larger than the {format_size(limit)} that cache_size allows")
            began, file = current_time(), self._cache_dir.new_name()
            tokens, size = await slots.save(slot, file)
            if tokens and (request := request or _request_in_slot(unsaved, tokens)):
                unsaved.remove(request)
                fresh.append(Saved(file, request.conversation, tokens, size))
            if fresh and fresh[0].file == file and tokens >= MIN_TOKENS_TO_MEASURE:
                manifest.bytes_per_token = size / tokens
                manifest.keeping_seconds_per_token = IO_PASSES * (current_time() - began) / tokens

        for slot in await slots.used():
            if unsaved:
                await save_slot(slot)
        for request in [request for request in unsaved if request.body and self._observed.has_cache_ram]:
            # If the RAM cache has lost the conversation, this is a whole prefill, which nobody has asked for yet.
            with anyio.move_on_after(MIN_SAVE_TIMEOUT / 2) as waiting:
                loaded = await slots.load_into_slot(request)
            if waiting.cancelled_caught:
                return
            if loaded and (used := await slots.used()):
                await save_slot(used[0], request)

    def discard_save(self) -> None:
        if self._manifest:  # a file gets its checksum only in `close`
            self._manifest.saved = [saved for saved in self._manifest.saved if saved.crc32 is not None]

    async def close(self) -> list[Event]:
        if not (self._manifest and self._changed):
            return []
        try:
            await self._on_disk(partial(self._cache_dir.close, self._manifest))
        except OSError as error:
            return [WarningEvent("cache_not_saved", f"conversations will start cold: {error}")]
        return []

    async def _on_disk(self, work: Callable[[], T]) -> T:
        """These take turns: a unit's next process may be loading while the files of its last are being checksummed."""
        return await in_thread(f"the disk with {self._cache_dir.folder}", work, CHECKSUM_TIMEOUT)


def _length(request: CachedRequest) -> int:
    return request.tokens or len(request.body) // 4


def _request_in_slot(requests: list[CachedRequest], tokens: int) -> CachedRequest | None:
    """The server does not say which conversation a slot holds, so match by the number of tokens."""
    same = (request for request in requests if abs(request.tokens - tokens) <= TOKEN_TOLERANCE)
    return next(same, None) or next((request for request in requests if not request.tokens), None)


def _worth_keeping(newest_first: Sequence[T], length: Callable[[T], int]) -> list[T]:
    """Short side requests, such as for a chat's title, must not push out the conversation itself."""
    too_short = max(map(length, newest_first), default=0) // 20
    kept = [each for age, each in enumerate(newest_first) if age == 0 or length(each) >= too_short]
    return kept[:MAX_CONVERSATIONS]


def _report(action: str, files: list[Saved], began: float) -> list[Event]:
    tokens, size = sum(saved.tokens for saved in files), sum(saved.size for saved in files)
    return [CacheEvent(action, len(files), tokens, size, round(current_time() - began, 3))] if files else []


def cache_key(engine: Engine, flags: LlamaFlags) -> Callable[[object], str]:
    """Stamps the files before the server loads them, and completes the key from its /props afterwards.

    The server takes a cache made with other weights without a word, so nearly every flag and file counts.
    """
    relevant, resolve = flags.without(*IRRELEVANT_TO_CACHE), engine.command.resolve
    variables = sorted(item for item in relevant.env.items() if item[0].startswith("LLAMA_ARG_"))
    words = [part for word in (*relevant.args, *dict(variables).values()) for part in re.split("[,:]", word)]
    files = exact_stamps([*engine.files(), *(resolve(word) for word in words if word.endswith(".gguf"))])

    def with_props(props: object) -> str:
        # With -hf, only the server knows the file.
        downloaded = [] if flags.has(f.MODEL) else exact_stamps([resolve(dig(props, "model_path") or "")])
        return fingerprint(relevant.args, variables, files, downloaded, dig(props, "build_info"))

    return with_props
