"""A model on another machine: behind another supervisor, or any OpenAI-compatible URL."""

from pathlib import Path

from supervisor.core.crash import Cause, Crash
from supervisor.core.profile import Traits
from supervisor.core.spec import ANY_ANSWER, UnitSpec
from supervisor.engines.base import Access, Engine, Objection
from supervisor.host.stamps import fingerprint
from supervisor.host.upstream import Upstream

_FOR_INFERENCE = ("/v1/", "/props", "/health")
"""Elsewhere a caller would control the other machine, with our key."""


class RemoteEngine(Engine):
    health = "/v1/models"
    """Every such server has it, it checks the key, and it loads nothing."""

    def __init__(self, spec: UnitSpec) -> None:
        super().__init__(spec)
        self.traits = Traits(gpus=())

    def notes(self) -> list[str]:
        return []

    def files(self) -> list[Path]:
        return []

    def flags_fingerprint(self) -> str:
        return fingerprint(self.spec.url, self.spec.model)[:8]

    def access(self, method: str, path: str) -> Access:
        return super().access(method, path) if path.startswith(_FOR_INFERENCE) else Access.FORBIDDEN

    def objection(self, status: int, body: bytes) -> Objection | None:
        """Passed on, a 401 would blame the caller's key, and might quote ours."""
        return Objection(503, self._refusal(status)) if status == 401 else None

    async def trouble(self, upstream: Upstream) -> Crash | None:
        if self.spec.health == ANY_ANSWER:
            return None if await self.is_ready(upstream) else self.unreachable("is not there")
        status, _ = await upstream.ask(self.spec.health or self.health)
        if status in (401, 403):
            return Crash(Cause.CONFIG_ERROR, evidence=(self._refusal(status),))
        return None if 0 < status < 500 else self.unreachable(f"answers HTTP {status}" if status else "is not there")

    def unreachable(self, how: str) -> Crash:
        return Crash(Cause.UNREACHABLE, evidence=(f"{self.spec.url} {how}",))

    def _refusal(self, status: int) -> str:
        return f"{self.spec.url} answers HTTP {status}; check api_key"
