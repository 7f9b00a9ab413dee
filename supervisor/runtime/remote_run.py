"""The run of a unit on another machine. It lasts for as long as that machine answers."""

from contextlib import aclosing

import anyio

from supervisor.core import facts
from supervisor.core.crash import Cause, Crash
from supervisor.engines.remote import RemoteEngine
from supervisor.host.upstream import Upstream
from supervisor.runtime.run import CHECK_PEER_EVERY, Run

CHECK_WHILE_IDLE = 10.0


class RemoteRun(Run):
    engine: RemoteEngine

    async def _live(self) -> Crash:
        async with aclosing(self.engine.connect()) as self.upstream:
            if trouble := await self.engine.check(self.upstream):
                return trouble
            self._tell(facts.process_ready, self.unit)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._watch, self.upstream)
                await self._told_to_stop.wait()
                tasks.cancel_scope.cancel()
        return self.kill_reason or Crash(Cause.KILLED)

    async def _watch(self, upstream: Upstream) -> None:
        """Output shows that the machine is there. Silence is looked into sooner while a request waits for an answer."""
        checked_at = anyio.current_time()
        while not self.is_over:
            heard = self.reply_chunks
            await anyio.sleep(CHECK_PEER_EVERY)
            is_due = self.unit.requests.running or anyio.current_time() - checked_at >= CHECK_WHILE_IDLE
            if is_due and self.reply_chunks == heard:
                checked_at = anyio.current_time()
                if await self.engine.check(upstream) and self.reply_chunks == heard:
                    await self._check_for_death()

    async def _check_for_death(self) -> None:
        if not self.is_over and (trouble := await self.engine.check(self.upstream)):
            self.kill_reason = self.kill_reason or trouble
            self._told_to_stop.set()

    async def _peer_answers(self) -> bool:
        async with aclosing(self.engine.connect()) as upstream:
            return not await self.engine.check(upstream)
