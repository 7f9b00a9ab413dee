"""Leases: room on a GPU for a job outside the supervisor."""

from typing import Annotated

from msgspec import Meta, Struct

from supervisor.control.endpoint import bad_request, endpoint
from supervisor.core import commands
from supervisor.core.claim import Refusal
from supervisor.core.quantities import parse_duration, parse_size
from supervisor.core.spec import GpuIndex, Positive
from supervisor.core.world import Lease
from supervisor.gateway.errors import ApiError
from supervisor.runtime.gpu_sampler import FRESH_ENOUGH_TO_SHOW
from supervisor.runtime.operations import take_lease
from supervisor.runtime.status import LeaseStatus, lease_status
from supervisor.runtime.supervisor import Supervisor

LONGEST_TTL = 7 * 86400
LeaseId = Annotated[str, Meta(description="The `id` of a lease, from taking it or from the status.")]


def _ttl(given: object) -> float:
    if not 0 < (ttl := parse_duration(given)) <= LONGEST_TTL:
        raise ValueError("ttl must be more than 0 and at most 7 days, so that a dead holder blocks nobody")
    return ttl


class LeaseArguments(Struct):
    memory: Annotated[int | None, parse_size, Meta(description='As in "8GiB". Without it, the whole GPU.')] = None
    ttl: Annotated[float, _ttl, Meta(description="How long it lasts unless renewed, up to 7 days.")] = 60.0
    gpu: Annotated[GpuIndex, Meta(description="The `index` of a GPU.")] = 0
    note: Annotated[str, Meta(max_length=200, description="What it is for. Those who wait are told.")] = ""
    pid: Annotated[Positive | None, Meta(description="The process that, with its descendants, is the job.")] = None


class RenewalArguments(Struct):
    ttl: Annotated[float | None, _ttl, Meta(description="From now. Without it, the same as before.")] = None


class LeaseRoutes:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    @endpoint("POST", "/control/leases")
    async def take_lease(self, given: LeaseArguments) -> LeaseStatus:
        """Take GPU memory for a job of your own.

        Units in the way finish their work and sleep, and the reply comes once the room is free. Hanging up withdraws
        the request. Renew the lease within its `ttl`, and release it when the job has freed its memory.
        409 `conflict` names the pinned unit, hold or lease that rules it out: ask for less, or try again later.
        """
        supervisor = self._supervisor
        await supervisor.gpu_sampler.read(FRESH_ENOUGH_TO_SHOW)
        gpus = supervisor.world.gpus
        if gpus and given.gpu not in gpus:
            raise bad_request(f"there is no GPU {given.gpu}; the GPUs are: {', '.join(map(str, gpus))}")
        lease = await take_lease(supervisor, given.gpu, given.memory, given.ttl, given.note, given.pid)
        return lease_status(supervisor, lease)

    @endpoint("PUT", "/control/leases/{lease_id}")
    async def renew_lease(self, lease_id: LeaseId, given: RenewalArguments) -> LeaseStatus:
        """Keep a lease for another `ttl`. After 404 `lease_not_found` the room is no longer yours: take a new one."""
        lease = self._named(lease_id)
        self._supervisor.tell(commands.renew_lease, lease, given.ttl or lease.ttl)
        return lease_status(self._supervisor, lease)

    @endpoint("DELETE", "/control/leases/{lease_id}")
    async def release_lease(self, lease_id: LeaseId) -> LeaseStatus:
        """Give the room back. Requests that waited for it go ahead, and other units wake when they are asked for.

        409 `conflict` for the lease of a `program`, which ends only when that leaves the GPU.
        """
        lease = self._named(lease_id)
        self._supervisor.tell(commands.end_lease, lease, Refusal("released", f"{lease} was released"))
        return lease_status(self._supervisor, lease)

    def _named(self, lease_id: str) -> Lease:
        lease = self._supervisor.world.leases.get(lease_id)
        if lease and lease.is_unasked:
            message = f"{lease} lasts while that program is on GPU {lease.gpu}; close it, or {lease.how_to_end}"
            raise ApiError(409, "conflict", message)
        if lease:
            return lease
        message = "there is no such lease; it has lapsed or was released, so take a new one if you still need the room"
        raise ApiError(404, "lease_not_found", message)
