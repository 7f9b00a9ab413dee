"""`supervisorctl top`: the daemon on one screen."""

import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from supervisor.cli.client import Client, DaemonError
from supervisor.cli.common import AsJson
from supervisor.cli.layout import printable
from supervisor.cli.show import Json, print_json
from supervisor.cli.top_frame import Line, frame
from supervisor.core.quantities import format_duration
from supervisor.host.times import format_time

app = typer.Typer()

POLL_SECONDS = 1.0
REDRAW_SECONDS = 0.25
EVENT_TYPES = "state,crash,profile,request,warning,job,reload,lease"
EVENT_LIMIT = 40


@app.command()
def top(
    context: typer.Context,
    once: Annotated[bool, typer.Option("--once", help="Print one frame, and exit.")] = False,
    as_json: AsJson = False,
) -> None:
    """Watch units, GPU memory, requests and events. Press q to leave."""
    data, console = _fetch(context.obj), Console()
    if as_json:
        print_json(data)
    elif once or not (sys.stdout.isatty() and sys.stdin.isatty()) or console.is_dumb_terminal:
        console.print(_as_text(frame(data, console.width)), no_wrap=True, overflow="ellipsis")
    else:
        with suppress(KeyboardInterrupt):
            _watch(console, _Poller(context.obj, data))


def _fetch(client: Client) -> Json:
    events = client.get("/control/events", type=EVENT_TYPES, limit=EVENT_LIMIT)
    return {**client.get("/control/status"), **client.get("/control/requests"), **events}


class _Poller:
    """Polls on a thread, so that q works while the daemon does not answer."""

    def __init__(self, client: Client, data: Json) -> None:
        self.data, self._fetched_at, self._error = data, time.monotonic(), ""
        threading.Thread(target=self._poll, args=(client,), daemon=True).start()

    def _poll(self, client: Client) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            try:
                self.data, self._fetched_at, self._error = _fetch(client), time.monotonic(), ""
            except DaemonError as error:
                self._error = str(error)

    def headline(self) -> Line:
        age = time.monotonic() - self._fetched_at
        if self._error or age > 3 * POLL_SECONDS:
            return [(f"{format_duration(round(age))} old, retrying: {self._error or 'no answer yet'}", "bold red")]
        return [("llama-supervisor", "bold"), (f"  {format_time(time.time())}  q to leave", "dim")]


def _watch(console: Console, poller: _Poller) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _unbuffered_keyboard() as keyboard, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            width, height = console.size
            live.update(_as_text([poller.headline(), *frame(poller.data, width, height - 1)]), refresh=True)
            if select.select([keyboard], [], [], REDRAW_SECONDS)[0] and os.read(keyboard, 1) in (b"q", b"Q", b""):
                return


@contextmanager
def _unbuffered_keyboard() -> Iterator[int]:
    keyboard = sys.stdin.fileno()
    before = termios.tcgetattr(keyboard)
    try:
        tty.setcbreak(keyboard)
        yield keyboard
    finally:
        termios.tcsetattr(keyboard, termios.TCSAFLUSH, before)


def _as_text(lines: list[Line]) -> Text:
    rows = (Text.assemble(*((printable(text), style) for text, style in line)) for line in lines)
    return Text("\n", no_wrap=True, overflow="ellipsis").join(rows)
