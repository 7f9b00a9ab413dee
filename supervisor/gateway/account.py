"""The `request` event: where one request's time and tokens went."""

import time

from supervisor.core.events import RequestEvent
from supervisor.core.world import Unit
from supervisor.gateway.call import Call
from supervisor.gateway.relay import Relay
from supervisor.runtime.run import Run
from supervisor.runtime.status import profile_name
from supervisor.runtime.ticket import Ticket

CLIENT_LEFT = 499


class Account:
    def __init__(self, unit: Unit, call: Call) -> None:
        self._unit, self._call = unit, call
        asked = call.head.model
        self.event = RequestEvent(
            unit=unit.name,
            model=asked if asked in unit.spec.aliases else unit.name,
            route=call.path[:200].encode(errors="replace").decode(),
            status=CLIENT_LEFT,
            streamed=call.is_streaming,
            start_time=time.time(),
            end_time=0,
            messages=len(call.head.messages) if isinstance(call.head.messages, list) else None,
            has_media=bool(unit.traits.image_tokens) and call.has_media,
        )
        self._attempted_at: float | None = None

    def begin_attempt(self, run: Run, replays: int) -> None:
        event, self._attempted_at = self.event, time.time()
        event.replays = replays
        event.profile, event.context = profile_name(run.unit), run.unit.observed.served_context
        event.flags, event.build = run.flags, run.build
        event.mtp_enabled = run.engine.uses_mtp and not run.unit.observed.speculation_off
        self._note_memory()

    def lose_attempt(self) -> None:
        if self._attempted_at:
            self.event.recovery_seconds += time.time() - self._attempted_at

    def close(self, ticket: Ticket | None, relay: Relay) -> RequestEvent:
        event = self.event
        event.end_time = time.time()
        if event.status == CLIENT_LEFT and relay.transcript and relay.transcript.is_complete:
            event.status = 200  # clients hang up at the last event, ahead of the end of the body
        if ticket:
            event.queued_seconds, event.loading_seconds = round(max(ticket.queued, 0), 4), round(ticket.loading, 4)
            event.recovery_seconds = round(event.recovery_seconds + ticket.recovering, 4)
        self._note_memory()
        self._count_tokens(relay)
        self._time_output(relay)
        event.error = event.error or relay.usage.error
        event.stop_reason = event.stop_reason or self._stop_reason(relay)
        return event

    def _note_memory(self) -> None:
        if self._attempted_at and (held := sum(self._unit.held.values())):
            self.event.peak_vram_bytes = max(self.event.peak_vram_bytes or 0, held)

    def _count_tokens(self, relay: Relay) -> None:
        event, usage, said = self.event, relay.usage, relay.transcript and relay.transcript.said
        event.prompt_tokens, event.cached_tokens = usage.prompt_tokens, usage.cached_tokens
        event.draft_tokens, event.draft_accepted = usage.draft_tokens, usage.draft_accepted
        total = event.completion_tokens = usage.completion_tokens or (said.pieces if said else usage.completion_tokens)
        if total is not None:
            share = said.thinking_pieces / said.pieces if said else usage.thinking_share
            event.thinking_tokens = round(total * share)
            event.answer_tokens = total - event.thinking_tokens

    def _time_output(self, relay: Relay) -> None:
        """By the server's own clock where the reply has it, and otherwise by ours."""
        event, said = self.event, relay.transcript and relay.transcript.said
        event.prefill_seconds, event.generation_seconds = relay.usage.prefill_seconds, relay.usage.generation_seconds
        if said and said.began and self._attempted_at:
            event.first_token_time = said.began
            if event.generation_seconds is None:
                event.prefill_seconds = max(said.began - self._attempted_at, 0)
                event.generation_seconds = event.end_time - max(said.began, self._attempted_at)
        elif event.generation_seconds is not None:
            event.first_token_time = max(event.end_time - event.generation_seconds, event.start_time)

    def _stop_reason(self, relay: Relay) -> str | None:
        event, cap = self.event, self._unit.spec.max_tokens
        if event.status == CLIENT_LEFT:
            return "client_left"
        if event.status >= 400 or (relay.transcript and relay.transcript.error):
            return "error"
        if self._call.is_capped and cap and (event.completion_tokens or 0) >= cap:
            return "max_tokens"
        if relay.usage.stop_reason == "stop" and self._call.head.max_output_tokens == (event.completion_tokens or -1):
            return "length"  # /v1/responses calls a reply completed even when it was cut
        return relay.usage.stop_reason
