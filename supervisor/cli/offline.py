"""The verbs that need no daemon."""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from supervisor.cli.common import AsJson
from supervisor.cli.exits import FAILED, USAGE, fail
from supervisor.cli.show import event_line, print_json, printable

if TYPE_CHECKING:
    from supervisor.config.generated import GeneratedConfig

app = typer.Typer()


@app.command()
def check(
    path: Annotated[Path, typer.Argument(help="A TOML file, or a folder of them.")], as_json: AsJson = False
) -> None:
    """Validate a config, and print notes on its units."""
    from supervisor.cli.local_config import load_or_fail
    from supervisor.engines.registry import engine_for

    config = load_or_fail(path, FAILED, as_json=as_json)
    notes = {name: engine_for(spec).notes() for name, spec in config.units.items()}
    if as_json:
        units = [{"name": name, "kind": spec.kind, "notes": notes[name]} for name, spec in config.units.items()]
        print_json({"ok": True, "units": units})
        return
    for name, unit_notes in notes.items():
        for note in unit_notes:
            print(f"note: {name}: {note}")
    print(f"ok: {', '.join(config.units)}")


@app.command("import")
def import_(file: Annotated[Path, typer.Argument(help="llama-swap's config.yaml.")], as_json: AsJson = False) -> None:
    """Print the TOML config that matches one of llama-swap."""
    if not find_spec("yaml"):
        fail(
            "reading YAML needs PyYAML; install llama-supervisor with its extra, as in `pipx install '.[import]'`",
            FAILED,
        )
    from supervisor.config.swap.importer import import_config

    _print_config(import_config, file, as_json)


@app.command()
def init(
    models_dir: Annotated[Path, typer.Argument(help="A folder with GGUF files in or under it.")],
    as_json: AsJson = False,
) -> None:
    """Print a TOML config with a unit for each model in a folder."""
    from supervisor.config.discover import discover

    _print_config(discover, models_dir, as_json)


def _print_config(make: Callable[[Path], "GeneratedConfig"], source: Path, as_json: bool) -> None:
    from supervisor.cli.local_config import exit_on_config_error

    with exit_on_config_error(FAILED, as_json=as_json):
        config = make(source)
    for warning in config.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if as_json:
        print_json(
            {"ok": True, "toml": config.as_toml(), "units": list(config.units), "warnings": list(config.warnings)}
        )
    else:
        sys.stdout.buffer.write(config.as_toml().encode())  # TOML is UTF-8 in any locale


@app.command()
def explain(
    log: Annotated[
        typer.FileText, typer.Argument(encoding="utf-8", errors="replace", help="A file, or - for stdin.")
    ] = "-",  # type: ignore[assignment]
    ending: Annotated[str | None, typer.Option("--exit", help="How it ended: 1, SIGSEGV, alive, ...")] = None,
    as_json: AsJson = False,
) -> None:
    """Read any llama-server log: what killed it, and what would help."""
    import msgspec

    from supervisor.core.fallback import describe_remedy
    from supervisor.engines.llama.explain import explain as read

    try:
        reading = read(log, ending)
    except ValueError as error:
        fail(str(error), USAGE)
    crash, events = reading.crash, msgspec.to_builtins(reading.events)
    cause, evidence, remedy = (crash.cause, crash.evidence, describe_remedy(crash)) if crash else (None, (), None)
    if as_json:
        print_json({"cause": cause, "evidence": evidence, "remedy": remedy, "events": events})
        return
    for event in events:
        print(event_line(event))
    print(f"cause: {cause or 'nothing fatal'}")
    for line in evidence:
        print(f"  > {printable(line)}")
    if remedy:
        print(f"remedy: {remedy}")
