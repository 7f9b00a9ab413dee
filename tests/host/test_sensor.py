"""The real pynvml on the simulated GPU, beside a stand-in for sysfs with AMD graphics in it."""

import ctypes

import anyio
import pynvml
import pytest

from supervisor.core.quantities import MIB
from supervisor.host.gpu.sensor import Sensor
from tests.host.test_amd import add_card, write
from tests.support.simgpu.cards import NVML, libraries


@pytest.fixture
def root(tmp_path):
    add_card(tmp_path, mem_info_vram_total=512 * MIB)
    return tmp_path


@pytest.fixture
def nvml(monkeypatch):
    """Gives pynvml's table of the library's functions, in which a test can put what the simulated GPU cannot do."""
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", functions := {})
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(libraries() / NVML)))
    monkeypatch.delenv("SIMGPU_DIR", raising=False)
    return functions


@pytest.fixture
def card(simgpu, nvml, monkeypatch):
    card = simgpu(280)
    monkeypatch.setenv("SIMGPU_DIR", card.env["SIMGPU_DIR"])
    return card


def plug_in_nvidia(root, driver):
    write(device := root / "sys/bus/pci/devices/0000:01:00.0", **{"vendor": "0x10de", "class": "0x030000"})
    if driver:
        write(root / "sys/bus/pci/drivers" / driver)
        (device / "driver").symlink_to(root / "sys/bus/pci/drivers" / driver)


def vendors(sample):
    return [reading.vendor for reading in sample.readings]


def test_a_version_mismatch_is_reported_with_its_cure_and_amd_does_not_step_in(root, nvml):
    nvml["nvmlInitWithFlags"] = lambda _: pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    sample = anyio.run(Sensor(root).sample)
    assert not sample.readings
    assert "reboot" in sample.problems["gpu_unreadable"]


def test_amd_does_not_step_in_for_a_card_that_was_read_before(root, card):
    sensor = Sensor(root)
    assert vendors(anyio.run(sensor.sample)) == ["nvidia"]
    anyio.run(sensor.release)
    card.resize()
    sample = anyio.run(sensor.sample)
    assert not sample.readings
    assert "Driver Not Loaded" in sample.problems["gpu_unreadable"]


@pytest.mark.parametrize(("driver", "read"), [(None, []), ("nvidia", []), ("vfio-pci", ["amd"])])
def test_a_card_whose_driver_does_not_load_is_unreadable_unless_another_driver_has_it(root, nvml, driver, read):
    plug_in_nvidia(root, driver)
    sample = anyio.run(Sensor(root).sample)
    assert (vendors(sample), list(sample.problems)) == (read, [] if read else ["gpu_unreadable"])


@pytest.mark.parametrize(
    "status", [pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_DRIVER_NOT_LOADED, pynvml.NVML_ERROR_UNKNOWN]
)
def test_a_stray_library_on_a_machine_with_no_nvidia_card_leaves_amd_readable(root, nvml, status):
    nvml["nvmlInitWithFlags"] = lambda _: status
    sample = anyio.run(Sensor(root).sample)
    assert (vendors(sample), sample.problems) == (["amd"], {})


def test_a_process_that_only_draws_and_has_no_figure_is_named(root, card, nvml, monkeypatch):
    compute, graphics = (f"nvmlDeviceGet{kind}RunningProcesses_v3" for kind in ("Compute", "Graphics"))
    nvml[compute], nvml[graphics] = pynvml.nvmlLib[graphics], pynvml.nvmlLib[compute]
    monkeypatch.setenv("SIMGPU_HIDE_PROCESS_MEMORY", "1")
    with card.hold(20) as program:
        (reading,) = anyio.run(Sensor(root).sample).readings
    assert not reading.processes
    assert reading.process_names[program.pid][0].startswith("python")
