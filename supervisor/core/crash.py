"""Why a server died."""

from enum import Enum, StrEnum, auto

from msgspec import Struct

CURE_FOR_CUDA = (
    "after a suspend CUDA can fail until its kernel module is reloaded: "
    "run `supervisorctl sleep all`, then `sudo modprobe -r nvidia_uvm && sudo modprobe nvidia_uvm`"
)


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


class Detail(Enum):
    """A special case of a cause, which has a remedy of its own."""

    NO_GPU_CONTEXT = auto()
    """The GPU had no room even for the driver's context, so no smaller profile can use it."""
    EXPERT_CACHE = auto()
    DRAFT_MODEL = auto()
    GPU_TIMEOUT = auto()
    """The driver reset a GPU that took too long over one micro-batch."""
    IMAGE_TOO_LARGE = auto()
    WRONG_BUILD = auto()
    """The program was not compiled for this processor, GPU or driver."""
    CUDA_DID_NOT_START = auto()
    """The driver refused a new process, as it may after a suspend. The program died of having no GPU."""
    CUDA_BROKE_OFF = auto()
    """CUDA failed under a running program, in the way that it does after a suspend."""


class Crash(Struct, frozen=True):
    cause: Cause
    exit: str | None = None
    """An exit code such as "1", a signal such as "SIGSEGV", or None while the process lives."""
    evidence: tuple[str, ...] = ()
    """The server's own lines, in the order that it printed them."""
    device: str | None = None
    """Where an allocation failed, in ggml's spelling: "CUDA0", "RPC0[host:port]", "CPU". None if none did."""
    failed_bytes: int | None = None
    detail: Detail | None = None

    @property
    def on_gpu(self) -> bool:
        return self.cause is not Cause.OOM_HOST and self.device != "CPU"

    @property
    def lacked_local_gpu_memory(self) -> bool:
        """Whether memory on this machine's GPUs would have prevented it. An RPC worker's memory is elsewhere."""
        return self.cause.is_oom and self.on_gpu and not (self.device or "").startswith("RPC")

    def __str__(self) -> str:
        ending = f" (exit {self.exit})" if self.exit else ""
        return f"{self.cause}{ending}: {' | '.join(self.evidence)}" if self.evidence else f"{self.cause}{ending}"
