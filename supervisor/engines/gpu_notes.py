"""What the owner should know when a unit's config does not settle which GPUs it gets."""

import re
from pathlib import Path

from supervisor.core.profile import Traits
from supervisor.core.spec import UnitSpec
from supervisor.engines.command import CONTAINER_RUNTIMES
from supervisor.host.gpu.visible import OUT_OF_SIGHT, ROCR_DEVICES, is_index_or_uuid

_CHOOSES_GPUS = re.compile(
    r"""--gpus[= ]\S*device= | \.com/gpu=(?!all) | /dev/dri/renderD | /dev/nvidia\d | --cuda-device
    | (-e|--env)[= ]?["']?\w+_VISIBLE_DEVICES(?!=all) | --env-host | (-dev|--device)[ ](CUDA|ROCm|Vulkan)\d""",
    re.VERBOSE,
)
_OTHER_BACKENDS_VARIABLES = ("GGML_VK_VISIBLE_DEVICES", "ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK")
"""Each numbers the GPUs in an order of its own."""


def gpu_notes(spec: UnitSpec, traits: Traits) -> list[str]:
    names = dict.fromkeys((*(traits.gpus or ()), *traits.side_gpus))
    unknown = [str(name) for name in names if not is_index_or_uuid(name)]
    if beyond := [name for name in unknown if name.startswith(OUT_OF_SIGHT)]:
        return [f"it asks for GPU {beyond[0]}, but the GPUs that it is kept to are numbered anew, from 0"]
    if spec.gpus is None and traits.gpus is None:
        unknown += [name for name in _OTHER_BACKENDS_VARIABLES if spec.env.get(name)]
        if traits.is_wrapped and _CHOOSES_GPUS.search(" ".join(spec.command)):
            unknown.append("the flags of its script or container")
    if not spec.gpus:
        return [f"the command does not show which GPU is meant by {', '.join(unknown)}; add `gpus`"] if unknown else []
    if others := [str(name) for name in names if isinstance(name, int) and name not in spec.gpus]:
        return [f"its command or `env` overrides `gpus`, and puts it on GPU {' and '.join(others)}"]
    if flag := _missing_container_flag(spec.command, spec.gpus):
        return [f"`gpus` does not reach into a container; choose its GPUs with {flag}"]
    return []


def _missing_container_flag(command: tuple[str, ...], gpus: tuple[int, ...]) -> str | None:
    text = " ".join(command)
    words = text.split()  # a shell takes its whole script as one word
    runtimes = CONTAINER_RUNTIMES & {Path(word).name for word in words}
    if not runtimes or "run" not in words or "compose" in words or _CHOOSES_GPUS.search(text):
        return None
    if "/dev/kfd" in text:
        return f"-e {ROCR_DEVICES}"
    if "podman" in runtimes:
        return " ".join(f"--device nvidia.com/gpu={gpu}" for gpu in gpus)
    devices = f"device={','.join(map(str, gpus))}"
    return f"--gpus {devices}" if len(gpus) == 1 else f"""--gpus '"{devices}"'"""
