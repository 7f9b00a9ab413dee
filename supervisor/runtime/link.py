"""What stands in a process's place for a remote unit: it lasts for as long as the other machine answers."""

from contextlib import aclosing
from pathlib import Path

import anyio

from supervisor.core.crash import Cause, Crash
from supervisor.engines.remote import RemoteEngine
from supervisor.host.cache_dir import CacheDir
from supervisor.host.upstream import Upstream
from supervisor.runtime.run import CHECK_IN_DOUBT, Run

ANSWER_WITHIN = 3.0
CHECK_WHILE_IDLE = 10.0


class Link(Run):
    engine: RemoteEngine

    async def live(self, socket: Path, cache_dir: CacheDir) -> None:
        async with aclosing(self._connect()) as self.upstream:
            self.crash = await self._check(self.upstream) or await self._stay_up()
        self._over.set()
        self._owner.ended(self, self.crash)

    async def has_died(self) -> bool:
        await self._end_if_down()
        if self._sentence:
            await self._over.wait()
        return self.is_over

    @property
    def _depends_on_a_peer(self) -> bool:
        return True

    async def _peer_is_back(self) -> bool:
        async with aclosing(self._connect()) as upstream:
            return not await self._check(upstream)

    async def _stay_up(self) -> Crash:
        self.ready_at = anyio.current_time()
        await self._owner.came_up(self)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch)
            await self._halt.wait()
            tasks.cancel_scope.cancel()
        return self._sentence or Crash(Cause.KILLED)

    async def _watch(self) -> None:
        """Output is sign enough of life. Silence is looked into sooner while somebody waits for an answer."""
        checked_at = anyio.current_time()
        while not self.is_over:
            heard = self.reply_chunks
            await anyio.sleep(CHECK_IN_DOUBT)
            is_due = self.unit.running or anyio.current_time() - checked_at >= CHECK_WHILE_IDLE
            if is_due and self.reply_chunks == heard:
                checked_at = anyio.current_time()
                if await self._check(self.upstream) and self.reply_chunks == heard:
                    await self._end_if_down()

    async def _end_if_down(self) -> None:
        if not self.is_over and (trouble := await self._check(self.upstream)):
            self._sentence = self._sentence or trouble
            self._halt.set()

    async def _check(self, upstream: Upstream) -> Crash | None:
        with anyio.move_on_after(ANSWER_WITHIN):
            return await self.engine.trouble(upstream)
        return self.engine.unreachable(f"has not answered within {ANSWER_WITHIN:g} s")

    def _connect(self) -> Upstream:
        spec = self.engine.spec
        return Upstream((spec.url or "").rstrip("/").removesuffix("/v1"), spec.api_key)
