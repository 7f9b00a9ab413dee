import math

from hypothesis import given, settings
from hypothesis import strategies as st

from supervisor.core.evictions import Eviction, foresee_evictions
from supervisor.core.lifecycle import State
from tests.core.rig import Rig


@settings(max_examples=60)
@given(st.lists(st.integers(50, 900), min_size=4, max_size=4), st.lists(st.integers(0, 3), max_size=8))
def test_those_who_are_named_are_those_who_go(sizes, order):
    rig = Rig(1000)
    units = [rig.add(f"u{number}", size, known=True, idle=math.inf) for number, size in enumerate(sizes)]
    rig.measure()
    for unit in (units[number] for number in order):
        foreseen = {each.unit: each.evicts for each in foresee_evictions(rig.world, rig.now).evictions}
        were_ready = [each for each in units if each.state is State.READY]
        assert (unit in were_ready) != (unit.name in foreseen)
        rig.use(unit)
        assert {each.name for each in were_ready if each.state is State.ASLEEP} == set(foreseen.get(unit.name, ()))
        rig.step(60)


def test_a_lease_that_leaves_no_room_is_named():
    rig = Rig(1000)
    rig.add("large", 600, known=True)
    rig.add("small", 100, known=True)
    lease = rig.lease(500)
    assert foresee_evictions(rig.world, rig.now).evictions == [
        Eviction("large", [], str(lease)),
        Eviction("small", [], None),
    ]
