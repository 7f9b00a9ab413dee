"""What operators and the config tell the fleet. A command sets a target; the scheduler then gets the unit there."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from supervisor.core import room
from supervisor.core.claim import SHUTTING_DOWN, Refusal
from supervisor.core.footprints import gpus_of
from supervisor.core.lifecycle import DAEMON_STOPPING, RESTARTING, RUNNING, Move, Reason, State, Why, making_room_for
from supervisor.core.spec import Config
from supervisor.core.step import Refuse, Step
from supervisor.core.unit import Blueprint, RestartPolicy, Status, TargetState, Unit
from supervisor.core.workers import units_on_worker
from supervisor.core.world import Lease

ASKED_TO_SLEEP = Why(Reason.OPERATOR, "asked to sleep", "put to sleep by an operator")
_STOPPED = Why(Reason.OPERATOR, "stopped by an operator")
_REDEFINED = Why(Reason.CONFIG, "it was reset, or its config or files changed")


def sleep(step: Step, unit: Unit, *, force: bool = False, why: Why = ASKED_TO_SLEEP) -> None:
    if unit.state is not State.STOPPED:
        _set_target(step, unit, TargetState.ASLEEP, why, force=force)


def why_client_cannot_unload(unit: Unit, now: float) -> Refusal | None:
    reasons = {"pinned": unit.spec.pinned, "held": unit.target.held_until > now, "a worker": unit.traits.worker_address}
    if how := next((reason for reason, holds in reasons.items() if holds), None):
        return Refusal("conflict", f"{unit.name} is {how}, so only an operator can put it to sleep")
    return None


def unload(step: Step, unit: Unit) -> None:
    """For an inference client, which cuts short no backoff and overrides no operator. A remote unit holds nothing."""
    is_loaded_here = unit.state in RUNNING and bool(unit.spec.command)
    if is_loaded_here and not (unit.target.state or why_client_cannot_unload(unit, step.now)):
        sleep(step, unit, why=Why(Reason.OPERATOR, "a client asked to unload it"))


def stop(step: Step, unit: Unit, *, force: bool = False) -> None:
    _set_target(step, unit, TargetState.STOPPED, _STOPPED, force=force)


def remove(step: Step, unit: Unit) -> None:
    _set_target(step, unit, TargetState.ASLEEP, Why(Reason.CONFIG, "removed from the config"), force=False)
    unit.target = replace(unit.target, removed=True)


def _set_target(step: Step, unit: Unit, state: TargetState, why: Why, *, force: bool) -> None:
    target = replace(unit.target.without_hold(), force=unit.target.force or force, restart=None)
    unit.target = replace(target, state=state, why=why) if state >= (target.state or state) else target
    texts = (f"its worker {unit.name}: {text or why.text}" for text in (why.text, why.afterwards))
    why_of_users = why if why.reason is Reason.EVICTED else Why(why.reason, *texts)
    for user in units_on_worker(step.world, unit):
        sleep(step, user, force=force, why=why_of_users)


def restart(step: Step, unit: Unit) -> None:
    """Replace a unit's process once its running work has ended. Requests that wait go to the new one."""
    if unit.state in RUNNING and not unit.target.state:
        unit.target = replace(unit.target, state=TargetState.ASLEEP, why=RESTARTING, restart=RestartPolicy.NOW)
        if unit.state is State.READY:
            step.drain(unit, RESTARTING)


def enable(step: Step, unit: Unit) -> None:
    """Let a stopped or failed unit start at once."""
    unit.crashes = replace(unit.crashes, retry_at=step.now)
    if unit.target.state is TargetState.STOPPED:
        unit.target = replace(unit.target, state=TargetState.ASLEEP, why=RESTARTING)
    if unit.state is State.STOPPED:
        step.move(unit, Move.SLEEP, Why(Reason.OPERATOR, "an operator let it start again"))


def swap(step: Step, unit: Unit, hold: float, *, force: bool = False) -> None:
    """Evict every unit that is not pinned from this one's GPUs, and protect this one for `hold` seconds."""
    world = step.world
    enable(step, unit)
    gpus, conflicting = gpus_of(world, unit), room.conflicting_units(world, unit)
    for other in world.units.values():
        if other in conflicting or not gpus.isdisjoint(gpus_of(world, other)):
            other.target = other.target.without_hold()
    for other in room.evicted_by_swap(world, unit):
        sleep(step, other, force=force, why=making_room_for(unit.name))
        other.target = replace(other.target, restart=other.restart_after_eviction)
    # The unit loads even if the eviction takes longer than the operator's own request may wait.
    restart = unit.target.restart if unit.state in RUNNING else RestartPolicy.NOW
    unit.target = replace(unit.target, held_until=step.now + hold, swapped_in=True, restart=restart)


def configure(step: Step, config: Config, blueprints: Sequence[Blueprint]) -> None:
    """Take up a config. Only units that it removes, or that need a new process, are disturbed."""
    step.world.server, step.world.gpu_spec = config.server, config.gpu
    step.world.expects_high_priority |= any(pool.priority == "high" for pool in config.pools.values())
    for unit in step.world.units.values():
        if unit.name not in config.units:
            remove(step, unit)
    for blueprint in blueprints:
        define(step, blueprint)


def define(step: Step, new: Blueprint) -> None:
    """Add a unit, or bring it up to date."""
    spec, learned = new.definition.spec, new.learned
    unit = step.world.units.get(spec.name)
    is_newly_preloaded = spec.preload and not (unit and unit.spec.preload)
    if unit is None:
        asleep = Status(State.ASLEEP, step.now, Why(Reason.CONFIG, "starts on the next request"))
        status = Status(State.STOPPED, step.now, _STOPPED) if new.stopped else asleep
        unit = Unit(new.definition, learned, status, learned.sizing)
        step.world.units[spec.name] = unit
    elif not unit.is_up_to_date(new):
        redefine(step, unit, new)
    elif unit.target.blueprint:
        unit.target = replace(unit.target, blueprint=new)
    else:
        unit.definition = new.definition
    if is_newly_preloaded and unit.state is State.ASLEEP:
        unit.target = replace(unit.target, restart=RestartPolicy.NOW)


def redefine(step: Step, unit: Unit, new: Blueprint, *, force: bool = False) -> None:
    """Replace the unit's definition and what was learned of it, once its running work has ended."""
    for user in units_on_worker(step.world, unit):
        restart(step, user)
    is_to_sleep = unit.target.state is TargetState.ASLEEP and not unit.target.removed
    target = replace(unit.target, blueprint=new, force=unit.target.force or force, removed=False)
    if new.stopped or unit.is_stopped:
        target = replace(target, state=TargetState.STOPPED, why=_STOPPED)
    elif new.definition.spec.preload or (unit.state in RUNNING and not is_to_sleep):
        target = replace(target, state=TargetState.ASLEEP, why=RESTARTING, restart=RestartPolicy.NOW)
    elif not is_to_sleep:
        target = replace(target, state=TargetState.ASLEEP, why=_REDEFINED)
    unit.target = target


def request_lease(step: Step, lease: Lease) -> None:
    step.world.leases[lease.id] = lease


def renew_lease(step: Step, lease: Lease, ttl: float) -> None:
    lease.ttl, lease.expires = ttl, lease.expires and step.now + ttl


def end_lease(step: Step, lease: Lease, refusal: Refusal) -> None:
    if step.world.leases.pop(lease.id, None):
        step.ledger.expect_release(lease.held)
        lease.held, lease.ended = {}, refusal
        step.effects.append(lease.event(refusal.code))


def shut_down(step: Step, *, force: bool) -> None:
    """Take no new requests. Those that have arrived are still served, unless forced."""
    step.world.closing = True
    for lease in list(step.world.leases.values()):
        if not lease.is_unasked:  # or a request that waits would now load its model over the program
            end_lease(step, lease, SHUTTING_DOWN)
    for unit in step.world.units.values():
        unit.target = replace(unit.target, held_until=-math.inf)
        if force:
            Refuse(unit, unit.requests.claims, SHUTTING_DOWN).apply(step)
            sleep(step, unit, force=True, why=DAEMON_STOPPING)
