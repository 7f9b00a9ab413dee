"""A stand-in for amdgpu's sysfs and fdinfo, which need a real card."""

import pytest

from supervisor.core.quantities import GIB, MIB
from supervisor.host.gpu.amd import read_amd

ADDRESS, APU_ADDRESS = "0000:03:00.0", "0000:c5:00.0"
CARD_SENSORS = {"in0_label": "vddgfx", "freq1_label": "sclk", "freq2_label": "mclk"}
APU_SENSORS = {"in0_label": "vddgfx", "in1_label": "vddnb", "freq1_label": "sclk"}


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(f"{content}\n")


def add_card(root, address=ADDRESS, sensors=CARD_SENSORS, **files):
    device = root / "sys/devices" / address
    write(device, **files)
    write(device / "hwmon/hwmon2", temp1_input=61000, power1_average=120_000_000, **sensors)
    card = root / f"sys/class/drm/card{len(list(root.glob('sys/devices/*')))}"
    card.mkdir(parents=True)
    (card / "device").symlink_to(device)


def add_descriptor(root, pid, number, client, memory, address=ADDRESS):
    write(root / f"proc/{pid}/fdinfo", **{str(number): f"drm-pdev:\t{address}\ndrm-client-id:\t{client}\n{memory}"})
    write(root / f"proc/{pid}/fd")
    (root / f"proc/{pid}/fd/{number}").symlink_to("/dev/dri/renderD128")


def test_a_card_and_its_holders_are_read_with_each_client_counted_once(tmp_path):
    add_card(tmp_path, mem_info_vram_total=16 * GIB, mem_info_vram_used=3 * GIB, gpu_busy_percent=40, unique_id="ab")
    for number in (5, 6):
        add_descriptor(tmp_path, 100, number, 1, "drm-memory-vram:\t1 KiB\ndrm-resident-vram:\t2048 MiB")
    add_descriptor(tmp_path, 200, 5, 2, "drm-memory-vram:\t1024 KiB")
    (card,) = read_amd(tmp_path)
    assert (card.total, card.free, card.processes) == (16 * GIB, 13 * GIB, {100: 2 * GIB, 200: MIB})
    assert (card.uuid, card.utilisation, card.temperature, card.power_watts) == ("GPU-ab", 40, 61, 120)


@pytest.mark.parametrize(
    ("sensors", "vram_gib", "total_gib"),
    [(APU_SENSORS, 4, 64), (APU_SENSORS, 96, 156), (CARD_SENSORS, 4, 4), (CARD_SENSORS, 2, 2), ({}, 1, 61), ({}, 8, 8)],
)
def test_only_an_apu_has_a_share_of_the_systems_memory(tmp_path, sensors, vram_gib, total_gib):
    add_card(tmp_path, sensors=sensors, mem_info_vram_total=vram_gib * GIB, mem_info_gtt_total=60 * GIB)
    assert read_amd(tmp_path)[0].total == total_gib * GIB


def test_an_apu_beside_a_card_is_read_in_its_own_way(tmp_path):
    gtt = {"mem_info_gtt_total": 30 * GIB, "mem_info_gtt_used": 2 * GIB}
    add_card(tmp_path, APU_ADDRESS, APU_SENSORS, mem_info_vram_total=4 * GIB, **gtt)
    add_card(tmp_path, mem_info_vram_total=16 * GIB, **gtt)
    for number, address in enumerate((ADDRESS, APU_ADDRESS)):
        add_descriptor(tmp_path, 100, number, 1, "drm-memory-vram:\t1 MiB\ndrm-memory-gtt:\t2 MiB", address)
    card, apu = read_amd(tmp_path)
    assert (card.free, card.processes, card.is_integrated) == (16 * GIB, {100: MIB}, False)
    assert (apu.free, apu.processes, apu.is_integrated) == (32 * GIB, {100: 3 * MIB}, True)
