"""Relays a request that needs the server's process but is no work for it, such as a page or a user's save."""

import anyio
from aiohttp import web

from supervisor.core.claim import Claim, Purpose
from supervisor.core.unit import Unit
from supervisor.gateway.passthrough import NoReplyError, relay_once
from supervisor.gateway.request import ClientRequest, normal_path
from supervisor.runtime.supervisor import Supervisor

PAGE_LOAD_HOLDS_FOR = 3.0
"""Seconds. No stall watch covers a page, so a server that never sends it must not hold up a sleep or a shutdown."""


async def relay_with_claim(
    supervisor: Supervisor, unit: Unit, request: ClientRequest, purpose: Purpose
) -> web.StreamResponse:
    """Light use that got no reply is sent once more, unless the server may have acted on it."""
    server = supervisor.config.server
    with supervisor.holding(Claim(unit.name, anyio.current_time(), purpose=purpose)) as claim:
        run = await supervisor.run_for(claim)
        if claim.is_page_load:
            supervisor.tasks.start_soon(supervisor.end_after, claim, PAGE_LOAD_HOLDS_FOR)
            return await relay_once(run, request, server)
        is_restart = run.engine.asks_for_restart(normal_path(request.path))
        try:
            return await relay_once(run, request, server)
        except NoReplyError as error:
            if error.was_sent and not is_restart and request.http.method not in ("GET", "HEAD"):
                raise
        await run.has_died()  # by then the claim waits again, if the server has crashed or is restarting itself
        run = await supervisor.run_for(claim)
        return web.Response() if is_restart else await relay_once(run, request, server)
