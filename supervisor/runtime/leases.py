"""Room on a GPU for a job that the supervisor does not run."""

import secrets

from anyio import current_time

from supervisor.core.scheduler import SHUTTING_DOWN
from supervisor.core.world import Lease, Refusal
from supervisor.runtime.supervisor import Supervisor
from supervisor.runtime.ticket import RefusedError

MOST_LEASES = 64


async def take_lease(
    supervisor: Supervisor, gpu: int, memory: int | None, ttl: float, note: str, pid: int | None
) -> Lease:
    """Returns once the room is free. Raises RefusedError."""
    world = supervisor.world
    if world.closing:
        raise RefusedError(SHUTTING_DOWN)
    if len(world.leases) >= MOST_LEASES:
        raise RefusedError(Refusal("queue_full", f"there are {MOST_LEASES} leases already; release one"))
    lease = Lease(secrets.token_hex(4), gpu, memory, ttl, current_time(), note, pid)
    supervisor.fleet.lease(lease)
    try:
        supervisor.step()
        await supervisor.until(lambda: lease.expires is not None or lease.ended is not None)
    finally:
        if lease.expires is None:
            end_lease(supervisor, lease, "withdrawn")
    if lease.ended:
        raise RefusedError(lease.ended)
    return lease


def renew_lease(supervisor: Supervisor, lease: Lease, ttl: float | None) -> None:
    supervisor.fleet.renew(lease, ttl or lease.ttl, current_time())
    supervisor.step()


def end_lease(supervisor: Supervisor, lease: Lease, how: str = "released") -> None:
    supervisor.fleet.end_lease(lease, Refusal(how, f"{lease} was {how}"))
    supervisor.step()
