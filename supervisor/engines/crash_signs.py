"""What single lines of a ggml program's log say about its health. `crashes` weighs them together."""

import re
from collections.abc import Sequence
from enum import Enum, auto

from supervisor.core.crash import Detail
from supervisor.core.quantities import MIB
from supervisor.engines.logline import decimal


class Sign(Enum):
    # Normal progress.
    LOADING = auto()
    READY = auto()
    WORKING = auto()
    SUCCEEDED = auto()
    EXITING = auto()
    LOADING_DRAFT = auto()
    PROJECTOR_BUSY = auto()
    PROJECTOR_DONE = auto()

    # Errors that the program survives.
    HARMLESS = auto()
    RETRYING = auto()
    FIT_GAVE_UP = auto()

    # Out of memory. Only the first three say for certain which allocation failed.
    OOM_WEIGHTS = auto()
    OOM_KV = auto()
    OOM_COMPUTE = auto()
    OOM_GRAPH = auto()
    OOM_SCRATCH = auto()
    OOM_HOST = auto()
    OOM_METAL = auto()
    ALLOCATOR = auto()
    NULL_BUFFER = auto()
    NO_GPU_CONTEXT = auto()
    """A warning by itself: the program aborts only when it goes on to use that GPU."""
    DRIVER_OOM = auto()
    """RADV also says this of a GPU that it has reset, so it means out of memory only if the weights fail to load."""

    # Other trouble.
    WRONG_BUILD = auto()
    MISCONFIGURED = auto()
    DOWNLOAD_FAILED = auto()
    """Not fatal if the model is in the download cache."""
    OTHER_ERROR = auto()
    """Counts only as the reason for a failed load or a rejected setting that directly follows it."""
    LOAD_FAILED = auto()
    """A load ended, for a reason that this line does not give."""
    NOT_RUNNABLE = auto()
    DEVICE_LOST = auto()
    FAULT = auto()
    BATCH_FAILED = auto()
    ABORT = auto()
    BACKEND_ABORT = auto()
    """Follows both an out-of-memory error and a driver fault."""
    ABORT_DETAIL = auto()
    """Printed between a backend's error and its abort, and at no other time."""


# Intel's drivers say OUT_OF_HOST_MEMORY of a full GPU too, where a smaller prompt cache would not help.
_EXHAUSTED = (
    r"(?:out of memory|OutOfDeviceMemory|OUT_OF_(?:DEVICE|HOST)_MEMORY|OUT_OF_RESOURCES|ALLOC(?:ATION)?_FAIL"
    r"|resource allocation failed|OutOfMemory)"
)
_NO_ROOM = rf"(?:{_EXHAUSTED}|(?:unable|failed) to allocate|[Cc]annot allocate memory|bad.alloc|OutOfHostMemory)"

_WRONG_BUILD = (
    r"no kernel image|[Ii]nvalid ?[Dd]evice ?[Ff]unction|kernel image is invalid|invalid kernel file"
    r"|named symbol not found|shared object initialization failed|unsupported (?:toolchain|PTX)|PTX JIT compil"
    r"|ARCH_MISMATCH|architectural feature absent|ErrorFeatureNotPresent|ErrorIncompatibleDriver"
    r"|driver version is insufficient|(?:no device code|not compiled (?:with|for)) .{0,60}(?:arch|<=)"
    r"|NoBinaryForGpu|[Uu]nable to find code object|INVALID_ISA|ERROR_INVALID_BINARY|No kernel named .{0,300} was found"
    r"|rocBLAS error: (?:Cannot read|Could not load) .{0,200}Tensile|(?:GLIBC|GLIBCXX|CXXABI)_[\d.]+' not found"
    r"|ISA level is lower|trap invalid opcode"
)
# For a log from the journal: the prefix of one of the kernel's GPU drivers, and then any word for a fault.
_KERNEL_FAULT = (
    r"NVRM: Xid|(?:NVRM:|\[drm:amdgpu_|\b(?:amdgpu|radeon|i915|xe|nouveau)(?::| [\da-f]{4}:)).{0,160}"
    r"(?i:(?<![a-z])(?:fault|timed? ?out|reset|resetting|hang|lockup|wedged)(?![a-z=])|fallen off|failed to respond"
    r"|failed to remove|not enough memory for command)"
)
_ERROR_WORDS = r"error|failed|invalid|unknown|must|cannot|unable|unsupported"
_SLOTS_CLEARED = r"Context size has been exceeded|Invalid input batch|Compute error"
"""The server clears its slots before it reports one of these errors, which it has already logged in other words."""

# The first match wins.
_TROUBLE = (
    (Sign.RETRYING, r"retrying without pipeline parallelism"),
    (Sign.FIT_GAVE_UP, r"error while trying to fit params"),
    (Sign.HARMLESS, r"pinned memory|failed to (?:mlock|VirtualLock|fit params)|for prompt cache|memory slot"),
    (Sign.HARMLESS, r"failed to initialize (?:CUDA|ROCm)|this (?:warning )?is normal|load_backend|graph, reserving"),
    (Sign.HARMLESS, rf"\bdecode\(\) failed: (?:{_SLOTS_CLEARED})"),
    (Sign.WRONG_BUILD, _WRONG_BUILD),
    (Sign.DEVICE_LOST, r"DeviceLost|DEVICE_LOST|device lost|backend is in error state"),
    (Sign.DRIVER_OOM, r"radv\S*: (?:Not enough memory|Failed to allocate a buffer)"),
    (Sign.DEVICE_LOST, _KERNEL_FAULT),
    (Sign.NO_GPU_CONTEXT, r"MemGetInfo failed \(out of memory"),
    (Sign.OOM_WEIGHTS, rf"error loading model: .{{0,200}}{_NO_ROOM}|unable to allocate \S+ buffer"),
    (Sign.OOM_WEIGHTS, r"failed to allocate memory for the model|failed to allocate buffer for MoE cache"),
    # With nothing at all free, sharing the layers among the GPUs divides by zero and picks a GPU past the last.
    (Sign.OOM_WEIGHTS, r"error loading model: vector::_M_range_check: __n \(which is (\d)\) >= \S+ \(which is \1\)"),
    (Sign.OOM_WEIGHTS, r"error loading model: (?:invalid vector(?:<T>)? subscript|vector)$"),  # with MSVC or libc++
    (Sign.OOM_KV, r"failed to allocate (?:buffer|memory) for (?:the )?(?:\w+ )?(?:kv|rs|KV) cache"),
    (Sign.OOM_KV, r"kv_cache_init\(\) failed for"),
    (Sign.OOM_SCRATCH, r"(?:update(?:_impl)?|decode|ubatch|splits): failed to (?:allocate|reserve) (?:graph|compute)"),
    (Sign.OOM_COMPUTE, r"failed to allocate compute (?:\w+ )?buffers|failed to (?:reserve initial|allocate) output"),
    (Sign.OOM_COMPUTE, rf"failed to initialize the context: .{{0,200}}{_EXHAUSTED}|failed to init \w+ allocator"),
    (Sign.OOM_GRAPH, r"ggml_gallocr_\w+: failed to allocate"),
    (Sign.OOM_METAL, r"CommandBufferCallbackErrorOutOfMemory|error: Insufficient Memory|^out of memory$"),
    (Sign.ALLOCATOR, r"[mM]alloc\w{0,9} failed|failed to allocate (?:\S+ )?buffer|insufficient memory \(attempted"),
    (Sign.ALLOCATOR, rf"ggml_vulkan: .{{0,200}}(?:allocation of size|{_EXHAUSTED}|No suitable memory type)"),
    (Sign.ALLOCATOR, r"alloc_buffer: can't (?:allocate|malloc)"),
    (Sign.OOM_HOST, r"std::bad_alloc|OutOfHostMemory|mem_buffer != NULL|Cannot allocate mem"),
    (Sign.OOM_HOST, r"Out of memory: Killed process|ggml_[mc]alloc: failed to allocate"),
    (Sign.OOM_SCRATCH, rf"(?:rror|RROR|xception|failed|vk::).{{0,200}}{_EXHAUSTED}"),
    (Sign.OOM_SCRATCH, r"can't (?:allocate|malloc) \d+ Bytes"),
    (Sign.NULL_BUFFER, r"GGML_ASSERT\(buf(?:fer)?(?: != (?:NULL|nullptr))?\) failed"),
    (Sign.BATCH_FAILED, r"Compute error\.|\b(?:pre_)?decode\(\) failed"),
    (Sign.BACKEND_ABORT, r":\d+: (?:!\")?(?:CUDA|ROCm|MUSA) error\"?$"),
    (Sign.FAULT, r"(?:CUDA|ROCm|MUSA|SYCL|cuBLAS) error|Memory access fault|HW Exception|HSA_STATUS_ERROR"),
    (Sign.FAULT, r"RuntimeError: CUDA unknown error"),
    (Sign.FAULT, r"Memory critical error|GPU Hang|rocBLAS error|radv\S*: .{0,80}(?:hang|has been cancelled)"),
    (Sign.FAULT, r"command buffer \d+ failed|CommandBufferCallbackError|(?:UR_RESULT|PI)_ERROR_|Exception caught at"),
    (Sign.ABORT, r"GGML_ASSERT|terminate called|terminating (?:due to|with)|^what\(\):|Assertion .{1,300} failed"),
    (Sign.ABORT, r"^\S+\.(?:c|cpp|cu|cuh|h|hpp|m):\d+: \S|^(?:double free|\w+\(\): (?:invalid|corrupt))"),
    (Sign.ABORT_DETAIL, r"current device: -?\d"),
    (Sign.MISCONFIGURED, r"failed to download model(?::| from )"),  # the server exits on this one
    (Sign.DOWNLOAD_FAILED, r"(?:GET|HEAD|download) (?:\w+ )?failed|failed to (?:download|resolve commit)"),
    (Sign.DOWNLOAD_FAILED, r"no GGUF files"),
    (Sign.MISCONFIGURED, r"^Failed to create server socket|^No devices found$"),  # an RPC worker's
    (Sign.MISCONFIGURED, r"^error(?::| while handling) |unrecognized arguments|unknown (?:argument|projector type)"),
    (Sign.MISCONFIGURED, r"failed to open GGUF|invalid magic|couldn't bind|requires flash_attn|gguf_init\w*: "),
    (Sign.MISCONFIGURED, r"error loading model|whisper_\w+: (?:failed to open|invalid model data)"),
    (Sign.MISCONFIGURED, r"failed to load (?:multimodal|draft|CLIP) model|failed to (?:apply|load) lora"),
    (Sign.MISCONFIGURED, r"llama_\w{1,20}_model: (?!failed).{0,200}(?:cannot|must|does not)"),
    (Sign.LOAD_FAILED, r"failed to (?:load model|create context|initialize (?:the|whisper) context)|exiting due to"),
    (Sign.NOT_RUNNABLE, r"not found|No such file|Permission denied|error while loading shared lib|symbol lookup error"),
    (Sign.NOT_RUNNABLE, r"failed to execute|cannot execute|Exec format error"),
    (Sign.OTHER_ERROR, rf"(?i)^(?!warn)(?!.*\bwarning\b).*\b(?:{_ERROR_WORDS})\b"),
)
_TROUBLE_PATTERNS = tuple((sign, re.compile(pattern)) for sign, pattern in _TROUBLE)
# The patterns are tried only on a line with one of these words, which keeps ordinary lines cheap.
_TROUBLE_WORDS = (
    *("fail", "Fail", "rror", "RROR", "xception", "ASSERT", "terminat", "what()", "fault by", "lost", "gguf_init"),
    *("nsufficient", "unable", "annot", "n't ", "not found", "does not", "must", "No su", "denied", "invalid"),
    *("unknown", "requires", "exiting due", "current device", "bad_alloc", "Killed", ".cpp:", ".cu:", ".c:"),
    *(".h:", ".hpp:", ".cuh:", ".m:", "double free", "corrupt", "out of memory", "OutOf", "retrying", "NULL"),
    *("NVRM", "amdgpu", "radeon", "i915", "xe 0", "nouveau", "radv", "Hang", "No kernel", "No devices", "no GGUF"),
    *("nsupported", "Invalid", "Unable", "ISA level", "ARCH_"),
)

_PROGRESS = (
    (Sign.LOADING, ["load_model: loading model", "log_info: verbosity"]),
    (Sign.LOADING_DRAFT, ["loading draft model"]),
    (Sign.READY, ["listening on", "listening at", ": model loaded"]),
    (Sign.WORKING, ["launch_slot_", "new prompt", "operator(): processing", "all slots are idle"]),
    (Sign.WORKING, ["Accepted client connection", "Client connection closed"]),
    (Sign.SUCCEEDED, ["eval time =", "n_decoded =", "n_gen ="]),
    (Sign.EXITING, ["cleaning up before exit"]),
    (Sign.RETRYING, ["fitting params to free memory took"]),
    (Sign.PROJECTOR_DONE, ["fitting params to device", "loaded multimodal model", "estimated worst-case"]),
    (Sign.PROJECTOR_DONE, ["loaded meta data", "encoded in", "processed in", "decoding image"]),
    (Sign.PROJECTOR_BUSY, ["clip_", "mtmd", "alloc_compute_meta", "processing image", "encoding image"]),
)
_PROGRESS_PHRASES = tuple((phrase, sign) for sign, phrases in _PROGRESS for phrase in phrases)


def trouble_in(text: str) -> Sign | None:
    for word in _TROUBLE_WORDS:
        if word in text:
            return next((sign for sign, pattern in _TROUBLE_PATTERNS if pattern.search(text)), None)
    return None


def progress_in(text: str) -> Sign | None:
    for phrase, sign in _PROGRESS_PHRASES:
        if phrase in text:
            return sign
    return None


_CAUGHT_EXCEPTION = re.compile(r"update_slots: (\w+)\(\) failed: ")


def corrupts_slots(text: str, sign: Sign | None) -> bool:
    """Whether the line reports an exception that the server caught with a batch half done.

    The slots then claim tokens that were never computed, and the same prompt again gets a wrong answer.
    """
    if not (caught := _CAUGHT_EXCEPTION.search(text)) or sign is Sign.HARMLESS:
        return False
    return caught[1] in ("decode", "pre_decode") or sign in (Sign.OOM_HOST, Sign.OOM_SCRATCH, Sign.DEVICE_LOST)


_CUDA_BROKE_OFF = r"CUDA error: (?:unknown error|unspecified launch failure)"


def cuda_did_not_start(text: str) -> bool:
    """In ggml's words or PyTorch's. Other reasons, such as a missing device, are not mended by reloading a module."""
    return "failed to initialize CUDA: unknown error" in text or "CUDA unknown error" in text


def cuda_broke_off(text: str) -> bool:
    return "CUDA error" in text and bool(re.search(_CUDA_BROKE_OFF, text))


_DETAILS = (
    (Detail.NO_GPU_CONTEXT, r"MemGetInfo failed|in function (?:ggml_cuda_set_device|ggml_backend_cuda\w+get_memory)"),
    (Detail.EXPERT_CACHE, r"for MoE cache"),
    (Detail.IMAGE_TOO_LARGE, r"non-causal attention requires n_ubatch"),
    # Vulkan reports a driver timeout only as a lost device.
    (Detail.GPU_TIMEOUT, r"DeviceLost|ring \S+ timeout|launch timed out|GPU Timeout Error|[Tt]imedout job"),
    (Detail.CUDA_BROKE_OFF, _CUDA_BROKE_OFF),
)
_OOM_DETAILS = (Detail.NO_GPU_CONTEXT, Detail.EXPERT_CACHE)


def detail_in(lines: Sequence[str], *, is_oom: bool) -> Detail | None:
    text = " ".join(lines)
    found = (detail for detail, pattern in _DETAILS if re.search(pattern, text))
    return next((detail for detail in found if (detail in _OOM_DETAILS) == is_oom), None)


# A buffer's own name comes first: ROCm's allocator also says cudaMalloc.
_DEVICES = (
    (r"allocate (?:CPU\w*|\w+_Host) buffer", "CPU"),
    (r"allocate (RPC\d*\[\S+\]) buffer", r"\1"),
    (r"allocate ([A-Z][A-Za-z]+\d+|Metal)\w* buffer", r"\1"),
    (r"(CUDA|ROCm|MUSA) error: .*current device: (\d+)", r"\1\2"),
    (r"on device (\d+): cudaMalloc", r"CUDA\1"),
    (r"(CUDA|ROCm|MUSA) error", r"\g<1>0"),
    (r"ggml_aligned_malloc|backend_cpu|bad.alloc|annot allocate memory|HostMemory", "CPU"),
    (r"ggml_vulkan|vk::", "Vulkan0"),
    (r"ggml_metal|CommandBuffer|Insufficient Memory", "Metal"),
    (r"sycl|SYCL|(?:UR_RESULT|PI)_ERROR|Bytes of memory", "SYCL0"),
)
_SIZE_IN_BYTES = re.compile(r"of size (\d{1,20})|(\d{1,20}) Bytes")
_SIZE_IN_MIB = re.compile(r"(?:allocating|allocate|size =) +(\d{1,12}(?:[.,]\d+)?) Mi?B")


def failed_device(lines: Sequence[str]) -> str | None:
    text = " ".join(lines)
    return next((found.expand(name) for pattern, name in _DEVICES if (found := re.search(pattern, text))), None)


def failed_bytes(lines: Sequence[str]) -> int | None:
    text = " ".join(lines)
    if exact := _SIZE_IN_BYTES.search(text):
        return int(exact[1] or exact[2])
    rounded = _SIZE_IN_MIB.search(text)
    return round(decimal(rounded[1]) * MIB) if rounded else None
