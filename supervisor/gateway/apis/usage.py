"""The tokens and the time that a reply says it took."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(slots=True)
class Usage:
    prompt_tokens: int | None = None
    """Cached ones included."""
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    draft_tokens: int | None = None
    draft_accepted: int | None = None
    prefill_seconds: float | None = None
    generation_seconds: float | None = None
    stop_reason: str | None = None
    error: str | None = None
    """The server's name for its refusal."""
    thinking_share: float = 0.0

    def absorb(self, document: Json, stop_reason: str | None = None) -> None:
        """Takes in the `usage`, `timings` and `error` of a reply or an event."""
        self.stop_reason = stop_reason or self.stop_reason
        if isinstance(error := document.get("error"), dict) and isinstance(error.get("type"), str):
            self.error = error["type"][:64]
        if usage := document.get("usage"):
            self._absorb_usage(usage)
        if timings := document.get("timings"):
            self._absorb_timings(timings, document)

    def _absorb_usage(self, usage: Json) -> None:
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        apart = usage.get("cache_read_input_tokens")  # Anthropic's input_tokens leaves these out
        if (prompt := _first(usage, "prompt_tokens", "input_tokens")) is not None:
            self.prompt_tokens, self.cached_tokens = prompt + (apart or 0), details.get("cached_tokens", apart)
        self.completion_tokens = _first(usage, "completion_tokens", "output_tokens")

    def _absorb_timings(self, timings: Json, document: Json) -> None:
        self.cached_tokens = timings.get("cache_n", self.cached_tokens)
        self.draft_tokens, self.draft_accepted = _first(timings, "draft_n"), _first(timings, "draft_n_accepted")
        self.prefill_seconds = max(timings["prompt_ms"], 0) / 1000
        self.generation_seconds = max(timings["predicted_ms"], 0) / 1000
        if not document.get("usage"):
            counted = timings.get("prompt_n", 0) + (self.cached_tokens or 0)
            self.prompt_tokens = document.get("tokens_evaluated", counted)
            self.completion_tokens = timings.get("predicted_n")


def _first(usage: Json, *keys: str) -> int | None:
    return next((usage[key] for key in keys if isinstance(usage.get(key), int)), None)
