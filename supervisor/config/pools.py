"""From a pool's table to its spec."""

from collections.abc import Mapping

from supervisor.config.tables import convert, errors_in, expect_table, keys_of, reject_unknown
from supervisor.core.spec import PoolSpec, UnitSpec
from supervisor.engines.registry import ENGINES


def build_pool(name: str, table: object, units: Mapping[str, UnitSpec], place: str) -> PoolSpec:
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
        reject_unknown(members, owners, "unit")
        for member in members:
            _check_that_it_answers(owners[member])
        if len({owners[member].name for member in members}) < len(members):
            raise ValueError("it names a unit twice")
    return PoolSpec(name, **fields)


def check_default_model(name: str, units: Mapping[str, UnitSpec], pools: Mapping[str, PoolSpec]) -> None:
    owners = _owners(units)
    reject_unknown([name], [*owners, *pools], "unit or pool")
    if name in owners:
        _check_that_it_answers(owners[name])


def _owners(units: Mapping[str, UnitSpec]) -> dict[str, UnitSpec]:
    return {name: unit for unit in units.values() for name in (unit.name, *unit.aliases)}


def _check_that_it_answers(unit: UnitSpec) -> None:
    if reason := ENGINES[unit.kind].no_inference:
        raise ValueError(reason.format(unit.name))
