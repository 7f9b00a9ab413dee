"""Carries one request to a unit's server and its reply to the client, in as many attempts as that takes."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import anyio
from aiohttp import ClientResponse, web

from supervisor.core.loops import LoopWatch
from supervisor.core.spec import ServerSpec
from supervisor.core.unit import Unit
from supervisor.engines.base import Engine
from supervisor.engines.log import Prefill
from supervisor.engines.plan import Aftermath, Visit
from supervisor.gateway import headers, source
from supervisor.gateway.abilities import Abilities, abilities_of
from supervisor.gateway.apis.base import EVENT_STREAM, Api, Rewrite, StreamEvent
from supervisor.gateway.client_stream import ClientStream, Sink, StreamSink, WholeReplySink
from supervisor.gateway.continuation import CannotContinueError, Continuation, obstacle_in
from supervisor.gateway.errors import ApiError
from supervisor.gateway.json_parts import Piece, with_field
from supervisor.gateway.outgoing import sendable
from supervisor.gateway.passthrough import refuse_if_private, relay_bytes, relay_websocket
from supervisor.gateway.record import RequestRecord
from supervisor.gateway.request import ClientRequest, normal_path
from supervisor.gateway.system_messages import as_the_template_takes_it
from supervisor.gateway.transcript import Transcript
from supervisor.host.upstream import Unreachable
from supervisor.runtime.run import Run

LARGEST_WHOLE_REPLY = 16 << 20
CONTEXT_NEARLY_FULL = 0.9


class PausedError(Exception):
    """The attempt was ended to let a more urgent request run."""


class Relay:
    def __init__(
        self,
        unit: Unit,
        engine: Engine,
        request: ClientRequest,
        client: ClientStream,
        record: RequestRecord,
        goes_elsewhere: Callable[[ApiError], bool],
    ) -> None:
        """An error of the server's is raised, and not passed on, if with it the request `goes_elsewhere`."""
        self.unit, self.request, self._client, self._record = unit, request, client, record
        self._engine, self._api, self._goes_elsewhere = engine, request.api or Api(), goes_elsewhere
        self.takes_slots = engine.runs_the_model(normal_path(request.path))
        self.transcript = self._new_transcript()
        self._abilities = Abilities("the server was not asked whether it can")
        self._at_server: tuple[Run, Visit] | None = None
        self._until_reply = anyio.CancelScope()
        self._reply: ClientResponse | None = None
        self._is_paused = self._has_whole_reply = self._is_continued = False

    @property
    def client_has_output(self) -> bool:
        return self._client.is_raw or (bool(self.transcript.deltas) and self._client.has_events)

    @property
    def prefill_fraction(self) -> float | None:
        """None unless the server is known to be reading the prompt."""
        prefill = self._prefill() if self._is_continued or not self.transcript.deltas else None
        would_show_output = self.request.is_sent_as_stream and not self._is_continued
        return round(prefill.fraction, 3) if prefill and (would_show_output or not prefill.is_in_last_batch) else None

    @property
    def is_accepted(self) -> bool:
        """Whether the server has found that the prompt fits. Before 1.0, only its log tells that ahead of a token."""
        prefill = self._prefill()
        return bool(self._reply and self._reply.status == 200) or bool(prefill and prefill.has_begun)

    def _prefill(self) -> Prefill | None:
        if not self._at_server:
            return None
        run, visit = self._at_server
        return run.log.prefill(visit.slot, visit.after_task) if run.log else None

    def can_pause(self) -> bool:
        transcript = self.transcript
        if not (self._engine.stops_on_hang_up and self.request.api) or self._has_whole_reply or self._client.is_raw:
            return False
        return not (transcript.is_ending or (transcript.deltas and (self._obstacle() or self._may_outgrow_context)))

    @property
    def _may_outgrow_context(self) -> bool:
        """With --context-shift an answer can, and the server would then refuse it as a prompt."""
        tokens = self.request.rough_size.most_tokens + self.transcript.deltas
        return self.unit.traits.shifts_context and tokens >= CONTEXT_NEARLY_FULL * (self.unit.context or math.inf)

    def pause(self) -> None:
        self._is_paused = True
        self._leave_server(self._aftermath())
        self._until_reply.cancel()
        if self._reply:
            self._reply.close()

    def why_not_again(self) -> str | None:
        """Why another attempt could neither go on from what the client has been sent, nor start afresh."""
        if self._client.is_raw:
            return "part of the reply has been sent"
        return self._obstacle() if self.client_has_output else None

    def _obstacle(self) -> str | None:
        if not self.transcript.is_all_text:
            return "it stopped inside a tool call"
        has_tools, obstacle = self._request_for_continuing
        return obstacle or self._abilities.obstacle(self.transcript, is_chat=self._api.is_chat, has_tools=has_tools)

    @cached_property
    def _request_for_continuing(self) -> tuple[bool, str | None]:
        """Whether it offers tools, and why it cannot be continued. Never raises, because the scheduler asks."""
        try:
            return bool(self._api.prompt_key and self.request.fields().get("tools")), obstacle_in(self.request)
        except (ApiError, ValueError, RecursionError):
            return False, "its request cannot be read"

    async def attempt(self, run: Run, server: ServerSpec) -> web.StreamResponse:
        """Raises PausedError, CannotContinueError, ApiError, the errors of `source`, or one of `Unreachable`."""
        refuse_if_private(run, self.request.path)
        outgoing = headers.for_server(self.request, server, run)
        if self.request.is_websocket:
            return await relay_websocket(self.request, run.upstream, outgoing)
        self._is_paused, self._has_whole_reply, self._reply, aftermath = False, False, None, None
        try:
            with anyio.CancelScope() as self._until_reply:
                body, rewrite = await self._body_for(run)
                self._reply = await self._send(run, outgoing, body)
            if self._is_paused or not self._reply:
                raise PausedError
            response = await self._relay(run, self._reply, rewrite)
            aftermath = self._aftermath(is_counted=True)
            return response
        except source.OverflowedError:
            aftermath = Aftermath(has_failed=True)
            raise
        except (source.BrokenReplyError, *Unreachable):
            if self._is_paused:
                raise PausedError from None
            aftermath = Aftermath(has_failed=True)
            raise
        finally:
            self._leave_server(aftermath or self._aftermath())
            if self._reply:
                self._reply.release()

    async def _body_for(self, run: Run) -> tuple[Sequence[Piece], Rewrite | None]:
        request = self.request = await as_the_template_takes_it(self.request, run)
        if resume_buffer := self._client.resume_buffer:
            await resume_buffer.check_resumable(run.upstream)
        if request.is_sent_as_stream and self._api.prompt_key:
            self._abilities = await abilities_of(run)
        self._is_continued = bool(self.transcript.deltas)
        if self._is_continued:
            try:
                return await self._body_for_the_rest(run)
            except CannotContinueError:
                if self.client_has_output:
                    raise
        self.transcript, self._is_continued = self._new_transcript(), False
        return request.pieces, request.rewrite

    async def _body_for_the_rest(self, run: Run) -> tuple[Sequence[Piece], Rewrite]:
        if obstacle := self._obstacle():
            raise CannotContinueError(obstacle)
        continuation = Continuation(self._api, self.request.fields(), self.transcript, run, self._abilities)
        body, across_the_seam = await continuation.request_for_the_rest()
        if not (then := self.request.rewrite):
            return body, across_the_seam
        return body, lambda event: (event := across_the_seam(event)) and then(event)

    async def _send(self, run: Run, outgoing: Mapping[str, str], body: Sequence[Piece]) -> ClientResponse:
        request, head, path = self.request, self.request.head, normal_path(self.request.path)
        chain = head.prompt.chain if head.prompt and head.slots == 1 and head.reuses_cache else None
        sets_adapters = head.sets_adapters or path == "/lora-adapters"
        visit = Visit(
            path, self.takes_slots, chain, head.named_slot, sets_adapters, request.client, request.is_sent_as_stream
        )
        with self._record.moving_caches():
            await run.cache_keeper.begin(visit)
        self._at_server = run, visit
        if self._is_paused:
            raise PausedError
        if visit.slot is not None:
            body = with_field(body, "id_slot", visit.slot)
        visit.is_sent, visit.after_task = True, run.log.tasks_begun if run.log else 0
        return await run.upstream.send(request.http.method, request.target, outgoing, sendable(body))

    def _aftermath(self, *, is_counted: bool = False) -> Aftermath:
        usage, status = self._record.usage, self._reply.status if self._reply else 200
        if status >= 400 or self.transcript.has_error:
            return Aftermath(was_refused=400 <= status < 500, has_failed=True)
        is_counted = is_counted and bool(usage.prompt_tokens) and self._record.event.stop_reason is None
        answer_tokens = max(usage.completion_tokens or 0, self.transcript.deltas)
        cached_tokens = None if self._is_continued or not self._reply else usage.cached_tokens
        return Aftermath(usage.prompt_tokens, cached_tokens, answer_tokens, is_counted)

    def _leave_server(self, aftermath: Aftermath) -> None:
        if self._at_server:
            run, visit = self._at_server
            run.cache_keeper.end(visit, aftermath)
            self._at_server = None

    async def _relay(self, run: Run, reply: ClientResponse, rewrite: Rewrite | None) -> web.StreamResponse:
        if self.request.api and reply.content_type == EVENT_STREAM and reply.status == 200:
            return await self._relay_events(run, reply, rewrite)
        self._has_whole_reply = True
        is_small = (reply.content_length or math.inf) <= LARGEST_WHOLE_REPLY
        if self._client.is_open or self._api.is_translated or (self.request.api and is_small):
            return await self._relay_whole(run, reply)
        return await relay_bytes(run, reply, self._client)

    async def _relay_events(self, run: Run, reply: ClientResponse, rewrite: Rewrite | None) -> web.StreamResponse:
        sink, transcript = self._sink(headers.for_client(reply, run)), self.transcript
        prompts = self.request.head.prompts
        async for events in source.read_events(run, reply, self._api, prompts, self._record.usage, rewrite):
            if self._is_paused:
                raise PausedError
            if not transcript.deltas and events and (error := events[-1].error) is not None:
                self._raise_if_it_goes_elsewhere(500, error)
            await self._pass_on(events, sink)
            if transcript.is_looping and not transcript.is_complete:
                self._record.event.stop_reason = "loop"
                return await self.end_early(sink)
        transcript.is_ending = True
        return await sink.finish()

    async def _relay_whole(self, run: Run, reply: ClientResponse) -> web.Response:
        body = await source.read_whole(run, reply, self.request.rewrite)
        if self._client.is_open:
            raise ApiError.from_server(reply.status, body)
        if reply.status >= 400:
            self._raise_if_it_goes_elsewhere(reply.status, body)
        outgoing = headers.for_client(reply, run)
        response = web.Response(body=self._api.reply_for_client(body), status=reply.status, headers=outgoing)
        await self._client.send_if_small(response)
        source.read_usage(body, self._api, self._record.usage)
        return response

    def _raise_if_it_goes_elsewhere(self, status: int, body: bytes) -> None:
        if self._goes_elsewhere(error := ApiError.from_server(status, body)):
            raise error

    async def _pass_on(self, events: list[StreamEvent], sink: Sink) -> None:
        for event in events:
            self.transcript.add(event)
        await sink.send(events)

    async def end_early(self, sink: Sink | None = None) -> web.StreamResponse:
        """Gives the client what there is, as a reply that reached its limit on tokens."""
        sink, transcript = sink or self._sink(headers.unit_and_profile(self.unit)), self.transcript
        transcript.is_ending = True
        if (builder := transcript.builder) and not transcript.is_complete:
            await self._pass_on(builder.ending(*self._record.count_so_far(transcript)), sink)
            transcript.is_complete = True
        return await sink.finish()

    def _new_transcript(self) -> Transcript:
        spec = self.unit.spec
        if not (self._api.builder and (spec.has_stream_guard or self.request.finish_whole_reply)):
            return Transcript()
        return Transcript(self._api.builder(spec.name), LoopWatch() if spec.loop_guard else None)

    def _sink(self, outgoing: Mapping[str, str]) -> Sink:
        if self.request.finish_whole_reply and self.transcript.builder:
            return WholeReplySink(self._api, outgoing, self.transcript.builder, self.request.finish_whole_reply)
        return StreamSink(self._api, outgoing, self._client)
