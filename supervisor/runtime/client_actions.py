"""Loads and unloads that an inference client may ask for. Unlike an operator's, they override nothing."""

from contextlib import suppress

from anyio import TASK_STATUS_IGNORED, current_time
from anyio.abc import TaskStatus

from supervisor.core import commands
from supervisor.core.claim import Claim, Priority, RefusedError
from supervisor.core.unit import Unit
from supervisor.runtime.operations import until_on_target
from supervisor.runtime.supervisor import Supervisor


async def load(supervisor: Supervisor, unit: Unit, priority: Priority) -> None:
    """Waits its turn as a request would, and returns once the unit is ready. Raises RefusedError."""
    with supervisor.holding(Claim(unit.name, current_time(), priority=priority)) as claim:
        await supervisor.run_for(claim)


async def begin_load(supervisor: Supervisor, unit: Unit, priority: Priority) -> None:
    """Returns at once. Raises RefusedError only for a load that cannot begin; a later failure is an event."""

    async def hold_until_ready(task_status: TaskStatus[Claim] = TASK_STATUS_IGNORED) -> None:
        with suppress(RefusedError), supervisor.holding(Claim(unit.name, current_time(), priority=priority)) as claim:
            task_status.started(claim)
            await supervisor.run_for(claim)

    if refusal := (await supervisor.tasks.start(hold_until_ready)).refusal:
        raise RefusedError(refusal)


async def unload(supervisor: Supervisor, units: list[Unit]) -> None:
    """Returns once their running work has ended, and they sleep. Raises RefusedError."""
    for unit in units:
        if refusal := commands.why_client_cannot_unload(unit, current_time()):
            raise RefusedError(refusal)
    await supervisor.gpu_sampler.read()  # for the peak of their last requests
    for unit in units:
        supervisor.tell(commands.unload, unit)
    await until_on_target(supervisor, *units)


async def unload_if_unused(supervisor: Supervisor, unit: Unit) -> None:
    await supervisor.gpu_sampler.read()
    if not unit.requests.claims:
        supervisor.tell(commands.unload, unit)
