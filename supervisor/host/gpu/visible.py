"""Which GPUs a process may see, and which of them a number or a device's name then means."""

import re
from collections.abc import Mapping
from itertools import takewhile

from supervisor.core.profile import GpuName

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
HIP_DEVICES, ROCR_DEVICES = "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
NO_GPUS = dict.fromkeys((VISIBLE_DEVICES, ROCR_DEVICES, "GGML_VK_VISIBLE_DEVICES"), "")
OUT_OF_SIGHT = "number "
"""Starts the name of a GPU whose number is beyond those that the process sees."""
_NUMBERED = re.compile(r"(?:CUDA|ROCm)(\d+)", re.IGNORECASE)

Visible = tuple[GpuName, ...] | None
"""In the order in which the process numbers them; None for all."""


def visible_gpus(setting: str | None) -> Visible:
    """CUDA reads the list up to its first invalid entry, so "-1" hides every GPU."""
    if setting is None or "MIG-" in setting:
        return None
    entries = (int(entry) if entry.isdecimal() else entry for entry in setting.replace(" ", "").split(","))
    return tuple(takewhile(is_index_or_uuid, entries))


def visible_with(env: Mapping[str, str], among: Visible = None) -> Visible:
    """ROCm's runtime filters first. HIP picks from what is left, and reads CUDA's variable if its own is not set.

    AMD's variables are never taken to hide every GPU, since they leave an NVIDIA card in sight.
    """
    among = visible_gpus(env.get(ROCR_DEVICES)) or among
    cuda = visible_gpus(env.get(VISIBLE_DEVICES))
    picked = () if cuda == () else visible_gpus(env.get(HIP_DEVICES)) or cuda
    if picked is None:
        return among
    return tuple(nth_gpu(among, name) if isinstance(name, int) else name for name in picked)


def nth_gpu(visible: Visible, number: int) -> GpuName:
    if visible is None:
        return number
    return visible[number] if number < len(visible) else f"{OUT_OF_SIGHT}{number}"


def ggml_device(visible: Visible, name: str) -> GpuName:
    """A name such as Vulkan1 is kept as it is: that backend has an order of its own, and ignores the variables."""
    return nth_gpu(visible, int(found[1])) if (found := _NUMBERED.fullmatch(name)) else name


def is_index_or_uuid(name: GpuName) -> bool:
    return isinstance(name, int) or name.startswith("GPU-")


def names_gpu(name: GpuName, index: int, uuid: str) -> bool:
    return uuid.startswith(name) if isinstance(name, str) else name == index
