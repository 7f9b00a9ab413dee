"""Which GPUs a unit is counted on: what its command says, until the driver says otherwise."""

import pytest
from msgspec.structs import replace

from supervisor.core import commands, facts
from supervisor.core.cards import allowed_gpus, spread_over_gpus
from supervisor.core.crash import Cause
from supervisor.core.events import WarningEvent
from supervisor.core.ledger import Reading
from supervisor.core.profile import Profile, Traits
from supervisor.core.quantities import GIB, MIB
from supervisor.core.unit import Pressure, Sizing
from tests.core.rig import LLAMA, Rig

CONTEXT = 500


@pytest.fixture
def rig():
    return Rig(8000, 8000, 16000)


def on(*gpus, **traits):
    return replace(LLAMA, gpus=gpus or None, **traits)


def spread(rig, unit, mib=1200):
    return {gpu: size // MIB for gpu, size in spread_over_gpus(rig.world, unit, mib * MIB).items()}


def run(rig, unit):
    rig.use(unit)
    rig.measure()


def put_to_sleep(rig, unit):
    rig.act(commands.sleep, unit, force=True)
    rig.settle()


def warnings(rig):
    return [event.message for event in rig.events if isinstance(event, WarningEvent) and event.code == "wrong_gpu"]


@pytest.mark.parametrize(
    ("traits", "shares"),
    [
        (on(), {0: 300, 1: 300, 2: 600}),
        (on(1), {1: 1200}),
        (on(2, 1), {1: 400, 2: 800}),
        (on(2, 1, split=(1, 3)), {2: 300, 1: 900}),
        (on(split=(0, 1)), {1: 1200}),
        (on(split=(0, 0)), {0: 300, 1: 300, 2: 600}),
        (on(0, side_gpus=(1,)), {0: 1200, 1: 0}),
        (on("Vulkan1"), {0: 300, 1: 300, 2: 600}),
        (Traits(gpus=()), {}),
    ],
)
def test_memory_is_spread_as_the_command_says(rig, traits, shares):
    rig.measure()
    assert spread(rig, rig.add("m", traits=traits)) == shares


def test_measured_proportions_overrule_the_commands(rig):
    run(rig, unit := rig.add("m", {0: 1000, 1: 3000}, traits=on(0, 1, split=(3, 1))))
    assert spread(rig, unit) == {0: 300, 1: 900}


def test_a_profile_that_drops_the_split_opens_the_other_gpus(rig):
    run(rig, unit := rig.add("m", {1: 2000}, traits=on(split=(0, 1))))
    assert allowed_gpus(rig.world, unit) == {1}
    unit.sizing = Sizing(Profile(offload=True))
    assert allowed_gpus(rig.world, unit) == {0, 1, 2}


def test_bare_contexts_do_not_put_a_unit_on_a_gpu(rig):
    run(rig, small := rig.add("small", {0: CONTEXT, 1: 400, 2: CONTEXT}, traits=on(1)))
    run(rig, rig.add("other", {0: 7000}, traits=on(0)))
    assert (small.learned.seen_on, rig.loaded, warnings(rig)) == ((1,), {"small", "other"}, [])


def test_the_driver_is_believed_with_one_warning(rig):
    unit = rig.add("m", {0: CONTEXT, 2: 900}, traits=on(0), memory=GIB)
    for _ in range(2):
        run(rig, unit)
        put_to_sleep(rig, unit)
    assert (unit.learned.seen_on, spread(rig, unit)) == ((2,), {2: 1200})
    assert unit.learned.footprints == {"full": {2: 900 * MIB}}
    (warning,) = warnings(rig)
    assert "expected on GPU 0, but runs on GPU 2" in warning


def test_a_load_counts_where_it_is_seen_but_a_first_context_settles_nothing(rig):
    rig.ask(unit := rig.add("m", traits=on(1)))
    for holding, gpus in (({0: CONTEXT}, {0, 1}), ({0: CONTEXT, 1: CONTEXT}, {1})):
        rig.holdings[unit] = holding
        rig.measure()
        assert (allowed_gpus(rig.world, unit), warnings(rig)) == (gpus, [])
    rig.holdings[unit] = {0: CONTEXT, 1: CONTEXT, 2: 3000}
    rig.measure()
    assert (allowed_gpus(rig.world, unit), unit.learned.seen_on) == ({2}, (2,))


def test_a_start_that_dies_on_another_gpu_gets_room_there(rig):
    run(rig, rig.add("neighbour", {1: 7000}, traits=on(1)))
    rig.ask(unit := rig.add("m", {1: 5000}, traits=on(0)))
    rig.holdings[unit] = {1: CONTEXT}
    rig.measure()
    rig.end(unit, Cause.OOM_WEIGHTS)
    rig.step(5)
    rig.settle()
    assert (rig.loaded, unit.profile.name) == ({"m"}, "full")


def test_a_unit_that_was_reduced_by_another_gpus_figures_tries_its_full_profile_again(rig):
    unit = rig.add("m", {1: 2000}, traits=on(0))
    unit.sizing = Sizing(Profile(offload=True), Pressure(free=8000 * MIB, margin=400 * MIB))
    run(rig, unit)
    put_to_sleep(rig, unit)
    run(rig, unit)
    assert unit.profile.name == "full"


@pytest.mark.parametrize("first_run", [{0: 3000}, {0: 3000, 1: CONTEXT, 2: CONTEXT}])
def test_a_gpu_that_one_run_leaves_unused_stays_the_units(rig, first_run):
    run(rig, unit := rig.add("m", first_run, traits=on(0, 1)))
    assert (allowed_gpus(rig.world, unit), warnings(rig)) == ({0, 1}, [])


@pytest.mark.parametrize("traits", [on("Vulkan0"), on(is_wrapped=True)])
def test_a_gpu_that_the_command_does_not_show_is_learned_without_a_warning(rig, traits):
    run(rig, unit := rig.add("m", {1: 300}, traits=traits))
    assert (spread(rig, unit), warnings(rig)) == ({1: 1200}, [])


def test_an_elastic_unit_that_takes_up_a_second_gpu_keeps_it(rig):
    unit = rig.add("comfy", traits=Traits(elastic=True, gpus=(0,)))
    for holding in ({0: 4000, 1: 3000}, {0: CONTEXT}):
        rig.true_size[unit] = holding
        run(rig, unit)
        assert allowed_gpus(rig.world, unit) == {0, 1}
        put_to_sleep(rig, unit)


@pytest.mark.parametrize("sizes", [(8000,), (8000,) * 4])
def test_a_unit_on_every_gpu_follows_the_cards_that_are_put_in_or_taken_out(rig, sizes):
    run(rig, unit := rig.add("m", {0: 2000, 1: 2000, 2: 2000}))
    put_to_sleep(rig, unit)
    rig.gpus = sizes
    rig.measure()
    assert allowed_gpus(rig.world, unit) == set(range(len(sizes)))


def test_an_integrated_gpu_beside_a_card_is_for_the_units_that_name_it(rig):
    card, apu = Reading(0, "", "", 16 * GIB, 16 * GIB), Reading(1, "", "", 60 * GIB, 60 * GIB, is_integrated=True)
    plain, named = rig.add("plain"), rig.add("named", gpus=(1,))
    rig.tell(facts.gpus_read, [card, apu], {}, rig.now)
    assert (spread(rig, plain), spread(rig, named)) == ({0: 1200}, {1: 1200})
    rig.tell(facts.gpus_read, [replace(apu, index=0)], {}, rig.now)
    assert spread(rig, plain) == {0: 1200}
