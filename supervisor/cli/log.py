"""The daemon's own log of events: text on a terminal, and JSON anywhere else."""

import asyncio
import logging
import os
import syslog
from typing import Any

import msgspec
import structlog
from structlog.typing import EventDict, Processor

from supervisor.core.events import CrashEvent, Event, StateEvent, WarningEvent
from supervisor.core.lifecycle import State
from supervisor.host.stderr import DESCRIPTOR, STDERR, is_the_journal
from supervisor.runtime.bus import Bus

_JOURNAL_PRIORITIES = {"info": syslog.LOG_INFO, "warning": syslog.LOG_WARNING}

log = structlog.get_logger()


def set_up_log() -> None:
    on_terminal = os.isatty(DESCRIPTOR)
    stamp = structlog.processors.TimeStamper(fmt="%Y-%m-%d %H:%M:%S" if on_terminal else "iso", utc=not on_terminal)
    to_text: Processor = (
        structlog.dev.ConsoleRenderer(pad_event_to=8, sort_keys=False)
        if on_terminal
        else structlog.processors.JSONRenderer(lambda entry, **_: msgspec.json.encode(entry, enc_hook=repr).decode())
    )

    def render(logger: Any, method: str, entry: EventDict) -> str:
        return f"{prefixes.get(entry['level'], prefixes['error'])}{to_text(logger, method, entry)!s}"

    def describe_gap(lines: int) -> str:
        entry = {"event": "log_dropped", "lines": lines, "level": "warning"}
        return render(None, "warning", stamp(None, "warning", entry)) + "\n"

    STDERR.install(describe_gap)
    prefixes = {level: journal_prefix(level) for level in ("info", "warning", "error")}
    common: list[Processor] = [structlog.processors.add_log_level, stamp]
    last: list[Processor] = [structlog.processors.format_exc_info, render]
    structlog.configure(
        processors=common + last,
        logger_factory=structlog.WriteLoggerFactory(STDERR),  # type: ignore[arg-type]
        cache_logger_on_first_use=True,
    )
    libraries = logging.StreamHandler(STDERR)
    formatter = structlog.stdlib.ProcessorFormatter
    libraries.setFormatter(formatter(foreign_pre_chain=common, processors=[formatter.remove_processors_meta, *last]))
    logging.basicConfig(handlers=[libraries], level=logging.WARNING)


def journal_prefix(level: str) -> str:
    """What a line starts with so that systemd's journal gives it that priority; empty if the log goes elsewhere."""
    return f"<{_JOURNAL_PRIORITIES.get(level, syslog.LOG_ERR)}>" if is_the_journal() else ""


def log_events(bus: Bus) -> None:
    """Logs every event from now on, and publishes one warning if the log begins to lose lines."""
    has_warned = False

    def log_event(event: Event) -> None:
        nonlocal has_warned
        fields = {name: value for name, value in msgspec.structs.asdict(event).items() if value is not None}
        del fields["time"]
        log.log(_level(event), event.type, **fields)
        if STDERR.dropped_lines and not has_warned:
            has_warned = True
            message = "nothing takes the daemon's stderr, so log lines are dropped; `supervisorctl events` has them all"
            # Not at once, or the other listeners would get it before the event that is being published.
            asyncio.get_running_loop().call_soon(lambda: bus.warn("log_dropped", message))

    bus.listen(log_event)


def _level(event: Event) -> int:
    match event:
        case CrashEvent() | StateEvent(state=State.FAILED):
            return logging.ERROR
        case WarningEvent():
            return logging.WARNING
    return logging.INFO
