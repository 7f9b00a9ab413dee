"""From a pool's table to its spec."""

from collections.abc import Mapping

from msgspec.structs import replace

from supervisor.config.tables import convert, errors_in, expect_table, keys_of, reject_unknown
from supervisor.core.spec import Config, PoolSpec, UnitSpec
from supervisor.engines.registry import ENGINES

_ABSENT = "neither the config nor models_dir has a model of that name now"


def build_pool(name: str, table: object, units: Mapping[str, UnitSpec], place: str, *, more_may_come: bool) -> PoolSpec:
    """If more units may come, from `models_dir`, a name that none has yet is no mistake."""
    hints, owners = keys_of(PoolSpec), _owners(units)
    with errors_in(place):
        given = expect_table(table)
        if any(key not in hints and isinstance(value, dict) for key, value in given.items()):
            raise ValueError('a name with a dot in it needs quotes, like [pools."qwen3.5"]')
        reject_unknown(given, hints)
        if not name.strip() or not name.isprintable():
            raise ValueError("a pool needs a printable name")
        if name in owners:
            raise ValueError(f'"{name}" already names the unit {owners[name].name}')
    fields = {}
    for key, value in given.items():
        with errors_in(f"{place} {key}"):
            fields[key] = convert(value, hints[key])
    with errors_in(f"{place} units"):
        if not (members := fields.get("units")):
            raise ValueError('a pool needs some, as in units = ["coder", "chat"]')
        if not more_may_come:
            reject_unknown(members, owners, "unit")
        for unit in filter(None, map(owners.get, members)):
            _check_that_it_answers(unit)
        if len({owners[member].name if member in owners else member for member in members}) < len(members):
            raise ValueError("it names a unit twice")
    return PoolSpec(name, **fields)


def check_default_model(
    name: str, units: Mapping[str, UnitSpec], pools: Mapping[str, PoolSpec], *, more_may_come: bool
) -> None:
    owners = _owners(units)
    if not more_may_come:
        reject_unknown([name], [*owners, *pools], "unit or pool")
    if name in owners:
        _check_that_it_answers(owners[name])


def with_present_members(config: Config) -> Config:
    """Takes out of the pools each name that no unit has now, and notes it. A pool with none left goes too."""
    owners, pools, notes = _owners(config.units), {}, []
    for name, pool in config.pools.items():
        notes += [f'the pool {name} goes without "{each}": {_ABSENT}' for each in pool.units if each not in owners]
        if present := tuple(each for each in pool.units if each in owners):
            pools[name] = replace(pool, units=present)
    if (default := config.server.default_model) and default not in (*owners, *config.pools):
        notes.append(f'default_model is "{default}", but {_ABSENT}')
    return replace(config, pools=pools, notes=(*config.notes, *notes))


def _owners(units: Mapping[str, UnitSpec]) -> dict[str, UnitSpec]:
    return {name: unit for unit in units.values() for name in (unit.name, *unit.aliases)}


def _check_that_it_answers(unit: UnitSpec) -> None:
    if reason := ENGINES[unit.kind].no_inference:
        raise ValueError(reason.format(unit.name))
