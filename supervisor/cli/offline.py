"""The verbs that need no daemon, and the reading of a config for them and others."""

import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import anyio
import msgspec
import typer

from supervisor.cli.common import FAILED, NOT_FOUND, USAGE, AsJson, fail
from supervisor.cli.event_text import event_paragraph
from supervisor.cli.layout import print_message, printable
from supervisor.cli.show import Json, print_json
from supervisor.config.discover import discover
from supervisor.config.generated import GeneratedConfig
from supervisor.config.importing import import_config
from supervisor.config.tables import ConfigError
from supervisor.config.without_daemon import STAND_IN, load_with_secrets, notes_on_commands, notes_on_secrets
from supervisor.core.crash import Crash
from supervisor.core.events import Event
from supervisor.core.fallback import describe_remedy
from supervisor.core.notify_policy import Notification
from supervisor.core.spec import Config, NotifySpec, UnitSpec
from supervisor.engines.llama.explain import explain as read
from supervisor.engines.registry import engine_for
from supervisor.recorder.advice.command_rules import mythical_flags, rejected_flags
from supervisor.recorder.advice.gather import examine_commands
from supervisor.runtime.notify_command import NO_PROGRAM, deliver, program_name, without_arguments
from supervisor.runtime.planning import plan_without_daemon

app = typer.Typer()


@app.command()
def check(
    path: Annotated[Path, typer.Argument(help="A TOML file, or a folder of them.")],
    notify: Annotated[bool, typer.Option("--notify", help="Also send a test message by each [[notify]] rule.")] = False,
    as_json: AsJson = False,
) -> None:
    """Validate a config, and print notes on its units."""
    with _exit_on_config_error(FAILED, as_json=as_json):
        config, unchecked = load_with_secrets(path, allow_stand_ins=not notify)
        if notify:
            anyio.run(_send_test_messages, config.notify)

    def about_real_values(notes: Iterable[str]) -> list[str]:
        return [note for note in notes if not (unchecked and STAND_IN in note)]

    unit_notes = {name: about_real_values(notes) for name, notes in _notes_on_units(config, path).items()}
    missing = (rule for rule in config.notify if not shutil.which(rule.command[0]))
    notes = about_real_values(f"[[notify]] {program_name(rule)}: {NO_PROGRAM}" for rule in missing)
    notes += [*config.notes, *notes_on_secrets(path, unchecked)]
    if notify:
        notes.append("each [[notify]] rule has sent a test message")
    if as_json:
        units = [{"name": name, "kind": spec.kind, "notes": unit_notes[name]} for name, spec in config.units.items()]
        print_json({"ok": True, "units": units, "notes": notes, "unchecked_variables": unchecked})
        return
    for note in (*notes, *(f"{name}: {note}" for name in unit_notes for note in unit_notes[name])):
        print_message(f"note: {note}", sys.stdout)
    print_message(f"ok: {', '.join(config.units)}", sys.stdout)


def _notes_on_units(config: Config, path: Path) -> dict[str, list[str]]:
    as_written = notes_on_commands(path)
    notes = {name: as_written.get(name, []) + engine_for(spec).notes() for name, spec in config.units.items()}
    plan = anyio.run(partial(plan_without_daemon, config, for_advice=True))
    for finding in anyio.run(examine_commands, list(config.units.values()), plan):
        if finding.unit and finding.rule in (rejected_flags.__name__, mythical_flags.__name__):
            notes[finding.unit].append(f"{finding.evidence}: {finding.message} {finding.fix}")
    for unit in plan.units:
        if unit.problem:
            notes[unit.name].append(unit.problem + (f"; it would fit with {unit.flags_and_cost}" if unit.flags else ""))
    return notes


class _TestEvent(Event, tag="test"):
    pass


async def _send_test_messages(rules: Sequence[NotifySpec]) -> None:
    if not rules:
        raise ConfigError("there is no [[notify]] rule to try")
    sentence = "This is a test message from llama-supervisor; there is nothing to do."
    notification = Notification("test", sentence, _TestEvent(time=time.time()))
    problems = [
        f"[[notify]] {program_name(rule)}: {without_arguments(problem, rule)}"
        for rule in rules
        if (problem := await deliver(rule, notification))
    ]
    if problems:
        raise ConfigError("; ".join(problems))


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(help="llama-swap's config.yaml, or the preset INI of llama-server's router.")],
    server: Annotated[str, typer.Option(help="For a preset: the llama-server that its units run.")] = "llama-server",
    as_json: AsJson = False,
) -> None:
    """Print the TOML config that matches one of llama-swap, or a preset of llama-server."""
    _print_config(partial(import_config, server=server), file, as_json)


@app.command()
def init(
    models_dir: Annotated[Path, typer.Argument(help="A folder with models in or under it.")],
    as_json: AsJson = False,
) -> None:
    """Print a TOML config with a unit for each model in a folder."""
    _print_config(discover, models_dir, as_json)


def _print_config(make: Callable[[Path], GeneratedConfig], source: Path, as_json: bool) -> None:
    with _exit_on_config_error(FAILED, as_json=as_json):
        config = make(source)
    for warning in config.warnings:
        print_message(f"warning: {warning}", sys.stderr)
    if as_json:
        print_json({"ok": True, "toml": config.as_toml(), "units": [*config.units], "warnings": config.warnings})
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
    try:
        reading = read(log, ending)
    except ValueError as error:
        fail(str(error), USAGE)
    events, last = msgspec.to_builtins(reading.events), _diagnosis(reading.crash)
    if as_json:
        print_json(
            last | {"earlier_crash": reading.earlier_crash and _diagnosis(reading.earlier_crash), "events": events}
        )
        return
    for event in events:
        print(event_paragraph(event))
    if reading.earlier_crash:
        print("An earlier run in this log crashed.")
        _print_diagnosis(_diagnosis(reading.earlier_crash))
        print("The last run:")
    _print_diagnosis(last)


def _diagnosis(crash: Crash | None) -> Json:
    cause, evidence, remedy = (crash.cause, crash.evidence, describe_remedy(crash)) if crash else (None, (), None)
    return {"cause": cause, "evidence": evidence, "remedy": remedy}


def _print_diagnosis(diagnosis: Json) -> None:
    print(f"cause: {diagnosis['cause'] or 'nothing fatal'}")
    for line in diagnosis["evidence"]:
        print(f"  > {printable(line)}")
    if diagnosis["remedy"]:
        print(f"remedy: {diagnosis['remedy']}")


@contextmanager
def _exit_on_config_error(status: int, *, as_json: bool = False) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        if as_json:
            print_json({"ok": False, "error": str(error)})
        fail(printable(str(error)), status)


def load_or_fail(path: Path, status: int) -> Config:
    with _exit_on_config_error(status):
        return load_with_secrets(path)[0]


def spec_named(config: Config, name: str) -> UnitSpec:
    if not (named := [spec for spec in config.units.values() if name in (spec.name, *spec.aliases)]):
        fail(f"there is no unit {name!r}; the units are: {', '.join(config.units)}", NOT_FOUND)
    return named[0]
