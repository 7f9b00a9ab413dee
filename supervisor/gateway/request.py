"""An incoming request, read as far as routing it takes."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from email.message import Message
from email.parser import BytesHeaderParser
from typing import Any
from urllib.parse import unquote

from aiohttp import web

from supervisor.core.claim import Priority
from supervisor.core.fallback import PromptSize
from supervisor.gateway.apis.base import ODD_SHAPE, Api, Rewrite
from supervisor.gateway.errors import ApiError
from supervisor.gateway.head import Head, read_head
from supervisor.gateway.json_parts import Body, Piece, fields_of

MOST_FORM_PARTS = 100
LONGEST_FORM_FIELD = 4096
PRIORITY = "X-Supervisor-Priority"
_PRODUCT = re.compile(r"\w[\w.+-]{0,39}", re.ASCII)
_MEDIA_PART = re.compile(rb'"(?:image_url|input_audio|image_data|multimodal_data|media_type)" ?:')


@dataclass
class ClientRequest:
    http: web.Request
    target: str
    """The path and query for the server, as the client encoded them."""
    body: Body
    """As it came. What the server gets is `pieces`."""
    api: Api | None = None
    """None for a route that the gateway does not know."""
    head: Head = field(default_factory=Head)
    client_path: str | None = None
    """The path before `api` translated it for the server."""
    priority: Priority = Priority.NORMAL
    stand_in: str | None = None
    """The name or alias that takes the place of its `model`: a pool's member, `default_model`, or its own spelling."""
    uses_tools: bool = False
    """It goes to a route by which the server runs commands or reaches other hosts."""
    is_capped: bool = False
    """The unit's `max_tokens` is lower than what the client asked for."""
    rewrite: Rewrite | None = None
    finish_whole_reply: Rewrite | None = None
    """Set if the server is asked for a stream, which is assembled because the client wants the reply whole."""
    shaped_fields: dict[str, Any] | None = None
    shaped_pieces: Sequence[Piece] = ()
    """Set if the unit's config changes the body. What is long and unchanged in them is a view of `body`."""

    def has_form_for(self, api: Api) -> bool:
        """Whether the body is a form. An API that takes forms may be sent JSON instead."""
        return api.is_form and self.http.content_type != "application/json"

    def in_api(self, api: Api) -> "ClientRequest":
        if self.http.headers.get("Content-Encoding", "identity") != "identity":
            raise ApiError(415, "unsupported_encoding", "send the body without a Content-Encoding")
        if self.has_form_for(api):
            place = form_field(self.http, self.body, "model")
            model = self.body[place].decode(errors="replace").strip() if place else None
            return replace(self, api=api, head=Head(model))
        with as_bad_json():
            target, body = api.request_for_server(self.target, self.body)
            head = read_head(body, api)
        return replace(self, api=api, target=target, body=body, head=head, client_path=self.path)

    def with_priority(self, default: str = "normal") -> "ClientRequest":
        name = self.http.headers.get(PRIORITY, "").strip() or default
        if name.upper() not in Priority.__members__:
            raise ApiError(400, "invalid_request", f"{PRIORITY} must be high, normal or low, not {name[:40]!r}")
        return replace(self, priority=Priority[name.upper()])

    @property
    def model(self) -> str | None:
        return self.head.model or self.http.query.get("model")

    @property
    def client(self) -> str | None:
        """The first name in its User-Agent, without the version."""
        return product[0] if (product := _PRODUCT.match(self.http.headers.get("User-Agent", ""))) else None

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def pieces(self) -> Sequence[Piece]:
        return self.shaped_pieces or [self.body if isinstance(self.body, bytes) else memoryview(self.body)]

    @property
    def is_streaming(self) -> bool:
        return self.head.is_streaming

    @property
    def wants_events(self) -> bool:
        return self.is_streaming and bool(self.api and self.api.builder)

    @property
    def is_sent_as_stream(self) -> bool:
        return self.wants_events or self.finish_whole_reply is not None

    @property
    def rough_size(self) -> PromptSize:
        """From the length of its text alone, so it costs nothing."""
        size = self.head.prompt.chain.size // self.head.prompts if self.head.prompt else 0
        return PromptSize(fewest_tokens=size // 9, most_tokens=size // 3)

    @property
    def is_websocket(self) -> bool:
        return self.http.headers.get("Upgrade", "").lower() == "websocket"

    @property
    def has_media(self) -> bool:
        return _MEDIA_PART.search(self.body) is not None

    def fields(self) -> dict[str, Any]:
        """Long values are left `Raw`."""
        with as_bad_json():
            return self.shaped_fields or fields_of(self.body)

    def prompt_size(self) -> PromptSize:
        """Never raises, because it is called while a crash is dealt with."""
        with suppress(*ODD_SHAPE, RecursionError):
            return self.api.prompt_size(self.body) if self.api else PromptSize()
        return PromptSize()


def is_on(request: web.Request, parameter: str) -> bool:
    return request.query.get(parameter, "").lower() in ("1", "true")


def normal_path(raw_path: str) -> str:
    return "/" + posixpath.normpath(unquote(raw_path)).lstrip("/")


def form_delimiter(request: web.Request) -> bytes:
    content_type = Message()
    content_type["Content-Type"] = request.headers.get("Content-Type", "")
    if not (boundary := content_type.get_boundary()):
        raise ApiError(400, "invalid_form", "this route takes multipart/form-data, with the fields `file` and `model`")
    return b"--" + boundary.encode(errors="replace")


def form_field(request: web.Request, body: Body, name: str) -> slice | None:
    """Where the field's value is. Reads only each part's headers, so that a long upload is not copied."""
    delimiter = form_delimiter(request)
    start = body.find(delimiter)
    for _ in range(MOST_FORM_PARTS):
        if start < 0 or (end := body.find(b"\r\n" + delimiter, start + 1)) < 0:
            break
        headers, gap, value = body[start : min(end, start + LONGEST_FORM_FIELD)].partition(b"\r\n\r\n")
        part = BytesHeaderParser().parsebytes(headers.partition(b"\r\n")[2])
        if part.get_param("name", header="Content-Disposition") == name:
            return slice(begins := start + len(headers + gap), begins + len(value))
        start = end + 2
    return None


@contextmanager
def as_bad_json() -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise ApiError(400, "invalid_json", f"the body is not a valid JSON request: {error}") from None
