"""Reads whichever GPUs there are, off the event loop, and survives a driver that hangs."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from supervisor.core.ledger import Reading
from supervisor.host.blocking import HungError, in_thread
from supervisor.host.gpu.amd import read_amd
from supervisor.host.gpu.nvidia import NO_PROCESS_FIGURES, NoCardError, Nvidia
from supervisor.host.gpu.processes import GpuProcess, identify

TIMEOUT = 2.0
DRIVER = "the GPU driver"


@dataclass
class Sample:
    readings: list[Reading] = field(default_factory=list)
    processes: dict[int, GpuProcess] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """Messages, by warning code."""


class Sensor:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root, self._nvidia = root, Nvidia(root)
        self._unknown_pids: set[int] = set()

    async def sample(self) -> Sample:
        try:
            return await in_thread(DRIVER, self._sample, TIMEOUT)
        except HungError as error:
            return Sample(problems={"gpu_hung": f"{error}, so only one unit runs at a time until it does"})

    async def release(self) -> None:
        with suppress(HungError):
            await in_thread(DRIVER, self._nvidia.close, TIMEOUT)

    def _sample(self) -> Sample:
        sample = Sample()
        try:
            readings = self._nvidia.read(sample.problems.__setitem__)
        except OSError as error:
            # In place of an NVIDIA card that fails, the processor's own graphics would pass for GPU 0.
            readings = read_amd(self._root) if isinstance(error, NoCardError) else []
            if not readings:
                sample.problems["gpu_unreadable"] = f"no GPU can be read ({error}), so only one unit runs at a time"
        if not readings and not sample.problems:
            sample.problems["gpu_lost"] = "the driver reports no GPU, so only one unit runs at a time"
        pids = {pid for reading in readings for pid in _listed(reading)}
        sample.processes = identify(pids)
        # In a container the pids are the host's. One that is missing only once has just exited.
        unknown_before, self._unknown_pids = self._unknown_pids, pids - sample.processes.keys()
        if unknown_before & self._unknown_pids and not sample.processes:
            sample.problems.update([NO_PROCESS_FIGURES])
        for reading in readings:
            visible = {pid: size for pid, size in reading.processes.items() if pid in sample.processes}
            names = {pid: sample.processes[pid].names for pid in _listed(reading) if pid in sample.processes}
            sample.readings.append(replace(reading, processes=visible, process_names=names))
        return sample


def _listed(reading: Reading) -> set[int]:
    return {*reading.processes, *reading.process_names}
