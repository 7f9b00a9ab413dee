"""What is made ready before a server's process starts: its cache folder, its socket and its final command."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from supervisor.core.unit import Unit
from supervisor.engines.base import Engine
from supervisor.engines.plan import LaunchPlan
from supervisor.host.cache_store import CacheStore
from supervisor.host.result_store import ResultStore
from supervisor.runtime.bus import Bus
from supervisor.runtime.confinement import confining_env
from supervisor.runtime.feed import Feed
from supervisor.runtime.gpu_sampler import GpuSampler
from supervisor.runtime.run import Run
from supervisor.runtime.store import Store
from supervisor.runtime.unit_files import with_files_of


@dataclass(frozen=True)
class Surroundings:
    bus: Bus
    store: Store
    gpu_sampler: GpuSampler
    output: Feed[str]
    socket: Callable[[], Path]
    """A private path that the server may listen on. Blocks."""
    caches: CacheStore
    results: ResultStore
    before_ready: Sequence[Callable[[Run], Awaitable[None]]]
    """Called when the server answers, before any request is let in. More may be added at any time."""


async def plan_launch(unit: Unit, engine: Engine, around: Surroundings) -> LaunchPlan:
    """Raises OSError or ValueError if the unit cannot be started."""
    try:
        cache = await around.caches.open(unit.name)
    except OSError as error:
        around.bus.warn("cache_not_saved", f"conversations cannot be saved: {error}; check `cache_dir`", unit.name)
        cache = None
    profile = unit.profile
    plan = await with_files_of(unit.name, lambda: engine.plan(profile, around.socket(), cache))
    if engine.command.stop_needs_port:
        await around.store.save_port(unit.name, plan.port)
    env = {**plan.command.env, **confining_env(unit, around.gpu_sampler.latest.readings, around.bus)}
    return replace(plan, command=replace(plan.command, env=env))
