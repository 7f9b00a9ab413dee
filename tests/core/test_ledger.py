"""What is learned from readings of the GPUs."""

import pytest

from supervisor.core.quantities import MIB
from tests.core.rig import OUTSIDER, Rig


def footprint(unit):
    return {gpu: size // MIB for gpu, size in unit.learned.footprints["full"].items()}


@pytest.mark.parametrize("shows_processes", [True, False])
def test_a_footprint_is_the_peak_on_each_gpu_without_what_outsiders_hold(shows_processes):
    rig = Rig(1000, 1000)
    rig.shows_processes, rig.holdings[OUTSIDER] = shows_processes, {0: 150}
    unit = rig.add("m", {0: 300, 1: 200})
    rig.ask(unit)
    rig.settle()
    for holding in ({0: 400, 1: 100}, {0: 300, 1: 100}):
        rig.holdings[unit] = holding
        rig.measure()
    assert footprint(unit) == {0: 400, 1: 200}


def test_a_measured_zero_keeps_a_unit_out_of_the_sharing():
    rig = Rig(1000)
    rig.use(rig.add("cpu", 0))
    rig.use(rig.add("unknown", 900))
    assert rig.loaded == {"cpu", "unknown"}


def test_nothing_is_learned_without_readings():
    rig = Rig(sizes=(1000,))
    unit = rig.add("m")
    rig.use(unit)
    assert unit.learned.footprints == {}


@pytest.mark.parametrize("order", [1, -1])
def test_without_figures_units_that_load_together_do_not_inflate_each_other(order):
    rig = Rig(1000)
    rig.shows_processes = False
    a, b = rig.add("a", 300, known=True), rig.add("b", 400, known=True)
    for unit in (a, b):
        rig.ask(unit)
    for unit in (a, b)[::order]:
        rig.come_up(unit)
    assert (footprint(a), footprint(b)) == ({0: 300}, {0: 400})
    assert (a.held, b.held) == ({0: 300 * MIB}, {0: 400 * MIB})


def test_a_gpu_that_is_lost_holds_nothing_and_stops_nothing():
    rig = Rig(1000)
    a, b = rig.add("a"), rig.add("b")
    rig.use(a)
    rig.readable = False
    rig.measure()
    rig.use(b)
    assert (rig.loaded, b.held, footprint(a)) == ({"b"}, {}, {0: 100})
