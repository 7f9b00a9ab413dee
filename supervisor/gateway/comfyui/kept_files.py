"""Sends a kept file, or the range of it that a video player asks for."""

from aiohttp import web

from supervisor.gateway.client_stream import CLIENT_LEFT, ClientLeftError, ClientStream
from supervisor.host.result_store import Part, Result
from supervisor.runtime.supervisor import Supervisor


async def send_kept_file(supervisor: Supervisor, http: web.Request, result: Result, part: Part) -> web.StreamResponse:
    """Raises OSError if none of it can be read."""
    wanted = _range_of(http)
    start, stop, _ = (wanted or slice(None)).indices(part.size)
    if start >= stop:
        return web.Response(status=416, headers={"Content-Range": f"bytes */{part.size}"})
    status, outgoing = 200, part.headers | {"Accept-Ranges": "bytes"}
    if wanted:
        status, outgoing = 206, outgoing | {"Content-Range": f"bytes {start}-{stop - 1}/{part.size}"}
    client, length = ClientStream(http, supervisor.config.server.queue_timeout), stop - start
    try:
        while chunk := await supervisor.results.read_chunk(result, part, start, stop):
            response = await client.open(status, outgoing, length=length)
            if http.method != "HEAD":
                await client.write(chunk)
            if (start := start + len(chunk)) == stop or http.method == "HEAD":
                return response
        raise OSError("the file is shorter than it was")
    except ClientLeftError:
        return web.Response(status=CLIENT_LEFT)
    except OSError:
        if not client.is_open:
            raise
        return client.cut()


def _range_of(http: web.Request) -> slice | None:
    """HTTP lets a server ignore one that it does not understand."""
    try:
        return http.http_range if "Range" in http.headers else None
    except ValueError:
        return None
