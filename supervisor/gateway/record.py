"""Keeps count of where one request's time and tokens go, for its `request` event and for the prompt cache."""

import time

from anyio import current_time

from supervisor.core.events import RequestEvent
from supervisor.core.unit import Unit
from supervisor.engines.llama.cache_keeper import MAX_REQUEST_BODY
from supervisor.engines.plan import CachedRequest
from supervisor.gateway.apis.usage import Usage
from supervisor.gateway.client_stream import CLIENT_LEFT
from supervisor.gateway.request import ClientRequest
from supervisor.gateway.transcript import Transcript
from supervisor.runtime.run import Run


class RequestRecord:
    def __init__(self, unit: Unit, request: ClientRequest) -> None:
        self._unit, self._request, head = unit, request, request.head
        self.usage = Usage()
        self.event = RequestEvent(
            unit=unit.name,
            model=head.model if head.model in unit.spec.aliases else unit.name,
            route=(request.client_path or request.path)[:200].encode(errors="replace").decode(),
            status=CLIENT_LEFT,
            streamed=request.is_streaming,
            start_time=time.time(),
            end_time=0,
            messages=head.messages,
            has_media=bool(unit.traits.image_tokens) and request.has_media,
        )
        self._waiting_since: float | None = current_time()
        self._attempted_at: float | None = None

    def begin_attempt(self, run: Run, replays: int) -> None:
        event, began = self.event, self._waiting_since or 0
        loading = max(run.ready_at - max(run.launched_at, began), 0)
        recovering = max(run.launched_at - max(run.recovering_since, began), 0)
        event.queued_seconds += current_time() - began - loading - recovering
        event.recovery_seconds += recovering + (loading if self._attempted_at else 0)
        event.loading_seconds += 0 if self._attempted_at else loading
        self._waiting_since, self._attempted_at = None, time.time()
        event.profile, event.context = run.unit.profile_name, run.unit.observed.served_context
        event.replays, (event.flags, event.build) = replays, run.version
        event.mtp_enabled = run.capabilities.uses_mtp and not run.unit.observed.speculation_off
        self._note_memory()

    def end_attempt(self, *, is_lost: bool) -> None:
        self._waiting_since = current_time()
        if is_lost and self._attempted_at:
            self.event.recovery_seconds += time.time() - self._attempted_at

    def count_so_far(self, transcript: Transcript) -> tuple[int, int]:
        """The tokens of the prompt and of the answer, for a reply that we end before the server has counted them."""
        usage, unit = self.usage, self._unit
        logged = unit.observed.prompt_tokens if len(unit.requests.running) == 1 else None
        usage.prompt_tokens, usage.completion_tokens = usage.prompt_tokens or logged or None, transcript.deltas
        return usage.prompt_tokens or 0, transcript.deltas

    def note_cached(self, run: Run, transcript: Transcript) -> None:
        request, usage = self._request, self.usage
        answered = request.api and request.api.builder and (usage.completion_tokens or transcript.deltas)
        if answered or (request.api is None and request.http.method == "POST"):
            tokens = (usage.prompt_tokens or 0) + usage.completion_tokens if usage.completion_tokens else 0
            head, pieces = request.head, request.pieces
            body = b"".join(pieces) if answered and sum(map(len, pieces)) <= MAX_REQUEST_BODY else b""
            sets_adapters = head.sets_adapters or request.path == "/lora-adapters"
            cached = CachedRequest(head.conversation, request.path, body, tokens, usage.cached_tokens, sets_adapters)
            run.note_cached(cached)

    def close(self, transcript: Transcript) -> RequestEvent:
        event = self.event
        event.end_time = time.time()
        if event.status == CLIENT_LEFT and transcript.is_complete:
            event.status = 200  # clients hang up at the last event, ahead of the end of the body
        event.queued_seconds += current_time() - self._waiting_since if self._waiting_since else 0
        seconds = (event.queued_seconds, event.loading_seconds, event.recovery_seconds)
        event.queued_seconds, event.loading_seconds, event.recovery_seconds = (round(max(s, 0), 4) for s in seconds)
        self._note_memory()
        self._count_tokens(transcript)
        self._time_output(transcript.first_output_time)
        event.error = event.error or self.usage.error
        event.stop_reason = event.stop_reason or self._stop_reason(transcript)
        return event

    def _note_memory(self) -> None:
        if self._attempted_at and (held := sum(self._unit.held.values())):
            self.event.peak_vram_bytes = max(self.event.peak_vram_bytes or 0, held)

    def _count_tokens(self, transcript: Transcript) -> None:
        event, usage, deltas = self.event, self.usage, transcript.deltas
        event.prompt_tokens, event.cached_tokens = usage.prompt_tokens, usage.cached_tokens
        event.draft_tokens, event.draft_accepted = usage.draft_tokens, usage.draft_accepted
        total = event.completion_tokens = usage.completion_tokens or deltas or usage.completion_tokens
        if total is not None:
            share = transcript.thinking_deltas / deltas if deltas else usage.thinking_share
            event.thinking_tokens = round(total * share)
            event.answer_tokens = total - event.thinking_tokens

    def _time_output(self, first_output: float | None) -> None:
        """By the server's own clock where the reply has it, and otherwise by ours."""
        event = self.event
        event.prefill_seconds, event.generation_seconds = self.usage.prefill_seconds, self.usage.generation_seconds
        if first_output and self._attempted_at:
            event.first_token_time = first_output
            if event.generation_seconds is None:
                event.prefill_seconds = max(first_output - self._attempted_at, 0)
                event.generation_seconds = event.end_time - max(first_output, self._attempted_at)
        elif event.generation_seconds is not None:
            event.first_token_time = max(event.end_time - event.generation_seconds, event.start_time)

    def _stop_reason(self, transcript: Transcript) -> str | None:
        event, cap = self.event, self._unit.spec.max_tokens
        if event.status == CLIENT_LEFT:
            return "client_left"
        if event.status >= 400 or transcript.has_error:
            return "error"
        if self._request.is_capped and cap and (event.completion_tokens or 0) >= cap:
            return "max_tokens"
        if self.usage.stop_reason == "stop" and self._request.head.max_output_tokens == (event.completion_tokens or -1):
            return "length"  # /v1/responses calls a reply completed even when it was cut
        return self.usage.stop_reason
