"""Why a ggml program died, or will not answer again, judged from its log and its exit."""

import re
from collections import deque
from itertools import dropwhile

from msgspec.structs import replace

from supervisor.core.crash import Cause, Crash, Detail
from supervisor.engines import crash_signs
from supervisor.engines.crash_signs import Sign, corrupts_slots, cuda_did_not_start, detail_in, progress_in, trouble_in
from supervisor.engines.evidence import EVIDENCE_LINES, EVIDENCE_WIDTH, Finding, choose_evidence, non_routine_lines
from supervisor.engines.logline import Author, Framing

_FINDINGS_PER_SIGN = 3
_RECENT_LINES = 2
_FAILED_BATCHES_WHEN_BROKEN = 2

_STOP_SIGNALS = frozenset({"SIGTERM", "SIGINT", "SIGHUP"})
_LAUNCHER_EXITS = frozenset({"126", "127"})

_STAGES = {Sign.OOM_WEIGHTS: Cause.OOM_WEIGHTS, Sign.OOM_KV: Cause.OOM_KV, Sign.OOM_COMPUTE: Cause.OOM_COMPUTE}
_OOM_WITHOUT_STAGE = frozenset({Sign.ALLOCATOR, Sign.OOM_GRAPH, Sign.OOM_SCRATCH, Sign.OOM_METAL})
_OOM = frozenset({*_STAGES, *_OOM_WITHOUT_STAGE, Sign.OOM_HOST})
_PERMANENT = frozenset({Sign.OOM_METAL, Sign.DEVICE_LOST})
_ABORTS = frozenset({Sign.ABORT, Sign.BACKEND_ABORT, Sign.ABORT_DETAIL, Sign.NULL_BUFFER})
_FAULTS = frozenset({Sign.DEVICE_LOST, Sign.FAULT, Sign.BATCH_FAILED, Sign.DRIVER_OOM})
_LOAD_ERRORS = frozenset({Sign.MISCONFIGURED, Sign.LOAD_FAILED, Sign.NOT_RUNNABLE})
_ONLY_WHILE_LOADING = _LOAD_ERRORS | {Sign.OTHER_ERROR, Sign.DOWNLOAD_FAILED}

_ABORT_MESSAGE = re.compile(r"\S+\.(?:c|cpp|cu|cuh|h|hpp|m):\d+: |terminate called|current device: -?\d+, in")
# Whisper names the upload, and an exception may go on to quote a prompt or an answer unless a driver threw it.
_QUOTATION = re.compile(
    r"((?:what\(\):|\(\) failed:|\(\): processing) ++(?!vk::|std::|\w+ backend failed|Native API|UR )[^:'\"]*)[:'\"].*"
)


def _may_come_of_having_no_gpu(crash: Crash) -> bool:
    if crash.cause.is_oom:
        return not crash.on_gpu
    names_cuda = any("invalid device: CUDA" in line or cuda_did_not_start(line) for line in crash.evidence)
    return crash.cause is Cause.UNKNOWN or (names_cuda and crash.cause in (Cause.CONFIG_ERROR, Cause.CRASH_OTHER))


class CrashReader:
    """Holds the signs of trouble since the program last logged normal progress."""

    def __init__(self) -> None:
        self._framing = Framing()
        self._findings: list[Finding] = []
        self._abort_before_success: list[Finding] = []
        """Kept in case the exit is SIGABRT: aborts bypass the logger's queue, so the success may be older."""
        self._load_oom: Finding | None = None
        """The allocator's last error before serving. It is unbuffered, so it can appear ahead of the load's lines."""
        self._failed_download: Finding | None = None
        self._other_errors: deque[Finding] = deque(maxlen=_FINDINGS_PER_SIGN)
        """Unclassified errors since the last ordinary line."""
        self._recent: deque[str] = deque(maxlen=_RECENT_LINES)
        self._serving = False
        self._has_had_clients = False
        self._after_harmless = False
        self._has_corrupt_slots = False
        self._is_loading_draft = False
        self._failed_batches = 0
        self._failed_tasks = 0
        self._projector_line: str | None = None
        self._projector_oom: list[Finding] = []
        self._projector_has_run = False
        self.cuda_failure: str | None = None
        """The line in which CUDA refused to start. The program may go on without it."""
        self._has_served_without_cuda = False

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
        if certain and cuda_did_not_start(text):
            self.cuda_failure, self._has_served_without_cuda = text[:EVIDENCE_WIDTH], False
        trouble = trouble_in(text)
        # Vulkan gives the reason for a harmless failure on a line of its own.
        is_harmless = self._after_harmless and text.startswith("ggml_vulkan: vk::")
        self._after_harmless = trouble is Sign.HARMLESS
        self._has_corrupt_slots |= certain and trouble is not None and corrupts_slots(text, trouble)
        if trouble and not is_harmless:
            self._note_trouble(Finding(trouble, text, certain))
        else:
            self._other_errors.clear()
        if certain and trouble in (None, Sign.OTHER_ERROR) and (progress := progress_in(text)):
            self._note_progress(progress, text)

    @property
    def broken(self) -> bool:
        """Whether the program, though it may live on, will never give a right answer again."""
        # One failed batch fails every task in it, so tasks count only where batches go unreported.
        failures = self._failed_batches or self._failed_tasks
        is_permanent = any(finding.certain and finding.sign in _PERMANENT for finding in self._findings)
        return failures >= _FAILED_BATCHES_WHEN_BROKEN or is_permanent or self._has_corrupt_slots

    def verdict(self, ending: str | None) -> Crash | None:
        """Returns None if nothing was fatal. `ending` is an exit code, a signal's name, or None if not known yet."""
        crash = self._judge(ending)
        if not (crash and self.cuda_failure and _may_come_of_having_no_gpu(crash)):
            return crash
        cause = Cause.CRASH_OTHER if crash.cause is Cause.UNKNOWN else crash.cause
        evidence = tuple(dict.fromkeys((self.cuda_failure, *crash.evidence)))[:EVIDENCE_LINES]
        return replace(crash, cause=cause, evidence=evidence, detail=Detail.CUDA_DID_NOT_START)

    def _judge(self, ending: str | None) -> Crash | None:
        is_fatal = self.broken or self._is_aborting
        if ending in _STOP_SIGNALS and not is_fatal:
            return Crash(Cause.KILLED, ending, self._recent_evidence())
        if ending == "0" and self._has_had_clients and not is_fatal:
            return None
        findings = self._findings_that_explain(ending)
        mismatches = [finding for finding in findings if finding.sign is Sign.WRONG_BUILD]
        has_other_reason = ending == "SIGKILL" or any(finding.sign in _OOM for finding in findings)
        if (mismatches and not has_other_reason) or ending == "SIGILL":
            evidence = choose_evidence(mismatches) or (*self._recent_evidence(), "Illegal instruction")
            return Crash(Cause.CONFIG_ERROR, ending, evidence, detail=Detail.WRONG_BUILD)
        if cause := self._cause(findings):
            was_killed = cause is Cause.UNKNOWN and ending == "SIGKILL"
            return self._crash(Cause.KILLED if was_killed else cause, ending, findings)
        if ending is None or ending == "0":
            return None
        if ending == "SIGSEGV" and self._serving and self._projector_line and not self._projector_has_run:
            # A projector that got no compute buffer logs little or nothing, and crashes on its first image.
            oom = [*self._projector_oom, Finding(Sign.OOM_GRAPH, self._projector_line, certain=True)]
            return self._crash(Cause.OOM_MMPROJ, ending, oom)
        if ending == "SIGSEGV" and self._load_oom:
            return self._crash(Cause.UNKNOWN, ending, [self._load_oom])
        return Crash(Cause.KILLED if ending == "SIGKILL" else Cause.UNKNOWN, ending, self._recent_evidence())

    def _note_trouble(self, finding: Finding) -> None:
        sign = finding.sign
        if sign is Sign.HARMLESS or (self._serving and sign in _ONLY_WHILE_LOADING):
            return
        if sign is Sign.OTHER_ERROR:
            self._other_errors.append(finding)
            return
        if sign is Sign.DOWNLOAD_FAILED:
            self._failed_download = self._failed_download or finding
            return
        if sign in (Sign.MISCONFIGURED, Sign.LOAD_FAILED) and not self._has(Sign.LOAD_FAILED, Sign.OTHER_ERROR):
            self._findings += self._other_errors
        self._other_errors.clear()
        if sign is Sign.ALLOCATOR and not self._has_had_clients:
            self._load_oom = finding
        if sign is Sign.RETRYING:
            self._forget_survived()
        elif sign is Sign.FIT_GAVE_UP:
            # Fit's dry run can fail where the real load works. A bad setting or file is bad for both.
            self._findings = [kept for kept in self._findings if kept.sign is Sign.MISCONFIGURED]
        else:
            self._keep(finding)

    def _keep(self, finding: Finding) -> None:
        if finding.sign is Sign.BATCH_FAILED and finding.certain:
            of_task = "send_error" in finding.text
            self._failed_tasks += of_task
            self._failed_batches += not of_task
        alike = [kept for kept in self._findings if kept.sign is finding.sign]
        if len(alike) < _FINDINGS_PER_SIGN and finding not in alike:
            self._findings.append(finding)

    def _has(self, *signs: Sign) -> bool:
        return any(finding.sign in signs for finding in self._findings)

    def _note_progress(self, progress: Sign, text: str) -> None:
        match progress:
            case Sign.LOADING:
                # The GPUs are asked for their memory before the load begins.
                full_gpus = [kept for kept in self._findings if kept.sign is Sign.NO_GPU_CONTEXT and not self._serving]
                self._reset()
                self._findings += full_gpus
                self._serving = self._projector_has_run = self._has_corrupt_slots = self._is_loading_draft = False
                self._projector_oom, self._abort_before_success = [], []
                # CUDA starts before the load does, so only a failure that was served with is an earlier run's.
                self.cuda_failure = None if self._has_served_without_cuda else self.cuda_failure
            case Sign.LOADING_DRAFT:
                self._is_loading_draft = True
            case Sign.READY | Sign.WORKING:
                self._serving = self._has_had_clients = True
                self._has_served_without_cuda = self.cuda_failure is not None
                self._load_oom, self._failed_download, self._is_loading_draft = None, None, False
                self._forget_survived()
            case Sign.SUCCEEDED if not self._has_corrupt_slots:
                if self._is_aborting:
                    self._abort_before_success = self._findings.copy()
                self._reset()
            case Sign.RETRYING:
                self._forget_survived()
            case Sign.EXITING:
                self._serving = False
            case Sign.PROJECTOR_BUSY:
                self._projector_line = text
            case Sign.PROJECTOR_DONE:
                self._projector_has_run = self._serving
                if not self._serving:
                    self._projector_oom = [kept for kept in self._findings if kept.sign in _OOM_WITHOUT_STAGE]
                self._projector_line = None

    def _forget_survived(self) -> None:
        # An abort bypasses the logger's queue, so older lines of normal progress can follow it.
        if not self._findings or not (self.broken or self._is_aborting):
            self._findings.clear()
            self._projector_line = None

    def _reset(self) -> None:
        self._findings.clear()
        self._failed_batches = self._failed_tasks = 0
        self._projector_line = None

    @property
    def has_announced_its_abort(self) -> bool:
        """Stricter than `_is_aborting`, since a running server is killed if this is true."""
        return any(finding.certain and _ABORT_MESSAGE.match(finding.text) for finding in self._findings)

    @property
    def _is_aborting(self) -> bool:
        # An uncaught exception has the sign of what was thrown.
        certain = (finding for finding in self._findings if finding.certain)
        return any(finding.sign in _ABORTS or "terminate called" in finding.text for finding in certain)

    def _findings_that_explain(self, ending: str | None) -> list[Finding]:
        def explains(finding: Finding) -> bool:
            if finding.sign is Sign.NOT_RUNNABLE:
                return ending in _LAUNCHER_EXITS or (ending is None and "shared libraries" in finding.text)
            if ending == "SIGKILL" and finding.sign in _LOAD_ERRORS:
                return False
            # The only fatal messages that bypass the logger are those of an abort and of SYCL's exit(1).
            return finding.certain or ending in (None, "SIGABRT", "1")

        earlier = self._abort_before_success if ending == "SIGABRT" else []
        return list(filter(explains, earlier + self._findings))

    def _cause(self, findings: list[Finding]) -> Cause | None:
        signs = {finding.sign for finding in findings}
        if signs & _OOM:
            return self._stage(signs)
        failed_weights = any("error loading model" in finding.text for finding in findings)
        if (Sign.DRIVER_OOM in signs and failed_weights) or signs >= {Sign.NO_GPU_CONTEXT, Sign.BACKEND_ABORT}:
            return Cause.OOM_WEIGHTS
        if signs & _FAULTS:
            return Cause.CRASH_OTHER
        if Sign.MISCONFIGURED in signs:
            return Cause.CONFIG_ERROR
        if signs & {Sign.ABORT, Sign.NULL_BUFFER}:
            return Cause.CRASH_OTHER
        if signs & _LOAD_ERRORS:
            return Cause.CONFIG_ERROR
        return Cause.UNKNOWN if Sign.BACKEND_ABORT in signs else None

    def _stage(self, signs: set[Sign]) -> Cause:
        for sign, cause in _STAGES.items():
            if sign in signs:
                return Cause.OOM_RUNTIME if self._serving and cause is Cause.OOM_COMPUTE else cause
        if not self._serving and detail_in([kept.text for kept in self._findings], is_oom=True):
            return Cause.OOM_WEIGHTS
        if Sign.OOM_HOST in signs:
            return Cause.OOM_HOST
        if self._projector_line or (Sign.NULL_BUFFER in signs and Sign.OOM_GRAPH not in signs and not self._serving):
            return Cause.OOM_MMPROJ
        if self._serving or signs & {Sign.OOM_SCRATCH, Sign.OOM_METAL}:
            return Cause.OOM_RUNTIME
        if Sign.OOM_GRAPH in signs:
            return Cause.OOM_COMPUTE
        return self._stage_of_load_error() or Cause.UNKNOWN

    def _stage_of_load_error(self) -> Cause | None:
        """Which file's weights were being loaded, for an error that names no stage."""
        errors = " ".join(finding.text for finding in self._findings if finding.sign is Sign.MISCONFIGURED)
        if "multimodal" in errors or "CLIP" in errors:
            return Cause.OOM_MMPROJ
        is_about_draft = self._is_loading_draft or "draft" in errors
        return Cause.OOM_WEIGHTS if is_about_draft or "error loading model" in errors else None

    def _recent_evidence(self) -> tuple[str, ...]:
        # Until there are clients no line can hold a prompt, and a wrapper's own error may be the only clue.
        return () if self._has_had_clients else non_routine_lines(self._recent)

    def _crash(self, cause: Cause, ending: str | None, findings: list[Finding]) -> Crash:
        if cause is Cause.CONFIG_ERROR:
            texts = (finding.text for finding in findings)
            found_its_file = any("error loading model: " in text and "failed to load" not in text for text in texts)
            download = [self._failed_download] if self._failed_download and not found_its_file else []
            return Crash(cause, ending, choose_evidence(download + findings))
        # The program survived any load error that came before the fatal one.
        findings = list(dropwhile(lambda finding: finding.sign in _ONLY_WHILE_LOADING, findings))
        # A load that reached a stage had a GPU that it could use.
        unrelated = {Sign.OTHER_ERROR, *([Sign.NO_GPU_CONTEXT] if self._has(*_STAGES) else [])}
        findings = [finding for finding in findings if finding.sign not in unrelated]
        lines, evidence = [finding.text for finding in findings], choose_evidence(findings, first=_OOM)
        detail = detail_in(lines, is_oom=cause.is_oom) if cause.is_oom or cause is Cause.CRASH_OTHER else None
        if self._is_loading_draft and cause in _STAGES.values():
            detail = Detail.DRAFT_MODEL
        if not any(finding.sign in _OOM for finding in findings):
            return Crash(cause, ending, evidence, detail=detail)
        device = "CPU" if cause is Cause.OOM_HOST else crash_signs.failed_device(lines)
        return Crash(cause, ending, evidence, device, crash_signs.failed_bytes(lines), detail)
