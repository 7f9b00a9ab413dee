"""Watching the running requests, which can be cancelled."""

from typing import Annotated

from msgspec import Meta, Struct

from supervisor.control.endpoint import endpoint
from supervisor.gateway.errors import ApiError
from supervisor.gateway.exchange import RequestStatus
from supervisor.gateway.routes import Gateway
from supervisor.runtime.supervisor import Supervisor

RequestId = Annotated[str, Meta(description="The `id` of a request, from the list of them.")]


class Requests(Struct):
    requests: list[RequestStatus]


class WatchRoutes:
    def __init__(self, supervisor: Supervisor, gateway: Gateway) -> None:
        self._supervisor, self._exchanges = supervisor, gateway.exchanges

    @endpoint("GET", "/control/requests")
    async def list_requests(self) -> Requests:
        """The inference requests that are running or waiting, with what each waits for, or how far it is."""
        return Requests([exchange.status() for exchange in self._exchanges.values()])

    @endpoint("DELETE", "/control/requests/{request_id}")
    async def cancel_request(self, request_id: RequestId) -> RequestStatus:
        """End one request. Its client gets the error `cancelled`, and the unit stays up."""
        if not (exchange := self._exchanges.get(request_id)):
            message = "no such request is running; it may have ended just now. GET /control/requests lists the others"
            raise ApiError(404, "request_not_found", message)
        exchange.cancel()
        return exchange.status()
