"""The start that takes no room, as the scheduler sees it."""

import pytest
from msgspec.structs import replace

from supervisor.core import commands, fetching
from supervisor.core.crash import Cause, Crash
from supervisor.core.lifecycle import State
from supervisor.core.quantities import MIB
from supervisor.core.unit import Download
from tests.core.rig import OUTSIDER, Rig


class HubRig(Rig):
    """The unit `new` downloads its model, and `chat` has the card."""

    def __init__(self, **server):
        super().__init__(100, **server)
        self.on_disk = "nothing"
        self.chat = self.add("chat", 80)
        self.use(self.chat)

    def blueprint(self, spec, traits):
        plain = super().blueprint(spec, traits)
        downloads = {"downloads": "org/new", "downloaded": self.on_disk} if spec.name == "new" else {}
        return replace(plain, definition=replace(plain.definition, **downloads))

    def end_fetch(self, unit, *, is_whole=True):
        self.on_disk = "the model" if is_whole else self.on_disk
        self.act(fetching.fetch_ended, unit, Crash(Cause.KILLED), self.on_disk if is_whole else None)


def test_queue_timeout_is_counted_from_the_end_of_the_download():
    rig = HubRig(queue_timeout=60)
    new = rig.add("new", 80)
    rig.ask(rig.chat)
    claim = rig.ask(new)
    rig.step(1000)
    assert (new.is_fetching, rig.chat.state) == (True, State.READY)
    rig.end_fetch(new)
    rig.step(59)
    assert (claim.refusal, rig.chat.state, new.crashes.count) == (None, State.DRAINING, 0)
    rig.step(1)
    assert claim.refusal.code == "queue_timeout"


def test_sleep_ends_a_download_at_once_and_a_request_that_still_waits_resumes_it():
    rig = HubRig(queue_timeout=60)
    claim = rig.ask(new := rig.add("new", 80))
    rig.step(1000)
    rig.act(commands.sleep, new)
    assert new.state is State.STOPPING
    rig.end_fetch(new, is_whole=False)
    assert (claim.refusal, new.state, new.is_fetching, new.crashes.count) == (None, State.STARTING, True, 0)


def test_a_lease_and_a_download_do_not_wait_for_each_other():
    rig = HubRig()
    first = rig.lease(None)
    rig.settle()
    rig.ask(new := rig.add("new", 80))
    assert first.expires
    assert new.is_fetching
    rig.act(commands.end_lease, first, commands.SHUTTING_DOWN)
    assert rig.lease(None).expires
    assert new.state is State.STARTING


def test_a_preload_downloads_at_once_and_then_evicts_nobody():
    rig = HubRig()
    new = rig.add("new", 80, preload=True)
    rig.step()
    assert new.is_fetching
    rig.end_fetch(new)
    assert (new.state, rig.chat.state) == (State.ASLEEP, State.READY)
    rig.act(commands.sleep, rig.chat)
    rig.settle()
    assert rig.loaded == {"new"}


@pytest.mark.parametrize(("advances", "is_given_up"), [(True, False), (False, True)])
def test_start_timeout_counts_from_the_last_bytes(advances, is_given_up):
    rig = HubRig()
    rig.ask(new := rig.add("new", 80, start_timeout=10))
    rig.step(9)
    if advances:
        rig.act(fetching.download_advanced, new, Download("org/new", 5 * MIB, 20 * MIB))
        assert new.status.why.text == "downloading org/new: 5 MiB of 20 MiB"
    rig.step(9)
    assert new.process.is_given_up == is_given_up


def test_a_download_is_not_blamed_for_memory_that_the_driver_does_not_explain():
    rig = HubRig()
    rig.shows_processes = False
    rig.ask(new := rig.add("new", 80))
    rig.holdings[OUTSIDER] = {0: 10}
    rig.measure()
    assert (new.is_fetching, new.held) == (True, {})
