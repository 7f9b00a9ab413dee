"""Makes the plan of what fits, in the daemon or without one."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from supervisor.core.footprints import lacks_estimate
from supervisor.core.ledger import Reading
from supervisor.core.lifecycle import Reason, State, Why
from supervisor.core.plan import Plan, make_plan
from supervisor.core.spec import Config
from supervisor.core.unit import Sizing, Status, Unit
from supervisor.core.world import Gpu, World
from supervisor.engines.base import Engine
from supervisor.host.descendants import Descendants
from supervisor.host.gpu.sensor import Sensor
from supervisor.host.paths import default_state_dir
from supervisor.runtime.estimates import estimate
from supervisor.runtime.store import read_state
from supervisor.runtime.supervisor import Supervisor
from supervisor.runtime.unit_files import examine_all


async def plan_in_daemon(supervisor: Supervisor, *, only_with_gpus: bool = False) -> Plan:
    """With `only_with_gpus`, no dry run is made on a machine where nothing can be said of what fits."""
    await supervisor.gpu_sampler.read()
    if supervisor.world.gpus or not only_with_gpus:
        await supervisor.rechecker.recheck(unit.spec for unit in supervisor.world.units.values() if not unit.process)
        await supervisor.estimator.estimate_all()
        await supervisor.gpu_sampler.read()
    return _plan(supervisor.world, supervisor.engines)


async def plan_without_daemon(config: Config, *, only_with_gpus: bool = False) -> Plan:
    """Uses what a daemon has measured, if this user may read its state, and changes nothing."""
    state = read_state(Path(config.server.state_dir or default_state_dir()))
    declared = {index: Gpu(size, size) for index, size in enumerate(config.gpu.sizes)}
    world = World(config.server, config.gpu, gpus=_without_units((await Sensor().sample()).readings) or declared)
    examined = await examine_all(config, state.identity) if world.gpus or not only_with_gpus else {}
    for name, (engine, definition, _) in examined.items():
        learned, asleep = state.blueprint(definition).learned, Status(State.ASLEEP, 0, Why(Reason.CONFIG, ""))
        unit = world.units[name] = Unit(definition, learned, asleep, Sizing(learned.profile))
        if lacks_estimate(unit):
            unit.take_estimate(await estimate(engine))
    return _plan(world, {name: each.engine for name, each in examined.items()})


def _without_units(readings: Iterable[Reading]) -> dict[int, Gpu]:
    """The GPUs as they would be if a daemon that is running put all of its units to sleep."""
    supervised = {process.pid for process in Descendants("").find()}
    gpus = {}
    for each in readings:
        free = each.free + sum(each.processes.get(pid, 0) for pid in supervised)
        gpus[each.index] = Gpu(each.total, free, each.uuid, is_integrated=each.is_integrated)
    return gpus


def _plan(world: World, engines: Mapping[str, Engine]) -> Plan:
    return make_plan(world, lambda unit, profile: engines[unit.name].flags_for(profile))
