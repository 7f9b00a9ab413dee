"""Runs a child and its descendants so that none of them can outlive the daemon."""

import math
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import Process
from anyio.from_thread import start_blocking_portal
from anyio.lowlevel import checkpoint

from supervisor.host import descendants
from supervisor.host.blocking import PROC_TIMEOUT, in_thread
from supervisor.host.descendants import MARK, Descendants

GRACE = 5.0
UNKILLABLE_AFTER = 10.0
"""Seconds after SIGKILL. A process that is still there is stuck in the kernel, on a mount or in the GPU's driver."""
OUTPUT_EOF_TIMEOUT = 1.0
STOP_COMMAND_TIMEOUT = 30.0
LONGEST_LINE = 4096
READ_INTERVAL = 0.02
BACKLOG_BYTES = 48 << 10

# The kernel's parent-death signal would miss a wrapper script's children. This script reads the leader's id and waits
# to be killed. If its stdin closes first, the daemon has died, so it kills the descendants and runs the stop command.
# If the daemon died before it sent the id, the descendants are found by their `MARK` variable alone.
_LIFELINE = 'read id; read never; "$1" -I -S "$2" "$3" "$id"; [ "$id" ] && kill -s KILL -- "-$id"; shift 3; exec "$@"'


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    cwd: str | None = None
    stop_argv: Sequence[str] = ()
    """Ends what signals cannot reach, such as a container."""


class Child:
    def __init__(self, process: Process, command: Command, lifeline: Process) -> None:
        self._process = process
        self._command = command
        self._descendants = Descendants(command.env[MARK], process.pid, older_pid=lifeline.pid)
        self._output_closed = anyio.Event()
        self._give_up_at = math.inf
        self._waits: set[anyio.CancelScope] = set()
        self._reading_pause = anyio.CancelScope()
        self._is_ended = False
        self.pid = process.pid
        self.output_characters = 0

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    async def lines(self) -> AsyncIterator[list[str]]:
        """The child's stdout and stderr, in batches of lines."""
        async for lines in _lines(self._process, self._pause_reading):
            self.output_characters += sum(map(len, lines)) + len(lines)
            yield lines
        self._output_closed.set()

    async def _pause_reading(self) -> None:
        """A server logs as it answers. Waking for each line would delay the replies that we relay."""
        with self._reading_pause, anyio.move_on_after(READ_INTERVAL):
            await self._process.wait()
        self._reading_pause = anyio.CancelScope()

    def read_output_now(self) -> None:
        """Lets `lines` catch up with what the child has written, without its pause."""
        self._reading_pause.cancel()

    async def wait(self) -> int:
        """The exit status. A child that SIGKILL does not end counts as killed, although it `is_alive`."""
        with anyio.CancelScope(deadline=self._give_up_at) as waiting:
            self._waits.add(waiting)
            try:
                return await self._process.wait()
            finally:
                self._waits.remove(waiting)
        return -signal.SIGKILL

    async def note_descendants(self) -> None:
        """So that they are found later, even if they have dropped their variables and their parent is gone."""
        await self._search(self._descendants.find)

    async def terminate(self) -> None:
        """Sends SIGTERM to the child and its descendants, and SIGKILL after the grace period."""
        await run_stop_command(self._command)
        _signal_group(self._process, signal.SIGTERM)
        await self._search(self._descendants.terminate_strays)
        with anyio.move_on_after(GRACE):
            await self.wait()
            await self._output_closed.wait()  # a wrapper script exits before its server does
        self.kill()

    async def drain_output(self) -> None:
        """Call after the leader's exit. Kills its descendants, and waits until their output has been read."""
        await self.kill_all()
        with anyio.move_on_after(OUTPUT_EOF_TIMEOUT):
            await self._output_closed.wait()

    def kill(self) -> None:
        _signal_group(self._process, signal.SIGKILL)
        self._give_up_at = min(self._give_up_at, anyio.current_time() + UNKILLABLE_AFTER)
        for waiting in self._waits:
            waiting.deadline = self._give_up_at

    async def kill_all(self) -> None:
        if not self._is_ended:
            self.kill()
            await self._search(self._descendants.kill)
            self._is_ended = True

    async def _search(self, work: Callable[[], object]) -> None:
        with suppress(OSError):
            await in_thread(f"the descendants of process {self.pid}", work, PROC_TIMEOUT)


@asynccontextmanager
async def spawn(command: Command, owner: str = "") -> AsyncIterator[Child]:
    """On leaving, the child and its descendants are dead. Raises OSError if the program cannot be run.

    `owner` is the name under which `kill_leftovers` finds them, should this process and the lifeline both be killed.
    """
    await run_stop_command(command)
    mark = f"{owner}/{secrets.token_hex(8)}"
    marked = replace(command, env={**command.env, MARK: mark})
    lifeline_args = [sys.executable, descendants.__file__, mark, *command.stop_argv]
    async with (
        _group(["/bin/sh", "-c", _LIFELINE, "lifeline", *lifeline_args], command, stdin=subprocess.PIPE) as lifeline,
        _group(command.argv, marked, stdout=subprocess.PIPE) as process,
    ):
        assert lifeline.stdin
        child = Child(process, marked, lifeline)
        try:
            await lifeline.stdin.send(b"%d\n" % child.pid)
            yield child
        finally:
            with anyio.CancelScope(shield=True):
                await child.kill_all()
                if await child.wait() == -signal.SIGKILL:
                    await run_stop_command(command)


async def kill_leftovers(owner: str) -> int:
    """Kills every process that descends from a `spawn` with this owner, and returns how many there were."""
    with suppress(OSError):
        return await in_thread("the list of processes", Descendants(f"{owner}/").kill, PROC_TIMEOUT)
    return 0


async def output_of(command: Command) -> str:
    async with spawn(command) as child:
        return "\n".join([line async for lines in child.lines() for line in lines])


def blocking_output_of(command: Command, time_limit: float) -> str:
    """For a thread with no event loop. Empty if the command has not ended in time. Raises OSError."""

    async def run() -> str:
        with anyio.move_on_after(time_limit):
            return await output_of(command)
        return ""

    with start_blocking_portal() as own_loop:
        return own_loop.call(run)


async def run_command(command: Command, stdin: bytes, time_limit: float) -> str | None:
    """Runs a command to its end. Returns None if it succeeded, and otherwise what went wrong, as "exit 7: its line"."""
    last_line, status = "", None
    try:
        async with _group(command.argv, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            with anyio.move_on_after(time_limit):
                assert process.stdin
                with suppress(anyio.BrokenResourceError, OSError):  # it need not read
                    await process.stdin.send(stdin)
                    await process.stdin.aclose()
                async for lines in _lines(process):
                    last_line = next(filter(None, reversed(lines)), last_line)
                # A program such as sendmail exits at once, and leaves the work to a child.
                while await process.wait() == 0 and _signal_group(process, 0):
                    await anyio.sleep(0.1)
            status = process.returncode
    except OSError as error:
        return str(error)
    if status is None:
        return f"it had not ended after {time_limit:g} s"
    return f"exit {describe_exit(status, through_wrapper=False)}: {last_line}".rstrip(": ") if status else None


def describe_exit(status: int, *, through_wrapper: bool) -> str:
    """A shell or a container runtime reports its child's signal as 128 plus the number."""
    if through_wrapper and status in (132, 134, 137, 139):
        status = 128 - status
    return signal.Signals(-status).name if -status in set(signal.Signals) else str(status)


@asynccontextmanager
async def _group(
    argv: Sequence[str], command: Command, *, stdin: int = subprocess.DEVNULL, stdout: int = subprocess.DEVNULL
) -> AsyncIterator[Process]:
    subject = f"the disk with {argv[0]} or {command.cwd or '.'}"
    await in_thread(subject, partial(_open_as_exec_would, argv[0], command))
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
            with anyio.move_on_after(GRACE):
                await process.wait()
            # Closing a process waits for its end, which one that is stuck in the kernel may never reach.
            for part in (process.stdin, process.stdout) if process.returncode is None else (process,):
                if part:
                    await part.aclose()


def _open_as_exec_would(program: str, command: Command) -> None:
    """Starting a process blocks its parent until the program has been opened. If that would hang, this hangs first."""
    with suppress(OSError):
        (folder := Path(command.cwd or ".")).stat()
        if found := shutil.which(folder / program if os.sep in program else program, path=command.env.get("PATH")):
            with Path(found).open("rb") as file:
                first_line = file.readline(256)
            if interpreter := re.match(rb"#!\s*([^\s\0]+)", first_line):
                (folder / os.fsdecode(interpreter[1])).open("rb").close()


async def _lines(process: Process, pause: Callable[[], Awaitable[None]] = checkpoint) -> AsyncIterator[list[str]]:
    """A progress bar's updates are lines too."""
    assert process.stdout
    rest = b""
    async for chunk in process.stdout:
        lines = (rest + chunk).splitlines()
        rest = b"" if chunk.endswith((b"\n", b"\r")) else lines.pop()[:LONGEST_LINE]
        yield [line[:LONGEST_LINE].decode(errors="replace") for line in lines]
        if len(chunk) < BACKLOG_BYTES:
            await pause()
    if rest:
        yield [rest.decode(errors="replace")]


def _signal_group(leader: Process, number: int) -> bool:
    """Returns whether the group has a process left."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, number)
        return True
    return False


async def run_stop_command(command: Command) -> None:
    if command.stop_argv:
        with anyio.move_on_after(STOP_COMMAND_TIMEOUT), suppress(OSError):
            async with _group(command.stop_argv, command) as process:
                await process.wait()
