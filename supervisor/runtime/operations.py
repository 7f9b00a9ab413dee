"""What an operator can ask of a unit. Each returns once it is done, and is safe to repeat."""

from collections.abc import Callable, Coroutine, Iterable

import anyio
from anyio import current_time
from msgspec import Struct

from supervisor.core import notices, room
from supervisor.core.lifecycle import SERVING, State
from supervisor.core.spec import UnitSpec
from supervisor.core.world import Refusal, Unit, Wish
from supervisor.runtime.supervisor import Supervisor
from supervisor.runtime.ticket import RefusedError


class Options(Struct, frozen=True):
    force: bool = False
    hold: float = 0.0


Operation = Callable[[Supervisor, Unit, Options], Coroutine[None, None, None]]


async def sleep(supervisor: Supervisor, unit: Unit, options: Options) -> None:
    await supervisor.gpu_sampler.refresh()  # for the peak of its last request
    supervisor.fleet.wish(unit, Wish.SLEEP, force=options.force)
    await _settled(supervisor, unit)


async def stop(supervisor: Supervisor, unit: Unit, options: Options) -> None:
    supervisor.fleet.wish(unit, Wish.STOP, force=options.force)
    supervisor.store.mark_stopped(unit.name, stopped=True)
    await _settled(supervisor, unit)


async def start(supervisor: Supervisor, unit: Unit, options: Options) -> None:
    supervisor.fleet.enable(unit, current_time())
    supervisor.store.mark_stopped(unit.name, stopped=False)
    with supervisor.claim(unit.name, urgent=True) as ticket:
        await ticket.granted()


async def restart(supervisor: Supervisor, unit: Unit, options: Options) -> None:
    await sleep(supervisor, unit, options)
    await start(supervisor, unit, options)


async def swap(supervisor: Supervisor, unit: Unit, options: Options) -> None:
    await supervisor.gpu_sampler.refresh()
    _configured(supervisor, unit)
    world = supervisor.world
    want = room.unit_wants(world, unit, parked=False)
    leases = room.granted_leases(world, want.gpus)
    evictable = [other for other in room.tenants(world, want.gpus, but=unit) if not other.spec.pinned]
    if leases and (unit.parked or unit.state not in SERVING) and not room.fits(world, want, evictable):
        raise RefusedError(
            Refusal("conflict", f"there is no room for {unit.name} beside {leases[0]}; wait for it, or end it")
        )
    leaving = supervisor.fleet.swap(unit, current_time(), options.hold, force=options.force)
    await start(supervisor, unit, options)
    await _settled(supervisor, *leaving)


async def reset(supervisor: Supervisor, unit: Unit, options: Options) -> None:
    was_up = unit.name in supervisor.runs
    supervisor.define(_configured(supervisor, unit), afresh=True, force=options.force)
    await _settled(supervisor, unit)
    if was_up and unit.state is not State.STOPPED:
        await start(supervisor, unit, options)


def _configured(supervisor: Supervisor, unit: Unit) -> UnitSpec:
    """Refuses a unit that a reload has removed, though it may still be draining."""
    if spec := supervisor.config.units.get(unit.name):
        return spec
    raise RefusedError(notices.removed(unit.name))


async def _settled(supervisor: Supervisor, *units: Unit) -> None:
    supervisor.step()
    await supervisor.until(lambda: not any(unit.wish for unit in supervisor.world.units.values() if unit in units))


async def for_all(operation: Operation, supervisor: Supervisor, units: Iterable[Unit], options: Options) -> None:
    async with anyio.create_task_group() as tasks:
        for unit in units:
            tasks.start_soon(operation, supervisor, unit, options)
