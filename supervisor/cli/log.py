"""The daemon's own log of events: text on a terminal, and JSON anywhere else."""

import logging
import sys
from contextlib import suppress

import msgspec
import structlog

from supervisor.core.events import Event

_LEVELS = {"crash": logging.ERROR, "warning": logging.WARNING}

log = structlog.get_logger()


def set_up_log() -> None:
    on_terminal = sys.stderr.isatty()
    stamp = structlog.processors.TimeStamper(fmt="%H:%M:%S" if on_terminal else "iso", utc=not on_terminal)
    common: list[structlog.typing.Processor] = [structlog.processors.add_log_level, stamp]
    render: list[structlog.typing.Processor] = [
        structlog.processors.format_exc_info,
        structlog.dev.ConsoleRenderer(pad_event_to=8, sort_keys=False)
        if on_terminal
        else structlog.processors.JSONRenderer(lambda entry, **_: msgspec.json.encode(entry, enc_hook=repr).decode()),
    ]
    structlog.configure(
        processors=common + render,
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    libraries = logging.StreamHandler()
    formatter = structlog.stdlib.ProcessorFormatter
    libraries.setFormatter(formatter(foreign_pre_chain=common, processors=[formatter.remove_processors_meta, *render]))
    logging.basicConfig(handlers=[libraries], level=logging.WARNING)


def log_event(event: Event) -> None:
    fields = {name: value for name, value in msgspec.structs.asdict(event).items() if value is not None}
    del fields["time"]
    with suppress(OSError):  # a closed terminal or a full disk must not take the servers down
        log.log(_LEVELS.get(event.type, logging.INFO), event.type, **fields)
