"""What routing and the history need to know of a JSON body. The rest of it is checked, but not built."""

import zlib
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw

from supervisor.gateway.json_parts import (
    LONGEST_BUILT,
    MOST_ELEMENTS,
    Body,
    check_utf8,
    first_elements,
    is_token_id,
    starts_with,
)

OPENING_BYTES = 256
Messages = TypeVar("Messages")


class Head(msgspec.Struct, frozen=True):
    model: str | None = None
    is_streaming: bool = False
    messages: int | None = None
    prompts: int = 1
    conversation: int = 0
    """The same for every turn of one conversation: a checksum of how it opens."""
    sets_adapters: bool = False
    max_output_tokens: Any = None


class _Fields(msgspec.Struct, Generic[Messages]):
    model: Raw = Raw()
    stream: Raw = Raw()
    messages: Messages | None = None
    input: Raw = Raw()
    prompt: Raw = Raw()
    lora: Raw = Raw()
    max_output_tokens: Raw = Raw()


class _LargeFields(_Fields[Any]):
    messages: Raw = Raw()


_decode_small = msgspec.json.Decoder(_Fields[list[Raw] | dict[str, Raw] | str | float | bool]).decode
_decode_large = msgspec.json.Decoder(_LargeFields).decode


def read_head(body: Body) -> Head:
    """Raises ValueError or RecursionError."""
    check_utf8(body)
    # A small body has its messages split in the same pass, since there cannot be too many.
    fields = _decode_small(body) if isinstance(body, bytes) else _decode_large(body)
    messages = fields.messages
    if isinstance(messages, Raw):
        messages = first_elements(messages) if starts_with(messages, b"[") else None
    turns = messages if isinstance(messages, list) else None
    prompts = first_elements(fields.prompt)
    return Head(
        model=_model(fields.model),
        is_streaming=starts_with(fields.stream, b"true"),
        messages=None if turns is None or len(turns) == MOST_ELEMENTS else len(turns),
        # A list is one prompt if there is a token id in it, and otherwise several.
        prompts=1 if not prompts or any(map(is_token_id, prompts)) else len(prompts),
        conversation=_conversation(turns or first_elements(fields.input), fields.input or fields.prompt),
        sets_adapters=len(fields.lora) > LONGEST_BUILT or bool(_short(fields.lora)),
        max_output_tokens=_short(fields.max_output_tokens),
    )


def _model(value: Raw) -> str | None:
    if len(value) > LONGEST_BUILT or not isinstance(model := _short(value), str | None):
        raise ValueError(f"`model` must be a string of at most {LONGEST_BUILT} bytes")
    return model


def _short(value: Raw) -> Any:
    return msgspec.json.decode(value) if 0 < len(value) <= LONGEST_BUILT else None


def _conversation(turns: list[Raw], text: Raw) -> int:
    checksum = 0 if turns else zlib.crc32(memoryview(text)[:OPENING_BYTES])
    for message in turns[:3]:
        checksum = zlib.crc32(message, checksum)
        if b'"user"' in bytes(memoryview(message)[:40]) + bytes(memoryview(message)[-40:]):
            break
    return checksum
