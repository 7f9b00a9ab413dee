"""Puts the routes together."""

from aiohttp import web

from supervisor.control.cache import CacheRoutes
from supervisor.control.compat import CompatRoutes
from supervisor.control.dashboard import dashboard_routes
from supervisor.control.endpoint import endpoints_of
from supervisor.control.history import HistoryRoutes
from supervisor.control.leases import LeaseRoutes
from supervisor.control.metrics import Metrics
from supervisor.control.openapi import openapi_route
from supervisor.control.units import UnitRoutes
from supervisor.control.watching import WatchRoutes
from supervisor.gateway.admission import Admission
from supervisor.gateway.auth import Auth
from supervisor.gateway.body import continue_later
from supervisor.gateway.catalog import Catalog
from supervisor.gateway.connections import CONNECTIONS, Connections
from supervisor.gateway.errors import errors_as_json
from supervisor.gateway.model_list import ModelList
from supervisor.gateway.ollama_list import OllamaList
from supervisor.gateway.ollama_routes import OllamaRoutes
from supervisor.gateway.router_routes import RouterRoutes
from supervisor.gateway.routes import Gateway
from supervisor.gateway.server_routes import ServerRoutes
from supervisor.host.open_files import raise_open_files_limit
from supervisor.recorder.recorder import Recorder
from supervisor.runtime.reloader import Reloader
from supervisor.runtime.supervisor import Supervisor


def applications(
    supervisor: Supervisor, reloader: Reloader, recorder: Recorder
) -> tuple[web.Application, dict[str, web.Application]]:
    """Returns the main application, and one for each further address: `more_addresses`, and each unit's `listen`."""
    connections = Connections(raise_open_files_limit())
    admission = Admission(connections)

    def with_auth(listen: str, routes: list[web.RouteDef]) -> web.Application:
        auth = Auth(lambda: supervisor.config, listen)
        app = web.Application(middlewares=[errors_as_json, auth.admit, admission.admit])
        app[CONNECTIONS] = connections
        app.on_response_prepare.extend([auth.add_cors_headers, admission.close_if_spent])
        app.add_routes(
            web.route(each.method, each.path, each.handler, expect_handler=continue_later, **each.kwargs)
            for each in routes
        )
        return app

    config, gateway = supervisor.config, Gateway(supervisor)
    server_routes, catalog = ServerRoutes(supervisor, gateway), Catalog(supervisor, gateway.names)
    units, history = UnitRoutes(supervisor, reloader), HistoryRoutes(supervisor, recorder)
    watching, leases = WatchRoutes(supervisor, gateway), LeaseRoutes(supervisor)
    endpoints = endpoints_of(units, watching, leases, history, CacheRoutes(supervisor))
    routes = [
        *OllamaList(gateway, catalog).routes(),  # ahead of the dashboard, which would take HEAD /
        *(each.route() for each in endpoints),
        web.get("/health", units.health),
        web.get("/v1/health", units.health),
        web.get("/metrics", Metrics(supervisor).show),
        openapi_route(endpoints),
        *dashboard_routes(config),
        *CompatRoutes(supervisor, gateway, server_routes).routes(),
        *gateway.routes(),
        *ModelList(catalog).routes(),
        *RouterRoutes(supervisor, gateway, catalog, server_routes).routes(),
        *OllamaRoutes(supervisor, gateway, catalog).routes(),
        *server_routes.routes(),
    ]
    main = with_auth(config.server.listen, routes)
    more = {address: with_auth(address, routes) for address in config.more_addresses}
    return main, more | {
        spec.listen: with_auth(spec.listen, server_routes.direct_routes(spec.name))
        for spec in config.units.values()
        if spec.listen
    }
