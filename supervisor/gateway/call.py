"""An incoming request, read as far as routing it takes."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from email.message import Message
from email.parser import BytesHeaderParser
from typing import Any

import msgspec
from aiohttp import web

from supervisor.core.fallback import Needs
from supervisor.gateway.dialects import Dialect, Embedding, Form, Mend
from supervisor.gateway.errors import ApiError

BYTES_PER_TOKEN = 3
"""On the low side, so that a prompt is seldom longer than we take it for."""
MOST_FORM_PARTS = 100
LONGEST_FORM_FIELD = 4096
_MEDIA_PART = re.compile(rb'"(?:image_url|input_audio|image_data|multimodal_data|media_type)" ?:')
_ENCODED_MEDIA = re.compile(rb"[A-Za-z0-9+/\\]{2000,}")
OPENING = 256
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
            return zlib.crc32(turns[:OPENING].encode() if isinstance(turns, str) else memoryview(self.prompt)[:OPENING])
        checksum = 0
        for message in turns[:3]:
            checksum = zlib.crc32(message, checksum)
            if b'"user"' in bytes(memoryview(message)[:40]) + bytes(memoryview(message)[-40:]):
                break
        return checksum


class _Inputs(msgspec.Struct):
    input: Any = None
    content: Any = None
    documents: Any = None
    texts: Any = None
    query: Any = None


_decode_head = msgspec.json.Decoder(Head).decode


@dataclass
class Call:
    request: web.Request
    target: str
    """The path and query for the server, as the client encoded them."""
    body: bytes
    dialect: Dialect | None = None
    head: Head = field(default_factory=Head)
    is_capped: bool = False
    """The unit's `max_tokens` is lower than what the client asked for."""
    mend: Mend | None = None
    must_assemble: bool = False
    """The server is asked for a stream, although the client wants the reply whole."""
    wanted_fields: list[str] | None = None
    """Its `response_fields`, which would have taken the end mark out of that stream."""
    uses_tools: bool = False
    """It goes to a route by which the server runs commands or reaches other hosts."""
    _longest_input: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.dialect, Embedding):
            with as_bad_json():
                inputs = msgspec.json.decode(self.body, type=_Inputs)
                texts = inputs.input or inputs.content or inputs.documents or inputs.texts
                self._longest_input = _tokens(texts) + _tokens(inputs.query)

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def is_streaming(self) -> bool:
        return self.head.stream is True

    @property
    def is_websocket(self) -> bool:
        return self.request.headers.get("Upgrade", "").lower() == "websocket"

    @property
    def has_media(self) -> bool:
        return _MEDIA_PART.search(self.body) is not None

    def fields(self) -> dict[str, Any]:
        with as_bad_json():
            return msgspec.json.decode(self.body, type=dict)

    def needs(self) -> Needs:
        if isinstance(self.dialect, Embedding):
            return Needs(context=self._longest_input, ubatch=self._longest_input)
        if self.dialect is None or isinstance(self.dialect, Form):
            return Needs()
        text = _ENCODED_MEDIA.sub(b"", self.body) if b"base64" in self.body else self.body
        return Needs(context=len(text) // BYTES_PER_TOKEN)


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


def read_head(request: web.Request, body: bytes, dialect: Dialect) -> Head:
    if request.headers.get("Content-Encoding", "identity") != "identity":
        raise ApiError(415, "unsupported_encoding", "send the body without a Content-Encoding")
    if isinstance(dialect, Form) and request.content_type != "application/json":
        place = form_field(request, body, "model")
        return Head(body[place].decode(errors="replace").strip() if place else None)
    with as_bad_json():
        # msgspec does not check the encoding of the strings that it skips.
        return _decode_head(body if body.isascii() else body.decode())


def form_field(request: web.Request, body: bytes, name: str) -> slice | None:
    """Where its value is. Looks only at each part's headers, so that a long upload is neither copied nor decoded."""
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


def _tokens(value: object) -> int:
    """Of the longest input: a text, a list of token ids, or a list of either."""
    if isinstance(value, str):
        return len(value.encode()) // BYTES_PER_TOKEN
    if not isinstance(value, list):
        return 0
    return len(value) if value and isinstance(value[0], int) else max(map(_tokens, value), default=0)
