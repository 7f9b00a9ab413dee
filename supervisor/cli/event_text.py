"""An event as a sentence in a terminal."""

import shlex

from supervisor.cli.layout import paragraph, printable, shortened
from supervisor.cli.show import Json
from supervisor.core.error_codes import describe_crash, describe_error, has_failed
from supervisor.core.quantities import MIB, format_duration, format_size
from supervisor.host.times import format_time

NOTABLE_TYPES = "state,crash,profile,warning,request,job,cache,lease,reload"
"""All but the measurements, which come by the dozen."""

_STATES = {
    "draining": "takes no new requests",
    "stopping": "is shutting down",
}
_BUFFERS = {"model": "weights", "kv": "KV cache", "compute": "compute buffer", "output": "output buffer"}
_LEASE_CHANGES = {
    "granted": "was granted",
    "released": "has ended",
    "lapsed": "has ended, because it was not renewed",
    "withdrawn": "was withdrawn",
    "conflict": "was refused for lack of room",
    "queue_timeout": "was refused after it had waited for `queue_timeout`",
    "shutting_down": "has ended, because the daemon is shutting down",
}
_RELOAD_CHANGES = {
    "added": "added",
    "changed": "changed",
    "removed": "removed",
    "needs_restart": "restart the daemon to apply",
}


def event_line(event: Json) -> str:
    """One line, which is cut if it is too long."""
    return shortened(printable(_clock(event) + _sentence(event)))


def event_paragraph(event: Json, *, with_evidence: bool = False) -> str:
    """The whole sentence, and for a crash perhaps the server's own lines."""
    indent = len(_clock(event)) or 2
    evidence = [paragraph(f"{' ' * indent}> {line}", indent + 2) for line in event.get("evidence", ()) if with_evidence]
    return "\n".join([paragraph(_clock(event) + _sentence(event), indent), *evidence])


def _clock(event: Json) -> str:
    return f"{format_time(event['time'])} " if event["time"] else ""


def _sentence(event: Json) -> str:
    return f"{_clause(event, event['unit'] or 'The server').rstrip('.')}."


def _clause(event: Json, unit: str) -> str:
    match event:
        case {"type": "state", "state": state, "why": why}:
            return _state(unit, state, why)
        case {"type": "crash", "cause": cause, "remedy": remedy}:
            return f"{unit} {describe_crash(cause)}; {remedy}"
        case {"type": "profile"}:
            return _profile(event, unit)
        case {"type": "warning", "unit": name, "message": message}:
            return (
                f"Warning: {message}" if not name or message.startswith(f"{name} ") else f"Warning: {name}: {message}"
            )
        case {"type": "request"}:
            return _request(event, unit)
        case {"type": "job", "seconds": seconds}:
            return f"{unit} ended a job after {_duration(seconds)}"
        case {"type": "cache", "action": "skipped", "tokens": tokens}:
            return f"{unit} did not save a conversation of {tokens:,} tokens, because reading it again is quicker"
        case {"type": "cache", "action": action, "tokens": tokens, "seconds": seconds}:
            return f"{unit} {action} a conversation of {tokens:,} tokens in {_duration(seconds)}"
        case {"type": "lease", "lease": lease, "change": change, "gpu": gpu, "memory_bytes": size, "note": note}:
            holder, amount = f" ({note})" * bool(note), "all" if size is None else format_size(size)
            return f"Lease {lease}{holder} for {amount} of GPU {gpu} {_LEASE_CHANGES.get(change, 'has ended')}"
        case {"type": "reload"}:
            changes = (f"{words} {', '.join(event[key])}" for key, words in _RELOAD_CHANGES.items() if event[key])
            return f"The config was reloaded: {'; '.join(changes) or 'no unit changed'}"
    return _measurement(event, unit)


def _measurement(event: Json, unit: str) -> str:
    match event:
        case {"type": "buffer", "kind": kind, "device": device, "size_bytes": size}:
            return f"{unit} took {size / MIB:,.1f} MiB on {device} for its {_BUFFERS.get(kind, kind)}"
        case {"type": "progress", "phase": phase, "tokens": tokens, "tps": speed}:
            return f"{unit} has {'read' if phase == 'prefill' else 'generated'} {_tokens(tokens, speed)} so far"
        case {"type": "perf", "prompt_tokens": read, "completion_tokens": generated}:
            reading, generating = _tokens(read, event["prompt_tps"]), _tokens(generated, event["completion_tps"])
            return f"{unit} read {reading} and generated {generating}"
    return f"{unit} has a {event['type']} event, which --json shows"  # from a later release


def _state(unit: str, state: str, why: str) -> str:
    """The crash that leads to backoff or failed has a line of its own, which says why."""
    if state == "backoff":
        return f"{unit} will be started again"
    if state == "failed":
        return f"{unit} has failed and cannot serve; `supervisorctl logs {shlex.quote(unit)}` has its output"
    return f"{unit} {_STATES.get(state, f'is {state}')}" + f": {why}" * bool(why)


def _profile(event: Json, unit: str) -> str:
    if not event["reduced"]:
        return f"{unit} is back at its full size"
    sizes = [f"{flag} {event[key]}" for flag, key in (("-c", "context"), ("-ub", "ubatch")) if event[key]]
    return f"{unit} is reduced to the profile {event['name']}" + f", with {' and '.join(sizes)}" * bool(sizes)


def _request(event: Json, unit: str) -> str:
    took, status = _duration(event["end_time"] - event["start_time"]), event["status"]
    if has_failed(status, event["stop_reason"]):
        return f"A request to {unit} failed after {took} ({status}): {describe_error(event['error'], status)}"
    tokens = f" with {event['completion_tokens']:,} tokens" if event["completion_tokens"] else ""
    return f"{unit} answered {event['route']}{tokens} in {took}"


def _tokens(count: int, speed: float | None) -> str:
    return f"{count:,} tokens" + (f" at {speed:,.1f} t/s" if speed else "")


def _duration(seconds: float) -> str:
    return format_duration(max(round(seconds, 3), 0.001))
