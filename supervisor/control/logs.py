"""What a unit's server has printed: lately, live, and before its last crash."""

from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Annotated

import anyio
from aiohttp import web
from msgspec import Meta, Struct

from supervisor.control.endpoint import unit_named
from supervisor.control.events import Count
from supervisor.control.following import (
    JSON_LINES,
    THIS_DAEMON,
    Cursor,
    CursorText,
    accepts,
    fell_behind,
    notice,
    stream_records,
)
from supervisor.gateway.client_stream import stream
from supervisor.recorder.crash_output import CrashOutput, read_crash_output
from supervisor.recorder.recorder import Recorder, UnreadableHistoryError
from supervisor.runtime.feed import Feed
from supervisor.runtime.supervisor import Supervisor

WAIT_FOR_HISTORY = 2.0


class LogArguments(Struct):
    lines: Annotated[Count, Meta(description="How many of the latest lines.")] = 200
    follow: Annotated[bool, Meta(description="Stream plain text, without end.")] = False
    cursor: CursorText = ""


class Lines(Struct):
    """`last_crash` is from the history, and null if the unit has not crashed or `lines` reach back to that crash."""

    lines: list[str]
    last_crash: CrashOutput | None


class LogReader:
    def __init__(self, supervisor: Supervisor, recorder: Recorder) -> None:
        self._supervisor, self._recorder = supervisor, recorder

    async def reply(self, request: web.Request, name: str, given: LogArguments) -> Lines | web.StreamResponse:
        if not given.follow:
            return await self._lines(name, given.lines)
        output = self._supervisor.output[unit_named(self._supervisor, name).name]
        after = output.count - len(output.after(output.count - given.lines))
        if not accepts(request, JSON_LINES):
            return await stream(request, "text/plain; charset=utf-8", _text_lines(output, after))
        if given.cursor:
            cursor = Cursor.parse(given.cursor)
            after = cursor.number if cursor.daemon == THIS_DAEMON and cursor.number <= output.count else 0
        return await stream_records(request, _records(output, after))

    async def _lines(self, name: str, count: int) -> Lines:
        unit = self._supervisor.find(name)
        crash = await self._last_crash(unit.name if unit else name, count)
        if crash and not unit:
            return Lines([], crash)
        name = unit_named(self._supervisor, name).name
        output = self._supervisor.output[name]
        lines = output.after(output.count - count)
        is_among_them = self._recorder.lines_at_last_crash.get(name, 0) > output.count - len(lines)
        return Lines(lines, None if is_among_them else crash)

    async def _last_crash(self, unit: str, count: int) -> CrashOutput | None:
        """A history in trouble has its own warning, and must not keep the live lines from the reader."""
        with anyio.move_on_after(WAIT_FOR_HISTORY), suppress(UnreadableHistoryError):
            if count and (crash := await self._recorder.read("logs", partial(read_crash_output, unit=unit))):
                crash.lines = crash.lines[-count:]
                return crash
        return None


async def _text_lines(output: Feed[str], after: int) -> AsyncIterator[bytes]:
    async for missed, lines in output.follow(after):
        gap = [f"[{fell_behind(missed, 'lines')}]"] if missed else []
        yield "\n".join([*gap, *lines, ""]).encode()


async def _records(output: Feed[str], after: int) -> AsyncIterator[bytes]:
    yield Cursor(THIS_DAEMON, after).record()
    async for _, lines in output.follow(after):
        before = output.count - len(lines)
        gap = notice(fell_behind(before - after, "lines")) if before > after else b""
        after = output.count
        numbered = enumerate(lines, before + 1)
        yield gap + b"".join(Cursor(THIS_DAEMON, number).record(line=line) for number, line in numbered)
