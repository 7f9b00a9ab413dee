"""Failures, in the shape that the caller's SDK understands."""

import html
import math
from contextlib import suppress

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from supervisor.core.claim import Refusal, RefusedError
from supervisor.core.error_codes import error_type
from supervisor.gateway.apis import ROUTES
from supervisor.gateway.apis.base import Api
from supervisor.gateway.apis.ollama.replies import Ollama
from supervisor.host.upstream import dig

_STATUS_OF_REFUSAL = {"queue_full": 429, "model_not_found": 404, "conflict": 409, "upstream_error": 502}
_WAITING_PAGE = """<!doctype html>
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<title>Not available</title>
<body style="font: 1.1rem system-ui; max-width: 40rem; margin: 4rem auto; padding: 1rem">
<h1>Not available now</h1>
<p>{}</p>
"""


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.headers = status, code, message, headers or {}

    @classmethod
    def refused(cls, refusal: Refusal) -> "ApiError":
        retry = {"Retry-After": str(max(math.ceil(refusal.retry_after), 1))}
        return cls(_STATUS_OF_REFUSAL.get(refusal.code, 503), str(refusal.code), refusal.message, retry)

    @classmethod
    def busy(cls, code: str, message: str) -> "ApiError":
        return cls(429, code, message, {"Retry-After": "1"})

    @classmethod
    def from_server(cls, status: int, body: bytes) -> "ApiError":
        """The server's own error, for when its reply cannot be passed on as it is."""
        error = None
        with suppress(ValueError):
            error = dig(msgspec.json.decode(body), "error")
        message = dig(error, "message") or body[:1000].decode(errors="replace")
        return cls(status if status >= 400 else 502, str(dig(error, "type") or "upstream_error"), str(message))

    @classmethod
    def forbidden_route(cls, path: str, unit: str) -> "ApiError":
        return cls(403, "forbidden", f"{path} would change {unit} behind the supervisor's back")

    def body(self, api: Api) -> dict[str, object]:
        kind = error_type(self.status)
        # A message may quote a header or a path, which need not be UTF-8.
        message = self.message.encode(errors="replace").decode()
        return api.error_body(self.status, {"message": message, "type": kind, "code": self.code})


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as raised:
        error = raised
    except RefusedError as refused:
        error = ApiError.refused(refused.refusal)
    except web.HTTPClientError as unrouted:
        allow = {name: value for name, value in unrouted.headers.items() if name == "Allow"}
        message = f"{request.method} {request.path}: {unrouted.reason}; /openapi.json lists the routes"
        error = ApiError(unrouted.status, unrouted.reason.lower().replace(" ", "_"), message, allow)
    if error.status == 503 and request.headers.get("Accept", "").startswith("text/html"):
        page = _WAITING_PAGE.format(html.escape(error.message)).encode(errors="replace")
        return web.Response(body=page, status=503, headers=error.headers, content_type="text/html", charset="utf-8")
    return json_response(error.body(_api_of(request.path)), error.status, error.headers)


def _api_of(path: str) -> Api:
    if path.startswith("/api/") and not path.startswith("/api/models/"):  # the latter is llama-swap's
        return Ollama()
    return next((api for route, api in ROUTES.items() if route in path), Api())
