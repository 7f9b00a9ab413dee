"""What an operator can ask for: actions on a unit, and leases. Each returns once it is done."""

import secrets
from collections.abc import Callable, Coroutine, Iterable

import anyio
from anyio import current_time
from msgspec import Struct
from msgspec.structs import replace

from supervisor.core import commands, room, yielding
from supervisor.core.claim import SHUTTING_DOWN, Claim, Refusal, RefusedError, unit_removed
from supervisor.core.lifecycle import RESTARTING, SERVING, State, Why
from supervisor.core.spec import UnitSpec
from supervisor.core.unit import Learned, Unit
from supervisor.core.world import Lease
from supervisor.runtime.supervisor import Supervisor

MOST_LEASES = 64
MOST_ACTIONS = 256


class Options(Struct, frozen=True):
    force: bool = False
    hold: float = 0.0


Action = Callable[[Supervisor, Unit, Options], Coroutine[None, None, None]]


async def perform(action: Action, supervisor: Supervisor, units: Iterable[Unit], options: Options) -> None:
    """The action goes on to its end although the caller hangs up. Raises RefusedError."""

    async def act_on_all() -> None:
        try:
            async with anyio.create_task_group() as tasks:
                for unit in list(units):
                    tasks.start_soon(action, supervisor, unit, options)
        except* RefusedError as refused:
            raise refused.exceptions[0] from None
        finally:
            supervisor.unfinished_actions -= 1
        await supervisor.store.save()

    if supervisor.unfinished_actions >= MOST_ACTIONS and not options.force:
        raise RefusedError(Refusal("queue_full", f"{MOST_ACTIONS} actions are under way; wait for them, or use force"))
    supervisor.unfinished_actions += 1
    await supervisor.run_to_end(act_on_all, RefusedError)


async def sleep(supervisor: Supervisor, unit: Unit, options: Options, why: Why = commands.ASKED_TO_SLEEP) -> None:
    await supervisor.gpu_sampler.read()  # for the peak of its last request
    supervisor.tell(commands.sleep, unit, force=options.force, why=why)
    await until_on_target(supervisor, unit)


async def stop(supervisor: Supervisor, unit: Unit, options: Options) -> None:
    supervisor.tell(commands.stop, unit, force=options.force)
    await until_on_target(supervisor, unit)


async def start(supervisor: Supervisor, unit: Unit, options: Options) -> None:
    supervisor.tell(commands.enable, unit)
    await _until_ready(supervisor, unit)


async def restart(supervisor: Supervisor, unit: Unit, options: Options) -> None:
    supervisor.tell(commands.enable, unit)  # first, so that a `stop` during the drain stands
    await sleep(supervisor, unit, options, RESTARTING)
    await _until_ready(supervisor, unit)


async def swap(supervisor: Supervisor, unit: Unit, options: Options) -> None:
    await supervisor.fetch_files(unit)
    await supervisor.gpu_sampler.read()
    _configured(supervisor, unit)
    world = supervisor.world
    demand, evicted = room.unit_demand(world, unit), room.evicted_by_swap(world, unit)
    leases = room.granted_leases(world, demand.gpus)
    must_yield = yielding.leases_against(world, unit) and not (unit.spec.pinned or options.hold)
    needs_room = must_yield or unit.has_released_memory or unit.state not in SERVING
    if leases and needs_room and not room.fits(world, demand, evicted):
        message = f"there is no room for {unit.name} beside {leases[0]}; wait for it, or {leases[0].how_to_end}"
        raise RefusedError(Refusal("conflict", message))
    supervisor.tell(commands.enable, unit)
    with supervisor.holding(Claim(unit.name, current_time(), urgent=True)) as claim:
        supervisor.tell(commands.swap, unit, options.hold, force=options.force)
        await supervisor.run_for(claim)
    await until_on_target(supervisor, *evicted)


async def reset(supervisor: Supervisor, unit: Unit, options: Options) -> None:
    await supervisor.rechecker.recheck([_configured(supervisor, unit)])
    _configured(supervisor, unit)
    was_up = bool(unit.process) and not unit.is_fetching
    blueprint = supervisor.store.blueprint(unit.latest.definition)
    supervisor.tell(commands.redefine, unit, replace(blueprint, learned=Learned()), force=options.force)
    await until_on_target(supervisor, unit)
    if was_up and unit.state is not State.STOPPED:
        await start(supervisor, unit, options)


def _configured(supervisor: Supervisor, unit: Unit) -> UnitSpec:
    """Refuses a unit that a reload has removed, though it may still be draining."""
    if spec := supervisor.config.units.get(unit.name):
        return spec
    raise RefusedError(unit_removed(unit.name))


async def _until_ready(supervisor: Supervisor, unit: Unit) -> None:
    with supervisor.holding(Claim(unit.name, current_time(), urgent=True)) as claim:
        await supervisor.run_for(claim)


async def until_on_target(supervisor: Supervisor, *units: Unit) -> None:
    """Returns once each unit has reached the state that it was told to, or has been removed."""
    present = supervisor.world.units.values()
    await supervisor.until(lambda: not any(unit.target.state for unit in units if unit in present))


async def take_lease(
    supervisor: Supervisor, gpu: int, memory: int | None, ttl: float, note: str, pid: int | None
) -> Lease:
    """Returns once the room is free. A caller that hangs up withdraws its request. Raises RefusedError."""
    if supervisor.world.closing:
        raise RefusedError(SHUTTING_DOWN)
    if sum(not lease.is_unasked for lease in supervisor.world.leases.values()) >= MOST_LEASES:
        raise RefusedError(Refusal("queue_full", f"there are {MOST_LEASES} leases already; release one"))
    lease = Lease(secrets.token_hex(4), gpu, memory, ttl, current_time(), note, pid)
    try:
        supervisor.tell(commands.request_lease, lease)
        await supervisor.until(lambda: lease.expires is not None or lease.ended is not None)
    finally:
        if lease.expires is None:
            supervisor.tell(commands.end_lease, lease, Refusal("withdrawn", f"{lease} was withdrawn"))
    if lease.ended:
        raise RefusedError(lease.ended)
    return lease
