"""Reloading the config."""

from supervisor.config.tables import ConfigError
from supervisor.control.endpoint import endpoint
from supervisor.gateway.errors import ApiError
from supervisor.runtime.reload import Reloaded, Reloader


class ReloadRoutes:
    def __init__(self, reloader: Reloader) -> None:
        self._reloader = reloader

    @endpoint("POST", "/control/reload")
    async def reload_config(self) -> Reloaded:
        """Read the config file again and apply it.

        `needs_restart` lists the keys that wait for a restart of the daemon. 422 `invalid_config` names the mistake,
        and nothing has changed: correct the file and call again.
        """
        try:
            return await self._reloader.reload()
        except ConfigError as error:
            raise ApiError(422, "invalid_config", str(error)) from None
