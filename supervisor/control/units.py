"""Status, the actions on a unit, and reloading the config."""

from typing import Annotated

from aiohttp import web
from anyio import current_time
from msgspec import Meta, Struct

from supervisor.config.tables import ConfigError
from supervisor.control.endpoint import UnitName, endpoint, unit_named
from supervisor.core.evictions import Evictions, foresee_evictions
from supervisor.core.lifecycle import State
from supervisor.core.plan import Plan
from supervisor.core.quantities import parse_duration
from supervisor.gateway.auth import Level, requires
from supervisor.gateway.errors import ApiError, json_response
from supervisor.runtime import operations
from supervisor.runtime.gpu_sampler import FRESH_ENOUGH_TO_SHOW
from supervisor.runtime.operations import Action, Options
from supervisor.runtime.planning import plan_in_daemon
from supervisor.runtime.reloader import Reloaded, Reloader
from supervisor.runtime.status import Status, UnitStatus, status, unit_status
from supervisor.runtime.supervisor import Supervisor


def _hold(given: object) -> float:
    return parse_duration(given or 0)


class ActionArguments(Struct):
    force: Annotated[bool, Meta(description="Do not wait for running work, which gets an error.")] = False
    hold: Annotated[float | None, _hold, Meta(description="For swap: how long nothing may evict the unit.")] = None


class PlanArguments(Struct):
    polled: Annotated[bool, Meta(description="Repeat no estimate that has failed, and make none without a GPU.")] = (
        False
    )


class UnitRoutes:
    def __init__(self, supervisor: Supervisor, reloader: Reloader) -> None:
        self._supervisor, self._reloader = supervisor, reloader

    @requires(Level.PUBLIC)
    async def health(self, request: web.Request) -> web.Response:
        """Anybody may ask, so the answer names no unit."""
        world = self._supervisor.world
        if world.closing:
            return json_response({"status": "shutting down"}, 503)
        about_units = request.query.get("units", "0").lower() not in ("0", "false")
        if about_units and any(unit.state is State.FAILED for unit in world.units.values()):
            return json_response({"status": "a unit has failed"}, 503)
        return json_response({"status": "ok"})

    @endpoint("GET", "/control/status")
    async def get_status(self) -> Status:
        """Every unit's state and why, who holds each GPU's memory, and the leases. Wakes nothing: start here."""
        await self._supervisor.gpu_sampler.read(FRESH_ENOUGH_TO_SHOW)
        return status(self._supervisor, config_changed=await self._reloader.has_changed_on_disk())

    @endpoint("GET", "/control/plan")
    async def get_plan(self, given: PlanArguments) -> Plan:
        """Each unit's GPU memory, whether it fits, the flags that would, and which fit together. Wakes nothing."""
        return await plan_in_daemon(self._supervisor, is_polled=given.polled)

    @endpoint("GET", "/control/evictions")
    async def get_evictions(self) -> Evictions:
        """For each unit that is not running: which others a start of it would put to sleep. Wakes nothing."""
        await self._supervisor.gpu_sampler.read(FRESH_ENOUGH_TO_SHOW)
        return foresee_evictions(self._supervisor.world, current_time())

    @endpoint("POST", "/control/units/all/sleep")
    async def sleep_all(self, given: ActionArguments) -> Status:
        """Put every unit to sleep. The next request wakes its unit, so take a lease to keep the room."""
        return await self._act_on_all(operations.sleep, given)

    @endpoint("POST", "/control/units/all/stop")
    async def stop_all(self, given: ActionArguments) -> Status:
        """Stop every unit. Each refuses requests until it is started."""
        return await self._act_on_all(operations.stop, given)

    @endpoint("POST", "/control/units/{name:.+}/swap")
    async def swap_unit(self, name: UnitName, given: ActionArguments) -> UnitStatus:
        """Give a unit its GPUs, and return when it is ready.

        Units on those GPUs that are not pinned finish their work and sleep. An inference request loads its unit by
        itself, so swap only to load ahead of time or to `hold`. 409 `conflict` names the lease in the way: release it
        if it is yours, or wait for it to end.
        """
        return await self._act(operations.swap, name, given)

    @endpoint("POST", "/control/units/{name:.+}/sleep")
    async def sleep_unit(self, name: UnitName, given: ActionArguments) -> UnitStatus:
        """End a unit's process and free its memory, once its work is done. The next request wakes it."""
        return await self._act(operations.sleep, name, given)

    @endpoint("POST", "/control/units/{name:.+}/start")
    async def start_unit(self, name: UnitName, given: ActionArguments) -> UnitStatus:
        """Start a unit, also one that is stopped or has failed, and return when it is ready."""
        return await self._act(operations.start, name, given)

    @endpoint("POST", "/control/units/{name:.+}/stop")
    async def stop_unit(self, name: UnitName, given: ActionArguments) -> UnitStatus:
        """End a unit's process, and refuse its requests until it is started. To free memory only, use sleep."""
        return await self._act(operations.stop, name, given)

    @endpoint("POST", "/control/units/{name:.+}/restart")
    async def restart_unit(self, name: UnitName, given: ActionArguments) -> UnitStatus:
        """End a unit's process and start it again. Returns when it is ready."""
        return await self._act(operations.restart, name, given)

    @endpoint("POST", "/control/units/{name:.+}/reset")
    async def reset_unit(self, name: UnitName, given: ActionArguments) -> UnitStatus:
        """Forget a unit's reduced profile, footprint and failures. One that was up is restarted."""
        return await self._act(operations.reset, name, given)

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

    async def _act(self, action: Action, name: str, given: ActionArguments) -> UnitStatus:
        supervisor, unit = self._supervisor, unit_named(self._supervisor, name)
        await operations.perform(action, supervisor, [unit], Options(given.force, given.hold or 0.0))
        return unit_status(supervisor, unit)

    async def _act_on_all(self, action: Action, given: ActionArguments) -> Status:
        supervisor = self._supervisor
        await operations.perform(action, supervisor, supervisor.world.units.values(), Options(given.force))
        return status(supervisor, config_changed=await self._reloader.has_changed_on_disk())
