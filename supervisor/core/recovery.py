"""What the end of a process means for its unit, and whether the requests that it was running are tried again."""

from msgspec import UNSET, Struct
from msgspec.structs import replace

from supervisor.core import room, sentences
from supervisor.core.cards import allowed_gpus
from supervisor.core.claim import Claim, Interruption, Refusal
from supervisor.core.crash import Cause, Crash
from supervisor.core.diagnosis import UNKNOWN_RETRIES, diagnose
from supervisor.core.events import CrashEvent
from supervisor.core.fallback import Action, CrashContext, PromptSize, Remedy, choose_remedy, crash_that_counts
from supervisor.core.footprints import estimate_against_free_memory
from supervisor.core.lifecycle import CRASHES_OF_A_LOOP, HEALTHY_AFTER, Move, Reason, State, Why, backoff
from supervisor.core.profile import FULL
from supervisor.core.sizes import Sizes
from supervisor.core.step import Step
from supervisor.core.unit import CrashHistory, Pressure, Process, Reduction, RestartPolicy, Unit
from supervisor.core.world import World

REPLY_ROOM = 64
"""Tokens left for an answer after a prompt whose exact length is known."""
STORED_LINES, STORED_WIDTH = 6, 400


def process_exited(step: Step, unit: Unit, crash: Crash) -> None:
    """`crash` is the cause found in the process's log. The exit counts as a crash unless the unit was `stopping`."""
    process, was_stopping = unit.process, unit.state is State.STOPPING
    assert process
    if step.now - process.ready_at >= (0 if was_stopping else HEALTHY_AFTER):
        unit.crashes = replace(unit.crashes, in_a_row=0)
    if not was_stopping:
        _recover(step, unit, process, diagnose(step.world, unit, crash))
    unit.process, unit.previous_process = None, process
    if was_stopping:
        step.apply_target(unit, unit.status.why)
    step.ledger.expect_release(process.held, gone_at=step.now)


class BrokenReply(Struct, frozen=True):
    """An attempt at a request that ended without a whole reply."""

    detail: str
    server_died: bool
    is_repeat: bool = False
    """The same process broke off the previous attempt too."""
    cannot_continue: str | None = None
    """Why another attempt could not go on from what the client has been sent."""


def why_not_retry(claim: Claim, reply: BrokenReply) -> Refusal | None:
    """The one place that decides whether a request is tried again. None means that it is."""
    if claim.refusal:
        return claim.refusal
    note = f" (the answer cannot be continued: {reply.cannot_continue})" if reply.cannot_continue else ""
    if not (reply.server_died and claim.interruptions):
        message = f"{claim.unit} is running, but broke off its reply: {reply.detail}{note}"
        return Refusal("upstream_error", message) if reply.cannot_continue or reply.is_repeat else None
    last = claim.interruptions[-1]
    if reply.cannot_continue:
        return Refusal(last.crash.cause, f"{claim.unit} died while answering: {sentences.explained(last.crash)}{note}")
    unchanged_restarts = sum(not each.next_start_differs for each in claim.interruptions)
    if last.ran_alone and not last.next_start_differs and unchanged_restarts > _retries(last.crash):
        message = f"{claim.unit} crashed each time it ran this request: {sentences.explained(last.crash, last.remedy)}"
        return Refusal(last.crash.cause, message, last.backoff)
    return None


def _retries(crash: Crash) -> int:
    """How often a start or a request is tried again when its crash leads to no new remedy."""
    return UNKNOWN_RETRIES if crash.cause is Cause.UNKNOWN else 1


def _recover(step: Step, unit: Unit, process: Process, crash: Crash) -> None:
    before, now, was_starting = unit.crashes, step.now, unit.state is State.STARTING
    case, unix_time = _context(step.world, unit, process, crash, now), step.unix_time()
    crash, remedy = crash_that_counts(case), choose_remedy(case)
    if was_starting and remedy.action is Action.RESTART and process.is_given_up:
        remedy = Remedy(Action.GIVE_UP, "check its port and `health`, or raise `start_timeout` if it is only slow")
    elif was_starting and remedy.action is Action.RESTART and before.failed_starts >= _retries(crash):
        remedy = Remedy(Action.GIVE_UP, f"it died in {before.failed_starts + 1} starts in a row")
    # A unit fails only when it cannot start. If it did start, the fault may be one request's.
    fails = remedy.action is Action.GIVE_UP and (was_starting or crash.cause is Cause.CONFIG_ERROR)
    in_a_row = before.in_a_row + (not remedy.is_new)
    wait = round(backoff(in_a_row, step.random()), 3)
    while_serving = before.while_serving + (() if was_starting or remedy.is_new else (now,))
    unit.crashes = CrashHistory(
        count=before.count + 1,
        in_a_row=in_a_row,
        failed_starts=0 if remedy.is_new else before.failed_starts + was_starting,
        while_serving=while_serving[-CRASHES_OF_A_LOOP:],
        recovering_since=None if fails else before.recovering_since or (process.launched_at if was_starting else now),
        last=crash,
        remedy=remedy.text,
        unix_time=unix_time,
        ended_at=now,
        retry_at=now + wait,
    )
    step.effects.append(CrashEvent(crash.cause, crash.exit, crash.evidence, remedy.text, wait, unit=unit.name))
    why = Why(Reason.CRASH, f"{crash.cause}: {remedy.text}", sentences.what_happened(crash))
    if remedy.action is Action.CLEAR_GPU:
        unit.sizing = replace(unit.sizing, needs_empty_gpu=True)
    if remedy.profile:
        pressure = _pressure(step.world, unit, process, crash)
        reduction = None if remedy.profile == FULL else _reduction(unit, crash, unix_time)
        sizing = replace(unit.sizing, profile=remedy.profile, pressure=pressure, reduction=reduction)
        step.resize(unit, sizing, why.text)
    restart = unit.target.restart if unit.target.state else RestartPolicy.NOW
    unit.target = replace(unit.target, restart=None if fails else restart)
    ran_alone = sum(claim.is_work for claim in unit.requests.running) <= 1  # the others run beside anything
    _requeue(step, unit, Interruption(crash, remedy.text, remedy.is_new, ran_alone, wait))
    step.move(unit, Move.GIVE_UP if fails else Move.CRASH, why)


def _reduction(unit: Unit, crash: Crash, unix_time: float) -> Reduction:
    earlier, profile, observed = unit.sizing.reduction, unit.profile, unit.observed
    reasons = dict.fromkeys((*(earlier.reasons if earlier else ()), sentences.what_happened(crash)))
    evidence = tuple(sentences.plain(line, STORED_WIDTH) for line in crash.evidence[:STORED_LINES])
    context = (earlier and earlier.context) or (None if profile.context else observed.context)
    ubatch = (earlier and earlier.ubatch) or (None if profile.ubatch else observed.ubatch)
    return Reduction(tuple(reasons), crash.cause, unix_time, evidence, context, ubatch)


def _requeue(step: Step, unit: Unit, interruption: Interruption) -> None:
    """The running requests get their places back. One that is not to be tried again then ends, and so leaves."""
    for claim in unit.requests.running:
        claim.interruptions += (interruption,)
    claims = unit.requests.claims
    step.remove_claims(unit, claims)
    step.enqueue(unit, claims)


def _context(world: World, unit: Unit, process: Process, crash: Crash, now: float) -> CrashContext:
    observed, learned, requests = process.observed, unit.learned, unit.requests
    prompts = [claim.prompt_size() for claim in requests.claims]
    if requests.running and (tokens := observed.prompt_tokens):
        prompts.append(PromptSize(fewest_tokens=tokens, most_tokens=tokens + REPLY_ROOM))
    neighbours = [] if unit.sizing.needs_empty_gpu else room.neighbours(world, unit, allowed_gpus(world, unit))
    return CrashContext(
        crash,
        unit.spec,
        unit.traits,
        unit.profile,
        replace(
            observed,
            trained_context=observed.trained_context or learned.trained_context,
            takes_images=observed.takes_images or (None if learned.takes_images is UNSET else learned.takes_images),
        ),
        tuple(prompts),
        headroom=world.gpu_spec.headroom,
        free=process.free_at_launch,
        gpu_size=room.capacity(world, unit) or None,
        evictable=", ".join(other.name for other in neighbours if not room.protection(other, now)),
        holders=tuple(room.largest_holders(world, unit)),
        sizes=_sizes_that_explain(world, unit, process, crash),
    )


def _sizes_that_explain(world: World, unit: Unit, process: Process, crash: Crash) -> Sizes | None:
    """The log's figures, or else the estimate. If they say that the load fitted, something that they miss did not."""
    is_sized_by_flags = crash.cause in (Cause.OOM_KV, Cause.OOM_COMPUTE) and not process.observed.fit_reduced
    if not (is_sized_by_flags and crash.on_gpu and crash.detail is None):
        return None
    sizes = _from_the_log(unit, process) or estimate_against_free_memory(world, unit, process)
    if not (sizes and sizes.shortage(sizes.context, sizes.ubatch)):
        return None
    promised = (room.promised(world, gpu, room.units_on(world, (gpu,), but=unit)) for gpu in allowed_gpus(world, unit))
    most_promised = max(filter(None, promised), default=0)
    return replace(sizes, free=tuple(free - most_promised for free in sizes.free))


def _from_the_log(unit: Unit, process: Process) -> Sizes | None:
    """A log is of one context, so only the estimate knows how small a compute buffer can get."""
    sizes, estimate = process.observed.sizes, unit.learned.estimate
    if not (sizes and estimate):
        return sizes
    least = estimate.devices[0].least_compute * sizes.ubatch // estimate.ubatch
    devices = (replace(each, least_compute=min(least, each.compute)) for each in sizes.devices)
    return replace(sizes, devices=tuple(devices))


def _pressure(world: World, unit: Unit, process: Process, crash: Crash) -> Pressure | None:
    if process.free_at_launch is None or not crash.lacked_local_gpu_memory:
        return None
    noticeable = room.noticeable_change(world, unit)
    return Pressure(process.free_at_launch, min(crash.failed_bytes or noticeable, noticeable))
