"""What happened to a unit and what to do, in the words that notices, warnings, refusals and notifications share."""

import re
import shlex
from collections.abc import Iterator, Sequence

from supervisor.core.crash import Cause, Crash, Detail
from supervisor.core.error_codes import describe_crash
from supervisor.core.events import WarningEvent
from supervisor.core.fallback import describe_remedy
from supervisor.core.profile import FULL
from supervisor.core.quantities import MIB, format_size
from supervisor.core.unit import Unit

LONGEST_QUOTE, LONGEST_QUOTE_IN_A_REPLY = 200, 1000
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_DETAILS: dict[Detail | None, str] = {
    Detail.GPU_TIMEOUT: "took so long over one batch that the driver reset the GPU",
    Detail.IMAGE_TOO_LARGE: "got an image too large for its micro-batch",
    Detail.WRONG_BUILD: "was not built for this hardware",
    Detail.CUDA_DID_NOT_START: "could not start CUDA",
    Detail.CUDA_BROKE_OFF: "hit a CUDA failure",
}


def plain(text: str, longest: int) -> str:
    """One line that can be encoded, with nothing in it that controls a terminal."""
    line = " ".join("".join(c if c.isprintable() else " " for c in _COLOUR.sub("", text)).split())
    return line if len(line) <= longest else f"{line[: longest - 3]}..."


def what_happened(crash: Crash) -> str:
    """Follows "it", as in "it ran out of GPU memory"."""
    if what := _DETAILS.get(crash.detail):
        return what
    if crash.cause is Cause.KILLED and crash.exit != "SIGKILL":
        return "was ended from outside"
    if not crash.cause.is_oom:
        ending = f" (exit {crash.exit})" if crash.exit and crash.cause is Cause.UNKNOWN else ""
        return describe_crash(crash.cause) + ending
    if crash.lacked_local_gpu_memory:
        return "ran out of GPU memory"
    return "ran out of memory on its RPC worker" if crash.on_gpu else "ran out of RAM"


def explained(crash: Crash, remedy: str = "") -> str:
    """For the client whose request it cost, who may have no way to read the server's log."""
    return f"it {what_happened(crash)}{_quote(crash, LONGEST_QUOTE_IN_A_REPLY)}" + (f"; {remedy}" if remedy else "")


def command(verb: str, name: str) -> str:
    return f"`supervisorctl {verb} {shlex.quote(name)}`"


def advice_after_failure(unit: Unit, crash: Crash, holders: Sequence[tuple[str, int]] = ()) -> str:
    if is_lack_of_memory(crash):
        held = ", ".join(f"{holder} holds {format_size(size)}" for holder, size in holders)
        where = f" ({held})" if held and crash.lacked_local_gpu_memory else ""
        return f"free some memory or choose a smaller model{where}, then run {command('start', unit.name)}"
    if crash.cause is Cause.UNREACHABLE:
        return "check that machine and the network, and it will come back by itself"
    if crash.detail or crash.cause is Cause.CONFIG_ERROR:
        return describe_remedy(crash)
    if unit.previous_process and unit.previous_process.is_given_up:
        return unit.crashes.remedy
    return f"run {command('logs', unit.name)} to see why"


def is_lack_of_memory(crash: Crash) -> bool:
    return crash.cause.is_oom and crash.detail is not Detail.CUDA_DID_NOT_START


def reduction(unit: Unit) -> str:
    """As in "ran out of GPU memory; `-ub` lowered from 4096 to 1024"."""
    return f"{_why_reduced(unit)}; {changes(unit)}"


def changes(unit: Unit) -> str:
    return ", ".join(change for change, _ in _changes(unit)) or "settings lowered"


def advice_when_reduced(unit: Unit) -> str:
    stored, reset = unit.sizing.reduction, command("reset", unit.name)
    if stored and not stored.cause.is_oom:
        return f"fix that, then run {reset} to try its full size"
    return f"run `supervisorctl plan` to see what fits, or free some memory and run {reset}"


def _why_reduced(unit: Unit) -> str:
    stored = unit.sizing.reduction
    # An earlier release stored no reason, and kept a pressure only for a lack of GPU memory.
    unrecorded = "ran out of GPU memory" if unit.sizing.pressure else "crashed at its full size"
    reasons = stored.reasons if stored else (unrecorded,) * (unit.profile != FULL)
    return " and ".join((*reasons, *["started while others held GPU memory"] * unit.is_fit_reduced))


def _changes(unit: Unit) -> Iterator[tuple[str, str]]:
    """Each change to the unit's command, and what that costs if it is not plain."""
    profile, traits, stored = unit.profile, unit.traits, unit.sizing.reduction
    if profile.fallback:
        yield f'its fallback "{profile.fallback}" is in use', ""
    if profile.on_cpu:
        yield "the whole model moved to the CPU", "much slower"
    elif profile.offload:
        yield "part of the model moved to the CPU", "slower"
    elif profile.fit_target:
        raised = _from_to(_mib(traits.fit_target), profile.fit_target // MIB)
        yield f"`--fit-target` raised {raised} MiB", "slower, or a shorter context"
    elif unit.is_fit_reduced:
        yield "`--fit` gave it less of the GPU than usual", "slower, or a shorter context"
    if profile.context:
        full = traits.context or (stored.context if stored else None)
        yield f"context lowered {_from_to(full, profile.context, ',')} tokens", ""
    if profile.ubatch:
        full = (stored.ubatch if stored else None) or traits.ubatch
        yield f"`-ub` lowered {_from_to(full, profile.ubatch)}", "slower reading of prompts"
    if profile.mmproj_on_cpu:
        yield "the image projector moved to the CPU", "slower reading of images"
    if profile.draft_on_cpu:
        yield "the draft model moved to the CPU", "slower answers"
    if profile.expert_cache is not None:
        lowered = _from_to(_mib(traits.expert_cache), profile.expert_cache // MIB)
        yield f"`--moe-cache-mib` lowered {lowered}", "slower answers"
    if profile.cache_ram is not None:
        lowered = _from_to(_mib(traits.cache_ram), profile.cache_ram // MIB)
        yield f"`--cache-ram` lowered {lowered} MiB", "fewer conversations kept in RAM"


def _mib(size: int | None) -> int | None:
    return size and size // MIB


def _from_to(old: int | None, new: int, style: str = "") -> str:
    return f"from {old:{style}} to {new:{style}}" if old else f"to {new:{style}}"


# Notifications


def failed(unit: Unit, crash: Crash, holders: Sequence[tuple[str, int]] = ()) -> str:
    advice = _for_a_phone(advice_after_failure(unit, crash, holders))
    return f"{unit.name} has failed and cannot serve because it {what_happened(crash)}; {advice}{_quote(crash)}."


def crashed(name: str, crash: Crash, *, had_served: bool, is_looping: bool) -> str:
    what = "keeps crashing" if is_looping else "crashed" if had_served else "crashed while starting"
    if had_served:
        advice = f"it restarts by itself, but {_run('logs', name)} to see more"
    else:
        advice = f"it is tried again and may fail for good, so {_run('status', name)}"
    return f"{name} {what} because it {what_happened(crash)}; {advice}{_quote(crash)}."


def reduced(unit: Unit) -> str:
    costs = ", ".join(f"{change} ({cost})" if cost else change for change, cost in _changes(unit)) or changes(unit)
    return _for_a_phone(f"{unit.name} is serving, but it {_why_reduced(unit)}: {costs}; {advice_when_reduced(unit)}.")


def recovered(name: str, past: str) -> str:
    return f"{name} has recovered from {past} and is serving at full size; there is nothing to do."


def recovered_from_crash(name: str) -> str:
    return f"{name} has recovered from a crash and is serving again; {_run('logs', name)} to see why it crashed."


def warned(warning: WarningEvent) -> str:
    message = plain(warning.message, 2 * LONGEST_QUOTE).rstrip(".")
    advice = _run("doctor", warning.unit) if warning.unit else "run 'supervisorctl events --type warning'"
    return f"{warning.unit or 'llama-supervisor'} has a warning: {message}; {advice} to see more."


def _for_a_phone(text: str) -> str:
    return text.replace("`", "'")


def _run(verb: str, name: str) -> str:
    return f"run {_for_a_phone(command(verb, name))}"


def _quote(crash: Crash, longest: int = LONGEST_QUOTE) -> str:
    """An allocator's line tells an owner nothing that the reason has not."""
    lines = "" if is_lack_of_memory(crash) else plain(" | ".join(crash.evidence), longest)
    return f" (details: {lines})" if lines else ""
