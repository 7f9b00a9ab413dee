"""The table of rules. Findings show a rule's function name, so those names are public."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal, get_args

from msgspec import Struct

from supervisor.recorder.advice import command_rules as command
from supervisor.recorder.advice import history_rules as history
from supervisor.recorder.advice.facts import Advice, Facts

Severity = Literal["error", "warning", "info"]
Rules = dict[Callable[[Facts], Advice | None], Severity]

UNIT_RULES: Rules = {
    command.rejected_flags: "error",
    command.mythical_flags: "error",
    command.too_many_threads: "warning",
    command.large_ubatch: "warning",
    command.flash_attention_off: "warning",
    command.row_split_on_mixed_cards: "warning",
    command.i_quant_on_cpu: "info",
    command.first_layers_experts: "info",
    history.cpu_fallback: "warning",
    history.cpu_offload: "warning",
    history.speculation_off: "warning",
    history.vram_nearly_full: "warning",
    history.kv_cache_full: "warning",
    history.prompt_cache_missed: "warning",
    history.early_message_changed: "warning",
    history.context_nearly_full: "warning",
    history.drafts_rarely_accepted: "warning",
    history.only_thinking: "warning",
    history.swap_thrash: "warning",
    history.speed_drop: "warning",
    history.unused_mmproj: "info",
}
MACHINE_RULES: Rules = {history.thermal_throttling: "warning"}


class Finding(Struct, frozen=True):
    rule: str
    unit: str | None
    severity: Severity
    message: str
    evidence: str
    fix: str


def judge(subjects: Mapping[str | None, Facts]) -> list[Finding]:
    """Returns the most severe findings first. `subjects` is keyed by unit name, or None for the machine."""
    findings = [
        Finding(rule.__name__, unit, severity, *advice)
        for unit, facts in subjects.items()
        for rule, severity in (MACHINE_RULES if unit is None else UNIT_RULES).items()
        if (advice := rule(facts))
    ]
    return most_severe_first(findings)


def most_severe_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity))
