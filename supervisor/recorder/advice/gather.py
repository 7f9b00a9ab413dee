"""Collects the facts, off the event loop and without waking a unit, and runs the doctor's rules on them."""

import math
import re
import sqlite3
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import anyio
import psutil

from supervisor.core.events import StateEvent, WarningEvent
from supervisor.core.ledger import Reading
from supervisor.core.plan import Plan
from supervisor.core.spec import UnitSpec
from supervisor.core.unit import Unit
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.build import HELP_TIMEOUT, Build
from supervisor.engines.llama.engine import LlamaEngine
from supervisor.engines.llama.flags import LlamaFlags
from supervisor.host.blocking import in_thread
from supervisor.host.gguf import read_header
from supervisor.host.gpu.sensor import Sensor
from supervisor.host.stamps import Stamp, stamps
from supervisor.recorder.advice.crashes import crash_finding
from supervisor.recorder.advice.facts import Facts, Model
from supervisor.recorder.advice.fit import fit_findings
from supervisor.recorder.advice.history import History, read_history
from supervisor.recorder.advice.rules import Finding, judge, most_severe_first
from supervisor.recorder.recorder import Recorder, UnreadableHistoryError

I_QUANTS = {
    19: "IQ2_XXS", 20: "IQ2_XS", 22: "IQ3_XS", 23: "IQ3_XXS", 24: "IQ1_S",
    26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M", 31: "IQ1_M",
}  # fmt: skip
"""By `general.file_type`. The IQ4 types are left out: they need no codebook, and are quick on a CPU."""
_I_QUANT_NAME = re.compile(r"IQ[123]_(?:XXS|XS|S|M)")
_EXPERTS_NAME = re.compile(r"\bA\d+(?:\.\d+)?B|\dX\d+B|MOE|GPT-OSS")


async def examine_commands(specs: Sequence[UnitSpec], plan: Plan) -> list[Finding]:
    subjects, problems = await _facts_by_unit(specs, (await Sensor().sample()).readings)
    return most_severe_first(
        [*judge(dict(subjects.items())), *fit_findings(plan, {spec.name for spec in specs}), *problems]
    )


async def examine(
    units: Sequence[Unit], gpus: Sequence[Reading], plan: Plan, recorder: Recorder, period: float, max_wait: float
) -> list[Finding]:
    """The last `period` seconds of the history count."""
    since, names = time.time() - period, {unit.name for unit in units}
    subjects, problems = await _facts_by_unit((unit.latest.definition.spec for unit in units), gpus)
    subjects = {name: replace(facts, unit=name, plan=plan, max_wait=max_wait) for name, facts in subjects.items()}
    have_run = {unit.name for unit in units if _has_run(unit)}

    def findings_with(history: History) -> list[Finding]:
        known = {name: _with_history(facts, name, history, since, name in have_run) for name, facts in subjects.items()}
        crashes = [crash_finding(incident) for incident in history.incidents if incident.unit in names]
        return crashes + judge({None: Facts(samples=history.samples)} | known)

    def read_and_judge(database: sqlite3.Connection) -> list[Finding]:
        return findings_with(read_history(database, subjects, since))

    try:
        findings = await recorder.read("the doctor", read_and_judge)
    except UnreadableHistoryError as error:
        message = "The history cannot be read, so only the commands were examined."
        fix = f"Close whatever holds {recorder.path.name}, check its disk, or move the file aside if it is damaged."
        findings = [*findings_with(History()), Finding("history_unreadable", None, "info", message, str(error), fix)]
    return most_severe_first(findings + fit_findings(plan, names) + problems)


def _has_run(unit: Unit) -> bool:
    """Whether the unit has run with its current command. A change wipes what was observed and what was learned."""
    learned = unit.latest.learned
    return bool(learned.served_context or learned.footprints or (unit.latest is unit and unit.observed.served_context))


async def _facts_by_unit(specs: Iterable[UnitSpec], gpus: Sequence[Reading]) -> tuple[dict[str, Facts], list[Finding]]:
    """Of the llama units, and a finding for each whose files cannot be read. All at once, so no waits add up."""
    llamas = [spec for spec in specs if spec.kind == "llama"]
    found: dict[str, Facts] = {}
    problems: list[Finding] = []

    async def look_at(spec: UnitSpec) -> None:
        try:
            found[spec.name] = await _command_facts(spec, gpus)
        except OSError as error:
            message = "The unit's files cannot be read, so it was examined only for crashes."
            fix = "Check the disk or the mount that holds its program and its models."
            problems.append(Finding("files_unreadable", spec.name, "error", message, str(error), fix))

    async with anyio.create_task_group() as tasks:
        for spec in llamas:
            tasks.start_soon(look_at, spec)
    return {spec.name: found[spec.name] for spec in llamas if spec.name in found}, problems


async def _command_facts(spec: UnitSpec, gpus: Sequence[Reading]) -> Facts:
    files = f"a file of {spec.name}"
    engine, build = await in_thread(files, partial(LlamaEngine, spec)), None
    if engine.launcher:
        # Units with one program take turns, so it is asked for its --help only once.
        build = await in_thread(f"{engine.command.executable} --help", engine.build, HELP_TIMEOUT + 5)
    return await in_thread(files, partial(_read_files, engine, build if build and build.flags else None, gpus))


def _read_files(engine: LlamaEngine, build: Build | None, gpus: Sequence[Reading]) -> Facts:
    facts = Facts(
        cores=psutil.cpu_count(logical=False),
        gpus=[gpu for gpu in gpus if engine.may_use_gpu(gpu.index, gpu.uuid)],
        version=engine.version(),
    )
    if not engine.launcher:  # the words of a script or a container are not the server's
        return replace(facts, flags=LlamaFlags([], engine.command.env))
    return replace(facts, flags=engine.flags, build=build, model=model_of(engine))


def _with_history(facts: Facts, unit: str, history: History, since: float, has_run: bool) -> Facts:
    events = [event for event in history.events if event.unit == unit]
    starts = [event.time for event in events if isinstance(event, StateEvent) and event.state == "starting"]
    started = starts[-1] if starts and has_run else math.inf
    return replace(
        facts,
        all_requests=history.requests.get(unit, []),
        events=[event for event in events if event.time >= since],
        load_warnings=[event for event in events if isinstance(event, WarningEvent) and event.time >= started],
        samples=[sample for sample in history.samples if sample.time >= started and unit in sample.holders],
    )


def model_of(engine: LlamaEngine) -> Model:
    name = engine.flags.value(f.MODEL) or engine.flags.value(f.HF_FILE) or engine.flags.value(f.HF_REPO) or ""
    helpers = {engine.command.resolve(engine.flags.value(flag) or "") for flag in (f.DRAFT_MODEL, f.MMPROJ)}
    try:
        parts = stamps([file for file in engine.model_files() if file not in helpers])
        return _from_header(tuple(parts)) if parts else _from_name(name)
    except (OSError, ValueError):
        return _from_name(name)


@lru_cache(maxsize=64)
def _from_header(parts: tuple[Stamp, ...]) -> Model:
    header = read_header(Path(parts[0][0]))
    return Model(
        size=sum(size for _, size, _ in parts),
        layers=header.figure("block_count"),
        vocabulary=header.figure("ggml.tokens"),
        width=header.figure("embedding_length"),
        feed_forward=header.figure("feed_forward_length"),
        has_experts=header.figure("expert_count") > 1,
        i_quant=I_QUANTS.get(header.figure("file_type")),
    )


def _from_name(path: str) -> Model:
    name = Path(path).name.upper()
    quant = _I_QUANT_NAME.search(name)
    return Model(has_experts=bool(_EXPERTS_NAME.search(name)), i_quant=quant[0] if quant else None)
