"""NVIDIA GPUs, through NVML. Every call here blocks, and can hang."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import pynvml

from supervisor.core.ledger import Reading

Warn = Callable[[str, str], None]

NO_PROCESS_FIGURES = (
    "gpu_no_process_figures",
    "the driver does not say what each of our processes holds, so units are measured by the GPU's change",
)
_THROTTLE_REASONS = {0x4: "power_cap", 0x8: "hardware", 0x20: "thermal", 0x40: "thermal", 0x80: "power_brake"}


class Nvidia:
    def __init__(self) -> None:
        self._is_open = False

    def read(self, warn: Warn) -> list[Reading]:
        """Raises OSError if there is no driver, or no GPU can be read."""
        try:
            if not self._is_open:
                pynvml.nvmlInit()
                self._is_open = True
            gpus = [_read_gpu(index, warn) for index in range(pynvml.nvmlDeviceGetCount())]
        except pynvml.NVMLError as error:
            self.close()
            raise OSError(f"NVML: {error}") from None
        return [gpu for gpu in gpus if gpu]

    def close(self) -> None:
        """An open handle keeps a laptop's GPU out of runtime suspend."""
        if self._is_open:
            self._is_open = False
            _optional(pynvml.nvmlShutdown)


def _read_gpu(index: int, warn: Warn) -> Reading | None:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        total, free = _memory(handle, warn)
    except pynvml.NVMLError as error:
        warn("gpu_lost", f"GPU {index} cannot be read ({error}), so units take turns on it")
        return None
    throttles = _optional(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle) or 0
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _optional(pynvml.nvmlDeviceGetPowerUsage, handle)
    return Reading(
        index,
        _optional(pynvml.nvmlDeviceGetUUID, handle) or "",
        _optional(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        total,
        free,
        _processes(handle, warn),
        utilisation=rates.gpu if rates else None,
        temperature=_optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        power_watts=milliwatts and milliwatts / 1000,
        throttled=tuple(sorted({reason for bit, reason in _THROTTLE_REASONS.items() if throttles & bit})),
    )


def _memory(handle: object, warn: Warn) -> tuple[int, int]:
    with suppress(pynvml.NVMLError_NotSupported):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        return memory.total, memory.free
    warn("gpu_unified_memory", "the GPU has no memory of its own, so the system's is measured in its place")
    system = psutil.virtual_memory()
    return system.total, system.available


def _processes(handle: object, warn: Warn) -> dict[int, int]:
    """Bytes by pid. NVML lists a process that both computes and draws twice, with the same figure."""
    lists = (pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses)
    listed = {process.pid: process.usedGpuMemory for read in lists for process in _optional(read, handle) or ()}
    if None in listed.values():
        warn(*NO_PROCESS_FIGURES)
    return {pid: size for pid, size in listed.items() if size is not None}


def _optional(call: Callable[..., Any], *args: object) -> Any:
    try:
        return call(*args)
    except pynvml.NVMLError:
        return None
