"""`supervisorctl status`."""

from typing import Annotated

import typer

from supervisor.cli.common import AsJson
from supervisor.cli.exits import NOT_FOUND, UNIT_FAILED, fail
from supervisor.cli.show import Json, gpu_and_lease_lines, print_result, units_table

app = typer.Typer()


@app.command()
def status(
    context: typer.Context, unit: Annotated[str | None, typer.Argument()] = None, as_json: AsJson = False
) -> None:
    """Show each unit's state, profile, memory and speed, and why."""
    report = context.obj.get("/control/status")
    if unit is not None and unit != "all":
        names = [each["name"] for each in report["units"]]
        report["units"] = units_named(report, unit)
        if not report["units"]:
            fail(f"there is no unit {unit!r}; the units are: {', '.join(names)}", NOT_FOUND)
    print_result(report, _text, as_json=as_json)
    if any(each["state"] == "failed" for each in report["units"]):
        raise SystemExit(UNIT_FAILED)


def units_named(report: Json, name: str) -> list[Json]:
    return [each for each in report["units"] if name in (each["name"], *each["aliases"])]


def _text(report: Json) -> str:
    return "\n\n".join(filter(None, [units_table(report["units"]), gpu_and_lease_lines(report)]))
