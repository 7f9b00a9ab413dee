"""A model on another machine: behind another supervisor, or any OpenAI-compatible URL."""

import math
from typing import Any

import anyio

from supervisor.core.crash import Cause, Crash
from supervisor.core.profile import Traits
from supervisor.core.spec import ANY_ANSWER, UnitSpec
from supervisor.engines.base import Access, Engine, UpstreamError
from supervisor.host.upstream import Upstream

ANSWER_WITHIN = 3.0
_FOR_INFERENCE = ("/v1/", "/props", "/health")
"""Elsewhere a caller would control the other machine, with our key."""


class RemoteEngine(Engine):
    health = "/v1/models"
    """Every such server has it, it checks the key, and it loads nothing."""
    is_remote = True

    @staticmethod
    def config_keys(own: dict[str, Any], inherited: dict[str, Any]) -> dict[str, Any]:
        """There is nothing here to put to sleep, and [defaults] is about what runs here."""
        return own | {"preload": True, "idle": math.inf, "gpus": ()}

    def __init__(self, spec: UnitSpec) -> None:
        super().__init__(spec)
        self.traits = Traits(gpus=())

    def access(self, method: str, path: str) -> Access:
        return super().access(method, path) if path.startswith(_FOR_INFERENCE) else Access.FORBIDDEN

    def error_in(self, status: int, body: bytes) -> UpstreamError | None:
        """Passed on, a 401 would blame the caller's key, and might quote ours."""
        return UpstreamError(503, self._refusal(status)) if status == 401 else None

    def connect(self) -> Upstream:
        return Upstream((self.spec.url or "").rstrip("/").removesuffix("/v1"), self.spec.api_key)

    async def check(self, upstream: Upstream) -> Crash | None:
        """None if the other machine answers as it should."""
        path = self.spec.health or self.health
        with anyio.move_on_after(ANSWER_WITHIN) as waiting:
            status, _ = await upstream.ask("/" if path == ANY_ANSWER else path)
        if waiting.cancelled_caught:
            return self._unreachable(f"has not answered within {ANSWER_WITHIN:g} s")
        if status and path == ANY_ANSWER:
            return None
        if status in (401, 403):
            return Crash(Cause.CONFIG_ERROR, evidence=(self._refusal(status),))
        return None if 0 < status < 500 else self._unreachable(f"answers HTTP {status}" if status else "is not there")

    def _unreachable(self, how: str) -> Crash:
        return Crash(Cause.UNREACHABLE, evidence=(f"{self.spec.url} {how}",))

    def _refusal(self, status: int) -> str:
        return f"{self.spec.url} answers HTTP {status}; check api_key"
