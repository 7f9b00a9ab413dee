"""The least that a proxy on aiohttp can do, as the floor for this stack. Usage: PORT UPSTREAM_SOCKET"""

import sys
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

SESSION = web.AppKey("session", aiohttp.ClientSession)


async def relay(request: web.Request) -> web.StreamResponse:
    body, session = await request.read(), request.app[SESSION]
    async with session.request(request.method, f"http://upstream{request.path_qs}", data=body or None) as reply:
        headers = {"Content-Type": reply.content_type}
        if reply.content_length is not None:
            return web.Response(body=await reply.read(), status=reply.status, headers=headers)
        response = web.StreamResponse(status=reply.status, headers=headers)
        await response.prepare(request)
        async for chunk in reply.content.iter_any():
            await response.write(chunk)
        return response


async def pooled_session(app: web.Application) -> AsyncIterator[None]:
    connector = aiohttp.UnixConnector(sys.argv[2], limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(connector=connector) as app[SESSION]:
        yield


if __name__ == "__main__":
    application = web.Application(client_max_size=64 << 20)
    application.cleanup_ctx.append(pooled_session)
    application.router.add_route("*", "/{path:.*}", relay)
    web.run_app(application, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, print=None, backlog=1024)
