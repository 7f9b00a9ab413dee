"""ComfyUI. A submission returns at once and the work goes on in its queue, so the queue says when it is busy."""

import re
from collections.abc import Container, Sequence
from pathlib import Path

from msgspec.structs import replace

from supervisor.core.crash import CURE_FOR_CUDA
from supervisor.core.events import Event, JobEvent, WarningEvent
from supervisor.core.model_facts import ModelFacts
from supervisor.core.spec import PORT, UnitSpec
from supervisor.engines.base import Access, Engine
from supervisor.engines.comfyui import history, routes
from supervisor.engines.command import ENCLOSURES
from supervisor.engines.crash_signs import cuda_broke_off
from supervisor.engines.crashes import CrashReader
from supervisor.engines.flags import Flags, flag
from supervisor.engines.log import Log
from supervisor.host.gpu.visible import HIP_DEVICES, VISIBLE_DEVICES, Visible
from supervisor.host.result_store import MOST_RESULTS
from supervisor.host.upstream import Upstream, dig

CUDA_DEVICE, DEFAULT_DEVICE = flag("--cuda-device"), flag("--default-device")
CPU = flag("--cpu", takes_value=False)

_EXECUTED = re.compile(r"Prompt executed in (?:(\d+(?:\.\d+)?) seconds|(\d+):(\d\d):(\d\d))")
_RESTARTING = ("Restarting... [Legacy Mode]", "Restarting...")


class ComfyLog(Log):
    _has_lost_cuda = False

    def read(self, text: str) -> list[Event]:
        if found := _EXECUTED.search(text):
            seconds = float(found[1]) if found[1] else int(found[2]) * 3600 + int(found[3]) * 60 + int(found[4])
            self.crashes = CrashReader()  # it lives on after a failed job, which says nothing of a later death
            return [JobEvent(seconds=seconds)]
        if "Got an OOM" in text:
            message = "a job ran out of GPU memory, and ComfyUI unloaded its models; try a smaller image or batch"
            return [WarningEvent(code="oom", message=message)]
        if cuda_broke_off(text) and not self._has_lost_cuda:
            self._has_lost_cuda = True
            message = f"CUDA failed in a job, and later jobs fail too until ComfyUI restarts; {CURE_FOR_CUDA}"
            return [WarningEvent(code="cuda_failed", message=message)]
        return []


class ComfyQueue:
    async def count_jobs(self, upstream: Upstream) -> int | None:
        _, answer = await upstream.ask("/prompt")
        left = dig(answer, "exec_info", "queue_remaining")
        return left if isinstance(left, int) else None

    async def release_memory(self, upstream: Upstream) -> None:
        await upstream.ask("/free", {"unload_models": True, "free_memory": True})

    async def finished_jobs(self, upstream: Upstream, seen: Container[str]) -> dict[str, bytes]:
        """Its history has no cursor, so ever more of the latest are asked for."""
        count, unseen = 2, {}
        while latest := await history.fetch(upstream, f"/history?max_items={count}"):
            unseen = {job: entry for job, entry in (await history.entries_in(latest)).items() if job not in seen}
            if len(unseen) < count or count == MOST_RESULTS:
                break
            count = min(4 * count, MOST_RESULTS)
        return unseen

    result_parts = staticmethod(history.result_parts)


class ComfyEngine(Engine):
    health = "/prompt"
    facts = ModelFacts(inputs=("text", "image"), outputs=("image",))
    log_reader, jobs = ComfyLog, ComfyQueue()
    accepts_while_busy = True
    serves_any_api = False
    no_inference = "{0} takes jobs at /upstream/{0}/prompt"

    def __init__(self, spec: UnitSpec) -> None:
        names = {Path(word).name for word in spec.command}
        self._runs_main = "main.py" in names and names.isdisjoint(ENCLOSURES)
        super().__init__(spec)
        self.command.env.setdefault("PYTHONUNBUFFERED", "1")
        self.traits = replace(self.traits, elastic=True, is_wrapped=not self._runs_main)
        self.traits = replace(self.traits, gpus=self._gpus())

    def _gpus(self) -> Visible:
        """It uses the first GPU that it sees. Either flag overwrites the variables that say which it sees."""
        flags = Flags([part for word in self.spec.command for part in word.split("=", 1)])
        chosen = flags.value(CUDA_DEVICE) or flags.value(DEFAULT_DEVICE)
        overwritten = dict.fromkeys((VISIBLE_DEVICES, HIP_DEVICES), chosen) if chosen else {}
        return () if flags.has(CPU) else self.one_gpu(self.command.visible_gpus(**overwritten))

    @property
    def takes_our_address(self) -> bool:
        return self._runs_main

    def argv(self, fallback_args: Sequence[str], temporary_folder: Path) -> Sequence[str]:
        return (*self.spec.command, "--listen", "127.0.0.1", "--port", PORT)

    def access(self, method: str, path: str) -> Access:
        return routes.access_to(method, path)

    def asks_for_restart(self, path: str) -> bool:
        return routes.asks_for_restart(path)

    def announces_restart(self, line: str) -> bool:
        return line.strip() in _RESTARTING
