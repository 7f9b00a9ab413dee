"""Makes the plan of what fits, in the daemon or without one."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from supervisor.core import facts
from supervisor.core.footprints import is_still_to_be_estimated
from supervisor.core.ledger import Reading
from supervisor.core.lifecycle import Reason, State, Why
from supervisor.core.plan import Plan, make_plan
from supervisor.core.spec import Config
from supervisor.core.unit import Sizing, Status, Unit
from supervisor.core.world import Gpu, World
from supervisor.core.yielding import named_program
from supervisor.engines.base import Engine
from supervisor.host.descendants import Descendants
from supervisor.host.gpu.sensor import Sensor
from supervisor.host.paths import default_state_dir
from supervisor.runtime.estimates import estimate
from supervisor.runtime.gpu_sampler import FRESH_ENOUGH_TO_SHOW
from supervisor.runtime.store import read_state
from supervisor.runtime.supervisor import Supervisor
from supervisor.runtime.unit_files import examine_all


async def plan_in_daemon(supervisor: Supervisor, *, is_polled: bool = False) -> Plan:
    """A plan that is polled repeats no dry run that has failed, and with no GPU has no use for any."""
    await supervisor.gpu_sampler.read(FRESH_ENOUGH_TO_SHOW)
    if not is_polled:
        supervisor.tell(facts.estimates_wanted)
    if supervisor.world.gpus or not is_polled:
        await supervisor.rechecker.recheck(unit.spec for unit in supervisor.world.units.values() if not unit.process)
        await supervisor.estimator.estimate_all()
        await supervisor.gpu_sampler.read(FRESH_ENOUGH_TO_SHOW)
    return _plan(supervisor.world, supervisor.engines)


async def plan_without_daemon(config: Config, *, for_advice: bool = False) -> Plan:
    """Uses what a daemon has measured, if this user may read its state, and changes nothing."""
    state = read_state(Path(config.server.state_dir or default_state_dir()))
    declared = {index: Gpu(size, size) for index, size in enumerate(config.gpu.sizes)}
    readings = (await Sensor().sample()).readings
    world = World(config.server, config.gpu, gpus=_cleared(readings, config.gpu.yield_to) or declared)
    examined = await examine_all(config, state.identity) if world.gpus or not for_advice else {}
    for name, (engine, definition, _) in examined.items():
        learned, asleep = state.blueprint(definition).learned, Status(State.ASLEEP, 0, Why(Reason.CONFIG, ""))
        unit = world.units[name] = Unit(definition, learned, asleep, Sizing(learned.profile))
        if is_still_to_be_estimated(unit):
            unit.take_estimate(await estimate(engine))
    return _plan(world, {name: each.engine for name, each in examined.items()})


def _cleared(readings: Iterable[Reading], yield_to: Sequence[str]) -> dict[int, Gpu]:
    """The GPUs as they would be without the units of a daemon that is running, and the programs that it waits for."""
    supervised, gpus = {process.pid for process in Descendants("").find()}, {}
    for each in readings:
        passing = supervised | {pid for pid, names in each.process_names.items() if named_program(names, yield_to)}
        free = each.free + sum(size for pid, size in each.processes.items() if pid in passing)
        gpus[each.index] = Gpu(each.total, free, each.uuid, is_integrated=each.is_integrated)
    return gpus


def _plan(world: World, engines: Mapping[str, Engine]) -> Plan:
    return make_plan(world, lambda unit, profile: engines[unit.name].flags_for(profile))
