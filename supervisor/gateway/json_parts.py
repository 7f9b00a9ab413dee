"""Reads and rewrites JSON while its long values stay where they are, as `Raw` views of the body.

Built as Python objects, text takes up to 4 times its size, and token ids up to 20 times.
"""

import codecs
import mmap
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw

Body = bytes | mmap.mmap
Piece = bytes | memoryview
LONGEST_BUILT = 1024
WINDOW = 64 << 10
MOST_ELEMENTS = 8192


def opened(value: Any) -> Any:
    """Builds a `Raw` one level deep, and below that only what is short. Any other value is returned as it is."""
    if not isinstance(value, Raw):
        return value
    if len(value) > LONGEST_BUILT and starts_with(value, b"["):
        return [_built_if_short(each) for each in msgspec.json.decode(value, type=list[Raw])]
    return fields_of(value) if starts_with(value, b"{") else msgspec.json.decode(value)


def fields_of(document: Body | Raw) -> dict[str, Any]:
    if len(document) <= LONGEST_BUILT:
        return msgspec.json.decode(document, type=dict)
    return {key: _built_if_short(each) for key, each in msgspec.json.decode(document, type=dict[str, Raw]).items()}


def _built_if_short(value: Raw) -> Any:
    return msgspec.json.decode(value) if len(value) <= LONGEST_BUILT else value


def starts_with(value: Raw, mark: bytes) -> bool:
    return memoryview(value)[: len(mark)] == mark


def first_elements(value: Raw) -> list[Raw]:
    """Up to `MOST_ELEMENTS` of a list, and none of anything else."""
    if not starts_with(value, b"["):
        return []
    if len(value) <= WINDOW:
        return msgspec.json.decode(value, type=list[Raw])[:MOST_ELEMENTS]
    return list(filter(None, msgspec.structs.astuple(msgspec.json.decode(value, type=_start_of_list()))))


@cache
def _start_of_list() -> type[msgspec.Struct]:
    """msgspec skips the elements for which an array-like struct has no field."""
    fields = [(f"element{number}", Raw, Raw()) for number in range(MOST_ELEMENTS)]
    return msgspec.defstruct("StartOfList", fields, array_like=True)


def is_token_id(value: Raw) -> bool:
    return len(value) < 20 and bytes(value).isdigit()


def windows(data: Body | Piece | Raw) -> Iterator[memoryview]:
    view = memoryview(data)
    return (view[start : start + WINDOW] for start in range(0, len(view), WINDOW))


def check_utf8(body: Body) -> None:
    """msgspec does not check the encoding of the strings that it skips."""
    if not (isinstance(body, bytes) and body.isascii()):
        decode = codecs.getincrementaldecoder("utf-8")().decode
        for window in windows(body):
            decode(window)
        decode(b"", True)


def with_field(pieces: Sequence[Piece], key: str, value: object) -> list[Piece]:
    """Adds a field to an object that has some. It goes last, where it overrides one of the same name."""
    last = memoryview(pieces[-1])
    end = len(last)
    while (at := bytes(last[(start := max(end - WINDOW, 0)) : end]).rfind(b"}")) < 0:  # only white space follows it
        end = start
    return [*pieces[:-1], last[: start + at], b"," + msgspec.json.encode({key: value})[1:]]


def encoded(value: Any) -> list[Piece]:
    """The JSON of a value, in pieces, so that no `Raw` in it is copied."""
    return list(_pieces(value))


def _pieces(value: Any) -> Iterator[Piece]:
    if isinstance(value, Raw):
        yield memoryview(value)
    elif not _has_raw(value):
        yield msgspec.json.encode(value)
    elif isinstance(value, dict):
        for number, (key, each) in enumerate(value.items()):
            yield (b"," if number else b"{") + msgspec.json.encode(key) + b":"
            yield from _pieces(each)
        yield b"}"
    else:
        for number, each in enumerate(value):
            yield b"," if number else b"["
            yield from _pieces(each)
        yield b"]"


def _has_raw(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_raw, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Raw)
