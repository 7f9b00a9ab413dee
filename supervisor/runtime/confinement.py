"""The variables that keep a unit to its GPUs."""

from collections.abc import Sequence

from supervisor.core.ledger import Reading
from supervisor.core.unit import Unit
from supervisor.host.gpu.visible import ROCR_DEVICES, VISIBLE_DEVICES
from supervisor.runtime.bus import Bus


def confining_env(unit: Unit, readings: Sequence[Reading], bus: Bus) -> dict[str, str]:
    """Those that the unit's own `env` sets are left alone."""
    own = {name: value for name, value in _for_gpus_key(unit, readings, bus).items() if name not in unit.spec.env}
    return own | ({VISIBLE_DEVICES: ""} if unit.profile.on_cpu else {})


def _for_gpus_key(unit: Unit, readings: Sequence[Reading], bus: Bus) -> dict[str, str]:
    """By UUID, since CUDA numbers GPUs differently from NVML."""
    if not unit.spec.gpus:
        return {}
    known = {reading.index: reading for reading in readings}
    if known and (missing := set(unit.spec.gpus) - known.keys()):
        message = f"`gpus` names GPU {min(missing)}, which is not there; `supervisorctl status` lists the GPUs"
        bus.warn("gpu_missing", message, unit.name)
    names = ",".join((gpu in known and known[gpu].uuid) or str(gpu) for gpu in unit.spec.gpus)
    if any(reading.vendor == "amd" for reading in known.values()):
        return {ROCR_DEVICES: names}
    return {VISIBLE_DEVICES: names, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
