"""The report on the history of requests."""

import math
import time
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from supervisor.control.endpoint import endpoint
from supervisor.control.history import HistoryReader
from supervisor.control.inputs import unit_named
from supervisor.core.quantities import parse_duration
from supervisor.recorder.recorder import Recorder
from supervisor.recorder.report import By, Report, report
from supervisor.recorder.schema import reading
from supervisor.runtime.supervisor import Supervisor


def _period(given: object) -> float:
    return parse_duration(given) if given else math.inf


class ReportArguments(Struct):
    since: Annotated[float | None, _period, Meta(description="How far back. Without it, the whole history.")] = None
    unit: Annotated[str | None, Meta(description="Only the requests to this unit or alias.")] = None
    by: Annotated[By, Meta(description="What to compare within each model.")] = "model"


class ReportRoutes:
    def __init__(self, supervisor: Supervisor, recorder: Recorder) -> None:
        self._supervisor, self._history = supervisor, HistoryReader(recorder)

    @endpoint("GET", "/control/report")
    async def get_report(self, given: ReportArguments) -> Report:
        """How fast past requests were, where their time went, and the ten slowest."""
        start = 0.0 if given.since is None else time.time() - given.since

        def read(path: Path) -> Report:
            with reading(path) as connection:
                return report(connection, start, given.unit or None, given.by)

        answer = await self._history.read(read)
        if given.unit and not answer.requests:
            unit_named(self._supervisor, given.unit)  # the 404 comes last, as a removed unit may have a history
        return answer
