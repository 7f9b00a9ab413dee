"""Which units are the RPC workers of which, where both run under this supervisor."""

from supervisor.core.crash import Cause
from supervisor.core.lifecycle import ALIVE, RUNNING
from supervisor.core.unit import RestartPolicy, Unit
from supervisor.core.world import World


def local_workers(world: World, unit: Unit | None) -> list[Unit]:
    """The units that are this one's RPC workers."""
    addresses = {address.replace("localhost", "127.0.0.1") for address in (unit.traits.workers if unit else ())}
    addresses |= {address.replace("127.0.0.1", "0.0.0.0") for address in addresses}
    return [other for other in world.units.values() if other.traits.worker_address in addresses] if addresses else []


def units_on_worker(world: World, worker: Unit) -> list[Unit]:
    """The units whose process has part of its model on this RPC worker."""
    candidates = world.units.values() if worker.traits.worker_address else ()
    return [unit for unit in candidates if unit.state in ALIVE and worker in local_workers(world, unit)]


def awaits_worker(world: World, unit: Unit) -> bool:
    """Whether a failed unit lacked one of its workers, and there is no sign yet that it is back."""
    crash, failed = unit.crashes.last, unit.previous_process
    if not (unit.traits.workers and failed and crash and crash.cause is Cause.UNREACHABLE) or unit.target.restart:
        return False
    return not any(
        worker.target.restart is RestartPolicy.NOW
        or (worker.state in RUNNING and worker.status.since > failed.launched_at)
        for worker in local_workers(world, unit)
    )
