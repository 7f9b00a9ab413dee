"""AMD GPUs, through sysfs. HIP's own free figure would leave out the desktop."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from supervisor.core.ledger import Reading
from supervisor.core.quantities import GIB

USUAL_APU_VRAM = 2 * GIB
_UNITS = {"KiB": 1 << 10, "MiB": 1 << 20}


def read_amd(root: Path = Path("/")) -> list[Reading]:
    found = root.glob("sys/class/drm/card*/device/mem_info_vram_total")
    devices = sorted({file.parent.resolve() for file in found}, key=lambda device: device.name)
    pools = {device.name: ("vram", "gtt") if _is_apu(device) else ("vram",) for device in devices}
    holders = _holders(root, pools) if devices else {}
    return [
        _read_gpu(index, device, pools[device.name], holders.get(device.name, {}))
        for index, device in enumerate(devices)
    ]


def _is_apu(device: Path) -> bool:
    """An APU computes in system memory (GTT) too. Sizes cannot tell it: a card also has a GTT of half the RAM.

    amdgpu shows its APU flag through its sensors: only an APU has a northbridge voltage, and only a card a memory
    clock. With power management off there are neither.
    """
    sensors = {_text(label) for label in device.glob("hwmon/*/*_label")}
    is_small = (_number(device / "mem_info_vram_total") or 0) <= USUAL_APU_VRAM
    return "vddnb" in sensors or (is_small and "mclk" not in sensors)


def _read_gpu(index: int, device: Path, pools: tuple[str, ...], processes: dict[int, int]) -> Reading:
    def sensor(name: str) -> int | None:
        return next((_number(file) for file in device.glob(f"hwmon/*/{name}")), None)

    total = sum(_number(device / f"mem_info_{pool}_total") or 0 for pool in pools)
    used = sum(_number(device / f"mem_info_{pool}_used") or 0 for pool in pools)
    serial, millidegrees = _text(device / "unique_id"), sensor("temp1_input")
    microwatts = sensor("power1_average") or sensor("power1_input")
    return Reading(
        index,
        f"GPU-{serial}" if serial else "",
        _text(device / "product_name") or "AMD GPU",
        total,
        max(total - used, 0),
        processes,
        vendor="amd",
        is_integrated="gtt" in pools,
        utilisation=_number(device / "gpu_busy_percent"),
        temperature=millidegrees and millidegrees // 1000,
        power_watts=microwatts and microwatts / 1e6,
    )


def _holders(root: Path, pools: Mapping[str, tuple[str, ...]]) -> dict[str, dict[int, int]]:
    """Bytes by PCI address and pid. Duplicated or inherited descriptors share one client id, and count once."""
    holders: defaultdict[str, defaultdict[int, int]] = defaultdict(lambda: defaultdict(int))
    counted = set()
    for process in root.glob("proc/[0-9]*"):
        with suppress(OSError, ValueError):
            for descriptor in (process / "fd").iterdir():
                if not str(descriptor.readlink()).startswith("/dev/dri/"):
                    continue
                lines = _text(process / "fdinfo" / descriptor.name).splitlines()
                info = {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}
                client = info.get("drm-pdev", ""), info.get("drm-client-id")
                if client not in counted and (size := sum(_resident(info, pool) for pool in pools.get(client[0], ()))):
                    counted.add(client)
                    holders[client[0]][int(process.name)] += size
    return {address: dict(sizes) for address, sizes in holders.items()}


def _resident(info: dict[str, str], pool: str) -> int:
    number, _, unit = (info.get(f"drm-resident-{pool}") or info.get(f"drm-memory-{pool}", "0")).partition(" ")
    return int(number) * _UNITS.get(unit, 1)


def _text(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def _number(file: Path) -> int | None:
    text = _text(file)
    return int(text) if text.isdecimal() else None
