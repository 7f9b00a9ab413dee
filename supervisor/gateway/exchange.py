"""Answers one request: claims a unit, and tries again after a crash or a pause, or on the next unit of its pool."""

import dataclasses
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

import anyio
from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from supervisor.core import facts
from supervisor.core.claim import ALL_SLOTS, Claim, Priority, RefusedError
from supervisor.core.conversations import RecentTurns
from supervisor.core.prompt_fit import most_tokens, sure_context
from supervisor.core.recovery import BrokenReply, why_not_retry
from supervisor.core.unit import Unit
from supervisor.gateway import headers, source
from supervisor.gateway.apis.base import Api
from supervisor.gateway.client_stream import CLIENT_LEFT, ClientLeftError, ClientStream
from supervisor.gateway.continuation import CannotContinueError
from supervisor.gateway.destination import Destination
from supervisor.gateway.errors import ApiError
from supervisor.gateway.passthrough import in_plain_words
from supervisor.gateway.record import RequestRecord
from supervisor.gateway.relay import PausedError, Relay
from supervisor.gateway.request import ClientRequest
from supervisor.gateway.resume_buffer import ResumeBuffer
from supervisor.gateway.shaping import shaped
from supervisor.host.open_files import is_out_of_files
from supervisor.host.upstream import Unreachable
from supervisor.runtime.supervisor import Supervisor

GONE = 410
"""For a cancelled request: the SDKs would send it again after a 409 or a 5xx."""


class RequestStatus(Struct):
    id: str
    unit: str
    route: str
    state: Literal["waiting", "running"]
    seconds: float
    tokens: int | None
    """Streamed so far."""
    waiting_for: str | None
    prefill_fraction: float | None
    """How much of its prompt the server has read, from 0 to 1, while it does."""
    priority: str
    pauses: int
    client: str | None


class Exchange:
    _relay: Relay
    _claim: Claim
    _most_tokens: int

    def __init__(
        self,
        number: str,
        supervisor: Supervisor,
        destination: Destination,
        request: ClientRequest,
        recent_turns: Mapping[str, RecentTurns],
    ) -> None:
        """`recent_turns` is by unit. Raises ApiError or RefusedError."""
        self.id, self._supervisor, self._destination, self._request = number, supervisor, destination, request
        self._api, self._recent_turns, self._since = request.api or Api(), recent_turns, anyio.current_time()
        unit = destination.choose(supervisor.world, request.rough_size)
        may_resume = supervisor.engines[unit.name].has_resumable_streams and request.wants_events
        self.resume_buffer = (
            ResumeBuffer() if may_resume and request.http.headers.get(headers.CONVERSATION_ID) else None
        )
        self._client = ClientStream(request.http, supervisor.config.server.queue_timeout, self.resume_buffer)
        self._client.on_stall = lambda: supervisor.tell(facts.client_stalled, self._claim)
        self._record = RequestRecord(request, destination.pool)
        self._cancel_or_deadline = anyio.CancelScope()
        self._turn_to(unit)

    @property
    def unit(self) -> Unit:
        return self._relay.unit

    @property
    def completion_id(self) -> object:
        return self._relay.transcript.last_output.get("id")

    def _turn_to(self, unit: Unit) -> None:
        request, head, engine = self._shaped_for(unit), self._request.head, self._supervisor.engines[unit.name]
        relay = self._relay = Relay(unit, engine, request, self._client, self._record, self._goes_elsewhere)
        self._record.turn_to(unit, self._supervisor.state_logs[unit.name], request, runs_the_model=relay.takes_slots)
        earlier = self._recent_turns[unit.name].before(head.prompt) if head.prompt else None
        self._most_tokens = most_tokens(len(request.body), head.prompt, earlier)
        others = [other.name for other in self._destination.units if other is not unit]
        self._claim = Claim(
            unit.name,
            self._since,
            request.prompt_size,
            priority=request.priority,
            slots=request.head.slots if relay.takes_slots else 0,
            named_slot=request.head.named_slot,
            known_tokens=earlier.prompt_tokens if earlier else 0,
            can_pause=relay.can_pause,
            is_session=request.is_websocket,
            alternatives=lambda: () if relay.client_has_output else others,
        )

    def _shaped_for(self, unit: Unit) -> ClientRequest:
        request = dataclasses.replace(self._request, stand_in=self._destination.stand_ins.get(unit.name))
        expects_high = self._supervisor.world.expects_high_priority
        may_be_paused = request.priority is Priority.LOW or (request.priority is Priority.NORMAL and expects_high)
        return shaped(request, unit.spec, self._supervisor.engines[unit.name], may_be_paused=may_be_paused)

    def _goes_elsewhere(self, error: ApiError) -> bool:
        return not self._relay.client_has_output and bool(self._destination.left_after(self.unit, error))

    def status(self) -> RequestStatus:
        unit, claim = self.unit, self._claim
        is_running = claim in unit.requests.running
        return RequestStatus(
            id=self.id,
            unit=unit.name,
            route=self._record.event.route,
            state="running" if is_running else "waiting",
            seconds=round(anyio.current_time() - self._since, 1),
            tokens=self._relay.transcript.deltas or None,
            waiting_for=None if is_running else unit.requests.waiting_for or f"{unit.name}, which is {unit.state}",
            prefill_fraction=self._relay.prefill_fraction if is_running else None,
            priority=claim.priority.name.lower(),
            pauses=claim.pauses,
            client=self._request.client,
        )

    def cancel(self) -> None:
        self._record.event.stop_reason = "cancelled"
        self._cancel_or_deadline.cancel()

    async def answer(self) -> web.StreamResponse:
        try:
            outcome = await (self._outcome_with_keep_alive() if self._request.wants_events else self._outcome())
            self._record.event.status = outcome.status
            return await self._fail(outcome) if isinstance(outcome, ApiError) else outcome
        finally:
            self._record.note_waits(self._claim)
            self._supervisor.bus.publish(self._record.close(self._relay.transcript, self._recent_turns[self.unit.name]))

    async def _outcome_with_keep_alive(self) -> web.StreamResponse | ApiError:
        silence = self._supervisor.config.server.keep_alive
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._client.keep_alive, silence, self._api.keep_alive, self._early_headers)
            outcome = await self._outcome()
            tasks.cancel_scope.cancel()
        return outcome

    def _early_headers(self) -> dict[str, str] | None:
        """None while the prompt may be too long: agents compact their conversation only if that comes as a 400."""
        if self._relay.is_accepted or self._most_tokens < min(map(sure_context, self._destination.units)):
            return headers.unit_and_profile(self.unit) | {"Content-Type": self._api.stream_type}
        return None

    async def _outcome(self) -> web.StreamResponse | ApiError:
        """Of the last unit that was tried."""
        while isinstance(outcome := await self._outcome_at_unit(), ApiError) and self._goes_elsewhere(outcome):
            self._destination.units = self._destination.left_after(self.unit, outcome)
            self._record.lose_attempt()
            try:
                unit = self._destination.choose(self._supervisor.world, self._request.rough_size)
            except RefusedError:
                break
            self._record.note_waits(self._claim)
            self._turn_to(unit)
        return outcome

    async def _outcome_at_unit(self) -> web.StreamResponse | ApiError:
        try:
            with self._supervisor.holding(self._claim, self._relay.pause):
                with anyio.CancelScope() as self._cancel_or_deadline:
                    if self._record.event.stop_reason != "cancelled":
                        return await self._retry_loop()
                return await self._after_cancel_or_deadline()
        except RefusedError as refused:
            return ApiError.refused(refused.refusal)
        except ApiError as error:
            return error
        except ClientLeftError:
            return web.Response(status=CLIENT_LEFT)

    async def _retry_loop(self) -> web.StreamResponse:
        relay, claim, scope = self._relay, self._claim, self._cancel_or_deadline
        broken_run, broken, time_left = None, BrokenReply("", server_died=False), self.unit.spec.deadline or math.inf
        while True:
            run = await self._supervisor.run_for(claim)
            self._record.begin_attempt(run, replays=len(claim.interruptions))
            scope.deadline = min(scope.deadline, anyio.current_time() + time_left)
            try:
                return await relay.attempt(run, self._supervisor.config.server)
            except PausedError:
                time_left, scope.deadline = scope.deadline - anyio.current_time(), math.inf
                self._record.end_attempt(relay.transcript)
                if not relay.request.is_sent_as_stream and self.unit.name in self._supervisor.engines:
                    relay.request = self._shaped_for(self.unit)  # so that the next pause loses nothing
                continue
            except source.OverflowedError as overflow:
                if claim.slots == ALL_SLOTS or relay.why_not_again():
                    raise overflow.as_it_came from None
                self._end_broken_attempt()
                self._supervisor.tell(facts.request_overflowed, self.unit, claim)
                continue
            except CannotContinueError as obstacle:
                broken = replace(broken, cannot_continue=str(obstacle))
            except (source.BrokenReplyError, *Unreachable) as failure:
                if is_out_of_files(failure):
                    raise ApiError.busy("too_many_requests", "the daemon is out of open files") from None
                broken = BrokenReply(
                    in_plain_words(failure), await run.has_died(), run is broken_run, relay.why_not_again()
                )
            self._end_broken_attempt()
            if refusal := why_not_retry(claim, broken):
                raise RefusedError(refusal)
            broken_run = run

    def _end_broken_attempt(self) -> None:
        refusal, relay = self._claim.refusal, self._relay
        if refusal and refusal.code == "interrupted":  # by an operator, through no fault of the server's
            self._record.end_attempt(relay.transcript)
        else:
            self._record.lose_attempt(relay.transcript if relay.client_has_output else None)

    async def _after_cancel_or_deadline(self) -> web.StreamResponse:
        if self._record.event.stop_reason == "cancelled":
            raise ApiError(GONE, "cancelled", "an operator cancelled this request")
        self._record.event.stop_reason = "deadline"
        if not self._relay.transcript.builder:
            raise ApiError(504, "deadline", f"{self.unit.name} did not answer within its deadline")
        return await self._relay.end_early()

    async def _fail(self, error: ApiError) -> web.StreamResponse:
        """Raises the error, unless it is too late for a status."""
        self._record.event.error = error.code
        if self._client.response is None:
            error.headers |= headers.unit_and_profile(self.unit)
            raise error
        if self._client.is_raw:
            return self._client.cut()
        with suppress(ClientLeftError):
            await self._client.write(self._api.event_for_client(self._api.error_event(error.body(self._api))))
        return self._client.response
