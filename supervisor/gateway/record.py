"""Keeps count of where one request's time and tokens go, for its `request` event."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from anyio import current_time

from supervisor.core.claim import Claim
from supervisor.core.conversations import RecentTurns, Turn
from supervisor.core.error_codes import error_type
from supervisor.core.events import RequestEvent
from supervisor.core.spec import PoolSpec
from supervisor.core.state_log import StateLog
from supervisor.core.unit import Unit
from supervisor.gateway.apis.usage import Usage
from supervisor.gateway.client_stream import CLIENT_LEFT
from supervisor.gateway.request import ClientRequest
from supervisor.gateway.transcript import Transcript
from supervisor.runtime.run import Run

_CODE = re.compile(r"[\w.-]{1,64}", re.ASCII)
"""A server's name for an error is recorded only if it is such a word. Other text may quote the request."""


class RequestRecord:
    _unit: Unit
    _states: StateLog
    _runs_the_model: bool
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
        self._prefill = self._generation = 0.0
        """Of the attempts that have ended, by our clock."""

    def turn_to(self, unit: Unit, states: StateLog, request: ClientRequest, *, runs_the_model: bool) -> None:
        """`request` is as shaped for that unit."""
        self._unit, self._states, self._request, self.usage, self._attempted_at = unit, states, request, Usage(), None
        self._runs_the_model = runs_the_model and not request.is_websocket  # whose server may only be waiting
        name = request.stand_in or request.head.model
        asked_for = name if name in unit.spec.aliases else unit.name
        self.event.unit, self.event.model = unit.name, self._pool.name if self._pool else asked_for
        self.event.has_media = bool(unit.traits.image_tokens) and request.has_media

    def begin_attempt(self, run: Run, replays: int) -> None:
        event = self.event
        self._book_wait(replays)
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

    def _book_wait(self, crashes: int) -> None:
        """`crashes` counts those that have interrupted the request. The load that follows one is part of its cost."""
        if self._waiting_since is None:
            return
        event, now = self.event, current_time()
        wait, self._waiting_since = self._states.split_wait(self._waiting_since, now), now
        is_replay = self._attempted_at and crashes > event.replays
        event.queued_seconds += wait.queued
        event.recovery_seconds += wait.recovery + (wait.loading if is_replay else 0)
        event.loading_seconds += 0 if is_replay else wait.loading

    def end_attempt(self, transcript: Transcript) -> None:
        """For one that a pause or an operator ended. All of its time was work."""
        self._book_work(transcript, time.time())
        self._waiting_since = current_time()

    def lose_attempt(self, kept: Transcript | None = None) -> None:
        """For one that the server failed. Its time is lost, except for that which went into the output that is kept."""
        if self._waiting_since is None and self._attempted_at:
            useful_until = max(kept.last_output_time if kept else 0, self._attempted_at)
            if kept:
                self._book_work(kept, useful_until)
            self.event.recovery_seconds += time.time() - useful_until
            self._waiting_since = current_time()

    def _book_work(self, transcript: Transcript, until: float) -> None:
        """The first output ends the prefill. Where none can be seen, all is generation, unless nothing is generated."""
        if not (self._attempted_at and self._runs_the_model):
            return
        request, began = self._request, self._attempted_at
        is_reading = request.is_sent_as_stream or (request.api and request.api.only_reads)
        output_began = max(transcript.first_output_time or (until if is_reading else began), began)
        self._prefill += output_began - began
        self._generation += until - output_began

    def count_so_far(self, transcript: Transcript) -> tuple[int, int]:
        """The tokens of the prompt and of the answer, for a reply that we end before the server has counted them."""
        usage, unit = self.usage, self._unit
        logged = unit.observed.prompt_tokens if len(unit.requests.running) == 1 else None
        usage.prompt_tokens, usage.completion_tokens = usage.prompt_tokens or logged or None, transcript.deltas
        return usage.prompt_tokens or 0, transcript.deltas

    def note_waits(self, claim: Claim) -> None:
        """Call when the request has left a unit."""
        self._book_wait(len(claim.interruptions))
        self._waits += claim.waits
        self.event.pauses += claim.pauses

    def close(self, transcript: Transcript, recent_turns: RecentTurns) -> RequestEvent:
        event = self.event
        event.end_time = time.time()
        if event.status == CLIENT_LEFT and transcript.is_complete:
            event.status = 200  # clients hang up at the last event, ahead of the end of the body
        seconds = (event.queued_seconds, event.loading_seconds, event.recovery_seconds)
        event.queued_seconds, event.loading_seconds, event.recovery_seconds = (round(max(s, 0), 4) for s in seconds)
        self._note_memory()
        self._count_tokens(transcript)
        self._time_output(transcript)
        event.error = self._error(transcript)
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

    def _time_output(self, transcript: Transcript) -> None:
        """By the server's own clock where the reply has it, and otherwise by ours."""
        event, usage = self.event, self.usage
        event.first_token_time = transcript.first_output_time
        if usage.generation_seconds is None or self._waiting_since is not None:
            if self._waiting_since is None:
                self._book_work(transcript, event.end_time)
            event.prefill_seconds, event.generation_seconds = self._prefill or None, self._generation or None
            return
        # The timings of a continued answer cover all of its generation, but only the last prefill.
        event.prefill_seconds = (usage.prefill_seconds or 0) + self._prefill
        event.generation_seconds = usage.generation_seconds
        by_its_timings = max(event.end_time - usage.generation_seconds, event.start_time)
        event.first_token_time = event.first_token_time or by_its_timings

    def _error(self, transcript: Transcript) -> str | None:
        status, code = self.event.status, self.event.error or self.usage.error
        if code and _CODE.fullmatch(code):
            return code
        if status == CLIENT_LEFT:
            return None
        return error_type(status) if code or status >= 400 or transcript.has_error else None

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
