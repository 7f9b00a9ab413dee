"""A request's side of its claim."""

import anyio

from supervisor.core.world import Claim, Refusal
from supervisor.runtime.feed import Signal
from supervisor.runtime.run import Run


class RefusedError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.refusal = refusal


class Ticket:
    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.queued = self.loading = self.recovering = 0.0
        """Seconds of waiting, by what it was for."""
        self._has_been_granted = False
        self._outcome: Run | Refusal | None = None
        self._decided = Signal()

    def decide(self, outcome: Run | Refusal) -> None:
        self._outcome = outcome
        self._decided.fire()

    def raise_if_refused(self) -> None:
        if isinstance(self._outcome, Refusal):
            raise RefusedError(self._outcome)

    async def granted(self) -> Run:
        """The server to use. After a crash, ask again for its successor. Raises RefusedError."""
        began = anyio.current_time()
        try:
            while not isinstance(run := self._outcome, Run) or run.is_over:
                self.raise_if_refused()
                await self._decided.wait()
        finally:
            self.queued += anyio.current_time() - began
        loading = max(run.ready_at - max(run.launched_at, began), 0)
        recovering = max(run.launched_at - max(run.trouble_since, began), 0)
        self.queued -= loading + recovering
        self.recovering += recovering + (loading if self._has_been_granted else 0)
        self.loading += 0 if self._has_been_granted else loading
        self._has_been_granted = True
        return run
