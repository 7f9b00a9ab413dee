"""`supervisorctl cache`: the conversations that are saved on disk."""

from typing import Annotated

import typer

from supervisor.cli.client import with_query
from supervisor.cli.common import AsJson
from supervisor.cli.layout import printable, table
from supervisor.cli.show import Json, print_result
from supervisor.core.quantities import format_duration, format_size
from supervisor.host.times import format_time

app = typer.Typer()


@app.command()
def cache(
    context: typer.Context,
    unit: Annotated[str | None, typer.Argument()] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Delete them.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the saved conversations, with their sizes and the time that they have saved."""
    path = with_query("/control/cache", unit=None if unit == "all" else unit)
    print_result(context.obj.call("DELETE" if clear else "GET", path), _cleared if clear else _listing, as_json=as_json)


def _cleared(result: Json) -> str:
    return f"deleted {_counted(result['conversations'], 'conversation')} ({format_size(result['size_bytes'])})"


def _listing(result: Json) -> str:
    rows = [
        (unit["unit"], each["client"], each["tokens"], format_size(each["size_bytes"]), format_time(each["used_time"]))
        for unit in result["units"]
        for each in unit["conversations"]
    ]
    totals = (
        f"{format_size(result['size_bytes'])} of {format_size(result['size_limit_bytes'])} in use;"
        f" {format_size(result['written_today_bytes'])} of {format_size(result['daily_limit_bytes'])} written today"
    )
    kept = table([("UNIT", "CLIENT", "TOKENS", "SIZE", "LAST USED"), *rows]) if rows else "No conversation is saved."
    return "\n".join([kept, "", *(printable(_summary(unit)) for unit in result["units"]), totals])


def _summary(unit: Json) -> str:
    kept = f"{_counted(len(unit['conversations']), 'conversation')}, {format_size(unit['size_bytes'])}"
    seconds = unit["seconds_saved"]
    gain = (
        f"{_counted(unit['restores'], 'restore')} {'saved' if seconds >= 0 else 'cost'} {format_duration(abs(seconds))}"
    )
    off = "; saving is off, as the server cannot save or reuse them" if unit["saving_is_off"] else ""
    return f"{unit['unit'] or 'a removed unit'}: {kept}; {gain}{off}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
