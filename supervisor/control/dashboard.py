"""The page at /ui."""

from pathlib import Path

from aiohttp import web

from supervisor.core.spec import Config
from supervisor.gateway.auth import Level, requires

FILES = {path.name: path for path in Path(__file__).with_name("ui").iterdir()}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def dashboard_routes(config: Config) -> list[web.RouteDef]:
    redirected = ["/ui"] if config.standalone_unit else ["/ui", "/"]
    return [*(web.get(path, _redirect) for path in redirected), web.get("/ui/{file:[^/]*}", _file)]


@requires(Level.PUBLIC)
async def _redirect(request: web.Request) -> web.Response:
    # Relative, so that it works under a proxy's sub-path.
    return web.Response(status=302, headers={"Location": "ui/"})


@requires(Level.PUBLIC)
async def _file(request: web.Request) -> web.FileResponse:
    if path := FILES.get(request.match_info["file"] or "index.html"):
        return web.FileResponse(path, headers=HEADERS)
    raise web.HTTPNotFound
