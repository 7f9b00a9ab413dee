"""Why a server died."""

from enum import StrEnum

from msgspec import Struct


class Cause(StrEnum):
    OOM_WEIGHTS = "oom_weights"
    OOM_KV = "oom_kv"
    OOM_COMPUTE = "oom_compute"
    OOM_RUNTIME = "oom_runtime"
    OOM_MMPROJ = "oom_mmproj"
    OOM_HOST = "oom_host"
    CONFIG_ERROR = "config_error"
    KILLED = "killed"
    STALLED = "stalled"
    CRASH_OTHER = "crash_other"
    UNREACHABLE = "unreachable"
    UNKNOWN = "unknown"

    @property
    def is_oom(self) -> bool:
        return self.startswith("oom_")


class Crash(Struct, frozen=True):
    cause: Cause
    exit: str | None = None
    """An exit code such as "1", a signal such as "SIGSEGV", or None while the process lives."""
    evidence: tuple[str, ...] = ()
    """The server's own lines, in the order that it printed them."""
    device: str | None = None
    """Where an allocation failed, in ggml's spelling: "CUDA0", "Vulkan1", "CPU". None if none did."""
    failed_bytes: int | None = None

    @property
    def on_gpu(self) -> bool:
        return self.cause is not Cause.OOM_HOST and self.device != "CPU"

    def __str__(self) -> str:
        ending = f" (exit {self.exit})" if self.exit else ""
        return f"{self.cause}{ending}: {' | '.join(self.evidence)}" if self.evidence else f"{self.cause}{ending}"
