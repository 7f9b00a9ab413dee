"""What an owner reads on a phone: what happened to a unit, and what to do."""

import re
import shlex
from collections.abc import Sequence

from supervisor.core.crash import Cause, Crash
from supervisor.core.events import WarningEvent
from supervisor.core.fallback import describe_remedy
from supervisor.core.quantities import format_size
from supervisor.core.unit import Unit

LONGEST_QUOTE = 200
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_REASONS = {
    Cause.CONFIG_ERROR: "something is wrong with its command or its files",
    Cause.KILLED: "something killed it, perhaps for lack of RAM",
    Cause.STALLED: "it stopped making progress",
    Cause.UNREACHABLE: "a machine that it needs does not answer",
}


def plain(text: str, longest: int) -> str:
    """One line that can be encoded, with nothing in it that controls a terminal."""
    line = " ".join("".join(c if c.isprintable() else " " for c in _COLOUR.sub("", text)).split())
    return line if len(line) <= longest else f"{line[: longest - 3]}..."


def failed(name: str, crash: Crash, holders: Sequence[tuple[str, int]] = ()) -> str:
    if crash.cause.is_oom:
        held = ", ".join(f"{holder} holds {format_size(size)}" for holder, size in holders)
        where = f" ({held})" if held and crash.lacked_local_gpu_memory else ""
        advice = f"free some or choose a smaller model{where}, then {_run('start', name)}"
    elif crash.cause is Cause.UNREACHABLE:
        advice = "check that machine and the network, and it will come back by itself"
    elif crash.detail:
        advice = describe_remedy(crash)
    elif crash.cause is Cause.CONFIG_ERROR:
        advice = "correct that, then run 'supervisorctl reload'"
    else:
        advice = f"{_run('logs', name)} to see why"
    return f"{name} has failed and cannot serve because {_reason(crash)}; {advice}{_quote(crash)}."


def crashed(name: str, crash: Crash, *, had_served: bool, is_looping: bool) -> str:
    what = "keeps crashing" if is_looping else "crashed" if had_served else "crashed while starting"
    if had_served:
        advice = f"it restarts by itself, but {_run('logs', name)} to see more"
    else:
        advice = f"it is tried again and may fail for good, so {_run('status', name)}"
    return f"{name} {what} because {_reason(crash)}; {advice}{_quote(crash)}."


def reduced(unit: Unit) -> str:
    crash = None if unit.is_fit_reduced else unit.crashes.last
    is_memory = not (crash and crash.detail and not crash.cause.is_oom)
    why = _reason(crash) if crash and (crash.cause.is_oom or not is_memory) else "there was not enough free memory"
    advice = f"{'free some' if is_memory else 'mend that'} and {_run('reset', unit.name)} to try its full size"
    return f"{unit.name} is serving, but with {reductions(unit)}, because {why}; {advice}."


def reductions(unit: Unit) -> str:
    profile, full_context = unit.profile, unit.traits.context
    in_place_of = f" in place of {full_context:,}" if full_context else ""
    is_split = (profile.offload or profile.fit_target) and not profile.on_cpu
    changes = (
        profile.fallback and f'the settings of its fallback "{profile.fallback}"',
        profile.on_cpu and "the whole model on the CPU (much slower)",
        is_split and "part of the model on the CPU (slower)",
        unit.is_fit_reduced and not is_split and "less of the GPU than usual (slower, or a shorter context)",
        profile.context and f"a context of {profile.context:,} tokens{in_place_of}",
        profile.ubatch and "slower reading of prompts",
        profile.mmproj_on_cpu and "slower reading of images",
        (profile.draft_on_cpu or profile.expert_cache is not None) and "slower answers",
        profile.cache_ram is not None and "fewer conversations kept in RAM",
    )
    return " and ".join(change for change in changes if change) or "smaller settings"


def recovered(name: str, past: str) -> str:
    return f"{name} has recovered from {past} and is serving at full size; there is nothing to do."


def recovered_from_crash(name: str) -> str:
    return f"{name} has recovered from a crash and is serving again; {_run('logs', name)} to see why it crashed."


def warned(warning: WarningEvent) -> str:
    message = plain(warning.message, 2 * LONGEST_QUOTE).rstrip(".")
    advice = _run("doctor", warning.unit) if warning.unit else "run 'supervisorctl events --type warning'"
    return f"{warning.unit or 'llama-supervisor'} has a warning: {message}; {advice} to see more."


def _reason(crash: Crash) -> str:
    if not crash.cause.is_oom:
        return _REASONS.get(crash.cause, "its server hit an error")
    if crash.lacked_local_gpu_memory:
        return "the GPU did not have enough free memory"
    return "its worker did not have enough free memory" if crash.on_gpu else "the machine did not have enough free RAM"


def _run(verb: str, name: str) -> str:
    return f"run 'supervisorctl {verb} {shlex.quote(name)}'"


def _quote(crash: Crash) -> str:
    """An allocator's line tells an owner nothing that the reason has not."""
    lines = "" if crash.cause.is_oom else plain(" | ".join(crash.evidence), LONGEST_QUOTE)
    return f" (details: {lines})" if lines else ""
