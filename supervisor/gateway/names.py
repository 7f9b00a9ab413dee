"""From the `model` that a client gives to the unit, or the units of a pool, that it stands for."""

from supervisor.core.fallback import PromptSize
from supervisor.core.spec import PoolSpec
from supervisor.core.unit import Unit
from supervisor.gateway.destination import Destination
from supervisor.gateway.errors import ApiError
from supervisor.runtime.supervisor import Supervisor

IMPLIED_TAG = ":latest"


class ModelNames:
    """A name that stands for nothing raises ApiError."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def as_configured(self, model: str) -> str:
        """Ollama's clients add a tag to a name, and take no care of its case."""
        if model in self._supervisor.config.pools or self._supervisor.find(model):
            return model
        names = {name.casefold(): name for name in self._all()}
        return names.get(model.casefold()) or names.get(model.casefold().removesuffix(IMPLIED_TAG), model)

    def _all(self) -> list[str]:
        units = self._supervisor.world.units.values()
        return [*(name for unit in units for name in (unit.name, *unit.spec.aliases)), *self._supervisor.config.pools]

    def find_unit(self, model: str | None) -> Unit:
        """For a pool, the unit that a short request would go to now."""
        config, model = self._supervisor.config, self.as_configured(model or "")
        if pool := config.pools.get(model):
            return self._pool_destination(pool).choose(self._supervisor.world, PromptSize())
        if config.standalone_unit or not model:
            models = [unit for unit in self._supervisor.world.units.values() if not unit.traits.worker_address]
            if len(models) == 1:
                return models[0]
        if unit := self._supervisor.find(model):
            return unit
        names = ", ".join(self._all()) or "none yet"
        if not model:
            raise ApiError(400, "model_missing", f'the request needs a "model"; the valid names are: {names}')
        raise ApiError(404, "model_not_found", f"there is no model {model[:200]!r}; the valid names are: {names}")

    def units_named(self, model: str | None) -> list[Unit]:
        pool = self._supervisor.config.pools.get(self.as_configured(model or ""))
        return self._pool_destination(pool).units if pool else [self.find_unit(model)]

    def _pool_destination(self, pool: PoolSpec) -> Destination:
        members = {name: self.find_unit(name) for name in pool.units}
        return Destination(list(members.values()), pool, {unit.name: name for name, unit in members.items()})

    def destination(self, model: str | None) -> Destination:
        """Of an inference request."""
        config, name = self._supervisor.config, self.as_configured(model or "")
        if not (name in config.pools or self._supervisor.find(name)):
            name = config.server.default_model or name
        if pool := config.pools.get(name):
            return self._pool_destination(pool)
        unit = self.find_unit(name)
        if reason := self._supervisor.engines[unit.name].no_inference:
            raise ApiError(400, "wrong_kind", reason.format(unit.name))
        return Destination([unit], stand_ins={} if name == (model or "") else {unit.name: name})
