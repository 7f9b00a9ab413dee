"""The saved conversations: what is kept, and clearing it."""

from typing import Annotated

from msgspec import Meta, Struct

from supervisor.control.endpoint import endpoint, unit_named
from supervisor.gateway.errors import ApiError
from supervisor.host.cache_store import UnitCache
from supervisor.runtime.supervisor import Supervisor


class CacheArguments(Struct):
    unit: Annotated[str | None, Meta(description="Only this unit.")] = None


class SavedConversation(Struct):
    """`client` is the one that last went on with it, and `used_time` when it was last saved or restored."""

    tokens: int
    size_bytes: int
    client: str | None
    used_time: float


class CacheOfUnit(Struct):
    """`seconds_saved` is the prefill that its restores have spared, less the time that they took.

    `unit` is null for one that has left the config before its name was recorded. `saving_is_off` means that the
    server cannot save, or did not reuse what was restored.
    """

    unit: str | None
    size_bytes: int
    restores: int
    seconds_saved: float
    saving_is_off: bool
    conversations: list[SavedConversation]


class Cache(Struct):
    """The sizes and the limits are those of all units together."""

    size_bytes: int
    size_limit_bytes: int
    written_today_bytes: int
    daily_limit_bytes: int
    units: list[CacheOfUnit]


class Cleared(Struct):
    conversations: int
    size_bytes: int


class CacheRoutes:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._store = supervisor, supervisor.caches

    @endpoint("GET", "/control/cache")
    async def get_cache(self, given: CacheArguments) -> Cache:
        """The conversations that are saved on disk, their sizes, and the time that they have saved. Wakes nothing."""
        store, chosen = self._store, await self._caches_of(given.unit)
        size = sum(saved.size for cache in await self._caches_of(None) for saved in cache.manifest.saved)
        worth_listing = (cache for cache in chosen if cache.manifest.saved or cache.manifest.restores)
        units = sorted(map(_describe, worth_listing), key=lambda each: each.unit or "")
        return Cache(size, store.size, store.written_today, store.writes_a_day, units)

    @endpoint("DELETE", "/control/cache")
    async def clear_cache(self, given: CacheArguments) -> Cleared:
        """Delete the saved conversations. One that a server still holds is saved again only after its next turn."""
        caches = await self._caches_of(given.unit)
        sizes = [saved.size for cache in caches for saved in cache.manifest.saved]
        for cache in caches:
            cache.clear()
        if failure := await self._supervisor.run_to_end(self._store.commit):
            raise _unavailable(failure)
        return Cleared(len(sizes), sum(sizes))

    async def _caches_of(self, name: str | None) -> list[UnitCache]:
        try:
            caches = await self._store.caches()
        except OSError as error:
            raise _unavailable(error) from None
        for unit in self._supervisor.world.units:
            if cache := caches.get(self._store.folder_of(unit)):
                cache.manifest.unit = unit
        if not name:
            return list(caches.values())
        # The 404 comes last, as a removed unit may still have a cache.
        folder = self._store.folder_of(name)
        folder = folder if folder in caches else self._store.folder_of(unit_named(self._supervisor, name).name)
        return [caches[folder]] if folder in caches else []


def _describe(cache: UnitCache) -> CacheOfUnit:
    manifest = cache.manifest
    latest_first = sorted(manifest.saved, key=lambda saved: -saved.used_at)
    return CacheOfUnit(
        unit=manifest.unit or None,
        size_bytes=sum(saved.size for saved in latest_first),
        restores=manifest.restores,
        seconds_saved=round(manifest.seconds_saved, 3),
        saving_is_off=manifest.is_saving_off,
        conversations=[SavedConversation(each.tokens, each.size, each.client, each.used_at) for each in latest_first],
    )


def _unavailable(error: OSError) -> ApiError:
    return ApiError(503, "cache_unavailable", f"the folder of the caches cannot be used: {error}")
