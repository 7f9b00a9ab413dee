"""llama-server's routes for its slots, each of which holds one conversation's KV cache."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from supervisor.host.upstream import Upstream, dig

_ONE_TOKEN = {"prompt": "\n", "n_predict": 1}


class SlotError(Exception):
    def __init__(self, message: str, status: int = 500) -> None:
        super().__init__(message)
        self.status = status
        """0 if the server did not answer."""


class Written(NamedTuple):
    tokens: int
    size: int
    seconds: float
    """By the server's clock, which leaves out the wait for a batch to end."""


@dataclass(frozen=True)
class Slots:
    upstream: Upstream

    async def read(self) -> list[dict[str, Any]] | None:
        """Wakes a server from its own sleep. Before llama.cpp 1.0, waits for the batch that is being computed."""
        _, slots = await self.upstream.ask("/slots")
        return slots if isinstance(slots, list) else None

    async def save(self, slot: int, file: str) -> Written:
        """Before llama.cpp 1.0, a write that fails is answered with 200, and no bytes."""
        answer = await self._act(slot, "save", {"filename": file})
        if answer["n_saved"] and not answer["n_written"]:
            raise SlotError("the server could not write the file; is the disk full?")
        return Written(answer["n_saved"], answer["n_written"], (dig(answer, "timings", "save_ms") or 0) / 1000)

    async def restore(self, slot: int, file: str) -> float:
        """Returns the seconds that it took, by the server's clock."""
        try:
            answer = await self._act(slot, "restore", {"filename": file})
        except SlotError:
            await self.erase(slot)
            raise
        return float(dig(answer, "timings", "restore_ms") or 0) / 1000

    async def erase(self, slot: int) -> None:
        await self.upstream.ask(f"/slots/{slot}?action=erase", {})

    async def drop_checkpoints(self, slot: int) -> None:
        """Before llama.cpp 1.0, a slot's context checkpoints outlast a restore, and an erase too. A hybrid model would
        then roll back into the state of the conversation that was there before. Only a new prompt removes them.
        """
        status, _ = await self.upstream.ask("/completion", _ONE_TOKEN | {"id_slot": slot, "cache_prompt": False})
        if status != 200:
            raise SlotError("the server did not clear the slot", status)

    async def move_to_ram_cache(self) -> None:
        """An unrelated prompt makes the server move what its only slot holds to the RAM cache."""
        await self.upstream.ask("/completion", _ONE_TOKEN)

    async def _act(self, slot: int, action: str, body: object) -> Any:
        status, answer = await self.upstream.ask(f"/slots/{slot}?action={action}", body)
        if status != 200 or not isinstance(answer, dict):
            raise SlotError(dig(answer, "error", "message") or "the server did not answer", status)
        return answer
