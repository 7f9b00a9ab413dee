"""Reads whichever GPUs there are, off the event loop, and survives a driver that hangs."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
import psutil
from msgspec.structs import replace

from supervisor.core.ledger import Reading
from supervisor.host.gpu.amd import read_amd
from supervisor.host.gpu.nvidia import NO_PROCESS_FIGURES, Nvidia

TIMEOUT = 2.0
T = TypeVar("T")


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
        self._call: Future[Any] | None = None
        self._unknown_pids: set[int] = set()

    async def sample(self) -> Sample:
        hung = f"the GPU driver has not answered for {TIMEOUT:g} s, so units take turns until it does"
        return await self._off_the_loop(self._sample) or Sample(problems={"gpu_hung": hung})

    async def release(self) -> None:
        await self._off_the_loop(self._nvidia.close)

    async def _off_the_loop(self, call: Callable[[], T]) -> T | None:
        """None if the call hangs, or if an earlier one still does."""
        if self._call and not self._call.done():
            return None
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._call = future

        def work() -> None:
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

        # Not a pool's thread: the interpreter waits for those at exit, and this one may never return.
        threading.Thread(target=work, name="gpu", daemon=True).start()
        with anyio.move_on_after(TIMEOUT):
            return await asyncio.wrap_future(future)
        return None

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
            names = {pid: sample.processes[pid].name for pid in visible}
            sample.readings.append(replace(reading, processes=visible, process_names=names))
        return sample


def _identify(pid: int) -> GpuProcess | None:
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        ancestors = (parent.pid for parent in process.parents())
        return GpuProcess(process.name(), frozenset({pid, os.getpgid(pid), *ancestors}))
    return None
