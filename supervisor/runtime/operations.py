"""What an operator can ask for: actions on a unit, leases and reloads. Each returns once it is done."""

import secrets
from collections.abc import Callable, Coroutine, Iterable

import anyio
from anyio import current_time
from msgspec import Struct
from msgspec.structs import replace

from supervisor.config.reader import check_server, check_tools
from supervisor.config.tables import ConfigError, errors_in
from supervisor.core import commands, room
from supervisor.core.claim import SHUTTING_DOWN, Claim, Refusal, RefusedError, unit_removed
from supervisor.core.events import ReloadEvent
from supervisor.core.lifecycle import RESTARTING, SERVING, State, Why
from supervisor.core.spec import Config, UnitSpec
from supervisor.core.unit import Learned, Unit
from supervisor.core.world import Lease
from supervisor.runtime.supervisor import Supervisor

MOST_LEASES = 64
MOST_ACTIONS = 256
FIXED_AT_START = ("listen", "socket", "state_dir", "cache_dir", "tls_cert", "tls_key")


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
    await _until_on_target(supervisor, unit)


async def stop(supervisor: Supervisor, unit: Unit, options: Options) -> None:
    supervisor.tell(commands.stop, unit, force=options.force)
    await _until_on_target(supervisor, unit)


async def start(supervisor: Supervisor, unit: Unit, options: Options) -> None:
    supervisor.tell(commands.enable, unit)
    await _until_ready(supervisor, unit)


async def restart(supervisor: Supervisor, unit: Unit, options: Options) -> None:
    supervisor.tell(commands.enable, unit)  # first, so that a `stop` during the drain stands
    await sleep(supervisor, unit, options, RESTARTING)
    await _until_ready(supervisor, unit)


async def swap(supervisor: Supervisor, unit: Unit, options: Options) -> None:
    await supervisor.gpu_sampler.read()
    _configured(supervisor, unit)
    world = supervisor.world
    demand, evicted = room.unit_demand(world, unit), room.evicted_by_swap(world, unit)
    leases = room.granted_leases(world, demand.gpus)
    if leases and (unit.has_released_memory or unit.state not in SERVING) and not room.fits(world, demand, evicted):
        message = f"there is no room for {unit.name} beside {leases[0]}; wait for it, or end it"
        raise RefusedError(Refusal("conflict", message))
    supervisor.tell(commands.enable, unit)
    with supervisor.holding(Claim(unit.name, current_time(), urgent=True)) as claim:
        supervisor.tell(commands.swap, unit, options.hold, force=options.force)
        await supervisor.run_for(claim)
    await _until_on_target(supervisor, *evicted)


async def reset(supervisor: Supervisor, unit: Unit, options: Options) -> None:
    was_up, blueprint = bool(unit.process), supervisor.blueprint(_configured(supervisor, unit))
    supervisor.tell(commands.redefine, unit, replace(blueprint, learned=Learned()), force=options.force)
    await _until_on_target(supervisor, unit)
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


async def _until_on_target(supervisor: Supervisor, *units: Unit) -> None:
    present = supervisor.world.units.values()
    await supervisor.until(lambda: not any(unit.target.state for unit in units if unit in present))


async def take_lease(
    supervisor: Supervisor, gpu: int, memory: int | None, ttl: float, note: str, pid: int | None
) -> Lease:
    """Returns once the room is free. A caller that hangs up withdraws its request. Raises RefusedError."""
    if supervisor.world.closing:
        raise RefusedError(SHUTTING_DOWN)
    if len(supervisor.world.leases) >= MOST_LEASES:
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


class Reloaded(Struct):
    added: list[str]
    changed: list[str]
    removed: list[str]
    needs_restart: list[str]
    """Keys whose new values wait for a restart of the daemon."""


class Reloader:
    def __init__(self, supervisor: Supervisor, load: Callable[[], Config]) -> None:
        self._supervisor, self._load = supervisor, load
        self._started_with = supervisor.config
        self._one_at_a_time = anyio.Lock()

    async def reload(self) -> Reloaded:
        """Raises ConfigError, and has then changed nothing."""
        return await self._supervisor.run_to_end(self._reload, ConfigError)

    async def _reload(self) -> Reloaded:
        async with self._one_at_a_time:
            try:
                config, needs_restart = self._without_restart_keys(await anyio.to_thread.run_sync(self._load))
            except ConfigError as error:
                self._supervisor.bus.warn("reload_failed", f"the config is unchanged: {error}")
                raise
            return self._apply(config, needs_restart)

    def _without_restart_keys(self, config: Config) -> tuple[Config, list[str]]:
        first = self._started_with
        kept = {key: getattr(first.server, key) for key in FIXED_AT_START}
        needs_restart = [f"server.{key}" for key, value in kept.items() if getattr(config.server, key) != value]
        ports = {name: spec.listen for name, spec in first.units.items() if spec.listen}
        moved = [name for name, spec in config.units.items() if spec.listen != ports.get(name)]
        needs_restart += [f"units.{name}.listen" for name in moved]
        server = replace(config.server, **kept)
        for listen in (server.listen, *ports.values()):
            check_server(replace(server, listen=listen), lambda key: f"until the daemon restarts, {key}")
        for name, spec in config.units.items():
            with errors_in(f"until the daemon restarts, the unit {name}"):
                check_tools(spec, server, filter(None, (server.listen, *first.more_addresses, ports.get(name))))
        return replace(config, server=server), needs_restart

    def _apply(self, config: Config, needs_restart: list[str]) -> Reloaded:
        old, new = self._supervisor.config.units, config.units
        redefined = self._supervisor.configure(config)
        added, removed = [name for name in new if name not in old], [name for name in old if name not in new]
        changed = [name for name in new if name in old and (new[name] != old[name] or name in redefined)]
        self._supervisor.bus.publish(ReloadEvent(added, changed, removed, needs_restart))
        return Reloaded(added, changed, removed, needs_restart)
