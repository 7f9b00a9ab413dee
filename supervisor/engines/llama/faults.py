"""Error replies that are llama-server's own fault, and that a new process may answer properly."""

import re

from supervisor.core.crash import Cause, Crash
from supervisor.engines.base import UpstreamError
from supervisor.engines.crashes import CrashReader

LARGEST_ERROR = 64 << 10
_MESSAGE = re.compile(rb'"message": ?"((?:[^"\\]|\\.)*)"')
# A chat template that refuses a request may quote it, and says "Jinja Exception" then.
_NO_RAM = re.compile(r"std::bad_alloc|(?!.*Jinja Exception).*\\nError: std::bad_alloc")


def fault_in(status: int, body: bytes) -> UpstreamError | None:
    if status not in (400, 500) or not (found := _MESSAGE.search(body[:LARGEST_ERROR])):
        return None
    message = found[1].decode(errors="replace")
    if _NO_RAM.fullmatch(message):
        return UpstreamError(503, "std::bad_alloc", Crash(Cause.OOM_HOST, evidence=("std::bad_alloc",), device="CPU"))
    if status != 500:
        return None
    if message.startswith("Compute error."):
        return UpstreamError(500, message, Crash(Cause.CRASH_OTHER, evidence=("it keeps answering: Compute error.",)))
    if message.removeprefix("decode() failed: ").startswith("Context size has been exceeded."):
        return UpstreamError(500, message, is_overflow=True)
    if crash := _as_logged(message):
        return UpstreamError(500, message, crash, is_fatal=True)
    return None


def _as_logged(message: str) -> Crash | None:
    """The server logs a caught exception in the same words, but the log can trail the reply or be lost in the kill."""
    reader = CrashReader()
    reader.feed("srv  update_slots: all slots are idle")
    # One slot's exception is reported without the step that it was thrown in.
    step_and_reason = re.sub(r"^got exception: ", "slot() failed: ", message)
    if re.match(r"\w+\(\) failed: ", step_and_reason):
        reader.feed(f"srv  update_slots: {step_and_reason}")
    return reader.verdict(None) if reader.broken else None
