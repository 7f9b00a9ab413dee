"""An incoming request, read as far as routing it takes."""

import posixpath
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from email.message import Message
from email.parser import BytesHeaderParser
from typing import Any
from urllib.parse import unquote

import msgspec
from aiohttp import web

from supervisor.core.fallback import PromptSize
from supervisor.gateway.apis.base import ODD_SHAPE, Api, Rewrite
from supervisor.gateway.errors import ApiError

MOST_FORM_PARTS = 100
LONGEST_FORM_FIELD = 4096
_MEDIA_PART = re.compile(rb'"(?:image_url|input_audio|image_data|multimodal_data|media_type)" ?:')
OPENING_BYTES = 256
_Scalar = str | float | bool | None


class Head(msgspec.Struct):
    """The fields that routing needs. The rest of the body is checked, but not built."""

    model: str | None = None
    stream: Any = None
    messages: list[msgspec.Raw] | _Scalar | dict[str, msgspec.Raw] = None
    input: list[msgspec.Raw] | _Scalar | dict[str, msgspec.Raw] = None
    prompt: msgspec.Raw = msgspec.Raw()
    lora: Any = None
    max_output_tokens: Any = None

    def conversation(self) -> int:
        """The same for every turn of one conversation: a checksum of how it opens."""
        turns = self.messages or self.input
        if not isinstance(turns, list):
            text = turns[:OPENING_BYTES].encode() if isinstance(turns, str) else memoryview(self.prompt)[:OPENING_BYTES]
            return zlib.crc32(text)
        checksum = 0
        for message in turns[:3]:
            checksum = zlib.crc32(message, checksum)
            if b'"user"' in bytes(memoryview(message)[:40]) + bytes(memoryview(message)[-40:]):
                break
        return checksum

    def prompt_count(self) -> int:
        """A list is one prompt if there is a token id in it, and otherwise several."""
        is_list = bytes(memoryview(self.prompt)[:1]) == b"["
        parts = msgspec.json.decode(self.prompt, type=list[msgspec.Raw]) if is_list else []
        return 1 if not parts or any(bytes(part).isdigit() for part in parts) else len(parts)


_decode_head = msgspec.json.Decoder(Head).decode


@dataclass
class ClientRequest:
    http: web.Request
    target: str
    """The path and query for the server, as the client encoded them."""
    body: bytes
    api: Api | None = None
    """None for a route that the gateway does not know."""
    head: Head = field(default_factory=Head)
    client_path: str | None = None
    """The path before `api` translated it for the server."""
    uses_tools: bool = False
    """It goes to a route by which the server runs commands or reaches other hosts."""
    is_capped: bool = False
    """The unit's `max_tokens` is lower than what the client asked for."""
    rewrite: Rewrite | None = None
    finish_whole_reply: Rewrite | None = None
    """Set if the server is asked for a stream, which is assembled because the client wants the reply whole."""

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
            # msgspec does not check the encoding of the strings that it skips.
            head = _decode_head(body if body.isascii() else body.decode())
        return replace(self, api=api, target=target, body=body, head=head, client_path=self.path)

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def is_streaming(self) -> bool:
        return self.head.stream is True

    @property
    def wants_events(self) -> bool:
        return self.is_streaming and bool(self.api and self.api.builder)

    @property
    def is_websocket(self) -> bool:
        return self.http.headers.get("Upgrade", "").lower() == "websocket"

    @property
    def has_media(self) -> bool:
        return _MEDIA_PART.search(self.body) is not None

    def fields(self) -> dict[str, Any]:
        with as_bad_json():
            return msgspec.json.decode(self.body, type=dict)

    def prompt_size(self) -> PromptSize:
        """Never raises, because it is called while a crash is dealt with."""
        with suppress(*ODD_SHAPE, RecursionError):
            return self.api.prompt_size(self.body) if self.api else PromptSize()
        return PromptSize()


def normal_path(raw_path: str) -> str:
    return "/" + posixpath.normpath(unquote(raw_path)).lstrip("/")


async def read_body(request: web.Request, limit: int, set_by: str = "[server] max_body") -> bytes:
    chunks, size = [], request.content_length or 0
    if size <= limit:
        size = 0
        while size <= limit and (chunk := await request.content.readany()):
            chunks.append(chunk)
            size += len(chunk)
    if size > limit:
        raise ApiError(413, "request_too_large", f"the body is larger than the {limit:,} bytes that {set_by} allows")
    return b"".join(chunks)


def form_field(request: web.Request, body: bytes, name: str) -> slice | None:
    """Where the field's value is. Reads only each part's headers, so that a long upload is not copied."""
    content_type = Message()
    content_type["Content-Type"] = request.headers.get("Content-Type", "")
    if not (boundary := content_type.get_boundary()):
        raise ApiError(400, "invalid_form", "this route takes multipart/form-data, with the fields `file` and `model`")
    delimiter = b"--" + boundary.encode(errors="replace")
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
