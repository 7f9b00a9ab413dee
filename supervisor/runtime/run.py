"""A run is one life of a unit's server, from its launch to its end. This is what a request can see of one."""

import anyio
from aiohttp import ClientResponse

from supervisor.core import facts
from supervisor.core.crash import Crash
from supervisor.core.fleet import Tell
from supervisor.core.lifecycle import State
from supervisor.core.unit import Unit
from supervisor.engines.base import Access, Engine, UpstreamError
from supervisor.engines.log import Log
from supervisor.engines.plan import CacheKeeper, Capabilities
from supervisor.host.upstream import Upstream
from supervisor.runtime.deliveries import Deliveries

CHECK_PEER_EVERY = 2.0


class Run:
    upstream: Upstream
    """Set before the unit is ready."""
    pid: int | None = None
    capabilities = Capabilities()
    cache_keeper = CacheKeeper()
    log: Log | None = None

    def __init__(self, unit: Unit, engine: Engine, tell: Tell) -> None:
        self.unit, self.engine, self._tell = unit, engine, tell
        self.version = unit.definition.version
        self.launched_at = anyio.current_time()
        self.reply_chunks = 0
        self.model_chunks = 0
        """Those of the `reply_chunks` that only a working model can have made."""
        self.kill_reason: Crash | None = None
        """Set once the server has been found to be broken. What still arrives from it may be wrong."""
        self.deliveries = Deliveries()
        self.has_told_its_clients_all = False
        """Set if it is stopped with no job left, and no message about one."""
        self._told_to_stop = anyio.Event()
        self._ended = anyio.Event()

    @property
    def is_over(self) -> bool:
        return self._ended.is_set() or self._told_to_stop.is_set()

    async def until_gone(self) -> Crash:
        """Returns when the server is gone, with the cause that its log and its exit show."""
        crash = await self._live()
        self._ended.set()
        return crash

    def stop(self, *, save_cache: bool) -> None:
        self._told_to_stop.set()

    def kill(self, reason: Crash) -> None:
        """End a server that is broken, with no grace and no save."""

    async def has_died(self) -> bool:
        """Ask when a connection breaks. That can come a little before the exit, or from a server that is well."""
        await self._check_for_death()
        if self.kill_reason:
            await self._ended.wait()
        return self.is_over

    async def wait_for_peer(self) -> None:
        """If the unit failed for want of another machine, start it when that is back. Checks publish no event."""
        crashes = self.unit.crashes
        while crashes.last and self._is_for_want_of_a_peer(crashes.last):
            await anyio.sleep(CHECK_PEER_EVERY)
            if self.unit.state is not State.FAILED or self.unit.crashes.count != crashes.count:
                return
            if await self._peer_answers():
                self._tell(facts.peer_returned, self.unit)
                return

    def note_chunk(self, reply: ClientResponse) -> None:
        """Call for every part of a reply's body, so that a server that is at work is not taken for a stuck one."""
        path, is_get = reply.url.path, reply.method == "GET"
        if not is_get or self.engine.access("GET", path) is Access.WORK:  # one that is stuck still serves its pages
            self.reply_chunks += 1
        if not is_get and reply.status == 200 and self.engine.runs_the_model(path):
            self.model_chunks += 1

    def note_reply(self, error: UpstreamError | None) -> None:
        """Call for every reply, so that a server whose replies show it to be broken is killed."""

    def release_memory(self) -> None:
        """Have an elastic server free its GPU memory."""

    async def clean_up(self) -> None:
        """Slow work after the end, which the unit's next run need not wait for."""

    async def _live(self) -> Crash:
        raise NotImplementedError

    async def _check_for_death(self) -> None:
        raise NotImplementedError

    def _is_for_want_of_a_peer(self, crash: Crash) -> bool:
        return True

    async def _peer_answers(self) -> bool:
        raise NotImplementedError
