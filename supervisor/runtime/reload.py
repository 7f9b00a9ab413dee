"""Takes up a changed config, and disturbs only the units that it changes."""

from collections.abc import Callable

import anyio
from msgspec import Struct
from msgspec.structs import replace

from supervisor.config.reader import check_server, check_tools
from supervisor.config.tables import ConfigError, errors_in
from supervisor.core.events import ReloadEvent
from supervisor.core.spec import Config
from supervisor.runtime.supervisor import Supervisor

FIXED_AT_START = ("listen", "socket", "state_dir", "cache_dir", "tls_cert", "tls_key")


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
        return await self._supervisor.run_to_end(self._reload, ConfigError)

    async def _reload(self) -> Reloaded:
        async with self._one_at_a_time:
            try:
                config, needs_restart = self._without_restart_keys(await anyio.to_thread.run_sync(self._load))
            except ConfigError as error:
                self._supervisor.bus.warn("reload_failed", f"the config is unchanged: {error}")
                raise
            return self._apply(config, needs_restart)

    def _without_restart_keys(self, config: Config) -> tuple[Config, list[str]]:
        first = self._started_with
        kept = {key: getattr(first.server, key) for key in FIXED_AT_START}
        needs_restart = [f"server.{key}" for key, value in kept.items() if getattr(config.server, key) != value]
        ports = {name: spec.listen for name, spec in first.units.items() if spec.listen}
        moved = [name for name, spec in config.units.items() if spec.listen != ports.get(name)]
        needs_restart += [f"units.{name}.listen" for name in moved]
        server = replace(config.server, **kept)
        for listen in (server.listen, *ports.values()):
            check_server(replace(server, listen=listen), lambda key: f"until the daemon restarts, {key}")
        for name, spec in config.units.items():
            with errors_in(f"until the daemon restarts, the unit {name}"):
                check_tools(spec, server, filter(None, (server.listen, *first.more_addresses, ports.get(name))))
        return replace(config, server=server), needs_restart

    def _apply(self, config: Config, needs_restart: list[str]) -> Reloaded:
        old, new = self._supervisor.config.units, config.units
        redefined = self._supervisor.configure(config)
        added, removed = [name for name in new if name not in old], [name for name in old if name not in new]
        changed = [name for name in new if name in old and (new[name] != old[name] or name in redefined)]
        self._supervisor.bus.publish(ReloadEvent(added, changed, removed, needs_restart))
        return Reloaded(added, changed, removed, needs_restart)
