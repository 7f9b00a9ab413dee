"""Carries one request to a server and its reply to the client, as often as the exchange tries."""

from collections.abc import Mapping
from contextlib import suppress

import msgspec
from aiohttp import ClientResponse, web

from supervisor.core.loops import LoopWatch
from supervisor.core.spec import ServerSpec, UnitSpec
from supervisor.gateway import headers
from supervisor.gateway.call import Call
from supervisor.gateway.continuation import Continuation
from supervisor.gateway.errors import ApiError, json_response
from supervisor.gateway.outlet import ClientLeftError, Outlet
from supervisor.gateway.recording import Recording
from supervisor.gateway.transcript import ODD_SHAPE, Transcript
from supervisor.gateway.usage import Json, Usage
from supervisor.gateway.websocket import relay_websocket
from supervisor.host.upstream import Unreachable, dig
from supervisor.runtime.run import Run
from supervisor.runtime.status import profile_status

LARGEST_HELD_REPLY = 16 << 20


class _Accounts(msgspec.Struct):
    """Leaves the numbers of an embedding unread."""

    usage: Json | None = None


class Relay:
    """An attempt that the server spoils raises one of `Unreachable`."""

    def __init__(self, call: Call, server: ServerSpec, spec: UnitSpec, recording: Recording | None = None) -> None:
        self._call, self._server, self._spec = call, server, spec
        self.outlet = Outlet(
            call.request,
            server.queue_timeout,
            recording,
            takes_comments=bool(call.dialect and call.dialect.streams_events),
        )
        self.usage = Usage()
        self.transcript = self._new_transcript()
        self._relayed_as_is = False

    def _new_transcript(self) -> Transcript | None:
        dialect, spec = self._call.dialect, self._spec
        if dialect and dialect.draft and spec.is_watched:
            return Transcript(dialect, self.usage, dialect.draft(spec.name), LoopWatch() if spec.loop_guard else None)
        return Transcript(dialect, self.usage) if dialect else None

    @property
    def has_output(self) -> bool:
        """Whether the client has had any."""
        return bool(self.transcript and self.transcript.said) and not self._call.must_assemble

    def can_retry(self, run: Run) -> bool:
        if self.transcript and self.has_output:
            return Continuation(self._call, self.transcript.said).is_safe(run.engine.continues)
        return not self._relayed_as_is

    async def attempt(self, run: Run) -> web.StreamResponse:
        if self._call.must_assemble:
            self.transcript = self._new_transcript()
        call, transcript = self._call, self.transcript
        outgoing = headers.for_server(call, self._server, run)
        if call.is_websocket:
            return await relay_websocket(call, run.upstream, outgoing)
        body, continuation = call.body, None
        if transcript and transcript.said:
            continuation = Continuation(call, transcript.said)
            body = await continuation.body(run)
        async with await run.upstream.send(call.request.method, call.target, outgoing, body) as reply:
            if transcript and reply.content_type == "text/event-stream":
                transcript.begin_attempt(continuation.mend if continuation else call.mend)
                return await self._relay_events(reply, run, transcript)
            if self.outlet.response or (transcript and (reply.content_length or 1 << 60) <= LARGEST_HELD_REPLY):
                return await self._relay_whole(reply, run)
            return await self._relay_as_is(reply, run)

    async def cut_short(self, naming: dict[str, str]) -> web.StreamResponse:
        """Give the client what there is, as a reply that reached its limit on tokens."""
        assert self.transcript
        return await self._finish(self.transcript.cut_short(), naming | {"Content-Type": "text/event-stream"})

    async def fail(self, error: ApiError) -> web.StreamResponse:
        """Raises the error, unless it is too late for a status."""
        response, dialect = self.outlet.response, self._call.dialect
        if response is None:
            raise error
        if dialect and not self._relayed_as_is:
            with suppress(ClientLeftError):
                await self.outlet.write(dialect.error_event(error.body(self._call.request.path)))
        else:
            self.outlet.cut()
        return response

    async def _relay_as_is(self, reply: ClientResponse, run: Run) -> web.StreamResponse:
        self._relayed_as_is, self.outlet.takes_comments = True, False
        response = await self.outlet.open(reply.status, headers.for_client(reply, run), reply.content_length)
        async for chunk in reply.content.iter_any():
            run.reply_chunks += bool(self.transcript) or self._call.request.method != "GET"
            await self.outlet.write(chunk)
        return response

    async def _relay_whole(self, reply: ClientResponse, run: Run) -> web.Response:
        body = await reply.read()
        run.reply_chunks += 1
        _distrust_if_broken(run)
        _raise_objection(run, reply.status, body)
        if reply.status >= 400 and run.unit.reduced:
            body = _explain_reduction(body, run)
        if reply.status == 200 and self._call.mend:
            with suppress(*ODD_SHAPE):
                body = msgspec.json.encode(self._call.mend(msgspec.json.decode(body)))
        if self.outlet.response is not None:
            raise _as_late_error(reply.status, body)
        response = web.Response(body=body, status=reply.status, headers=headers.for_client(reply, run))
        await self.outlet.send_if_small(response)
        with suppress(*ODD_SHAPE):
            self._account_for(body)
        return response

    def _account_for(self, body: bytes) -> None:
        if (dialect := self._call.dialect) and dialect.streams_events:
            self.usage.absorb(reply := msgspec.json.decode(body))
            self.usage.thinking_share = dialect.thinking_share(reply)
        else:
            self.usage.absorb({"usage": msgspec.json.decode(body, type=_Accounts).usage})

    async def _relay_events(self, reply: ClientResponse, run: Run, transcript: Transcript) -> web.StreamResponse:
        outgoing = headers.for_client(reply, run)
        try:
            async for chunk in reply.content.iter_any():
                run.reply_chunks += not chunk.startswith(b":")  # a stuck server can still send its own comments
                _distrust_if_broken(run)
                if (data := transcript.feed(chunk)) and not self._call.must_assemble:
                    await self.outlet.open(reply.status, outgoing)
                    await self.outlet.write(data)
                if transcript.is_looping and not transcript.is_complete:
                    self.usage.stop_reason = "loop"
                    self.usage.prompt_tokens = self.usage.prompt_tokens or run.only_prompt_tokens
                    return await self._finish(transcript.cut_short(), outgoing)
        except Unreachable:
            if not (transcript.is_complete or transcript.error):
                raise
        if transcript.error:
            _raise_objection(run, 500, transcript.error)
        elif not transcript.is_complete and (self._call.must_assemble or await run.has_died()):
            raise ConnectionResetError("the stream ended early")  # one that is terminated ends it as if all were well
        else:
            run.note_answer()
        return await self._finish(transcript.rest(), outgoing)

    async def _finish(self, last_events: bytes, outgoing: Mapping[str, str]) -> web.StreamResponse:
        if not self._call.must_assemble:
            response = await self.outlet.open(200, outgoing)
            await self.outlet.write(last_events)
            return response
        assert self.transcript
        assert self.transcript.draft
        if self.transcript.error:
            raise _as_late_error(500, self.transcript.error)
        naming = {name: value for name, value in outgoing.items() if name.startswith("X-Supervisor-")}
        whole = self.transcript.draft.whole()
        if isinstance(paths := self._call.wanted_fields, list) and paths and isinstance(whole, dict):
            whole = {path: value for path in map(str, paths) if (value := dig(whole, *path.split("/"))) is not None}
        return json_response(whole, headers=naming)


def _distrust_if_broken(run: Run) -> None:
    if run.was_killed_as_broken:
        raise ConnectionResetError("the server was found to be broken")


def _raise_objection(run: Run, status: int, body: bytes) -> None:
    objection = run.engine.objection(status, body)
    run.note_answer(objection)
    if objection and objection.fault:
        raise ConnectionResetError(objection.message)
    if objection:
        raise ApiError(objection.status, "upstream_error", f"{run.unit.name}: {objection.message}")


def _as_late_error(status: int, body: bytes) -> ApiError:
    """The stream was opened before the server refused, so its refusal has to become an event."""
    error = None
    with suppress(ValueError):
        error = dig(msgspec.json.decode(body), "error")
    message = dig(error, "message") or body[:1000].decode(errors="replace")
    return ApiError(status if status >= 400 else 502, str(dig(error, "type") or "upstream_error"), str(message))


def _explain_reduction(body: bytes, run: Run) -> bytes:
    """The server's refusal of an input that is too long, with the reason that it is so short of room."""
    unit, profile = run.unit, profile_status(run.unit)
    if b"exceed_context_size_error" in body and profile.context != profile.full_context:
        full = profile.full_context or "its full size"
        change = f"The context of {unit.name} was reduced from {full} to {profile.context}"
    elif b"too large to process" in body and profile.ubatch != unit.traits.ubatch:
        change = f"The micro-batch of {unit.name} was reduced from {unit.traits.ubatch} to {profile.ubatch}"
    else:
        return body
    try:
        content = msgspec.json.decode(body)
        content["error"]["message"] += f". {change} tokens for lack of memory; `supervisorctl reset` tries it again"
    except (ValueError, TypeError, LookupError):
        return body
    return msgspec.json.encode(content)
