"""The doctor's findings."""

from typing import Annotated

from msgspec import Meta, Struct

from supervisor.control.endpoint import endpoint
from supervisor.control.inputs import unit_named
from supervisor.core.quantities import Duration
from supervisor.recorder.advice.gather import examine
from supervisor.recorder.advice.rules import Finding
from supervisor.recorder.recorder import Recorder
from supervisor.runtime.gpu_sampler import FRESH_ENOUGH_TO_SHOW
from supervisor.runtime.supervisor import Supervisor


class AdviceArguments(Struct):
    unit: Annotated[str | None, Meta(description="Only this unit.")] = None
    since: Annotated[Duration, Meta(description="How much of the history counts.")] = 7 * 86400


class Advice(Struct):
    """The gravest first. Each has its `evidence`, and a `fix` for the owner to make."""

    findings: list[Finding]


class AdviceRoutes:
    def __init__(self, supervisor: Supervisor, recorder: Recorder) -> None:
        self._supervisor, self._recorder = supervisor, recorder

    @endpoint("GET", "/control/advice")
    async def get_advice(self, given: AdviceArguments) -> Advice:
        """Find what makes llama units slow or unreliable, from their commands and history. Wakes nothing."""
        supervisor = self._supervisor
        units = [unit_named(supervisor, given.unit)] if given.unit else list(supervisor.world.units.values())
        await self._recorder.opened.wait()
        await supervisor.gpu_sampler.read(FRESH_ENOUGH_TO_SHOW)
        return Advice(await examine(units, supervisor.gpu_sampler.latest.readings, self._recorder.path, given.since))
