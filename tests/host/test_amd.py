"""A stand-in for amdgpu's sysfs and fdinfo, which need a real card."""

from supervisor.core.quantities import GIB, MIB
from supervisor.host.gpu.amd import read_amd

ADDRESS = "0000:03:00.0"


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(f"{content}\n")


def add_card(root, **files):
    device = root / "sys/devices" / ADDRESS
    write(device, **files)
    write(device / "hwmon/hwmon2", temp1_input=61000, power1_average=120_000_000)
    (root / "sys/class/drm/card1").mkdir(parents=True)
    (root / "sys/class/drm/card1/device").symlink_to(device)


def add_descriptor(root, pid, number, client, memory):
    write(root / f"proc/{pid}/fdinfo", **{str(number): f"drm-pdev:\t{ADDRESS}\ndrm-client-id:\t{client}\n{memory}"})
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


def test_an_apu_has_its_share_of_the_systems_memory(tmp_path):
    add_card(tmp_path, mem_info_vram_total=512 * MIB, mem_info_gtt_total=32 * GIB, mem_info_gtt_used=2 * GIB)
    assert read_amd(tmp_path)[0].free == 30 * GIB + 512 * MIB
