"""llama-server's slots, each of which holds one conversation's KV cache."""

from dataclasses import dataclass
from typing import Any

import msgspec

from supervisor.engines.plan import CachedRequest
from supervisor.host.upstream import Upstream, dig

_ONE_TOKEN = {"stream": False, "n": 1, "n_predict": 1, "max_tokens": 1, "max_output_tokens": 1}


class SlotError(Exception):
    pass


@dataclass(frozen=True)
class Slots:
    upstream: Upstream

    async def read(self) -> list[dict[str, Any]] | None:
        """Wakes a server from its own sleep. Before llama.cpp 1.0, waits for the batch that is being computed."""
        _, slots = await self.upstream.ask("/slots")
        return slots if isinstance(slots, list) else None

    async def used(self) -> list[int]:
        """The ids of the slots that have had a task, the latest first."""
        if (every := await self.read()) is None:
            raise SlotError("the server does not show its slots")
        slots = [slot for slot in every if slot.get("id_task", -1) >= 0]
        return [slot["id"] for slot in sorted(slots, key=lambda slot: -slot["id_task"])]

    async def save(self, slot: int, file: str) -> tuple[int, int]:
        """Returns the tokens and bytes. A write that fails is answered with 200, and no bytes."""
        answer = await self._act(slot, "save", file)
        if answer["n_saved"] and not answer["n_written"]:
            raise SlotError("the server could not write the file; is the disk full?")
        return answer["n_saved"], answer["n_written"]

    async def restore(self, slot: int, file: str) -> None:
        try:
            await self._act(slot, "restore", file)
        except SlotError:
            await self.upstream.ask(f"/slots/{slot}?action=erase", {})
            raise

    async def load_into_slot(self, cached: CachedRequest) -> bool:
        """Only a slot can be saved. Repeating a request moves its conversation from the RAM cache into a slot."""
        request = msgspec.json.decode(cached.body) | _ONE_TOKEN
        request.pop("stream_options", None)
        status, _ = await self.upstream.ask(cached.path, request)
        return status == 200

    async def move_to_ram_cache(self) -> None:
        """An unrelated prompt makes the server move what its only slot holds to the RAM cache."""
        await self.upstream.ask("/completion", {"prompt": "\n"} | _ONE_TOKEN)

    async def _act(self, slot: int, action: str, file: str) -> Any:
        status, answer = await self.upstream.ask(f"/slots/{slot}?action={action}", {"filename": file})
        if status != 200 or not isinstance(answer, dict):
            raise SlotError(dig(answer, "error", "message") or "the server did not answer")
        return answer
