"""`supervisorctl doctor`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import anyio
import msgspec
import typer

from supervisor.cli.common import FAILED, AsJson
from supervisor.cli.layout import paragraph
from supervisor.cli.offline import load_or_fail, spec_named
from supervisor.cli.show import Json, print_result
from supervisor.cli.since import Since
from supervisor.recorder.advice.gather import examine_commands
from supervisor.runtime.planning import plan_without_daemon

app = typer.Typer()


@app.command()
def doctor(
    context: typer.Context,
    unit: Annotated[str | None, typer.Argument()] = None,
    since: Since = None,
    config: Annotated[Path | None, typer.Option(help="Examine this config's commands, with no daemon.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find what crashed or slows the units down, and the flag to change. Looks 7 days back by default."""
    unit = None if unit == "all" else unit
    report = _examine_config(config, unit) if config else context.obj.get("/control/advice", unit=unit, since=since)
    print_result(
        report, lambda _: "\n\n".join(map(_finding_text, report["findings"])) or "no findings", as_json=as_json
    )


def _finding_text(finding: Json) -> str:
    lines = (
        f"{finding['severity']}: {finding['unit'] or 'this machine'}: {finding['message']} [{finding['rule']}]",
        f"  evidence: {finding['evidence']}",
        f"  fix: {finding['fix']}",
    )
    return "\n".join(paragraph(line, indent=4) for line in lines)


def _examine_config(path: Path, unit: str | None) -> Json:
    config = load_or_fail(path, FAILED)
    specs = [spec_named(config, unit)] if unit else list(config.units.values())
    plan = anyio.run(partial(plan_without_daemon, config, for_advice=True))
    return {"findings": msgspec.to_builtins(anyio.run(examine_commands, specs, plan))}
