"""Diagnoses a saved or pasted log as the daemon would a live one."""

import re
import signal
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from supervisor.core.crash import Cause, Crash
from supervisor.core.diagnosis import by_projection
from supervisor.core.events import Event
from supervisor.engines.llama.log import LlamaLog
from supervisor.engines.logline import LONGEST_LINE, strip_ansi

MOST_EVENTS = 1000
_ALIVE = "alive"
_SHELL_SIGNAL_BASE = 128

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_ISO_TIME = rf"\d{{4}}-\d\d-\d\d[T ]{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?"
_JOURNAL_TIME = rf"(?:\S{{3,5}} +\d\d? {_CLOCK}|(?:\w{{3}} )?{_ISO_TIME}(?: [A-Z]{{3,5}})?|\[ *\d+\.\d+\])"
_COLLECTOR_PREFIX = re.compile(
    rf"(?:{_JOURNAL_TIME} \S+ (?P<sender>[^\s\[:]+)(?:\[\d+\]|(?<=kernel)): ?)?"  # journalctl, syslog
    r"(?:[\w.-]+ +\| ?)?"  # docker compose
    rf"(?:\[?{_ISO_TIME}\]?(?: std(?:out|err) [FP])?(?: \|)?(?: |$))?"  # docker logs -t, Kubernetes
    r"(?:\[ *\d+\] )?"  # llama-server as a router
)
_SYSTEMD_EXIT = re.compile(r"\S+: Main process exited, code=(?:exited, status=(\d{1,3})|\w+, status=\d+/([A-Z]+))")
_PRINTED_ONCE_AT_START = re.compile(r"system_info: n_threads|\(adjust with the `-lv N`")
_SERVER_LINE = re.compile(r"\b(?:srv|slot) ")
_SHELL_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Killed": "SIGKILL",
    "Illegal instruction": "SIGILL",
    "Bus error": "SIGBUS",
}
_SHELL_EXIT = re.compile(rf"(?:\S+: line \d+: +\d+ )?({'|'.join(_SHELL_SIGNALS)})(?:$|  | \(core|: \d)")


class Explanation(msgspec.Struct):
    crash: Crash | None
    """Of the last run in the log."""
    earlier_crash: Crash | None
    """The latest of those before it."""
    events: list[Event]
    """The newest `MOST_EVENTS`, oldest first."""


class _DockerRecord(msgspec.Struct):
    log: str


class _Run:
    """One life of the server. A journal or `supervisorctl logs` may hold several."""

    def __init__(self) -> None:
        self.log = LlamaLog()
        self.logged_exit: str | None = None
        self.banners: set[str] = set()

    def crash(self, ending: str | None) -> Crash | None:
        crash = self.log.crashes.verdict(ending or self.logged_exit)
        return crash and by_projection(crash, self.log.observed)


def explain(lines: Iterable[str], typed_exit: str | None) -> Explanation:
    """Read a whole log.

    `typed_exit` is how its last run ended: a code, a signal, "alive", or None to go by the lines alone. Raises
    ValueError if it is none of these.
    """
    given = None if typed_exit is None else _parse_exit(typed_exit)
    run, earlier_crash = _Run(), None
    events: deque[Event] = deque(maxlen=MOST_EVENTS)
    for line in lines:
        sender, text = _strip_collector_prefix(line)
        if banner := _PRINTED_ONCE_AT_START.search(text[:LONGEST_LINE]):
            if banner[0] in run.banners:
                events.extend(run.log.close())
                run, earlier_crash = _Run(), run.crash(None) or earlier_crash
            run.banners.add(banner[0])
        if ending := _reported_exit(text):
            run.logged_exit = ending
        elif sender != "systemd":
            events.extend(run.log.feed(text))
            if run.logged_exit and _SERVER_LINE.search(text):
                earlier_crash, run.logged_exit = run.crash(None) or earlier_crash, None
    events.extend(run.log.close())
    if given != _ALIVE:
        return Explanation(run.crash(given), earlier_crash, list(events))
    crash = run.log.crashes.verdict(None)
    return Explanation(crash if crash and crash.cause is not Cause.UNKNOWN else None, earlier_crash, list(events))


def _parse_exit(typed: str) -> str:
    word = typed.strip().upper()
    if word == _ALIVE.upper():
        return _ALIVE
    if (name := "SIG" + word.removeprefix("SIG")) in signal.Signals.__members__:
        return signal.Signals[name].name
    if re.fullmatch(r"-?[0-9]{1,3}", word):
        code = int(word)
        # Python reports a signal as its negative, and a shell as 128 more.
        number = -code if code < 0 else code - _SHELL_SIGNAL_BASE
        if number in set(signal.Signals):
            return signal.Signals(number).name
        if 0 <= code <= 255:
            return str(code)
    raise ValueError(f"{typed!r} is not an exit: give a code from 0 to 255, a signal such as SIGSEGV, or 'alive'")


def _strip_collector_prefix(line: str) -> tuple[str | None, str]:
    """Returns the sender that a journal names, if any, and the line as the program printed it."""
    line = line.replace("\0", "").lstrip("\ufeff\ufffd")  # PowerShell saves a log as UTF-16
    if line.startswith('{"log":'):
        with suppress(ValueError, RecursionError):
            line = msgspec.json.decode(line, type=_DockerRecord).log
    line = strip_ansi(line).rstrip("\r\n")
    prefix = _COLLECTOR_PREFIX.match(line[:LONGEST_LINE])
    return (prefix["sender"], line[prefix.end() :]) if prefix else (None, line)


def _reported_exit(text: str) -> str | None:
    """The exit that systemd or a shell reports on this line."""
    if found := _SYSTEMD_EXIT.match(text):
        return found[1] or f"SIG{found[2]}"
    found = _SHELL_EXIT.match(text)
    return _SHELL_SIGNALS[found[1]] if found else None
