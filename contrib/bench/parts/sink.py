"""A server that reads any body, keeps none of it, and answers `{}`. Usage: PORT"""

import sys

from aiohttp import web


async def answer(request: web.Request) -> web.Response:
    while await request.content.readany():
        pass
    return web.json_response({})


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.route("*", "/{path:.*}", answer)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), backlog=2048, handle_signals=False, print=None)
