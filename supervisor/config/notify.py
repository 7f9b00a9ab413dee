"""From a file's [[notify]] tables to their specs."""

import os
from pathlib import Path

from supervisor.config.tables import convert, errors_in, keys_of, reject_unknown
from supervisor.config.units import words_of
from supervisor.core.spec import NotifySpec
from supervisor.core.warning_codes import WARNING_CODES

WORDS = ("failed", "reduced", "recovered", "crash", *WARNING_CODES)


def read_notify(tables: object, file: Path) -> list[NotifySpec]:
    with errors_in(f"{file}: [[notify]]"):
        if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
            raise ValueError("write [[notify]], with two brackets on each side, above each rule's keys")
    places = (f"{file}: [[notify]]" + (f" number {at + 1}" if tables[1:] else "") for at in range(len(tables)))
    return [_rule(table, place, file.absolute().parent) for table, place in zip(tables, places, strict=True)]


def _rule(table: dict[str, object], place: str, folder: Path) -> NotifySpec:
    hints = keys_of(NotifySpec)
    with errors_in(place):
        reject_unknown(table, hints)
    with errors_in(f"{place} command"):
        words = words_of(table.get("command", []), os.environ | {"PWD": str(folder)})
        program, *args = convert(words, hints["command"]) or [""]
        if not program.strip():
            raise ValueError('it is missing or empty; write it like ["curl", "-d", "@-", "https://ntfy.sh/TOPIC"]')
        if "=" in program.partition("/")[0]:
            raise ValueError('it must start with a program; to set a variable, put "env" first')
        command = (str(folder / program) if "/" in program else program, *args)
    if "on" not in table:
        return NotifySpec(command)
    with errors_in(f"{place} on"):
        if not (on := convert(table["on"], hints["on"])):
            raise ValueError('it is empty; leave it out for "failed", "reduced" and "recovered"')
        reject_unknown(on, WORDS, "word")
    return NotifySpec(command, on)
