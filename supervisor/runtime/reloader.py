"""Takes up a changed config, or a change in `models_dir`, while the daemon runs."""

from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
from msgspec import Struct
from msgspec.structs import replace

from supervisor.config.reader import LARGEST_FILE, check_server, check_tools, config_files
from supervisor.config.tables import ConfigError, errors_in
from supervisor.core.events import ReloadEvent
from supervisor.core.spec import Config
from supervisor.host.blocking import HungError, in_thread
from supervisor.host.stamps import fingerprint, head_of
from supervisor.runtime.model_folders import ModelFolders
from supervisor.runtime.supervisor import Supervisor

FIXED_AT_START = ("listen", "socket", "state_dir", "cache_dir", "tls_cert", "tls_key")
COMPARE_WITHIN = 1.0


@dataclass(frozen=True)
class ConfigSource:
    """Both `load` and `contents` block."""

    load: Callable[[], Config]
    path: Path | None
    """None for a daemon that was given a command or folders in place of a config."""

    def contents(self) -> str | None:
        """A fingerprint of what the files hold; None if one cannot be read."""
        with suppress(OSError):
            return fingerprint(*map(_beginning, config_files(self.path) if self.path else ()))
        return None


def _beginning(file: Path) -> bytes:
    """Nothing of a pipe, which only one reader can have."""
    return head_of(file, min(file.stat().st_size, LARGEST_FILE)) if file.is_file() else b""


class Reloaded(Struct):
    added: list[str]
    changed: list[str]
    removed: list[str]
    needs_restart: list[str]
    """Keys whose new values wait for a restart of the daemon."""


class Reloader:
    def __init__(self, supervisor: Supervisor, source: ConfigSource, loaded_contents: str | None) -> None:
        self._supervisor, self._source, self._loaded_contents = supervisor, source, loaded_contents
        self._started_with = supervisor.config
        self._written = supervisor.config
        """The config as the owner last had it loaded, and so without the units of `models_dir`."""
        self._folders = ModelFolders(supervisor.store.folder, supervisor.bus, supervisor.tasks)
        self._one_at_a_time = anyio.Lock()

    async def begin(self) -> None:
        """Gives the supervisor its first units."""
        await self._supervisor.configure(await self._folders.complete(self._written))

    async def keep_up_with_models(self) -> None:
        """Runs for as long as the daemon does. Reads no config file, and disturbs no unit that stays as it is."""
        is_failing = False
        while True:
            await self._folders.until_next_look()
            try:
                await self._take_up_models()
                is_failing = False
            except HungError as error:
                if not is_failing:
                    self._supervisor.bus.warn("models_dir", f"a change in `models_dir` is not applied yet: {error}")
                is_failing = True

    async def _take_up_models(self) -> None:
        async with self._one_at_a_time:
            config, old = await self._folders.complete(self._written, let_settle=True), self._supervisor.config
            if config.units != old.units and not self._supervisor.world.closing:
                untouched = {name: spec for name, spec in old.units.items() if config.units.get(name) == spec}
                await self._apply(replace(config, units=config.units | untouched), [], untouched)

    async def has_changed_on_disk(self) -> bool:
        with suppress(HungError):
            contents = await in_thread("comparing the config", self._source.contents, COMPARE_WITHIN)
            return contents != self._loaded_contents
        return False

    async def reload(self) -> Reloaded:
        """Raises ConfigError, and has then changed nothing."""
        return await self._supervisor.run_to_end(self._reload, ConfigError)

    async def _reload(self) -> Reloaded:
        async with self._one_at_a_time:
            try:
                contents, written, needs_restart = await in_thread("the disk with the config", self._read)
                reloaded = await self._apply(await self._folders.complete(written), needs_restart)
            except (ConfigError, HungError) as error:
                self._supervisor.bus.warn("reload_failed", f"the reload failed, so the old config stays: {error}")
                raise ConfigError(str(error)) from None
            self._loaded_contents, self._written = contents, written
            return reloaded

    def _read(self) -> tuple[str | None, Config, list[str]]:
        # The contents come first, so that an edit during the load shows as a change.
        return self._source.contents(), *self._without_restart_keys(self._source.load())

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

    async def _apply(self, config: Config, needs_restart: list[str], untouched: Container[str] = ()) -> Reloaded:
        old, new = self._supervisor.config.units, config.units
        redefined = await self._supervisor.configure(config, untouched)
        added, removed = [name for name in new if name not in old], [name for name in old if name not in new]
        changed = [name for name in new if name in old and (new[name] != old[name] or name in redefined)]
        self._supervisor.bus.publish(ReloadEvent(added, changed, removed, needs_restart))
        return Reloaded(added, changed, removed, needs_restart)
