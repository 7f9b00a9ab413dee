import asyncio

from aiohttp import web
from aiohttp.test_utils import RawTestServer

from supervisor.host.upstream import Upstream


def test_a_server_may_take_an_hour_over_its_first_byte(monkeypatch):
    async def answer_an_hour_later(request):
        loop = asyncio.get_running_loop()
        monkeypatch.setattr(loop, "time", lambda clock=loop.time: clock() + 3600)
        await asyncio.sleep(0.001)  # falls due after every timer that the hour has run out
        return web.json_response("done")

    async def ask():
        async with RawTestServer(answer_an_hour_later) as server:
            upstream = Upstream(str(server.make_url("")))
            try:
                return await upstream.ask("/completion", {})
            finally:
                await upstream.aclose()

    assert asyncio.run(ask()) == (200, "done")
