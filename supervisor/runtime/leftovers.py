"""Ends what an earlier daemon left running. Under systemd, its lifelines were killed along with it."""

import anyio

from supervisor.core import facts
from supervisor.engines.base import Engine
from supervisor.host.process import kill_leftovers, run_stop_command
from supervisor.runtime.supervisor import Supervisor


def clear_leftovers(supervisor: Supervisor) -> None:
    """Returns at once. Requests wait meanwhile, so that no unit is reduced for memory that is about to come free."""
    supervisor.tell(facts.clearing_leftovers, under_way=True)
    supervisor.tasks.start_soon(_clear, supervisor)


async def _clear(supervisor: Supervisor) -> None:
    async with anyio.create_task_group() as tasks:
        for name, engine in supervisor.engines.items():
            tasks.start_soon(_stop, engine, supervisor.store.last_port(name))
        if count := await kill_leftovers(supervisor.store.owner):
            supervisor.bus.warn("leftovers", f"processes that an earlier daemon had left running were killed: {count}")
    supervisor.tell(facts.clearing_leftovers, under_way=False)


async def _stop(engine: Engine, last_port: int | None) -> None:
    if last_port or not engine.command.stop_needs_port:
        await run_stop_command(engine.command.filled_in((), engine.command.env, str(last_port), ()))
