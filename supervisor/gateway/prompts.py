"""Reads the chain of a request's prompt: checksums of what reaches the model, and of nothing else.

From turn to turn, clients move their `cache_control` marks, turn a text into a list of one block, and drop reasoning.
"""

import re
from collections.abc import Mapping
from zlib import crc32

import msgspec
from msgspec import Raw

from supervisor.core.conversations import Chain, Message, Prompt
from supervisor.gateway.json_parts import first_elements, starts_with

MOST_PARTS = 20_000
"""What follows so many messages and blocks is left out of the chain, so that the event loop is not held up."""
DEEPEST_PART = 2
SMALLEST_BLOCK, BLOCK_SHARE = 256, 32
"""A long text gets a link for each block. A block is this share of all that is before it, so chains stay short."""
MEDIA_BYTES = 2048
"""The text that an image counts as, when tokens are estimated."""
_ROLES = {f'"{role}"'.encode(): role for role in ("system", "developer", "user", "assistant", "tool")}
_PREAMBLES = {"tools": "the tools", "system": "the system prompt", "instructions": "the instructions"}
_BILLING_HEADER = b'"x-anthropic-billing-header:'
"""Claude Code's first system block. The server blanks the stamp in it, which changes with each request."""
_TEXTS = ("text", "name", "description", "input_schema", "parameters", "function", "input", "arguments", "tool_calls")
_MEDIA = ("source", "image_url", "input_audio")
_CONTENTS = ("content", "output")
_decode_part = msgspec.json.Decoder(dict[str, Raw]).decode


def read_messages(fields: Mapping[str, list[Raw] | Raw]) -> Prompt:
    """`fields` are the tools, the system prompt and the messages, by their keys and in that order."""
    chain, messages = _ChainWriter(), []
    for key, value in fields.items():
        if key in _PREAMBLES and isinstance(value, Raw):
            chain.add_content(value)
            messages += [Message(_PREAMBLES[key], chain.end_message())] if chain.has_message else []
        elif isinstance(value, Raw) and starts_with(value, b'"'):
            chain.add_text(b'"user"')
            chain.add_text(value)
            messages.append(Message("message 1 (user)", chain.end_message()))
        else:
            for number, message in enumerate(first_elements(value) if isinstance(value, Raw) else value, 1):
                role = chain.add_part(message)
                name = f"message {number} ({role})" if role else f"message {number}"
                messages += [Message(name, chain.end_message())] if chain.has_message else []
    return Prompt(chain.chain(), tuple(messages))


def read_raw(fields: Mapping[str, list[Raw] | Raw]) -> Prompt:
    """The last block gets no link, since the next prompt may go on in the middle of it."""
    chain = _ChainWriter()
    for value in fields.values():
        if isinstance(value, Raw) and value:
            chain.add_text(memoryview(value)[:-1])
    return Prompt(chain.chain())


class _ChainWriter:
    def __init__(self) -> None:
        self._links: list[int] = []
        self._ends: list[int] = []
        self._size = self._checksum = self._parts = self._message_start = self._link = 0
        self._block_end = SMALLEST_BLOCK

    @property
    def has_message(self) -> bool:
        return self._size > self._message_start

    def add_content(self, content: Raw, depth: int = 0) -> None:
        first = bytes(memoryview(content)[:1])
        if first == b'"':
            self.add_text(content)
        elif first == b"[" and depth <= DEEPEST_PART:
            for part in first_elements(content)[: MOST_PARTS - self._parts]:
                self.add_part(part, depth + 1)

    def add_part(self, raw: Raw, depth: int = 0) -> str | None:
        """A message, a block of one, or a tool, in any of the APIs. Returns its role."""
        if self._parts >= MOST_PARTS or not starts_with(raw, b"{"):
            return None
        self._parts += 1
        part = _decode_part(raw)
        if "summary" in part:  # the reasoning of an earlier answer
            return None
        role = bytes(memoryview(part.pop("role", b""))[:16])
        self.add_text(role)
        for key in sorted(part):
            if key in _CONTENTS:
                self.add_content(part[key], depth)
            elif key in _TEXTS:
                self.add_text(part[key])
            elif key in _MEDIA:
                self._checksum, self._size = crc32(part[key], self._checksum), self._size + MEDIA_BYTES
        return _ROLES.get(role)

    def add_text(self, text: Raw | memoryview | bytes) -> None:
        rest = memoryview(text)
        if rest[: len(_BILLING_HEADER)] == _BILLING_HEADER:
            rest = memoryview(re.sub(rb"cch=\w{5};", b"", rest, count=1))
        while len(rest) > (room := max(self._block_end - self._size, 0)):
            self._checksum, self._size, rest = crc32(rest[:room], self._checksum), self._size + room, rest[room:]
            self._add_link()
        self._checksum, self._size = crc32(rest, self._checksum), self._size + len(rest)

    def end_message(self) -> int:
        """Returns the checksum of that message alone."""
        self._add_link()
        checksum, self._checksum, self._message_start = self._checksum, 0, self._size
        return checksum

    def _add_link(self) -> None:
        self._link = crc32(self._checksum.to_bytes(4), self._link)
        self._links.append(self._link)
        self._ends.append(self._size)
        self._block_end = self._size + max(SMALLEST_BLOCK, self._size // BLOCK_SHARE)

    def chain(self) -> Chain:
        return Chain(tuple(self._links), tuple(self._ends), self._size)
