"""Answers one request: claims its unit, relays the reply, and tries again if the reply breaks off."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Literal

import anyio
from aiohttp import ClientResponse, web
from msgspec import Struct
from msgspec.structs import replace

from supervisor.core.claim import Claim, RefusedError
from supervisor.core.loops import LoopWatch
from supervisor.core.recovery import BrokenReply, why_not_retry
from supervisor.core.unit import Unit
from supervisor.gateway import headers, source
from supervisor.gateway.apis.base import EVENT_STREAM, Api, Rewrite, StreamEvent
from supervisor.gateway.client_stream import (
    CLIENT_LEFT,
    ClientLeftError,
    ClientStream,
    Sink,
    StreamSink,
    WholeReplySink,
)
from supervisor.gateway.continuation import CannotContinueError, Continuation, why_not_continuable
from supervisor.gateway.errors import ApiError
from supervisor.gateway.outgoing import sendable
from supervisor.gateway.passthrough import refuse_if_private, relay_bytes, relay_websocket
from supervisor.gateway.record import RequestRecord
from supervisor.gateway.request import ClientRequest
from supervisor.gateway.resume_buffer import ResumeBuffer
from supervisor.gateway.transcript import Transcript
from supervisor.host.open_files import is_out_of_files
from supervisor.host.upstream import Unreachable
from supervisor.runtime.run import Run
from supervisor.runtime.supervisor import Supervisor

LARGEST_WHOLE_REPLY = 16 << 20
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
        self, number: str, supervisor: Supervisor, unit: Unit, request: ClientRequest, buffer: ResumeBuffer | None
    ) -> None:
        self.id, self.resume_buffer = number, buffer
        self._supervisor, self._unit, self._request = supervisor, unit, request
        self._api = request.api or Api()
        self._claim = Claim(unit.name, anyio.current_time(), request.prompt_size)
        self._client = ClientStream(request.http, supervisor.config.server.queue_timeout, buffer)
        self._record = RequestRecord(unit, request)
        self._transcript = self._new_transcript()
        self._cancel_or_deadline = anyio.CancelScope()

    def status(self) -> RequestStatus:
        state: Literal["waiting", "running"] = "running" if self._claim in self._unit.requests.running else "waiting"
        seconds, tokens = round(anyio.current_time() - self._claim.since, 1), self._transcript.deltas or None
        return RequestStatus(self.id, self._unit.name, self._record.event.route, state, seconds, tokens)

    def cancel(self) -> None:
        self._record.event.stop_reason = "cancelled"
        self._cancel_or_deadline.cancel()

    async def answer(self) -> web.StreamResponse:
        try:
            outcome = await (self._outcome_with_keep_alive() if self._request.wants_events else self._outcome())
            self._record.event.status = outcome.status
            return await self._fail(outcome) if isinstance(outcome, ApiError) else outcome
        finally:
            self._supervisor.bus.publish(self._record.close(self._transcript))

    async def _outcome_with_keep_alive(self) -> web.StreamResponse | ApiError:
        silence, content_type = self._supervisor.config.server.keep_alive, {"Content-Type": self._api.stream_type}
        async with anyio.create_task_group() as tasks:
            keep_alive = partial(self._client.keep_alive, silence, self._api.keep_alive)
            tasks.start_soon(keep_alive, lambda: headers.unit_and_profile(self._unit) | content_type)
            outcome = await self._outcome()
            tasks.cancel_scope.cancel()
        return outcome

    async def _outcome(self) -> web.StreamResponse | ApiError:
        try:
            with self._supervisor.holding(self._claim):
                with self._cancel_or_deadline:
                    return await self._retry_loop()
                return await self._after_cancel_or_deadline()
        except RefusedError as refused:
            return ApiError.refused(refused.refusal)
        except ApiError as error:
            return error
        except ClientLeftError:
            return web.Response(status=CLIENT_LEFT)

    async def _retry_loop(self) -> web.StreamResponse:
        previous_run, broken = None, BrokenReply("", server_died=False)
        while True:
            run = await self._supervisor.run_for(self._claim)
            self._record.begin_attempt(run, replays=len(self._claim.interruptions))
            if not previous_run:
                self._cancel_or_deadline.deadline = anyio.current_time() + (self._unit.spec.deadline or math.inf)
            try:
                return await self._attempt(run)
            except CannotContinueError as obstacle:
                broken = replace(broken, cannot_continue=str(obstacle))
            except (source.BrokenReplyError, *Unreachable) as failure:
                if is_out_of_files(failure):
                    raise ApiError.busy("too_many_requests", "the daemon is out of open files") from None
                obstacle_now = self._why_not_continuable(run)
                broken = BrokenReply(str(failure), await run.has_died(), run is previous_run, obstacle_now)
            finally:
                self._record.note_cached(run, self._transcript)
            self._record.end_attempt(is_lost=not self._client_has_output)
            if refusal := why_not_retry(self._claim, broken):
                raise RefusedError(refusal)
            if not self._client_has_output:
                self._transcript = self._new_transcript()
            previous_run = run

    async def _attempt(self, run: Run) -> web.StreamResponse:
        request, body, rewrite = self._request, sendable(self._request.pieces), self._request.rewrite
        refuse_if_private(run, request.path)
        outgoing = headers.for_server(request, self._supervisor.config.server, run)
        if request.is_websocket:
            return await relay_websocket(request, run.upstream, outgoing)
        if self.resume_buffer:
            await self.resume_buffer.check_resumable(run.upstream)
        if self._client_has_output:
            continuation = Continuation(self._api, request.fields(), self._transcript, run)
            body, rewrite = await continuation.request_for_the_rest(), continuation.rewrite
        async with await run.upstream.send(request.http.method, request.target, outgoing, body) as reply:
            if request.api and reply.content_type == EVENT_STREAM and reply.status == 200:
                return await self._relay_events(run, reply, rewrite)
            if self._client.is_open or (request.api and (reply.content_length or math.inf) <= LARGEST_WHOLE_REPLY):
                return await self._relay_whole(run, reply)
            return await relay_bytes(run, reply, self._client)

    async def _relay_events(self, run: Run, reply: ClientResponse, rewrite: Rewrite | None) -> web.StreamResponse:
        sink, transcript = self._sink(headers.for_client(reply, run)), self._transcript
        prompts = self._request.head.prompts
        async for events in source.read_events(run, reply, self._api, prompts, self._record.usage, rewrite):
            await self._pass_on(events, sink)
            if transcript.is_looping and not transcript.is_complete:
                self._record.event.stop_reason = "loop"
                return await self._end_early(sink)
        return await sink.finish()

    async def _relay_whole(self, run: Run, reply: ClientResponse) -> web.Response:
        body = await source.read_whole(run, reply, self._request.rewrite)
        if self._client.is_open:
            raise ApiError.from_server(reply.status, body)
        outgoing = headers.for_client(reply, run)
        response = web.Response(body=self._api.reply_for_client(body), status=reply.status, headers=outgoing)
        await self._client.send_if_small(response)
        source.read_usage(body, self._api, self._record.usage)
        return response

    async def _pass_on(self, events: list[StreamEvent], sink: Sink) -> None:
        for event in events:
            self._transcript.add(event)
        await sink.send(events)

    async def _end_early(self, sink: Sink) -> web.StreamResponse:
        """Gives the client what there is, as a reply that reached its limit on tokens."""
        if (builder := self._transcript.builder) and not self._transcript.is_complete:
            await self._pass_on(builder.ending(*self._record.count_so_far(self._transcript)), sink)
            self._transcript.is_complete = True
        return await sink.finish()

    async def _after_cancel_or_deadline(self) -> web.StreamResponse:
        if self._record.event.stop_reason == "cancelled":
            raise ApiError(GONE, "cancelled", "an operator cancelled this request")
        self._record.event.stop_reason = "deadline"
        if not self._transcript.builder:
            raise ApiError(504, "deadline", f"{self._unit.name} did not answer within its deadline")
        return await self._end_early(self._sink(headers.unit_and_profile(self._unit)))

    async def _fail(self, error: ApiError) -> web.StreamResponse:
        """Raises the error, unless it is too late for a status."""
        self._record.event.error = error.code
        if self._client.response is None:
            error.headers |= headers.unit_and_profile(self._unit)
            raise error
        if self._client.is_raw:
            return self._client.cut()
        with suppress(ClientLeftError):
            await self._client.write(self._api.event_for_client(self._api.error_event(error.body(self._api))))
        return self._client.response

    @property
    def _client_has_output(self) -> bool:
        return bool(self._transcript.deltas) and not self._request.finish_whole_reply

    def _why_not_continuable(self, run: Run) -> str | None:
        if self._client.is_raw:
            return "part of the reply has been sent"
        return why_not_continuable(self._request, self._transcript, run) if self._client_has_output else None

    def _new_transcript(self) -> Transcript:
        spec = self._unit.spec
        if not (self._api.builder and spec.has_stream_guard):
            return Transcript()
        return Transcript(self._api.builder(spec.name), LoopWatch() if spec.loop_guard else None)

    def _sink(self, outgoing: Mapping[str, str]) -> Sink:
        if self._request.finish_whole_reply and self._transcript.builder:
            return WholeReplySink(self._api, outgoing, self._transcript.builder, self._request.finish_whole_reply)
        return StreamSink(self._api, outgoing, self._client)
