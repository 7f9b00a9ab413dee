import pytest

from supervisor.core import cache_policy as policy
from supervisor.core.cache_policy import Costs, Rate, Slot
from supervisor.core.conversations import Chain, Conversation

TOKENS_A_LINK = 1000


def chain(letters):
    """A link for each letter."""
    ends = range(1, len(letters) + 1)
    return Chain(tuple(int(letters[:end], 36) for end in ends), tuple(ends), len(letters))


def slot(number, letters="", used_at=0.0):
    tokens = len(letters) * TOKENS_A_LINK
    return Slot(number, Conversation(chain(letters), tokens, tokens) if letters else None, used_at)


def costs(prefill_speed):
    """The saves and restores of a real GPU: 30,000 tokens are 3.9 GB, and take 1.5 s out and 1.4 s back."""
    return Costs(Rate(1, prefill_speed), Rate(1.5, 30_000), Rate(1.4, 3.9e9), Rate(3.9e9, 30_000))


@pytest.mark.parametrize(
    ("later", "shared"), [("abcd", 3050), ("abc", 3050), ("abx", 2000), ("a", 1000), ("xbc", 0), ("", 0)]
)
def test_tokens_shared(later, shared):
    assert Conversation(chain("abc"), 3000, 3050).tokens_shared_with(chain(later)) == shared


@pytest.mark.parametrize(
    ("speed", "unsaved", "is_saved"), [(8800, 10_000, False), (8800, 14_000, True), (500, 1000, True)]
)
def test_before_a_loss_a_save_has_to_be_quicker_than_reading_the_unsaved_tokens(speed, unsaved, is_saved):
    assert policy.is_worth_saving(30_000, unsaved, costs(speed)) is is_saved


@pytest.mark.parametrize("growth", [30, 300, 3000])
def test_idle_saves_of_a_growing_conversation_add_up_to_five_times_its_last_size(growth):
    written = saved = 0
    for tokens in range(1000, 1000 + 500 * growth, growth):
        if policy.is_due_for_idle_save(tokens, tokens - saved, costs(500)):
            written, saved = written + tokens, tokens
        assert saved > 0.8 * tokens
    assert written <= 5 * saved


def test_nothing_is_saved_where_reading_is_quicker_than_writing():
    assert not policy.is_due_for_idle_save(30_000, 30_000, costs(100_000))


@pytest.mark.parametrize(("more_tokens", "gains"), [(30_000, True), (12_000, False), (0, False)])
def test_a_restore_has_to_beat_the_prefill_that_it_spares(more_tokens, gains):
    assert (policy.seconds_gained_by_restore(more_tokens, int(3.9e9), costs(8800)) > 0) is gains


@pytest.mark.parametrize(
    ("letters", "speed", "expected"),
    [
        ("sabcdefghij", 8800, 0),  # its own conversation
        ("sz", 8800, 2),  # a shared system prompt is quicker to read again than the other is to put away
        ("sz", 100, 0),
        ("z", 100, 2),
    ],
)
def test_the_slot_for_a_request(letters, speed, expected):
    idle = [slot(0, "sabcdefghi", used_at=1), slot(1, "q", used_at=2), slot(2, used_at=3)]
    assert policy.slot_for(chain(letters), idle, costs(speed)).id == expected


def test_with_no_empty_slot_the_least_recently_used_goes_unless_one_holds_an_earlier_turn():
    idle = [slot(0, "sa", used_at=2), slot(1, "q", used_at=1)]
    assert policy.slot_for(chain("z"), idle, costs(500)).id == 1
    assert (policy.slot_for_restore(chain("sb"), idle).id, policy.slot_for_restore(chain("sab"), idle).id) == (1, 0)


def test_a_small_file_that_happened_to_be_slow_does_not_make_a_large_one_look_costly():
    measured = Costs(Rate(1, 8800))
    measured.note_save(300, 150_000, seconds=0.5)
    measured.note_restore(150_000, seconds=0.5)
    assert policy.is_worth_saving(30_000, 30_000, measured)
    assert policy.seconds_gained_by_restore(30_000, 15_000_000, measured) > 0


def test_a_rate_follows_a_change_and_is_not_swayed_by_small_measurements():
    rate = Rate()
    rate.add(10, 10_000)
    for _ in range(5):
        rate.add(1, 40)
    assert rate.times(10_000) < 16
    for _ in range(40):
        rate.add(100, 10_000)
    assert rate.times(10_000) == pytest.approx(100, rel=0.02)
