"""`supervisorctl plan`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from supervisor.cli.client import Client, DaemonError
from supervisor.cli.common import FAILED, AsJson
from supervisor.cli.layout import table, wrapped
from supervisor.cli.show import Json, print_result
from supervisor.core.plan import COST_OF_OFFLOAD
from supervisor.core.quantities import MIB, format_size

app = typer.Typer()


@app.command()
def plan(
    context: typer.Context,
    config: Annotated[Path | None, typer.Option(help="Plan this config, with no daemon.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show each unit's GPU memory, whether it fits, and which units fit together. Starts no unit."""
    print_result(_plan_config(config) if config else _ask_daemon(context.obj), plan_text, as_json=as_json)


def _ask_daemon(client: Client) -> Json:
    try:
        return dict(client.get("/control/plan"))
    except DaemonError as error:
        if error.code != "unreachable":
            raise
        raise DaemonError(f"{error}\n  to plan without a daemon, give --config PATH", error.exit_status) from None


def _plan_config(path: Path) -> Json:
    import anyio
    import msgspec

    from supervisor.cli.offline import load_or_fail
    from supervisor.runtime.planning import plan_without_daemon

    return dict(msgspec.to_builtins(anyio.run(plan_without_daemon, load_or_fail(path, FAILED))))


def plan_text(plan: Json) -> str:
    header = ("UNIT", "WEIGHTS", "KV", "REST", "TOTAL", "SOURCE", "FITS", "CONTEXT", "LARGEST")
    remarks = [f"{unit['name']}: {remark}" for unit in plan["units"] for remark in _remarks(unit)]
    paragraphs = [remarks, _gpu_lines(plan), _together_lines(plan)]
    texts = ["\n".join(part for line in lines for part in wrapped(line)) for lines in paragraphs if lines]
    return "\n\n".join([table([header, *map(_row, plan["units"])]), *texts])


def _row(unit: Json) -> Sequence[object]:
    sizes = (unit[f"{part}_bytes"] for part in ("weights", "kv", "rest", "memory"))
    fits = {True: "yes", False: "no", None: None}[unit["fits"]]
    figures = (None if size is None else format_size(size) for size in sizes)
    return unit["name"], *figures, unit["source"], fits, unit["context"], unit["largest_context"]


def _remarks(unit: Json) -> Iterator[str]:
    if unit["fits"] is False:
        clauses = (
            f"{format_size(max(unit['missing_bytes'], MIB))} too large",
            unit["fits_itself"] and "its own --fit keeps --fit-target free, and will leave some of it on the CPU",
            unit["flags"] and f"it would fit with {unit['flags']}" + COST_OF_OFFLOAD * unit.get("flags_offload", False),
        )
        yield "; ".join(filter(None, clauses))
    if unit["profile"] != "full":
        yield "it runs with lower settings than these; `supervisorctl status` says which, and why"
    if unit["note"]:
        yield unit["note"]


def _gpu_lines(plan: Json) -> list[str]:
    headroom = f"the headroom is {format_size(plan['headroom_bytes'])}"
    return [
        f"GPU {gpu['index']}: units can have {format_size(gpu['available_bytes'])} of "
        f"{format_size(gpu['total_bytes'])}; {headroom}"
        for gpu in plan["gpus"]
    ] or ["No GPU can be read; give their sizes as [gpu] sizes to see what fits."]


def _together_lines(plan: Json) -> list[str]:
    """Units that use no GPU go with any other, and are left out."""
    on_gpus = {unit["name"] for unit in plan["units"] if unit["gpus"]}
    sets = ([name for name in names if name in on_gpus] for names in plan["together"])
    if lines := [f"  {' + '.join(names)}" for names in sets if len(names) > 1]:
        return ["These can be loaded together:", *lines, *([] if plan["together_is_complete"] else ["  and more"])]
    return ["No two units are known to fit together."] if len(on_gpus) > 1 else []
