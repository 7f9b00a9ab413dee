"""The units that cannot fit their GPUs, as the doctor's findings."""

from collections.abc import Collection

from supervisor.core.plan import Plan, UnitPlan
from supervisor.recorder.advice.rules import Finding


def fit_findings(plan: Plan, names: Collection[str]) -> list[Finding]:
    message = "The command as it is written does not fit its GPUs."
    return [
        Finding("does_not_fit", unit.name, "warning", message, unit.problem, _fix(unit))
        for unit in plan.units
        if unit.problem and unit.name in names
    ]


def _fix(unit: UnitPlan) -> str:
    return (
        f"Run it with {unit.flags_and_cost}."
        if unit.flags
        else "Use a smaller model, or close what else holds the GPU."
    )
