"""What llama.cpp says while it loads a model: sizes, and where everything ended up."""

import re
from collections.abc import Callable
from typing import Literal

from supervisor.core.crash import CURE_FOR_CUDA, Cause, Crash
from supervisor.core.events import BufferEvent, Event, WarningEvent
from supervisor.core.profile import Observed
from supervisor.core.quantities import MIB, format_size
from supervisor.engines.crash_signs import cuda_did_not_start
from supervisor.engines.llama.size_lines import FLASH_ATTENTION_OFF, GPU_ROW, LOADING_DRAFT, MEBIBYTES, SizeReader
from supervisor.engines.logline import decimal

_Kind = Literal["model", "kv", "compute", "output"]
_KINDS: dict[str, _Kind] = {
    **dict.fromkeys(("KV", "RS", "state", "rotation"), "kv"),
    **dict.fromkeys(("compute", "input", "h_nextn"), "compute"),
    "output": "output",
}
"""Keyed by the word before "buffer size". Any other buffer holds weights."""
_MAX_BUFFERS = 256


def _is_host(device: str) -> bool:
    return device.startswith(("CPU", "AMX", "BLAS")) or device.endswith("_Host")


class Load:
    """Parses one model load. `--fit` does dry runs first, which print the same lines with figures that are not real."""

    def __init__(self, observed: Observed) -> None:
        self._observed = observed
        self._sizes = SizeReader()
        self._in_dry_run = False
        self._loading_draft = False
        self._buffers: dict[tuple[str, _Kind, str], int] = {}
        self._fit_placed_layers = False
        self._fit_reduced_context = False
        self._split_layers = 0
        self._gpu_listed = False
        self._gpu_error: str | None = None
        self._flash_attention_off = False
        self._dry_runs = 0
        self._missing_bytes = 0
        """By how much the command as given exceeds the free GPU memory that --fit may use."""
        self._speculation_failure: str | None = None

    def read(self, text: str) -> None:
        self._sizes.read(text)
        for phrase, pattern, handle in _RULES:
            if phrase in text and (found := pattern.search(text)):
                handle(self, found)
                self._observed.fit_reduced = self._fit_reduced_context or self._fit_offloaded
                return

    def report(self, *, completed: bool) -> list[Event]:
        """The real buffers, and whatever will make this run slower than its command suggests."""
        events: list[Event] = [BufferEvent(kind, device, size) for (_, kind, device), size in self._buffers.items()]
        # One backend may log an error although another has a GPU, which --fit then found too small to use.
        if self._gpu_error and not (self._has_gpu or self._gpu_listed or self._fit_placed_layers):
            cure = f"; {CURE_FOR_CUDA}" if cuda_did_not_start(self._gpu_error) else ""
            message = f"no GPU is usable, so the model runs on the CPU ({self._gpu_error}){cure}"
            events.append(WarningEvent(code="cpu_fallback", message=message))
        elif completed and (offload := self._offload_warning()):
            events.append(WarningEvent(code="cpu_offload", message=offload))
        if completed and self._flash_attention_off:
            message = "flash attention is off, as a device lacks it for this model; the model needs more memory"
            events.append(WarningEvent(code="flash_attention_off", message=message))
        if completed:
            self._observed.projected_shortage = None
        else:
            self._observed.sizes = self._sizes.on_gpus()
        if completed and (failure := self._speculation_failure):
            self._observed.speculation_off = True
            message = f"the server runs without its draft model or MTP, and so more slowly ({failure})"
            events.append(WarningEvent(code="speculation_off", message=message))
        if completed and (missing := self._observed.missing_worker):
            events.append(WarningEvent(code="worker_missing", message=f"{missing.evidence[0]}, so it is not used"))
        return events

    @property
    def _has_gpu(self) -> bool:
        # A backend's error can be spurious, and "offloaded N/N" is printed even with no GPU at all.
        return any(not _is_host(device) for _, _, device in self._buffers) if self._buffers else self._gpu_listed

    @property
    def _layers_on_cpu(self) -> int:
        return (self._observed.layers or 0) - (self._observed.gpu_layers or 0)

    @property
    def _fit_offloaded(self) -> bool:
        return self._fit_placed_layers and bool(self._layers_on_cpu or self._split_layers)

    def _offload_warning(self) -> str | None:
        if self._fit_offloaded:
            whole = f"{self._layers_on_cpu} of {self._observed.layers} layers"
            part = whole if self._layers_on_cpu else f"the experts of {self._split_layers} layers"
            excess = f"; the model is {format_size(self._missing_bytes)} too big for it" if self._missing_bytes else ""
            return f"{part} did not fit the GPU and run on the CPU{excess}"
        caches = [device for part, kind, device in self._buffers if kind == "kv" and part != "draft"]
        if caches and self._observed.gpu_weights and all(map(_is_host, caches)):
            return "the KV cache is on the CPU, although the weights are on a GPU"
        return None

    def _on_buffer(self, found: re.Match[str]) -> None:
        source, device, kind = found[1], found[2], _KINDS.get(found[3], "model")
        size = round(decimal(found[4]) * MIB)
        if self._in_dry_run or not size or len(self._buffers) >= _MAX_BUFFERS:
            return
        key = ("draft" if self._loading_draft else source, kind, device)
        self._observed.has_kv_cache |= kind == "kv"
        # A model may have several caches, but a compute buffer that is printed again is the same one.
        self._buffers[key] = size if found[3] == "compute" else self._buffers.get(key, 0) + size
        if kind == "model" and not _is_host(device):
            self._observed.gpu_weights += size
        elif kind == "compute" and not self._has_gpu and self._observed.gpu_layers:
            self._observed.gpu_layers = 0

    def _on_weights(self, _: re.Match[str]) -> None:
        if not self._loading_draft:
            self._buffers.clear()
            self._observed.gpu_weights = 0
            self._flash_attention_off = False

    def _on_figure(self, found: re.Match[str]) -> None:
        if not self._loading_draft:
            for name, value in found.groupdict().items():
                setattr(self._observed, name, int(value))

    def _on_draft(self, _: re.Match[str]) -> None:
        self._loading_draft = True

    def _on_fit_start(self, _: re.Match[str]) -> None:
        self._in_dry_run = True

    def _on_fit_end(self, found: re.Match[str]) -> None:
        self._in_dry_run = False
        if "successfully" in found.string:
            self._observed.projected_shortage = None

    def _on_dry_run(self, _: re.Match[str]) -> None:
        self._dry_runs += 1

    def _on_projection(self, found: re.Match[str]) -> None:
        """Only the first dry run is of the command as given."""
        if not self._in_dry_run or self._dry_runs != 1 or self._observed.projected_shortage:
            return
        device, (free, *sizes) = found[1], map(int, found.groups()[1:])
        reason = f"its dry run found that it needs {sum(sizes)} MiB on {device}, where {free} MiB were free"
        for cause, size in zip((Cause.OOM_WEIGHTS, Cause.OOM_KV, Cause.OOM_COMPUTE), sizes, strict=True):
            if (free := free - size) < 0:
                self._observed.projected_shortage = Crash(cause, None, (reason,), device, size * MIB)
                return

    def _on_excess(self, found: re.Match[str]) -> None:
        self._missing_bytes = self._missing_bytes or int(found[1]) * MIB

    def _on_projector(self, _: re.Match[str]) -> None:
        self._observed.takes_images = True

    def _on_no_speculation(self, found: re.Match[str]) -> None:
        """The server cannot serve without its main context, so a failure that it survives was the draft's."""
        if not self._in_dry_run:
            self._speculation_failure = self._speculation_failure or found[0]

    def _on_speculation_unsupported(self, found: re.Match[str]) -> None:
        """The server says this of every embedding model too, with no draft asked for."""
        if self._loading_draft:
            self._on_no_speculation(found)

    def _on_worker_missing(self, found: re.Match[str]) -> None:
        problem = Crash(Cause.UNREACHABLE, evidence=(f"the RPC worker {found[1]} is not there",))
        self._observed.missing_worker = self._observed.missing_worker or problem

    def _on_worker_refused(self, found: re.Match[str]) -> None:
        reason = f"the RPC worker {found[1]} does not speak this build's version of the protocol"
        self._observed.missing_worker = self._observed.missing_worker or Crash(Cause.CONFIG_ERROR, evidence=(reason,))

    def _on_fit_context(self, found: re.Match[str]) -> None:
        if int(found[2]) < int(found[1]) and not self._loading_draft:
            self._fit_reduced_context, self._observed.projected_shortage = True, None
            self._missing_bytes = max(self._missing_bytes - int(found[3] or 0) * MIB, 0)

    def _on_fit_device(self, found: re.Match[str]) -> None:
        # Each GPU overflows into the next, so only the last row tells what is left for the CPU.
        if not self._loading_draft:
            self._fit_placed_layers = True
            self._split_layers = int(found[1] or 0)

    def _on_device(self, found: re.Match[str]) -> None:
        self._gpu_listed |= not _is_host(found[1])

    def _on_gpu_error(self, found: re.Match[str]) -> None:
        if not self._gpu_error or cuda_did_not_start(found[0]):
            self._gpu_error = found[0]

    def _on_flash_attention_off(self, _: re.Match[str]) -> None:
        self._flash_attention_off = True


_BUFFER_OF = r"^\.*(\w+): +(\S+) +"
_NO_SPECULATION = (
    r"failed to initialize the context: failed to allocate.{0,80}|failed to create (?:MTP|draft) context"
    r"|failed to initialize speculative decoding context.{0,120}"
)
_TABLE: tuple[tuple[str, str, Callable[[Load, re.Match[str]], None]], ...] = (
    ("buffer size =", rf"{_BUFFER_OF}(?:(?:\w+ ){{0,2}}(\w+) )?buffer size = *{MEBIBYTES}", Load._on_buffer),
    ("MoE cache size =", rf"{_BUFFER_OF}(MoE) cache size = *{MEBIBYTES}", Load._on_buffer),
    ("loading model tensors", r"", Load._on_weights),
    ("offloaded", r"offloaded (?P<gpu_layers>\d+)/(?P<layers>\d+) layers", Load._on_figure),
    ("n_ctx", r": n_ctx += (?P<context>(?P<total_context>\d+))$", Load._on_figure),
    ("n_ctx", r": n_ctx_(?:per_)?seq += (?P<context>\d+)$", Load._on_figure),
    ("n_ctx_train", r"seq \((?P<context>\d+)\) [<>] n_ctx_train \((?P<trained_context>\d+)\)", Load._on_figure),
    ("n_ctx_train", r"n_ctx_train += (?P<trained_context>\d+)", Load._on_figure),
    ("n_ubatch", r": n_ubatch += (?P<ubatch>\d+)", Load._on_figure),
    ("draft", LOADING_DRAFT, Load._on_draft),
    ("fit", r"fitting params to device memory", Load._on_fit_start),
    ("fit", r"fit(?:ting)? params to free", Load._on_fit_end),
    ("context size reduced", r"from (\d+) to (\d+)(?: -> need (\d+) MiB less)?", Load._on_fit_context),
    ("memory breakdown [", r"", Load._on_dry_run),
    ("breakdown_print", GPU_ROW, Load._on_projection),
    ("cannot meet free memory", r"need to (?:reduce device memory by|use) (\d+) MiB", Load._on_excess),
    ("MiB used", r"\d layers(?: \( *(\d+) overflowing\))?, +-?\d+ MiB used", Load._on_fit_device),
    ("MiB free)", r"^- (\w+) *: ", Load._on_device),
    ("no usable GPU", r"no usable GPU found", Load._on_gpu_error),
    ("failed to init", r"failed to initialize (?:CUDA|ROCm|MUSA).{0,120}", Load._on_gpu_error),
    ("No devices found", r"ggml_\w+: No devices found", Load._on_gpu_error),
    ("Flash Attention", FLASH_ATTENTION_OFF, Load._on_flash_attention_off),
    ("has vision encoder", r"", Load._on_projector),
    ("context", _NO_SPECULATION, Load._on_no_speculation),
    ("speculative decoding not supported", r"speculative.*", Load._on_speculation_unsupported),
    ("Failed to connect", r"^Failed to connect to (\S+:\d+)$", Load._on_worker_missing),
    ("RPC handshake", r"^RPC handshake failed for (\S+)", Load._on_worker_refused),
)
_RULES = tuple((phrase, re.compile(pattern), handle) for phrase, pattern, handle in _TABLE)
