"""For an elastic server, which works with no request open: follows its queue, and has it release its memory."""

import math

import anyio
from anyio import current_time

from supervisor.core import facts
from supervisor.core.fleet import Tell
from supervisor.core.unit import JobState, Unit
from supervisor.engines.plan import JobQueue
from supervisor.host.upstream import Upstream
from supervisor.runtime.feed import Signal

POLL_WHILE_BUSY = 0.1
POLL_WHILE_IDLE = 1.0
ANSWERS_WITHIN = 2.0
ASK_AGAIN_AFTER = 0.5
GIVE_UP_AFTER = 2.0
"""Seconds in which no memory comes back. Moving weights to the host may take much longer, step by step."""


async def keep_counting_jobs(unit: Unit, queue: JobQueue, upstream: Upstream, tell: Tell) -> None:
    polled_at = 0.0
    while True:
        await anyio.sleep(POLL_WHILE_BUSY)
        if unit.jobs in (JobState.HAS_JOBS, JobState.RELEASING_MEMORY) or current_time() - polled_at >= POLL_WHILE_IDLE:
            polled_at, before, count = current_time(), _submissions(unit), None
            with anyio.move_on_after(ANSWERS_WITHIN):
                count = await queue.count_jobs(upstream)
            # A count from before the latest submission would miss that job.
            is_submitting = any(claim.is_work for claim in unit.requests.running)
            if count is not None and not is_submitting and _submissions(unit) == before:
                tell(facts.jobs_counted, unit, count)


def _submissions(unit: Unit) -> object:
    """Changes whenever one arrives or ends."""
    return unit.requests.last_asked, {claim for claim in unit.requests.claims if claim.is_work}


async def release_memory_when_asked(unit: Unit, queue: JobQueue, upstream: Upstream, tell: Tell, asked: Signal) -> None:
    while True:
        least_held, shrank_at = math.inf, 0.0
        while unit.jobs is JobState.RELEASING_MEMORY:
            if (held := sum(unit.held.values())) < least_held:
                least_held, shrank_at = held, current_time()
            if current_time() - shrank_at >= GIVE_UP_AFTER:
                tell(facts.memory_released, unit)
            else:
                with anyio.move_on_after(ANSWERS_WITHIN):
                    await queue.release_memory(upstream)
                await anyio.sleep(ASK_AGAIN_AFTER)
        await asked.wait()
