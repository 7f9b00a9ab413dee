"""Puts the routes together."""

from aiohttp import web

from supervisor.control.advice import AdviceRoutes
from supervisor.control.compat import CompatRoutes
from supervisor.control.dashboard import DashboardRoutes
from supervisor.control.endpoint import endpoints_of
from supervisor.control.leases import LeaseRoutes
from supervisor.control.metrics import MetricsRoutes
from supervisor.control.openapi import OpenApiRoutes
from supervisor.control.reload import ReloadRoutes
from supervisor.control.report import ReportRoutes
from supervisor.control.requests import RequestRoutes
from supervisor.control.units import UnitRoutes
from supervisor.control.watching import WatchRoutes
from supervisor.gateway.auth import Auth
from supervisor.gateway.errors import errors_as_json
from supervisor.gateway.routes import Gateway
from supervisor.recorder.recorder import Recorder
from supervisor.runtime.reload import Reloader
from supervisor.runtime.supervisor import Supervisor


def applications(
    supervisor: Supervisor, reloader: Reloader, recorder: Recorder
) -> tuple[web.Application, dict[str, web.Application]]:
    """The daemon's own, and by address those for its further addresses and for the units that have a `listen`."""

    def with_auth(listen: str, routes: list[web.RouteDef]) -> web.Application:
        auth = Auth(lambda: supervisor.config, listen)
        app = web.Application(middlewares=[errors_as_json, auth.admit])
        app.on_response_prepare.append(auth.add_cors_headers)
        app.add_routes(routes)
        return app

    config, gateway = supervisor.config, Gateway(supervisor)
    units, dashboard = UnitRoutes(supervisor), DashboardRoutes(supervisor, recorder)
    endpoints = endpoints_of(
        units,
        WatchRoutes(supervisor),
        LeaseRoutes(supervisor),
        RequestRoutes(gateway),
        ReloadRoutes(reloader),
        ReportRoutes(supervisor, recorder),
        AdviceRoutes(supervisor, recorder),
        dashboard,
    )
    parts = (
        units,
        dashboard,
        OpenApiRoutes(endpoints),
        MetricsRoutes(supervisor),
        CompatRoutes(supervisor, gateway),
        gateway,
    )
    routes = [each.route() for each in endpoints] + [route for part in parts for route in part.routes()]
    main = with_auth(config.server.listen, routes)
    more = {address: with_auth(address, routes) for address in config.more_addresses}
    return main, more | {
        spec.listen: with_auth(spec.listen, gateway.routes_of_own_port(spec.name))
        for spec in config.units.values()
        if spec.listen
    }
