"""Reads ComfyUI's history. Its JSON can hold NaN, which Python's own parser takes and msgspec does not."""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any
from urllib.parse import quote, urlencode

import anyio

from supervisor.engines.plan import ResultPart
from supervisor.host.result_store import CHUNK
from supervisor.host.upstream import LARGEST_MESSAGE, Upstream, dig

ENTRY, DETAILS, SUMMARY = "history", "job", "summary"
"""The parts of a result, beside its files: what /history/ID and /api/jobs/ID give, and its item in /api/jobs."""
_ONLY_IN_DETAILS = ("outputs", "execution_status", "workflow")
_FILE_HEADERS = ("Content-Type", "Content-Disposition", "Content-Security-Policy", "X-Content-Type-Options")
_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')


async def fetch(upstream: Upstream, target: str, headers: Mapping[str, str] | None = None) -> bytes | None:
    """None if the reply is an error, or too large. Raises one of `Unreachable`."""
    async with await upstream.send("GET", target, headers or {}) as reply:
        body = bytearray()
        while reply.status == 200 and len(body) <= LARGEST_MESSAGE:
            if not (chunk := await reply.content.readany()):
                return bytes(body)
            body += chunk
    return None


async def entries_in(history: bytes) -> dict[str, bytes]:
    """By job, each as it came. One at a time, since each can hold a whole workflow. Raises ValueError."""
    text, at, entries = history.decode(), 0, {}
    while key := _KEY.match(text, at):
        _, at = json.JSONDecoder().raw_decode(text, key.end())
        entries[json.loads(key[1])] = text[key.end() : at].encode()
        await anyio.lowlevel.checkpoint()
    return entries


def view_of(file: Mapping[str, Any]) -> str:
    """Where a file is served, in one spelling. `file` is the query of a request, or an output in a history entry."""
    names = {"filename": file.get("filename"), "subfolder": file.get("subfolder") or ""}
    return "/view?" + urlencode(names | {"type": file.get("type") or "output"}, errors="replace")


async def result_parts(upstream: Upstream, job: str, entry: bytes) -> AsyncGenerator[ResultPart, None]:
    yield ResultPart(ENTRY, _at_once(entry), {})
    details = await fetch(upstream, f"/api/jobs/{quote(job, safe='')}")
    if details and details.startswith(b"{"):
        summary = {key: value for key, value in json.loads(details).items() if key not in _ONLY_IN_DETAILS}
        yield ResultPart(DETAILS, _at_once(details), {})
        yield ResultPart(SUMMARY, _at_once(json.dumps(summary).encode()), {})
    for view in dict.fromkeys(map(view_of, _files_in(dig(json.loads(entry), "outputs")))):
        async with await upstream.send("GET", view, {}) as reply:
            if reply.status == 200:
                headers = {name: reply.headers[name] for name in _FILE_HEADERS if name in reply.headers}
                yield ResultPart(view, reply.content.iter_chunked(CHUNK), headers)


def _files_in(outputs: object) -> list[dict[str, Any]]:
    """Each kind of node has its own name for its list of files."""
    if isinstance(outputs, dict):
        return [outputs] if isinstance(outputs.get("filename"), str) else _files_in(list(outputs.values()))
    return [file for each in outputs for file in _files_in(each)] if isinstance(outputs, list) else []


async def _at_once(content: bytes) -> AsyncIterator[bytes]:
    yield content
