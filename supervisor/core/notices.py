"""What an owner should know of a unit now, for `status`, `top` and the dashboard."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from supervisor.core import sentences
from supervisor.core.crash import Cause, Crash
from supervisor.core.fallback import describe_remedy
from supervisor.core.lifecycle import SERVING, State
from supervisor.core.unit import Unit

CRASH_IS_NEWS_FOR = 600.0
"""Seconds after the recovery from a crash."""
LONGEST_FILE_PROBLEM = 1000


class Notice(Struct, frozen=True):
    """`text` says what happened and `advice` what to do, each in a sentence with flags and commands in backticks.

    `time` is when it happened, in Unix seconds. `evidence` is the server's own lines, and `cause` that of its crash.
    """

    code: Literal["failed", "missing_file", "reduced", "crashed", "context_capped"]
    severity: Literal["error", "warning", "info"]
    text: str
    advice: str | None
    time: float | None
    evidence: tuple[str, ...]
    cause: Cause | None


def notices(unit: Unit, now: float) -> list[Notice]:
    """The most severe first. No two tell of the same crash."""
    crash, problems = unit.crashes.last, unit.latest.definition.file_problems
    found = list(map(_missing_file, problems))
    if crash and not (problems and crash.cause is Cause.CONFIG_ERROR):
        if unit.state is State.FAILED:
            found.append(_failed(unit, crash))
        elif _is_news(unit, now):
            found.append(_crashed(unit, crash))
    if unit.is_reduced and unit.state is not State.FAILED:
        found.append(_reduced(unit))
    return [*found, *_context_capped(unit)]


def _missing_file(problem: str) -> Notice:
    text = sentences.plain(problem, LONGEST_FILE_PROBLEM)
    advice = "Fix that, or correct the config and run `supervisorctl reload`"
    return Notice("missing_file", "error", _capitalised(text), advice, None, (), None)


def _failed(unit: Unit, crash: Crash) -> Notice:
    text = f"Cannot start, because it {sentences.what_happened(crash)}"
    if sentences.is_lack_of_memory(crash):
        text += f"; {unit.crashes.remedy}"
    advice = _capitalised(sentences.advice_after_failure(unit, crash))
    return Notice("failed", "error", text, advice, unit.crashes.unix_time, crash.evidence, crash.cause)


def _is_news(unit: Unit, now: float) -> bool:
    crashes, reduction = unit.crashes, unit.sizing.reduction
    if reduction and reduction.unix_time == crashes.unix_time:
        return False
    return crashes.recovering_since is not None or now < crashes.ended_at + CRASH_IS_NEWS_FOR


def _crashed(unit: Unit, crash: Crash) -> Notice:
    crashes, text = unit.crashes, _capitalised(sentences.what_happened(crash))
    if crashes.in_a_row > 1:
        text += f" ({crashes.in_a_row} crashes in a row)"
    if crashes.recovering_since is not None:
        text += "; it is being restarted"
    elif unit.state in SERVING:
        text += "; it is serving again"
    has_own_cure = crash.detail and not sentences.is_lack_of_memory(crash)
    advice = describe_remedy(crash) if has_own_cure else f"run {sentences.command('logs', unit.name)} to see more"
    return Notice("crashed", "warning", text, _capitalised(advice), crashes.unix_time, crash.evidence, crash.cause)


def _reduced(unit: Unit) -> Notice:
    text, advice = _capitalised(sentences.reduction(unit)), _capitalised(sentences.advice_when_reduced(unit))
    if stored := unit.sizing.reduction:
        return Notice("reduced", "warning", text, advice, stored.unix_time, stored.evidence, stored.cause)
    time = unit.process.ready_unix_time if unit.process and unit.is_fit_reduced else None
    return Notice("reduced", "warning", text, advice, time, (), None)


def _context_capped(unit: Unit) -> Iterator[Notice]:
    """Both figures are for one request, so -np has divided -c already."""
    asked, trained = unit.profile.context or unit.traits.context, unit.learned.trained_context
    if asked and trained and asked > trained == unit.context:
        text = f"A request gets {trained:,} tokens of context, not {asked:,}, because the model is trained for no more"
        advice = "Lower `-c` to save memory, unless requests that run at once share the rest"
        yield Notice("context_capped", "info", text, advice, None, (), None)


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
