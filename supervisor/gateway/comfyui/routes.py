"""The routes of ComfyUI that the daemon can answer without waking it: its queue, its history and their files."""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote, urlencode

import anyio
import msgspec
from aiohttp import web

from supervisor.core.claim import Claim, Purpose, RefusedError
from supervisor.core.lifecycle import State
from supervisor.core.unit import JobState, Unit
from supervisor.engines.comfyui import history
from supervisor.engines.comfyui.routes import without_api
from supervisor.gateway import headers
from supervisor.gateway.apis.base import ODD_SHAPE
from supervisor.gateway.comfyui.kept_files import send_kept_file
from supervisor.gateway.comfyui.listings import HistoryQuery, JobsQuery, as_history
from supervisor.gateway.comfyui.socket import NO_JOBS, HeldSocket
from supervisor.gateway.light_use import relay_with_claim
from supervisor.gateway.request import ClientRequest, normal_path
from supervisor.host.result_store import Result
from supervisor.host.upstream import LARGEST_MESSAGE, Unreachable
from supervisor.runtime.run import Run
from supervisor.runtime.supervisor import Supervisor

Reply = web.StreamResponse | None
"""None leaves the request to ComfyUI."""


class _NoAnswerError(Exception):
    """ComfyUI runs, but gave an error or more than can be read, which the client is to get as it is."""


_LEFT_TO_COMFYUI = (_NoAnswerError, RecursionError, *Unreachable, *ODD_SHAPE)


class _Deletion(msgspec.Struct):
    clear: object = False
    delete: list[str] = []


@dataclass
class ComfyRoutes:
    """For one request."""

    supervisor: Supervisor
    unit: Unit
    request: ClientRequest
    last_stats: dict[str, bytes]
    """By unit: its last reply to /system_stats."""

    async def answer(self) -> Reply:
        method = "GET" if self.request.http.method == "HEAD" else self.request.http.method
        route = (method, *without_api(normal_path(self.request.path)).split("/")[1:])
        if route == ("GET", "ws") and self.request.is_websocket:
            return await HeldSocket(self.supervisor, self.unit, self.request).serve()
        if (nothing_to_do := _with_no_queue_to_change(route)) is not None:
            # A request that waited for the end of a drain would start it again.
            has_a_queue = self.unit.state is State.READY or self.unit.jobs is JobState.HAS_JOBS
            return None if has_a_queue and self.supervisor.serving_run(self.unit) else self._reply(nothing_to_do)
        if handler := self._handler(route):
            await self._until_it_has_stopped()
            with suppress(*_LEFT_TO_COMFYUI):
                return await handler()
        return None

    def _handler(self, route: tuple[str, ...]) -> Callable[[], Awaitable[Reply]] | None:
        match route:
            case "GET", "prompt":
                return partial(self._queue, NO_JOBS)
            case "GET", "queue":
                return partial(self._queue, {"queue_running": [], "queue_pending": []})
            case "GET", "system_stats":
                return self._stats
            case "GET", "history":
                return self._history
            case "GET", "history", job:
                return partial(self._entry, job)
            case "POST", "history":
                return partial(self.supervisor.run_to_end, self._delete, RefusedError, *_LEFT_TO_COMFYUI)
            case "GET", "jobs":
                return self._jobs
            case "GET", "jobs", job:
                return partial(self._job, job)
            case "GET", "view":
                return self._file
        return None

    async def _queue(self, when_empty: object) -> Reply:
        return self._reply(await self._ask(self.request.target) or json.dumps(when_empty).encode())

    async def _stats(self) -> Reply:
        """Monitors poll it, so it starts ComfyUI only if it has never been answered."""
        name = self.unit.name
        with ExitStack() as stack:
            if name not in self.last_stats:
                await self.supervisor.run_for(stack.enter_context(self._light_use()))
            if stats := await self._ask(self.request.target):
                self.last_stats[name] = stats
        return self._reply(self.last_stats[name]) if name in self.last_stats else None

    async def _history(self) -> Reply:
        query = msgspec.convert(dict(self.request.http.query), HistoryQuery, strict=False)
        latest = f"?max_items={query.max_items}" if query.max_items and query.offset < 0 else ""
        live = await history.entries_in(await self._ask(f"/history{latest}") or b"{}")
        earlier = {job: result for job, result in (await self._kept()).items() if job not in live}
        page = query.page_of([*earlier, *live])
        entries = await self._read([earlier[job] for job in page if job in earlier], history.ENTRY) | live
        return self._reply(as_history({job: entries[job] for job in page if job in entries}))

    async def _entry(self, job: str) -> Reply:
        live = await history.entries_in(await self._ask(self.request.target) or b"{}")
        return self._reply(as_history(live or await self._read_one(job, history.ENTRY)))

    async def _delete(self) -> Reply:
        """ComfyUI goes first, or what it still knows could be collected again."""
        asked = msgspec.json.decode(self.request.pieces[0], type=_Deletion)
        if self.supervisor.serving_run(self.unit):
            with self._light_use() as claim:
                run, body = await self.supervisor.run_for(claim), msgspec.json.encode(asked)
                async with await run.upstream.send("POST", "/history", self._headers_for(run), body) as reply:
                    if reply.status != 200:
                        return None
        await self.supervisor.results.forget(self.unit.name, None if asked.clear else set(asked.delete))
        return self._reply(b"")

    async def _jobs(self) -> Reply:
        query = msgspec.convert(dict(self.request.http.query), JobsQuery, strict=False)
        filters = urlencode({"status": query.status, "workflow_id": query.workflow_id})
        live = json.loads(await self._ask(f"/api/jobs?{filters}") or b"{}").get("jobs", [])
        kept, known = await self._kept() if query.wants_finished_jobs else {}, {job["id"] for job in live}
        earlier = await self._read([result for job, result in kept.items() if job not in known], history.SUMMARY)
        return self._reply(json.dumps(query.page_of([*map(json.loads, earlier.values()), *live])).encode())

    async def _job(self, job: str) -> Reply:
        details = None
        with suppress(_NoAnswerError):
            details = await self._ask(f"/api/jobs/{quote(job, safe='')}")
        if details := details or (await self._read_one(job, history.DETAILS)).get(job):
            return self._reply(details)
        return None if self.supervisor.serving_run(self.unit) else self._reply(b'{"error": "Job not found"}', 404)

    async def _file(self) -> Reply:
        """A process that has the file goes first: it can convert it, and a later job may have overwritten it."""
        query, view = self.request.http.query, history.view_of(self.request.http.query)
        if (run := self.supervisor.serving_run(self.unit)) and await self._has_file(run, view):
            with run.deliveries.under_way():
                return await relay_with_claim(self.supervisor, self.unit, self.request, Purpose.PAGE_LOAD)
        await self._until_it_has_stopped()
        result = next((each for each in reversed((await self._kept()).values()) if view in each.parts), None)
        if result and query.get("channel", "rgba") == "rgba":
            return await send_kept_file(self.supervisor, self.request.http, result, result.parts[view])
        is_gone = query.get("type") == "temp" and not self.supervisor.serving_run(self.unit)
        return self._reply(b"", 404) if is_gone else None

    async def _has_file(self, run: Run, view: str) -> bool:
        with suppress(*Unreachable):
            async with await run.upstream.send("HEAD", view, self._headers_for(run)) as reply:
                return reply.status != 404 and not run.is_over
        return False

    async def _ask(self, target: str) -> bytes | None:
        """None if there is no process to ask."""
        if not (run := self.supervisor.serving_run(self.unit)):
            return None
        try:
            if body := await history.fetch(run.upstream, target, self._headers_for(run)):
                return body
        except Unreachable:
            if await run.has_died() or not self.supervisor.serving_run(self.unit):
                await self._until_it_has_stopped()
                return None
        raise _NoAnswerError

    def _headers_for(self, run: Run) -> Mapping[str, str]:
        """The client's, so that ComfyUI's own checks apply."""
        outgoing = headers.for_server(self.request, self.supervisor.config.server, run)
        outgoing.popall("Accept-Encoding", None)
        return outgoing

    def _light_use(self) -> AbstractContextManager[Claim]:
        return self.supervisor.holding(Claim(self.unit.name, anyio.current_time(), purpose=Purpose.LIGHT_USE))

    async def _until_it_has_stopped(self) -> None:
        """Its last results are collected while it stops."""
        await self.supervisor.until(lambda: self.unit.state is not State.STOPPING)

    async def _kept(self) -> dict[str, Result]:
        return await self.supervisor.results.of(self.unit.name)

    async def _read(self, results: list[Result], part: str) -> dict[str, bytes]:
        """The latest of them, as far as they fit one reply."""
        room = LARGEST_MESSAGE
        having = (each for each in reversed(results) if part in each.parts)
        fitting = [each for each in having if (room := room - each.parts[part].size) >= 0]
        return await self.supervisor.results.read(reversed(fitting), part)

    async def _read_one(self, job: str, part: str) -> dict[str, bytes]:
        result = (await self._kept()).get(job)
        return await self._read([result] if result else [], part)

    def _reply(self, body: bytes, status: int = 200) -> web.Response:
        content_type = "application/json" if body else None
        return web.Response(
            body=body, status=status, content_type=content_type, headers=headers.unit_and_profile(self.unit)
        )


def _with_no_queue_to_change(route: tuple[str, ...]) -> bytes | None:
    """ComfyUI's answer to a request that only stops jobs or frees their memory."""
    match route:
        case "POST", ("queue" | "interrupt" | "free"):
            return b""
        case ("POST", "jobs", "cancel") | ("POST", "jobs", _, "cancel"):
            return b'{"cancelled": false}'
    return None
