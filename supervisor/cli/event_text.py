"""An event as a line in a terminal."""

from supervisor.cli.show import Json, printable
from supervisor.host.times import format_time


def event_line(event: Json) -> str:
    clock = f"{format_time(event['time'])} " if event["time"] else ""
    unit = f"{event['unit']}  " if event["unit"] else ""
    return printable(f"{clock}{event['type']:<8} {unit}{_event_text(event)}")


def _event_text(event: Json) -> str:
    match event:
        case {"type": "state", "state": state, "why": why}:
            return f"{state}: {why}"
        case {"type": "crash", "cause": cause, "exit": ending, "evidence": evidence, "remedy": remedy}:
            return f"{cause}{f' (exit {ending})' if ending else ''}: {' | '.join(evidence)} -> {remedy}"
        case {"type": "warning", "message": message}:
            return str(message)
        case {"type": "request", "route": route, "status": status, "error": error}:
            return f"{route} {status} in {event['end_time'] - event['start_time']:.2f} s {error or ''}".rstrip()
    details = {key: value for key, value in event.items() if key not in ("id", "time", "type", "unit")}
    return " ".join(f"{key}={value}" for key, value in details.items() if value is not None)
