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
from supervisor.cli.common import USAGE, fail
from supervisor.cli.layout import print_message
from supervisor.host.gpu.visible import VISIBLE_DEVICES, names_gpu, visible_gpus

app = typer.Typer()

CANNOT_RUN = 127
RENEWALS_PER_TTL = 3
ASKS_AGAIN_AFTER = 5.0
_FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)


@app.command(context_settings={"allow_interspersed_args": False})
def lease(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="As in 8GiB. The whole GPU if not given.")] = None,
    gpu: Annotated[int | None, typer.Option(min=0, help="The GPU, which the command is then confined to.")] = None,
    ttl: Annotated[str, typer.Option(metavar="TIME", help="When the lease expires if this is killed.")] = "15s",
    optional: Annotated[bool, typer.Option("--optional", help="Run the command even if no lease can be had.")] = False,
) -> None:
    """Reserve GPU memory, run a command, and release the memory."""
    if not shutil.which(command[0]):
        fail(f"the program {command[0]} was not found", CANNOT_RUN)
    note = Path(command[0]).name[:200]
    with leased(context.obj, optional=optional, memory=memory, gpu=gpu, ttl=ttl, note=note) as granted:
        confined = {} if gpu is None else _confined_to(gpu, granted.get("gpu_uuid"))
        try:
            job = subprocess.Popen(command, env=os.environ | confined)
        except OSError as error:
            fail(f"{command[0]} cannot be run: {error.strerror}", CANNOT_RUN)
        for number in _FORWARDED_SIGNALS:
            signal.signal(number, lambda received, _: _forward_signal(received, job))
        status = job.wait()
    raise SystemExit(status if status >= 0 else 128 - status)


def _confined_to(gpu: int, uuid: str | None) -> dict[str, str]:
    return {VISIBLE_DEVICES: uuid} if uuid else {VISIBLE_DEVICES: str(gpu), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _first_visible_gpu(client: Client) -> int:
    first, *_ = visible_gpus(os.environ.get(VISIBLE_DEVICES)) or (0,)
    if isinstance(first, int):
        return first
    gpus = client.call("GET", "/control/status")["gpus"]
    return next((gpu["index"] for gpu in gpus if names_gpu(first, gpu["index"], gpu["uuid"])), 0)


@contextmanager
def leased(client: Client, *, gpu: int | None, optional: bool = False, **terms: object) -> Iterator[dict[str, Any]]:
    """Renewed in the background, and taken anew if the daemon restarts. An `optional` one is empty until it is had."""
    held: dict[str, Any] = {}
    done, first_problem = threading.Event(), None

    def take_or_renew() -> None:
        if not (held and _renew(client, held)):
            index = _first_visible_gpu(client) if gpu is None else gpu
            held.update(client.call("POST", "/control/leases", terms | {"gpu": index, "pid": os.getpid()}))

    def keep_renewing(last_problem: DaemonError | None) -> None:
        while not done.wait(held["ttl_seconds"] / RENEWALS_PER_TTL if held else ASKS_AGAIN_AFTER):
            if not held and last_problem and not last_problem.may_pass:
                return
            try:
                take_or_renew()
                last_problem = None
            except DaemonError as error:
                if str(error) != str(last_problem):
                    verb = "renewed" if held else "had"
                    print_message(f"warning: the lease could not be {verb}: {error}", sys.stderr)
                last_problem = error

    try:
        take_or_renew()
    except DaemonError as error:
        if not optional or error.exit_status == USAGE:
            raise
        print_message(f"warning: running without a lease: {error}", sys.stderr)
        first_problem = error
    threading.Thread(target=keep_renewing, args=(first_problem,), daemon=True).start()
    try:
        yield held
    finally:
        done.set()
        if held:
            with suppress(DaemonError):
                client.call("DELETE", f"/control/leases/{held['id']}")


def _renew(client: Client, held: dict[str, Any]) -> bool:
    """False if the daemon no longer knows the lease."""
    try:
        client.call("PUT", f"/control/leases/{held['id']}")
    except DaemonError as error:
        if error.code != "lease_not_found":
            raise
        return False
    return True


def _forward_signal(number: int, job: subprocess.Popen[bytes]) -> None:
    """Skips Ctrl-C if the terminal has sent it to the job already: many programs quit at once on a second one."""
    with suppress(OSError), Path("/dev/tty").open("rb") as terminal:
        if number in _KEYBOARD_SIGNALS and os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
            return
    job.send_signal(number)
