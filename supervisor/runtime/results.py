"""Takes the results of an elastic server's jobs from it, as each job ends and once more before the server stops."""

from collections import deque
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import aclosing, suppress

import anyio

from supervisor.engines.plan import JobQueue
from supervisor.host.result_store import MOST_RESULTS, Result, ResultStore
from supervisor.host.upstream import Unreachable, Upstream

LONGEST_SILENCE = 3.0
"""Seconds for which a stop waits for a server that sends nothing."""


class ResultCollector:
    def __init__(self, unit: str, queue: JobQueue, upstream: Upstream, store: ResultStore) -> None:
        self._unit, self._queue, self._upstream, self._store = unit, queue, upstream, store
        self._seen: deque[str] = deque(maxlen=MOST_RESULTS)
        self._asked, self._finished = anyio.Event(), anyio.Event()
        self._is_finishing = False
        self._patience = anyio.CancelScope()

    def note_job_ended(self) -> None:
        self._asked.set()

    async def finish(self) -> None:
        self._is_finishing = True
        self._asked.set()
        self._note_progress()
        await self._finished.wait()

    async def keep_collecting(self) -> None:
        with self._patience:
            while self._asked.is_set() or not self._is_finishing:
                await self._asked.wait()
                self._asked = anyio.Event()
                with suppress(*Unreachable, ValueError, RecursionError):
                    await self._collect()
        self._finished.set()

    async def _collect(self) -> None:
        deletions = self._store.deletions
        for job, record in (await self._queue.finished_jobs(self._upstream, self._seen)).items():
            async with self._store.draft(self._unit, job) as draft:
                with suppress(*Unreachable, ValueError):  # a record without all its files is better than none
                    await self._copy(job, record, draft)
                if self._store.deletions != deletions:  # this job may be among them, so the server is asked again
                    self._asked.set()
                    return
                if not draft.parts:  # the disk is full, and may not be the next time
                    return
                await self._store.keep(draft)
                self._seen.append(job)

    async def _copy(self, job: str, record: bytes, draft: Result) -> None:
        async with aclosing(self._queue.result_parts(self._upstream, job, record)) as parts:
            async for name, content, headers in parts:
                await self._store.add_part(draft, name, self._watched(content), headers)

    async def _watched(self, content: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        async for chunk in content:
            self._note_progress()
            yield chunk

    def _note_progress(self) -> None:
        if self._is_finishing:
            self._patience.deadline = anyio.current_time() + LONGEST_SILENCE
