"""Finds out which RPC worker is gone. llama-server loads without one, hangs on one, or dies without naming it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import anyio
from msgspec.structs import replace

from supervisor.core.crash import Cause, Crash
from supervisor.host.rpc import until_free

START_WITHIN = 5.0
"""Seconds that a start waits for its workers, which may be restarting themselves."""
ANSWER_WITHIN = 2.0
ASK_AGAIN_AFTER = 0.1
WATCH_AGAIN_AFTER = 5.0


@dataclass(frozen=True)
class Workers:
    addresses: Sequence[str]

    async def absent(self, patience: float = ANSWER_WITHIN) -> Crash | None:
        """Names those that are not free for a new server within so many seconds."""
        problems = dict.fromkeys(self.addresses, "does not answer; it is frozen, or busy with another server")

        async def wait_for(address: str) -> None:
            while address in problems:
                try:
                    await until_free(address)
                    del problems[address]
                except OSError:
                    problems[address] = "is not there"
                    await anyio.sleep(ASK_AGAIN_AFTER)

        with anyio.move_on_after(patience):
            async with anyio.create_task_group() as tasks:
                for address in list(problems):
                    tasks.start_soon(wait_for, address)
        return _unreachable(problems) if problems else None

    async def watch(self, on_loss: Callable[[Crash], None]) -> None:
        """While the server runs: a connection that waits behind the server's own is reset when the worker dies."""

        async def watch_one(address: str) -> None:
            while True:
                try:
                    await until_free(address)
                except OSError:
                    return on_loss(_unreachable({address: "went away"}))
                await anyio.sleep(WATCH_AGAIN_AFTER)  # the server does not use it just now

        async with anyio.create_task_group() as tasks:
            for address in self.addresses:
                tasks.start_soon(watch_one, address)

    async def with_lost_worker(self, crash: Crash) -> Crash:
        """Once the server is dead: the crash, with the name of the worker that caused it, if one did."""
        lost_connection = any("Remote RPC server" in line for line in crash.evidence)
        if not self.addresses or not (lost_connection or crash.cause is Cause.STALLED):
            return crash
        absent = await self.absent()
        if lost_connection:
            # The load itself may be what kills the worker, so this counts towards the limit on failed starts.
            gone = absent or _unreachable({" or ".join(self.addresses): "went away"})
            return replace(crash, evidence=gone.evidence + crash.evidence)
        return replace(absent, exit=crash.exit, evidence=absent.evidence + crash.evidence) if absent else crash


def _unreachable(problems: dict[str, str]) -> Crash:
    return Crash(Cause.UNREACHABLE, evidence=tuple(f"the RPC worker {who} {what}" for who, what in problems.items()))
