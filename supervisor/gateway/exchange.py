"""One request's way through the proxy: claim the unit, relay, try again after a crash, report."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import anyio
from aiohttp import web
from msgspec import Struct

from supervisor.core.spec import ServerSpec
from supervisor.core.world import Claim, Refusal, Unit
from supervisor.engines.cache_keeper import CachedRequest
from supervisor.gateway import headers
from supervisor.gateway.account import CLIENT_LEFT, Account
from supervisor.gateway.call import Call
from supervisor.gateway.errors import ApiError
from supervisor.gateway.outlet import ClientLeftError
from supervisor.gateway.recording import Recording
from supervisor.gateway.relay import Relay
from supervisor.host.upstream import Unreachable
from supervisor.runtime.run import Run
from supervisor.runtime.status import profile_name
from supervisor.runtime.supervisor import Supervisor
from supervisor.runtime.ticket import RefusedError, Ticket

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


class Exchange:
    def __init__(
        self, number: str, supervisor: Supervisor, unit: Unit, call: Call, recording: Recording | None = None
    ) -> None:
        self.id = number
        self.recording = recording
        self._supervisor, self._unit, self._call = supervisor, unit, call
        self._relay = Relay(call, supervisor.config.server, unit.spec, recording)
        self._account = Account(unit, call)
        self._ticket: Ticket | None = None
        self._interruption = anyio.CancelScope()

    def status(self) -> RequestStatus:
        event, transcript = self._account.event, self._relay.transcript
        state: Literal["waiting", "running"] = (
            "running" if self._ticket and self._ticket.claim in self._unit.running else "waiting"
        )
        tokens = transcript.said.pieces if transcript and transcript.said else None
        return RequestStatus(
            self.id, self._unit.name, event.route, state, round(time.time() - event.start_time, 1), tokens
        )

    def cancel(self) -> None:
        self._account.event.stop_reason = "cancelled"
        self._interruption.cancel()

    async def work(self) -> web.StreamResponse:
        event = self._account.event
        try:
            outcome = await (self._claim_and_keep_alive() if self._call.is_streaming else self._claim())
            event.status = outcome.status
            if isinstance(outcome, ApiError):
                event.error = outcome.code
                outcome.headers |= self._naming()
                return await self._relay.fail(outcome)
            return outcome
        finally:
            self._supervisor.bus.publish(self._account.close(self._ticket, self._relay))

    async def _claim_and_keep_alive(self) -> web.StreamResponse | ApiError:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._relay.outlet.keep_alive, self._supervisor.config.server.keep_alive, self._naming)
            outcome = await self._claim()
            tasks.cancel_scope.cancel()
        return outcome

    async def _claim(self) -> web.StreamResponse | ApiError:
        try:
            with self._supervisor.claim(self._unit.name, self._call.needs) as ticket, self._contained(ticket.claim):
                self._ticket = ticket
                with self._interruption:
                    return await self._persist(ticket)
                return await self._after_interruption()
        except RefusedError as refused:
            return ApiError.refused(refused.refusal)
        except ApiError as error:
            return error
        except ClientLeftError:
            return web.Response(status=CLIENT_LEFT)

    async def _persist(self, ticket: Ticket) -> web.StreamResponse:
        name, stumbled_on = self._unit.name, None
        while True:
            run = await ticket.granted()
            self._account.begin_attempt(run, ticket.claim.replays)
            if self._interruption.deadline == math.inf and (deadline := self._unit.spec.deadline):
                self._interruption.deadline = anyio.current_time() + deadline
            if self.recording and not self.recording.is_resumable:
                self.recording.is_resumable = await run.engine.resumes_streams(run.upstream)
            try:
                return await self._relay.attempt(run)
            except Unreachable as error:
                failure = error
            finally:
                self._note_turn(run)
            if not self._relay.has_output:
                self._account.lose_attempt()
            if await run.has_died():
                ticket.raise_if_refused()
                if not self._relay.can_retry(run):
                    cause = run.crash.cause if run.crash else "interrupted"
                    raise RefusedError(Refusal(cause, f"{name} died while answering: {run.crash or cause}"))
            elif stumbled_on is run or not self._relay.can_retry(run):
                raise ApiError(502, "upstream_error", f"{name} is running, but broke off its reply: {failure!r}")
            stumbled_on = run

    async def _after_interruption(self) -> web.StreamResponse:
        event, relay, name = self._account.event, self._relay, self._unit.name
        if event.stop_reason == "cancelled":
            raise ApiError(GONE, "cancelled", "an operator cancelled this request")
        event.stop_reason = "deadline"
        if not (relay.transcript and relay.transcript.draft):
            raise ApiError(504, "deadline", f"{name} did not answer within its deadline")
        if relay.transcript.is_complete and relay.outlet.response:
            return relay.outlet.response
        if run := self._supervisor.runs.get(name):
            relay.usage.prompt_tokens = relay.usage.prompt_tokens or run.only_prompt_tokens
        return await relay.cut_short(self._naming())

    @contextmanager
    def _contained(self, claim: Claim) -> Iterator[None]:
        """Where options leak, the process is replaced after a request that does not end well."""
        try:
            yield
        except BaseException:
            if self._unit.traits.leaks_options and claim in self._unit.running:
                self._supervisor.fleet.recycle(self._unit)
                self._supervisor.step()  # before the release, which would let the next request in
            raise

    def _note_turn(self, run: Run) -> None:
        call, usage, transcript = self._call, self._relay.usage, self._relay.transcript
        is_text = call.dialect and call.dialect.streams_events
        answered = is_text and (usage.completion_tokens or (transcript and transcript.said))
        if answered or (call.dialect is None and call.request.method == "POST"):
            tokens = (usage.prompt_tokens or 0) + (usage.completion_tokens or 0) if usage.completion_tokens else 0
            body = call.body if answered else b""
            sets_adapters = bool(call.head.lora) or call.path == "/lora-adapters"
            run.note_turn(
                CachedRequest(call.head.conversation(), call.path, body, tokens, usage.cached_tokens, sets_adapters)
            )

    def _naming(self) -> dict[str, str]:
        return headers.naming(self._unit.name, profile_name(self._unit))


async def look(run: Run, call: Call, server: ServerSpec) -> web.StreamResponse:
    """With no claim: the unit may go at any moment, and that is no event."""
    relay = Relay(call, server, run.unit.spec)
    try:
        return await relay.attempt(run)
    except ClientLeftError:
        return web.Response(status=CLIENT_LEFT)
    except Unreachable:
        return await relay.fail(ApiError(503, "unavailable", f"{run.unit.name} went away"))
