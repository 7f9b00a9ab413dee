"""Why a ggml program died, or will not answer again, judged from its log and its exit."""

import re
from collections import deque
from typing import NamedTuple

from supervisor.core.crash import Cause, Crash
from supervisor.engines.crash_signs import Sign, course_in, failed_bytes, failed_device, trouble_in
from supervisor.engines.logline import Author, Framing

EVIDENCE_LINES = 4
EVIDENCE_WIDTH = 300
_FINDINGS_PER_SIGN = 3
_RECENT_LINES = 16
_FAILED_BATCHES_WHEN_BROKEN = 2

_STOP_SIGNALS = frozenset({"SIGTERM", "SIGINT", "SIGHUP"})
_LAUNCHER_EXITS = frozenset({"126", "127"})

_STAGES = {Sign.NO_WEIGHTS: Cause.OOM_WEIGHTS, Sign.NO_KV: Cause.OOM_KV, Sign.NO_COMPUTE: Cause.OOM_COMPUTE}
_SHORTAGES = frozenset({Sign.ALLOCATOR, Sign.NO_GRAPH, Sign.NO_SCRATCH, Sign.METAL_EXHAUSTED})
_MEMORY = frozenset({*_STAGES, *_SHORTAGES, Sign.NO_HOST_MEMORY})
_LATCHED = frozenset({Sign.METAL_EXHAUSTED, Sign.DEVICE_LOST})
_ABORTS = frozenset({Sign.ABORT, Sign.BACKEND_ABORT, Sign.ABORT_DETAIL, Sign.NULL_BUFFER})
_FAULTS = frozenset({Sign.DEVICE_LOST, Sign.FAULT, Sign.BATCH_FAILED})
_REFUSALS = frozenset({Sign.MISCONFIGURED, Sign.LOAD_FAILED, Sign.NOT_RUNNABLE})

# Whisper names the upload, and an exception may go on to quote a prompt or an answer unless a driver threw it.
_QUOTATION = re.compile(
    r"((?:what\(\):|\(\) failed:|\(\): processing) ++(?!vk::|std::|\w+ backend failed|Native API|UR )[^:'\"]*)[:'\"].*"
)
_PLAIN_STATUS = re.compile(r"(?:srv |slot |(?:main|operator\(\)|[a-z]+_\w+): )[^'\"{]*$")


class _Finding(NamedTuple):
    sign: Sign
    text: str
    certain: bool
    """False if a client could have written the line."""

    @property
    def is_abort(self) -> bool:
        # An uncaught exception has the sign of what was thrown.
        return self.certain and (self.sign in _ABORTS or "terminate called" in self.text)


class CrashReader:
    """Holds the signs of trouble since the program last showed that it was carrying on."""

    def __init__(self) -> None:
        self._framing = Framing()
        self._findings: list[_Finding] = []
        self._overtaken: list[_Finding] = []
        """An abort that a success came after. Only the exit tells whether that line had been waiting in the queue."""
        self._load_shortage: _Finding | None = None
        """The allocator's last complaint before any client. Written at once, it can overtake the log of the load."""
        self._recent: deque[str] = deque(maxlen=_RECENT_LINES)
        self._serving = False
        self._has_had_clients = False
        self._excused = False
        self._failed_batches = 0
        self._failed_tasks = 0
        self._projector_line: str | None = None
        self._projector_shortage: list[_Finding] = []
        self._projector_proven = False

    def feed(self, line: str) -> None:
        """Take the next line, free of ANSI codes."""
        self.read(*self._framing.split(line))

    def read(self, text: str, author: Author) -> None:
        """As `feed`, for a caller that has split the line itself."""
        if author is Author.CLIENT or not text:
            return
        certain = author is Author.PROGRAM
        if "()" in text:
            text = _QUOTATION.sub(r"\1", text).rstrip()
        if certain:
            self._recent.append(text)
        trouble = trouble_in(text)
        # Vulkan gives the reason for a harmless failure on a line of its own.
        excused = self._excused and text.startswith("ggml_vulkan: vk::")
        self._excused = trouble is Sign.HARMLESS
        if trouble and not excused:
            self._note(_Finding(trouble, text, certain))
        elif certain and (course := course_in(text)):
            self._follow(course, text)

    @property
    def broken(self) -> bool:
        """Whether the program, though it may live on, will never answer again."""
        # One failed batch fails every task in it, so tasks count only where batches go unreported.
        failures = self._failed_batches or self._failed_tasks
        is_latched = any(finding.certain and finding.sign in _LATCHED for finding in self._findings)
        return failures >= _FAILED_BATCHES_WHEN_BROKEN or is_latched

    def verdict(self, ending: str | None) -> Crash | None:
        """`ending` is a code, a signal's name, or None if it is unknown or yet to come. None if nothing was fatal."""
        doomed = self.broken or self._is_aborting
        if ending in _STOP_SIGNALS and not doomed:
            return Crash(Cause.KILLED, ending, self._last_words())
        if ending == "0" and self._has_had_clients and not doomed:
            return None
        findings = self._findings_that_explain(ending)
        if cause := self._cause(findings):
            return _crash(Cause.KILLED if cause is Cause.UNKNOWN and ending == "SIGKILL" else cause, ending, findings)
        if ending is None or ending == "0":
            return None
        if ending == "SIGSEGV" and self._serving and self._projector_line and not self._projector_proven:
            # A projector that got no compute buffer says little or nothing, and falls over on its first image.
            shortage = [*self._projector_shortage, _Finding(Sign.NO_GRAPH, self._projector_line, certain=True)]
            return _crash(Cause.OOM_MMPROJ, ending, shortage)
        if ending == "SIGSEGV" and self._load_shortage:
            return _crash(Cause.UNKNOWN, ending, [self._load_shortage])
        return Crash(Cause.KILLED if ending == "SIGKILL" else Cause.UNKNOWN, ending, self._last_words())

    def _note(self, finding: _Finding) -> None:
        sign = finding.sign
        if sign is Sign.HARMLESS or (self._serving and sign in _REFUSALS):
            return
        if sign is Sign.ALLOCATOR and not self._has_had_clients:
            self._load_shortage = finding
        if sign is Sign.RETRYING:
            self._carry_on()
        elif sign is Sign.FIT_GAVE_UP:
            # Fit's dry run can fail where the real load works. A bad setting or file is bad for both.
            self._findings = [kept for kept in self._findings if kept.sign is Sign.MISCONFIGURED]
        else:
            if sign is Sign.BATCH_FAILED and finding.certain:
                of_task = "send_error" in finding.text
                self._failed_tasks += of_task
                self._failed_batches += not of_task
            alike = [kept for kept in self._findings if kept.sign is sign]
            if len(alike) < _FINDINGS_PER_SIGN and finding not in alike:
                self._findings.append(finding)

    def _follow(self, course: Sign, text: str) -> None:
        match course:
            case Sign.LOADING:
                self._start_afresh()
                self._serving = self._projector_proven = False
                self._projector_shortage, self._overtaken = [], []
            case Sign.READY | Sign.WORKING:
                self._serving = self._has_had_clients = True
                self._load_shortage = None
                self._carry_on()
            case Sign.SUCCEEDED:
                if self._is_aborting:
                    self._overtaken = self._findings.copy()
                self._start_afresh()
            case Sign.RETRYING:
                self._carry_on()
            case Sign.LEAVING:
                self._serving = False
            case Sign.PROJECTOR_BUSY:
                self._projector_line = text
            case Sign.PROJECTOR_DONE:
                self._projector_proven = self._serving
                if not self._serving:
                    self._projector_shortage = [kept for kept in self._findings if kept.sign in _SHORTAGES]
                self._projector_line = None

    def _carry_on(self) -> None:
        # An abort is written at once, so it can overtake cheerful lines that were still queued.
        if not self._findings or not (self.broken or self._is_aborting):
            self._findings.clear()
            self._projector_line = None

    def _start_afresh(self) -> None:
        self._findings.clear()
        self._failed_batches = self._failed_tasks = 0
        self._projector_line = None

    @property
    def _is_aborting(self) -> bool:
        return any(finding.is_abort for finding in self._findings)

    def _findings_that_explain(self, ending: str | None) -> list[_Finding]:
        def explains(finding: _Finding) -> bool:
            if finding.sign is Sign.NOT_RUNNABLE:
                return ending in _LAUNCHER_EXITS or (ending is None and "shared libraries" in finding.text)
            if ending == "SIGKILL" and finding.sign in _REFUSALS:
                return False
            # Only the message of an abort, or of SYCL's exit(1), is both fatal and written past the logger.
            return finding.certain or ending in (None, "SIGABRT", "1")

        overtaken = self._overtaken if ending == "SIGABRT" else []
        return list(filter(explains, overtaken + self._findings))

    def _cause(self, findings: list[_Finding]) -> Cause | None:
        signs = {finding.sign for finding in findings}
        if signs & _MEMORY:
            return self._stage(signs)
        if signs & _FAULTS:
            return Cause.CRASH_OTHER
        if Sign.MISCONFIGURED in signs:
            return Cause.CONFIG_ERROR
        if signs & {Sign.ABORT, Sign.NULL_BUFFER}:
            return Cause.CRASH_OTHER
        if signs & _REFUSALS:
            return Cause.CONFIG_ERROR
        return Cause.UNKNOWN if Sign.BACKEND_ABORT in signs else None

    def _stage(self, signs: set[Sign]) -> Cause:
        for sign, cause in _STAGES.items():
            if sign in signs:
                return Cause.OOM_RUNTIME if self._serving and cause is Cause.OOM_COMPUTE else cause
        if Sign.NO_HOST_MEMORY in signs:
            return Cause.OOM_HOST
        if self._projector_line or (Sign.NULL_BUFFER in signs and Sign.NO_GRAPH not in signs and not self._serving):
            return Cause.OOM_MMPROJ
        if self._serving or signs & {Sign.NO_SCRATCH, Sign.METAL_EXHAUSTED}:
            return Cause.OOM_RUNTIME
        if Sign.NO_GRAPH in signs:
            return Cause.OOM_COMPUTE
        return self._stage_of_refusal() or Cause.UNKNOWN

    def _stage_of_refusal(self) -> Cause | None:
        """Which file's weights were being loaded, where the loader does not call its failure a lack of memory."""
        refusals = " ".join(finding.text for finding in self._findings if finding.sign is Sign.MISCONFIGURED)
        if "multimodal" in refusals or "CLIP" in refusals:
            return Cause.OOM_MMPROJ
        return Cause.OOM_WEIGHTS if "error loading model" in refusals else None

    def _last_words(self) -> tuple[str, ...]:
        # Until there are clients no line can hold a prompt, and a wrapper's own complaint may be the only clue.
        safe = [text for text in self._recent if not self._has_had_clients or _PLAIN_STATUS.match(text)]
        return tuple(text[:EVIDENCE_WIDTH] for text in safe[-2:])


def _crash(cause: Cause, ending: str | None, findings: list[_Finding]) -> Crash:
    if not any(finding.sign in _MEMORY for finding in findings):
        return Crash(cause, ending, _evidence(findings))
    lines = [finding.text for finding in findings]
    device = "CPU" if cause is Cause.OOM_HOST else failed_device(lines)
    return Crash(cause, ending, _evidence(findings), device, failed_bytes(lines))


def _evidence(findings: list[_Finding]) -> tuple[str, ...]:
    """The first line of each kind before any second one, and those that give no reason last; in printed order."""
    telling = [finding for finding in findings if finding.sign is not Sign.LOAD_FAILED] or findings

    def rank(index: int) -> tuple[int, bool]:
        sign = telling[index].sign
        return sum(earlier.sign is sign for earlier in telling[:index]), sign not in _MEMORY

    chosen = sorted(sorted(range(len(telling)), key=rank)[:EVIDENCE_LINES])
    return tuple(dict.fromkeys(telling[index].text.lstrip(".")[:EVIDENCE_WIDTH] for index in chosen))
