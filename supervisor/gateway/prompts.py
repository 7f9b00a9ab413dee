"""Reads the chain of a request's prompt: checksums of what reaches the model, and of nothing else.

From turn to turn, clients move their `cache_control` marks, turn a text into a list of one block, and drop reasoning.
"""

import re
from collections.abc import Mapping
from operator import attrgetter
from typing import NamedTuple
from zlib import crc32

import msgspec
from msgspec import Raw

from supervisor.core.conversations import Chain, Message, Prompt
from supervisor.gateway.json_parts import first_elements, starts_with

MOST_PARTS = 20_000
"""What follows so many messages and blocks is left out of the chain, so that the event loop is not held up."""
DEEPEST_PART = 2
MOST_REMEMBERED = 4096
SMALLEST_BLOCK, BLOCK_SHARE = 256, 32
"""A long text gets a link for each block. A block is this share of all that is before it, so chains stay short."""
MEDIA_BYTES = 2048
"""The text that an image counts as, when tokens are estimated."""
_ROLES = {f'"{role}"'.encode(): role for role in ("system", "developer", "user", "assistant", "tool")}
_PREAMBLES = {"tools": "the tools", "system": "the system prompt", "instructions": "the instructions"}
_BILLING_HEADER = b'"x-anthropic-billing-header:'
"""Claude Code's first system block. The server blanks the stamp in it, which changes with each request."""


class _Part(msgspec.Struct, gc=False):
    """The fields of a message, a block or a tool that reach the prompt."""

    role: Raw = Raw()
    content: Raw = Raw()
    output: Raw = Raw()
    tool_calls: Raw = Raw()
    summary: Raw = Raw()
    """Only an item of reasoning has this."""

    text: Raw = Raw()
    name: Raw = Raw()
    description: Raw = Raw()
    input_schema: Raw = Raw()
    parameters: Raw = Raw()
    function: Raw = Raw()
    input: Raw = Raw()
    arguments: Raw = Raw()

    source: Raw = Raw()
    image_url: Raw = Raw()
    input_audio: Raw = Raw()


_decode_part = msgspec.json.Decoder(_Part).decode
_texts_of = attrgetter("text", "name", "description", "input_schema", "parameters", "function", "input", "arguments")


class _Stretch(NamedTuple):
    """What one message adds to a chain."""

    links: list[int]
    ends: list[int]
    message: Message
    parts: int


_remembered: dict[tuple[int, int, int], _Stretch] = {}
"""By the link before a message, its number, and a checksum of its JSON. A turn repeats nearly all of the one before."""


def read_messages(fields: Mapping[str, list[Raw] | Raw]) -> Prompt:
    """`fields` are the tools, the system prompt and the messages, by their keys and in that order."""
    links, ends, messages, parts_left = [0], [0], list[Message](), MOST_PARTS
    for key, value in fields.items():
        is_whole = isinstance(value, Raw) and (key in _PREAMBLES or starts_with(value, b'"'))
        elements = value if isinstance(value, list) else [value] if is_whole else first_elements(value)
        salt = crc32(key.encode())
        for number, raw in enumerate(elements, 1):
            if not (stretch := _remembered.get(known_as := (links[-1], number, crc32(raw, salt)))):
                writer = _ChainWriter(links[-1], ends[-1], parts_left)
                stretch = _remembered[known_as] = writer.read_message(key, number, raw, is_whole=is_whole)
                if len(_remembered) > MOST_REMEMBERED:
                    _remembered.clear()
            if stretch.links:
                links += stretch.links
                ends += stretch.ends
                messages.append(stretch.message)
            if (parts_left := parts_left - stretch.parts) <= 0:
                break
    return Prompt(Chain(tuple(links[1:]), tuple(ends[1:]), ends[-1]), tuple(messages))


def read_raw(fields: Mapping[str, list[Raw] | Raw]) -> Prompt:
    """The last block gets no link, since the next prompt may go on in the middle of it."""
    writer = _ChainWriter()
    for value in fields.values():
        if isinstance(value, Raw) and value:
            writer.add_text(memoryview(value)[:-1])
    return Prompt(Chain(tuple(writer.links), tuple(writer.ends), writer.size))


class _ChainWriter:
    def __init__(self, link: int = 0, size: int = 0, most_parts: int = 0) -> None:
        """It goes on from that link, which covers `size` bytes."""
        self.links: list[int] = []
        self.ends: list[int] = []
        self.size, self._link, self._most_parts = size, link, most_parts
        self._checksum = self._parts = 0
        self._start_block()

    def read_message(self, key: str, number: int, raw: Raw, *, is_whole: bool) -> _Stretch:
        """`raw` is a whole field, or the element of it with that number."""
        began, role = self.size, None
        if not is_whole:
            role = self._add_part(raw, depth=0)
        elif key in _PREAMBLES:
            self._add_content(raw, depth=0)
        else:
            role = "user"
            self.add_text(b'"user"')
            self.add_text(raw)
        if self.size > began:
            self._add_link()
        name = _PREAMBLES.get(key) or (f"message {number} ({role})" if role else f"message {number}")
        return _Stretch(self.links, self.ends, Message(name, self._checksum, role), self._parts)

    def _add_content(self, content: Raw, depth: int) -> None:
        if starts_with(content, b'"'):
            self.add_text(content)
        elif depth <= DEEPEST_PART and self._parts < self._most_parts:
            for part in first_elements(content):
                self._add_part(part, depth + 1)

    def _add_part(self, raw: Raw, depth: int) -> str | None:
        """A message, a block of one, or a tool, in any of the APIs. Returns its role."""
        self._parts += 1
        if self._parts > self._most_parts or not starts_with(raw, b"{") or (part := _decode_part(raw)).summary:
            return None
        role = bytes(memoryview(part.role)[:16])
        self.add_text(role)
        for text in filter(None, _texts_of(part)):
            self.add_text(text)
        for media in filter(None, (part.source, part.image_url, part.input_audio)):
            self._checksum, self.size = crc32(media, self._checksum), self.size + MEDIA_BYTES
        for content in filter(None, (part.content, part.output)):
            self._add_content(content, depth)
        for call in first_elements(part.tool_calls) if depth == 0 else ():
            self._add_part(call, depth + 1)
        return _ROLES.get(role)

    def add_text(self, text: Raw | memoryview | bytes) -> None:
        rest = memoryview(text)
        if rest[: len(_BILLING_HEADER)] == _BILLING_HEADER:
            rest = memoryview(re.sub(rb"cch=\w{5};", b"", rest, count=1))
        while len(rest) > (room := max(self._block_end - self.size, 0)):
            self._checksum, self.size, rest = crc32(rest[:room], self._checksum), self.size + room, rest[room:]
            self._add_link()
        self._checksum, self.size = crc32(rest, self._checksum), self.size + len(rest)

    def _add_link(self) -> None:
        self._link = crc32(self._checksum.to_bytes(4), self._link)
        self.links.append(self._link)
        self.ends.append(self.size)
        self._start_block()

    def _start_block(self) -> None:
        self._block_end = self.size + max(SMALLEST_BLOCK, self.size // BLOCK_SHARE)
