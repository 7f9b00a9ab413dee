"""What a crash means for the unit and for the requests that it took down."""

from dataclasses import dataclass

from msgspec import UNSET
from msgspec.structs import replace

from supervisor.core import room
from supervisor.core.crash import Cause, Crash
from supervisor.core.diagnosis import UNKNOWN_RETRIES, diagnose
from supervisor.core.fallback import Action, Needs, Remedy, Scene, choose_remedy
from supervisor.core.lifecycle import State
from supervisor.core.workers import local_workers
from supervisor.core.world import Claim, Pressure, Unit, World

REPLY_ROOM = 64
"""Tokens left for an answer after a prompt whose exact length is known."""


@dataclass(frozen=True)
class Verdict:
    crash: Crash
    remedy: Remedy
    fails: bool
    """A unit fails only when it cannot start. If it did start, the fault may be one request's."""
    culprits: tuple[Claim, ...]
    """Running requests that are not replayed."""


def retries(crash: Crash) -> int:
    """How often the same thing is tried again when a crash has taught us nothing."""
    return UNKNOWN_RETRIES if crash.cause is Cause.UNKNOWN else 1


def judge(world: World, unit: Unit, crash: Crash, now: float) -> Verdict:
    crash = diagnose(world, unit, crash)
    remedy = choose_remedy(_scene(world, unit, crash, now))
    if remedy.is_new:
        return Verdict(crash, remedy, fails=False, culprits=())
    if unit.state is State.STARTING:
        fails = remedy.action is Action.GIVE_UP or unit.futile_starts >= retries(crash)
        if fails and remedy.action is Action.RESTART:
            remedy = Remedy(Action.GIVE_UP, f"it died in {unit.futile_starts + 1} starts in a row")
        return Verdict(crash, remedy, fails, culprits=())
    culprits = tuple(claim for claim in unit.running if len(unit.running) == 1 and claim.strikes >= retries(crash))
    return Verdict(crash, remedy, fails=crash.cause is Cause.CONFIG_ERROR, culprits=culprits)


def _scene(world: World, unit: Unit, crash: Crash, now: float) -> Scene:
    needs = [claim.needs() for claim in (*unit.running, *unit.waiting)]
    if unit.running and unit.observed.prompt_tokens:
        needs.append(Needs(context=unit.observed.prompt_tokens + REPLY_ROOM))
    tenants = room.tenants(world, room.allowed_gpus(world, unit), but=unit)
    workers = local_workers(world, unit)
    neighbours = [other for other in tenants if other not in workers]
    evictable = [] if unit.wants_empty_gpu else [other.name for other in neighbours if not room.protection(other, now)]
    observed, learned = unit.observed, unit.learned
    return Scene(
        crash,
        unit.spec,
        unit.traits,
        unit.profile,
        replace(
            observed,
            trained_context=observed.trained_context or learned.trained_context,
            takes_images=observed.takes_images or (None if learned.takes_images is UNSET else learned.takes_images),
        ),
        tuple(needs),
        headroom=world.gpu.headroom,
        free=unit.free_at_launch,
        gpu_size=room.capacity(world, unit) or None,
        neighbour=", ".join(evictable) or None,
        holders=tuple(room.largest_holders(world, unit)),
    )


def pressure_at(world: World, unit: Unit, crash: Crash) -> Pressure | None:
    if unit.free_at_launch is None or not crash.lacked_local_gpu_memory:
        return None
    twentieth = room.capacity(world, unit) // 20
    return Pressure(unit.free_at_launch, min(crash.failed_bytes or twentieth, twentieth))
