"""Reads whichever GPUs there are, off the event loop, and survives a driver that hangs."""

import os
from contextlib import suppress
from dataclasses import dataclass, field

import psutil
from msgspec.structs import replace

from supervisor.core.ledger import Reading
from supervisor.host.blocking import HungError, in_thread
from supervisor.host.gpu.amd import read_amd
from supervisor.host.gpu.nvidia import NO_PROCESS_FIGURES, Nvidia

TIMEOUT = 2.0
DRIVER = "the GPU driver"


@dataclass(frozen=True)
class GpuProcess:
    name: str
    lineage: frozenset[int]
    """The process's pid, its ancestors' and its group's."""


@dataclass
class Sample:
    readings: list[Reading] = field(default_factory=list)
    processes: dict[int, GpuProcess] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """Messages, by warning code."""


class Sensor:
    def __init__(self) -> None:
        self._nvidia = Nvidia()
        self._unknown_pids: set[int] = set()

    async def sample(self) -> Sample:
        try:
            return await in_thread(DRIVER, self._sample, TIMEOUT)
        except HungError as error:
            return Sample(problems={"gpu_hung": f"{error}, so units take turns until it does"})

    async def release(self) -> None:
        with suppress(HungError):
            await in_thread(DRIVER, self._nvidia.close, TIMEOUT)

    def _sample(self) -> Sample:
        sample = Sample()
        try:
            readings = self._nvidia.read(sample.problems.__setitem__)
        except OSError as error:
            if not (readings := read_amd()):
                sample.problems["gpu_unreadable"] = f"no GPU can be read ({error}), so units take turns"
        if not readings and not sample.problems:
            sample.problems["gpu_lost"] = "the driver reports no GPU, so units take turns"
        pids = {pid for reading in readings for pid in reading.processes}
        sample.processes = {pid: process for pid in pids if (process := _identify(pid))}
        # In a container the pids are the host's. One that is missing only once has just exited.
        unknown_before, self._unknown_pids = self._unknown_pids, pids - sample.processes.keys()
        if unknown_before & self._unknown_pids and not sample.processes:
            sample.problems.update([NO_PROCESS_FIGURES])
        for reading in readings:
            visible = {pid: size for pid, size in reading.processes.items() if pid in sample.processes}
            names = {pid: (sample.processes[pid].name,) for pid in visible}
            sample.readings.append(replace(reading, processes=visible, process_names=names))
        return sample


def _identify(pid: int) -> GpuProcess | None:
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        ancestors = (parent.pid for parent in process.parents())
        return GpuProcess(process.name(), frozenset({pid, os.getpgid(pid), *ancestors}))
    return None
