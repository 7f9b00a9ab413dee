"""Takes up a changed config, and disturbs only the units that it changes."""

from collections.abc import Callable

import anyio
from msgspec import Struct
from msgspec.structs import replace

from supervisor.config.reader import check_server, check_tools
from supervisor.config.tables import ConfigError, blaming
from supervisor.core.events import ReloadEvent
from supervisor.core.spec import Config, UnitSpec
from supervisor.core.world import Wish
from supervisor.runtime.supervisor import Supervisor

FIXED_AT_START = ("listen", "socket", "state_dir", "cache_dir", "tls_cert", "tls_key")
SHAPE_THE_PROCESS = (
    "kind", "command", "env", "cwd", "stop_command", "health", "url", "api_key", "gpus", "group",
    "keep_cache", "stall", "min_context", "min_ubatch", "offload", "fallbacks",
)  # fmt: skip
"""Any other key of a unit takes effect with no restart."""


class Reloaded(Struct):
    added: list[str]
    changed: list[str]
    removed: list[str]
    needs_restart: list[str]
    """Keys whose new values wait for a restart of the daemon."""


class Reloader:
    def __init__(self, supervisor: Supervisor, load: Callable[[], Config]) -> None:
        self._supervisor, self._load = supervisor, load
        self._started_with = supervisor.config
        self._one_at_a_time = anyio.Lock()

    async def reload(self) -> Reloaded:
        """Raises ConfigError, and has then changed nothing."""
        async with self._one_at_a_time:
            try:
                config, postponed = self._as_far_as_possible(await anyio.to_thread.run_sync(self._load))
            except ConfigError as error:
                self._supervisor.bus.warn("reload_failed", f"the config is unchanged: {error}")
                raise
            return self._apply(config, postponed)

    def _as_far_as_possible(self, config: Config) -> tuple[Config, list[str]]:
        first = self._started_with
        kept = {key: getattr(first.server, key) for key in FIXED_AT_START}
        postponed = [f"server.{key}" for key, value in kept.items() if getattr(config.server, key) != value]
        ports = {name: spec.listen for name, spec in first.units.items() if spec.listen}
        postponed += [f"units.{name}.listen" for name, spec in config.units.items() if spec.listen != ports.get(name)]
        server = replace(config.server, **kept)
        for listen in (server.listen, *ports.values()):
            check_server(replace(server, listen=listen), lambda key: f"until the daemon restarts, {key}")
        for name, spec in config.units.items():
            with blaming(f"until the daemon restarts, the unit {name}"):
                check_tools(spec, server, filter(None, (server.listen, *first.more_addresses, ports.get(name))))
        return replace(config, server=server), postponed

    def _apply(self, config: Config, postponed: list[str]) -> Reloaded:
        supervisor = self._supervisor
        world, old, new = supervisor.world, supervisor.config.units, config.units
        supervisor.config, world.server, world.gpu = config, config.server, config.gpu
        added, removed = [name for name in new if name not in old], [name for name in old if name not in new]
        changed = [name for name in new if name in old and new[name] != old[name]]
        for name in removed:
            supervisor.fleet.wish(world.units[name], Wish.REMOVE)
        for name in added + changed:
            if name in old and not _needs_new_process(old[name], new[name]):
                supervisor.fleet.amend(world.units[name], new[name])
            else:
                supervisor.define(new[name])
        supervisor.bus.publish(ReloadEvent(added=added, changed=changed, removed=removed, needs_restart=postponed))
        supervisor.step()
        supervisor.forget_the_departed()
        return Reloaded(added, changed, removed, postponed)


def _needs_new_process(old: UnitSpec, new: UnitSpec) -> bool:
    return any(getattr(old, key) != getattr(new, key) for key in SHAPE_THE_PROCESS)
