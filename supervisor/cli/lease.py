"""`supervisorctl lease`: reserves GPU memory for as long as a command runs."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from supervisor.cli.client import Client, DaemonError
from supervisor.cli.common import fail
from supervisor.host.gpu.visible import VISIBLE_DEVICES, names_gpu, visible_gpus

app = typer.Typer()

CANNOT_RUN = 127
RENEWALS_PER_TTL = 3
_FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)


@app.command(context_settings={"allow_interspersed_args": False})
def lease(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="As in 8GiB. The whole GPU if not given.")] = None,
    gpu: Annotated[int | None, typer.Option(min=0, help="The GPU, which the command is then confined to.")] = None,
    ttl: Annotated[str, typer.Option(metavar="TIME", help="When the lease expires if this is killed.")] = "15s",
) -> None:
    """Reserve GPU memory, run a command, and release the memory."""
    if not shutil.which(command[0]):
        fail(f"the program {command[0]} was not found", CANNOT_RUN)
    index = _first_visible_gpu(context.obj) if gpu is None else gpu
    with leased(context.obj, memory=memory, gpu=index, ttl=ttl, note=Path(command[0]).name[:200]) as granted:
        confined = {} if gpu is None else {VISIBLE_DEVICES: granted["gpu_uuid"] or str(gpu)}
        try:
            job = subprocess.Popen(command, env=os.environ | confined)
        except OSError as error:
            fail(f"{command[0]} cannot be run: {error.strerror}", CANNOT_RUN)
        for number in _FORWARDED_SIGNALS:
            signal.signal(number, lambda received, _: _forward_signal(received, job))
        status = job.wait()
    raise SystemExit(status if status >= 0 else 128 - status)


def _first_visible_gpu(client: Client) -> int:
    first, *_ = visible_gpus(os.environ.get(VISIBLE_DEVICES)) or (0,)
    if isinstance(first, int):
        return first
    gpus = client.call("GET", "/control/status")["gpus"]
    return next((gpu["index"] for gpu in gpus if names_gpu(first, gpu["index"], gpu["uuid"])), 0)


@contextmanager
def leased(client: Client, **terms: object) -> Iterator[dict[str, Any]]:
    """Renewed in the background, and taken anew if the daemon restarts."""
    terms |= {"pid": os.getpid()}
    held = client.call("POST", "/control/leases", terms)
    done = threading.Event()

    def keep_renewing() -> None:
        last_problem = None
        while not done.wait(held["ttl_seconds"] / RENEWALS_PER_TTL):
            try:
                _renew(client, held, terms)
                last_problem = None
            except DaemonError as error:
                if str(error) != last_problem:
                    print(f"warning: the lease could not be renewed: {error}", file=sys.stderr)
                last_problem = str(error)

    threading.Thread(target=keep_renewing, daemon=True).start()
    try:
        yield held
    finally:
        done.set()
        with suppress(DaemonError):
            client.call("DELETE", f"/control/leases/{held['id']}")


def _renew(client: Client, held: dict[str, Any], terms: dict[str, object]) -> None:
    try:
        client.call("PUT", f"/control/leases/{held['id']}")
    except DaemonError as error:
        if error.code != "lease_not_found":
            raise
        held.update(client.call("POST", "/control/leases", terms))


def _forward_signal(number: int, job: subprocess.Popen[bytes]) -> None:
    """Skips Ctrl-C if the terminal has sent it to the job already: many programs quit at once on a second one."""
    with suppress(OSError), Path("/dev/tty").open("rb") as terminal:
        if number in _KEYBOARD_SIGNALS and os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
            return
    job.send_signal(number)
