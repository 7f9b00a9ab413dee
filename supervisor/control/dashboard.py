"""The page at /ui, and the history that it draws."""

import time
from pathlib import Path
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from supervisor.control.endpoint import endpoint
from supervisor.control.history import HistoryReader
from supervisor.core.quantities import parse_duration
from supervisor.gateway.auth import Level, requires
from supervisor.recorder.recorder import Recorder
from supervisor.recorder.timeline import Timeline, read_timeline
from supervisor.runtime.supervisor import Supervisor

FILES = {path.name: path for path in Path(__file__).with_name("ui").iterdir()}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
LONGEST_RANGE = parse_duration("366d")


def _range(given: object) -> float:
    if not 1 <= (seconds := parse_duration(given)) <= LONGEST_RANGE:
        raise ValueError(f'since must be from "1s" to "366d", not {given!r}')
    return seconds


class TimelineArguments(Struct):
    since: Annotated[float, _range, Meta(description="How far back, up to 366 days.")] = 3600


class DashboardRoutes:
    def __init__(self, supervisor: Supervisor, recorder: Recorder) -> None:
        self._supervisor, self._history = supervisor, HistoryReader(recorder)

    def routes(self) -> list[web.RouteDef]:
        redirected = ["/ui"] if self._supervisor.config.stands_in_for else ["/ui", "/"]
        return [*(web.get(path, self.redirect) for path in redirected), web.get("/ui/{file:[^/]*}", self.file)]

    @requires(Level.PUBLIC)
    async def redirect(self, request: web.Request) -> web.Response:
        # Relative, so that it works under a proxy's sub-path.
        return web.Response(status=302, headers={"Location": "ui/"})

    @requires(Level.PUBLIC)
    async def file(self, request: web.Request) -> web.FileResponse:
        if path := FILES.get(request.match_info["file"] or "index.html"):
            return web.FileResponse(path, headers=HEADERS)
        raise web.HTTPNotFound

    @endpoint("GET", "/control/timeline")
    async def get_timeline(self, given: TimelineArguments) -> Timeline:
        """GPU memory, speeds, crashes, swaps and the latest requests, thinned to 360 steps for a chart."""
        now = time.time()
        return await self._history.read(lambda path: read_timeline(path, now - given.since, now))
