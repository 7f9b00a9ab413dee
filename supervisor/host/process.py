"""Runs a child and its descendants as a process group that cannot outlive the daemon."""

import os
import signal
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio
import psutil
from anyio.abc import Process

GRACE = 5.0
OUTPUT_EOF_TIMEOUT = 1.0
STOP_COMMAND_TIMEOUT = 30.0
LONGEST_LINE = 4096
READ_INTERVAL = 0.02
BACKLOG_BYTES = 48 << 10

# The kernel's parent-death signal would miss a wrapper script's children. This script reads the group's id and waits
# to be killed. If its stdin closes first, the daemon has died, so it kills the group and runs the stop command.
_LIFELINE = 'read group || exit; read never; kill -s KILL -- "-$group"; exec "$@"'


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    cwd: str | None = None
    stop_argv: Sequence[str] = ()
    """Ends what signals cannot reach, such as a container."""


class Child:
    def __init__(self, process: Process, command: Command) -> None:
        self._process = process
        self._command = command
        self._output_closed = anyio.Event()
        self.pid = process.pid

    async def lines(self) -> AsyncIterator[list[str]]:
        """The child's stdout and stderr, in batches of lines. A progress bar's updates are lines too."""
        assert self._process.stdout
        rest = b""
        async for chunk in self._process.stdout:
            lines = (rest + chunk).splitlines()
            rest = b"" if chunk.endswith((b"\n", b"\r")) else lines.pop()[:LONGEST_LINE]
            yield [line[:LONGEST_LINE].decode(errors="replace") for line in lines]
            if len(chunk) < BACKLOG_BYTES:
                # A server logs as it answers. Waking for each line would delay the replies that we relay.
                with anyio.move_on_after(READ_INTERVAL):
                    await self.wait()
        if rest:
            yield [rest.decode(errors="replace")]
        self._output_closed.set()

    async def wait(self) -> int:
        return await self._process.wait()

    async def terminate(self) -> None:
        """Sends SIGTERM to the group, and SIGKILL after the grace period."""
        await _run_stop_command(self._command)
        _signal_group(self._process, signal.SIGTERM)
        with anyio.move_on_after(GRACE):
            await self.wait()
            await self._output_closed.wait()  # a wrapper script exits before its server does
        self.kill()

    async def drain_output(self) -> None:
        """Call after the leader's exit. Kills the rest of the group, and waits until its output has been read."""
        self.kill()
        with anyio.move_on_after(OUTPUT_EOF_TIMEOUT):
            await self._output_closed.wait()

    def kill(self) -> None:
        _signal_group(self._process, signal.SIGKILL)


@asynccontextmanager
async def spawn(command: Command) -> AsyncIterator[Child]:
    """On leaving, the group is dead and its leader reaped. Raises OSError if the program cannot be run."""
    await _run_stop_command(command)
    lifeline_argv = ["/bin/sh", "-c", _LIFELINE, "lifeline", *command.stop_argv]
    async with (
        _group(lifeline_argv, command, stdin=subprocess.PIPE) as lifeline,
        _group(command.argv, command, stdout=subprocess.PIPE) as process,
    ):
        assert lifeline.stdin
        child = Child(process, command)
        try:
            await lifeline.stdin.send(b"%d\n" % child.pid)
            yield child
        finally:
            child.kill()
            with anyio.CancelScope(shield=True):
                if await child.wait() == -signal.SIGKILL:
                    await _run_stop_command(command)


async def output_of(command: Command) -> str:
    async with spawn(command) as child:
        return "\n".join([line async for lines in child.lines() for line in lines])


async def run_command(command: Command, stdin: bytes, time_limit: float) -> str | None:
    """Runs a command to its end. Returns None if it succeeded, and otherwise what went wrong, as "exit 7: its line"."""
    last_line = ""
    with anyio.move_on_after(time_limit):
        try:
            async with _group(command.argv, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
                assert process.stdin
                with suppress(anyio.BrokenResourceError, OSError):  # it need not read
                    await process.stdin.send(stdin)
                    await process.stdin.aclose()
                async for lines in Child(process, command).lines():
                    last_line = next(filter(None, reversed(lines)), last_line)
                status = await process.wait()
        except OSError as error:
            return str(error)
        return f"exit {describe_exit(status, through_wrapper=False)}: {last_line}".rstrip(": ") if status else None
    return f"it had not ended after {time_limit:g} s"


class Effort(NamedTuple):
    cpu_seconds: float
    moved_bytes: int
    """Read, written, or taken into memory."""


def effort_of(pid: int) -> Effort:
    """The totals of a process and its descendants."""
    seconds, moved = 0.0, 0
    with suppress(psutil.Error, AttributeError):  # only Linux counts I/O
        leader = psutil.Process(pid)
        for process in (leader, *leader.children(recursive=True)):
            seconds += sum(process.cpu_times()[:4])
            moved += process.memory_info().rss
            moved += (io := process.io_counters()).read_bytes + io.write_chars
    return Effort(seconds, moved)


def describe_exit(status: int, *, through_wrapper: bool) -> str:
    """A shell or a container runtime reports its child's signal as 128 plus the number."""
    if through_wrapper and status in (132, 134, 137, 139):
        status = 128 - status
    return signal.Signals(-status).name if -status in set(signal.Signals) else str(status)


@asynccontextmanager
async def _group(
    argv: Sequence[str], command: Command, *, stdin: int = subprocess.DEVNULL, stdout: int = subprocess.DEVNULL
) -> AsyncIterator[Process]:
    # Cancelled while it opens or closes a process, asyncio kills the leader alone, and races its watcher to reap it.
    with anyio.CancelScope(shield=True):
        process = await anyio.open_process(
            argv,
            stdin=stdin,
            stdout=stdout,
            stderr=subprocess.STDOUT,
            cwd=command.cwd,
            env=command.env,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        _signal_group(process, signal.SIGKILL)
        with anyio.CancelScope(shield=True):
            await process.aclose()


def _signal_group(leader: Process, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, number)


async def _run_stop_command(command: Command) -> None:
    if command.stop_argv:
        with anyio.move_on_after(STOP_COMMAND_TIMEOUT), suppress(OSError):
            async with _group(command.stop_argv, command) as process:
                await process.wait()
