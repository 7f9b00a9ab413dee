"""Keeps count of where one request's time and tokens go, for its `request` event."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from anyio import current_time

from supervisor.core.claim import Claim
from supervisor.core.conversations import RecentTurns, Turn
from supervisor.core.events import RequestEvent
from supervisor.core.spec import PoolSpec
from supervisor.core.unit import Unit
from supervisor.gateway.apis.usage import Usage
from supervisor.gateway.client_stream import CLIENT_LEFT
from supervisor.gateway.request import ClientRequest
from supervisor.gateway.transcript import Transcript
from supervisor.runtime.run import Run


class RequestRecord:
    _unit: Unit
    usage: Usage

    def __init__(self, request: ClientRequest, pool: PoolSpec | None) -> None:
        """Call `turn_to` next."""
        self._request, self._pool = request, pool
        self.event = RequestEvent(
            route=(request.client_path or request.path)[:200].encode(errors="replace").decode(),
            status=CLIENT_LEFT,
            streamed=request.is_streaming,
            client=request.client,
            priority=request.priority.name.lower(),
            start_time=time.time(),
            end_time=0,
            messages=request.head.messages,
        )
        self._waiting_since: float | None = current_time()
        self._attempted_at: float | None = None
        self._waits = Counter[str]()
        self._prefill_before_pauses = self._generation_before_pauses = 0.0

    def turn_to(self, unit: Unit, request: ClientRequest) -> None:
        """`request` is as shaped for that unit."""
        self._unit, self._request, self.usage, self._attempted_at = unit, request, Usage(), None
        name = request.stand_in or request.head.model
        asked_for = name if name in unit.spec.aliases else unit.name
        self.event.unit, self.event.model = unit.name, self._pool.name if self._pool else asked_for
        self.event.has_media = bool(unit.traits.image_tokens) and request.has_media

    def begin_attempt(self, run: Run, replays: int) -> None:
        event, began = self.event, self._waiting_since or 0
        loading = max(run.ready_at - max(run.launched_at, began), 0)
        recovering = max(run.launched_at - max(run.recovering_since, began), 0)
        event.queued_seconds += current_time() - began - loading - recovering
        is_replay = self._attempted_at and replays > event.replays
        event.recovery_seconds += recovering + (loading if is_replay else 0)
        event.loading_seconds += 0 if is_replay else loading
        self._waiting_since, self._attempted_at = None, time.time()
        event.profile, event.context = run.unit.profile_name, run.unit.observed.served_context
        event.replays, (event.flags, event.build) = replays, run.version
        event.mtp_enabled = run.capabilities.uses_mtp and not run.unit.observed.speculation_off
        self._note_memory()

    @contextmanager
    def moving_caches(self) -> Iterator[None]:
        """Saves and restores come before the request is sent, and so before its prefill."""
        began = time.time()
        try:
            yield
        finally:
            self._attempted_at = time.time()
            self.event.cache_seconds = round(self.event.cache_seconds + self._attempted_at - began, 4)

    def end_attempt(self, *, is_lost: bool) -> None:
        if self._waiting_since is None:
            self._waiting_since = current_time()
            self.event.recovery_seconds += time.time() - self._attempted_at if is_lost and self._attempted_at else 0

    def pause(self, transcript: Transcript) -> None:
        began, now = self._attempted_at or 0, time.time()
        output_began = max(transcript.first_output_time or now, began)
        self._prefill_before_pauses += output_began - began
        self._generation_before_pauses += now - output_began
        self.end_attempt(is_lost=False)

    def count_so_far(self, transcript: Transcript) -> tuple[int, int]:
        """The tokens of the prompt and of the answer, for a reply that we end before the server has counted them."""
        usage, unit = self.usage, self._unit
        logged = unit.observed.prompt_tokens if len(unit.requests.running) == 1 else None
        usage.prompt_tokens, usage.completion_tokens = usage.prompt_tokens or logged or None, transcript.deltas
        return usage.prompt_tokens or 0, transcript.deltas

    def note_waits(self, claim: Claim) -> None:
        """Call when the request has left a unit."""
        self._waits += claim.waits
        self.event.pauses += claim.pauses

    def close(self, transcript: Transcript, recent_turns: RecentTurns) -> RequestEvent:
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
        event.waited_for = next((reason for reason, _ in self._waits.most_common(1)), None)
        self._note_early_change(recent_turns)
        return event

    def _note_early_change(self, recent_turns: RecentTurns) -> None:
        event, prompt = self.event, self._request.head.prompt
        if not (prompt and event.prompt_tokens):
            return
        change = recent_turns.add(Turn(event.client, prompt, event.prompt_tokens, len(self._request.body)))
        if change and event.cached_tokens is not None:
            event.changed_message = change.message
            event.reread_tokens = max(min(change.tokens_before, event.prompt_tokens) - event.cached_tokens, 0)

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
        if self._waiting_since is not None and event.pauses:  # it ended while it was paused
            event.first_token_time, event.generation_seconds = first_output, self._generation_before_pauses
        elif first_output and self._attempted_at:
            event.first_token_time = first_output
            if event.generation_seconds is None:
                event.prefill_seconds = max(first_output - self._attempted_at, 0)
                event.generation_seconds = event.end_time - max(first_output, self._attempted_at)
                event.generation_seconds += self._generation_before_pauses
        elif event.generation_seconds is not None:
            event.first_token_time = max(event.end_time - event.generation_seconds, event.start_time)
        if self._prefill_before_pauses:
            event.prefill_seconds = (event.prefill_seconds or 0) + self._prefill_before_pauses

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
