"""Finds the unit that a query of the history is about."""

from functools import partial

from supervisor.control.endpoint import unit_named
from supervisor.recorder.past_events import has_unit
from supervisor.recorder.recorder import Recorder
from supervisor.runtime.supervisor import Supervisor


async def unit_on_record(supervisor: Supervisor, recorder: Recorder, name: str) -> str:
    """The unit's own name, also if it has left the config. Raises ApiError or UnreadableHistoryError."""
    if not supervisor.find(name) and await recorder.read("units", partial(has_unit, unit=name)):
        return name
    return unit_named(supervisor, name).name
