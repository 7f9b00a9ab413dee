"""Which GPUs a process may see."""

from itertools import takewhile

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


def visible_gpus(setting: str | None) -> tuple[int | str, ...] | None:
    """CUDA reads the list up to its first invalid entry, so "-1" hides every GPU."""
    if setting is None or "MIG-" in setting:
        return None
    entries = (int(entry) if entry.isdecimal() else entry for entry in setting.replace(" ", "").split(","))
    return tuple(takewhile(lambda entry: isinstance(entry, int) or entry.startswith("GPU-"), entries))


def names_gpu(name: int | str, index: int, uuid: str) -> bool:
    return uuid.startswith(name) if isinstance(name, str) else name == index
