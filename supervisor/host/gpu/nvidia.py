"""NVIDIA GPUs, through NVML. Every call here blocks, and can hang."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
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
_PCI_VENDOR, _PCI_DISPLAY_CLASS = "0x10de", "0x03"
_AFTER_AN_UPGRADE = "reboot to load the upgraded driver"


class NoCardError(OSError):
    """NVML has nothing to say because the machine has no NVIDIA card for it."""


class Nvidia:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._is_open = self._has_seen_a_card = False

    def read(self, warn: Warn) -> list[Reading]:
        """Raises NoCardError, or another OSError if there is a card and NVML fails."""
        try:
            if not self._is_open:
                pynvml.nvmlInit()
                self._is_open = True
            gpus = [_read_gpu(index, warn) for index in range(pynvml.nvmlDeviceGetCount())]
        except pynvml.NVMLError as error:
            self.close()
            raise self._failure(error) from None
        self._has_seen_a_card |= bool(gpus)
        if not (self._has_seen_a_card or _has_card(self._root)):
            raise NoCardError("NVML reports no GPU")
        return [gpu for gpu in gpus if gpu]

    def _failure(self, error: pynvml.NVMLError) -> OSError:
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            return OSError(f"NVML: {error}; {_AFTER_AN_UPGRADE}")
        is_installed = error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        is_fault = self._has_seen_a_card or (is_installed and _has_card(self._root))
        return (OSError if is_fault else NoCardError)(f"NVML: {error}")

    def close(self) -> None:
        """An open handle keeps a laptop's GPU out of runtime suspend."""
        if self._is_open:
            self._is_open = False
            _optional(pynvml.nvmlShutdown)


def _has_card(root: Path) -> bool:
    """One that is given to another driver, such as nouveau or a virtual machine's, is not NVML's to read."""
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind, driver = (device / "vendor").read_text(), (device / "class").read_text(), device / "driver"
            is_card = vendor.strip() == _PCI_VENDOR and kind.startswith(_PCI_DISPLAY_CLASS)
            if is_card and (not driver.exists() or driver.resolve().name == "nvidia"):
                return True
    return False


def _read_gpu(index: int, warn: Warn) -> Reading | None:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        total, free = _memory(handle, warn)
    except pynvml.NVMLError as error:
        warn("gpu_lost", f"GPU {index} cannot be read ({error}), so only one unit at a time runs on it")
        return None
    throttles = _optional(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle) or 0
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _optional(pynvml.nvmlDeviceGetPowerUsage, handle)
    listed = _processes(handle, warn)
    return Reading(
        index,
        _optional(pynvml.nvmlDeviceGetUUID, handle) or "",
        _optional(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        total,
        free,
        {pid: size for pid, size in listed.items() if size is not None},
        dict.fromkeys(listed, ()),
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


def _processes(handle: object, warn: Warn) -> dict[int, int | None]:
    """Bytes by pid. NVML lists a process that both computes and draws twice, with the same figure."""
    lists = (pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses)
    listed = {process.pid: process.usedGpuMemory for read in lists for process in _optional(read, handle) or ()}
    if None in listed.values():
        warn(*NO_PROCESS_FIGURES)
    return listed


def _optional(call: Callable[..., Any], *args: object) -> Any:
    try:
        return call(*args)
    except pynvml.NVMLError:
        return None
