"""`supervisorctl bench` and `tune`. They run here and not in the daemon, so that no route ever accepts flags."""

import os
import signal
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

import anyio
import msgspec
import typer

from supervisor.cli.client import Client, DaemonError
from supervisor.cli.common import FAILED, NOT_FOUND, USAGE, AsJson, UnitName, fail
from supervisor.cli.layout import printable
from supervisor.cli.lease import leased
from supervisor.cli.offline import load_or_fail, spec_named
from supervisor.cli.show import print_result, progress_line
from supervisor.cli.trial_text import bench_text, tune_text
from supervisor.config.shell import read_words
from supervisor.config.tables import ConfigError
from supervisor.config.without_daemon import secrets_beside
from supervisor.config.writer import unit_as_toml
from supervisor.core.spec import Config, UnitSpec
from supervisor.engines.registry import engine_for
from supervisor.trials.bench import bench as measure
from supervisor.trials.trial import TrialError, with_args
from supervisor.trials.tune import Tuner
from supervisor.trials.workload import read_workload

app = typer.Typer()

T = TypeVar("T")
ConfigPath = Annotated[Path, typer.Option("--config", help="The TOML file or folder that has the unit.")]
Quick = Annotated[bool, typer.Option("--quick", help="Short prompts and answers, and fewer candidates.")]


@app.command()
def bench(
    context: typer.Context,
    unit: UnitName,
    path: ConfigPath,
    versus: Annotated[str | None, typer.Option("--vs", metavar="FLAGS", help="Compare with these flags added.")] = None,
    workload: Annotated[Path | None, typer.Option(help="Your own prompts, as JSON Lines.")] = None,
    rounds: Annotated[int, typer.Option(min=2, max=100, help="How many times to start each of A and B.")] = 6,
    quick: Quick = False,
    as_json: AsJson = False,
) -> None:
    """Measure a unit, or say whether some flags make it faster."""
    try:
        flags = None if versus is None else read_words(versus, os.environ)
        prompts = read_workload(workload) if workload else None
    except (ValueError, ConfigError) as error:
        fail(str(error), USAGE)
    config, spec = _load(path, unit, flags or ())
    start = partial(measure, config, spec, flags, prompts, rounds=rounds, quick=quick)
    result = _run(context.obj, [spec, with_args(spec, flags or ())], start)
    print_result(msgspec.to_builtins(result), bench_text, as_json=as_json)


@app.command()
def tune(
    context: typer.Context,
    unit: UnitName,
    path: ConfigPath,
    tokens: Annotated[
        int | None, typer.Option("--context", min=256, help="Context size, in place of the unit's own.")
    ] = None,
    cache_types: Annotated[
        str, typer.Option(metavar="TYPES", help="Also try these KV types, as in q8_0,q4_0. They change the answers.")
    ] = "",
    quick: Quick = False,
    as_json: AsJson = False,
) -> None:
    """Find the fastest flags that work. The config file is not changed."""
    config, spec = _load(path, unit, ["-ub", "512"])
    types = cache_types.replace(",", " ").split()
    result = _run(context.obj, [spec], lambda progress: Tuner(config, spec, progress, tokens, types, quick).tune())
    toml = None
    if result.args is not None:
        fallbacks = tuple(result.fallbacks) or None
        toml = unit_as_toml(
            msgspec.structs.replace(with_args(spec, result.args), fallbacks=fallbacks), secrets_beside(path)
        )
    print_result(msgspec.to_builtins(result) | {"toml": toml}, tune_text, as_json=as_json)
    if result.args is None:
        fail("no flags worked; try a smaller --context, or --cache-types q8_0", FAILED)


def _load(path: Path, name: str, flags: Sequence[str]) -> tuple[Config, UnitSpec]:
    """Exits with an error unless `flags` can be added to the unit's command."""
    config = load_or_fail(path, USAGE)
    spec = spec_named(config, name)
    try:
        with_args(spec, flags)
    except ValueError as error:
        fail(str(error), USAGE)
    return config, spec


def _run(client: Client, specs: list[UnitSpec], start: Callable[[Callable[[str], None]], Awaitable[T]]) -> T:
    outcome: T | TrialError | signal.Signals

    async def stop_at_signal(scope: anyio.CancelScope) -> None:
        nonlocal outcome
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            outcome = await anext(signals)
            scope.cancel()

    async def work(progress: Callable[[str], None]) -> None:
        nonlocal outcome
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stop_at_signal, tasks.cancel_scope)
            try:
                outcome = await start(progress)
            except TrialError as error:
                outcome = error
            tasks.cancel_scope.cancel()

    with progress_line() as progress, _gpus_leased(client, specs, progress):
        anyio.run(work, progress)
    if isinstance(outcome, signal.Signals):
        fail("interrupted", 128 + outcome)
    if isinstance(outcome, TrialError):
        fail(printable(str(outcome)), FAILED)
    return outcome


@contextmanager
def _gpus_leased(client: Client, specs: list[UnitSpec], progress: Callable[[str], None]) -> Iterator[None]:
    was_named = client.url is not None
    try:
        gpus = client.get("/control/status")["gpus"]
    except DaemonError as error:
        if was_named or error.exit_status != NOT_FOUND:
            raise
        gpus = []

    note = f"trial of {specs[0].name}"[:200]
    with ExitStack() as leases:
        for gpu in gpus:
            if any(engine_for(spec).may_use_gpu(gpu["index"], gpu["uuid"]) for spec in specs):
                progress(f"asking the daemon for GPU {gpu['index']}")
                leases.enter_context(leased(client, gpu=gpu["index"], ttl="15s", note=note))
        yield
