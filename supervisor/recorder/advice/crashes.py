"""An incident as one of the doctor's findings."""

from supervisor.core import sentences
from supervisor.core.crash import Cause
from supervisor.core.error_codes import describe_crash
from supervisor.host.times import format_time
from supervisor.recorder.advice.rules import Finding, Severity
from supervisor.recorder.incidents import Incident

_GPU_MEMORY = "Lower -c or -ub, use a smaller quantisation, or close what else holds the GPU."
_FIXES: dict[str, str] = {
    **{cause: _GPU_MEMORY for cause in Cause if cause.is_oom},
    Cause.OOM_HOST: "Free some RAM, or lower -c or --cache-ram.",
    Cause.CONFIG_ERROR: "Correct the command or the file that the evidence names, and run `supervisorctl reload`.",
    Cause.KILLED: "Find what sent the signal; `journalctl -k` shows whether the machine ran out of RAM.",
    Cause.STALLED: "If the server was only slow, raise the unit's `stall`.",
    Cause.UNREACHABLE: "Check the other machine, and the network to it.",
}


def crash_finding(incident: Incident) -> Finding:
    rule = "failed" if incident.failures else "reduced" if incident.reductions else "crashed"
    severity: Severity = "error" if incident.failures and not incident.ready_time else "warning"
    ending = f" (exit {incident.exit})" if incident.exit else ""
    lines = incident.evidence[:1] if incident.cause.startswith("oom_") else incident.evidence  # the rest only repeat it
    evidence = ": ".join(filter(None, [incident.cause + ending, " | ".join(lines)]))
    if not incident.crashes:
        story = f"It started reduced at {format_time(incident.last_time)}."
        return Finding(rule, incident.unit, severity, story, incident.evidence[0], f"Try to {incident.remedy}.")
    # For an error that the daemon found itself, such as a missing file, the server may have printed nothing.
    found_by_daemon = incident.cause == Cause.CONFIG_ERROR and not incident.exit
    logs = "" if found_by_daemon else f"{sentences.command('logs', incident.unit)} has the output of its last crash."
    fix = " ".join(filter(None, [_FIXES.get(incident.cause), logs]))
    return Finding(rule, incident.unit, severity, _story(incident), evidence, fix)


def _story(incident: Incident) -> str:
    first, last = format_time(incident.first_time), format_time(incident.last_time)
    when = f"at {last}" if incident.crashes == 1 else f"{incident.crashes} times from {first} to {last}"
    sentences = [f"It crashed {when}: it {describe_crash(incident.cause)}; {incident.remedy}."]
    if incident.reduced_time:
        sentences.append(f"It was reduced to {incident.reduced_to} at {format_time(incident.reduced_time)}.")
    if incident.failed_time:
        sentences.append(f"It failed at {format_time(incident.failed_time)}.")
    if incident.ready_time:
        sentences.append(f"It was ready again at {format_time(incident.ready_time)}.")
    return " ".join(sentences)
