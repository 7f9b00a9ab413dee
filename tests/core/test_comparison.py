import random
from collections import Counter

import pytest

from supervisor.core.comparison import Ratio, paired_ratio


@pytest.mark.parametrize(
    ("ratio", "verdict"),
    [
        (Ratio(0.8, 0.7, 0.9), "faster"),
        (Ratio(1.2, 1.1, 1.3), "slower"),
        (Ratio(1.3, 0.99, 1.7), "no_difference"),
        (Ratio(0.7, 0.5, 1.0), "no_difference"),
        (Ratio(1.04, 1.03, 1.05), "no_difference"),
        (Ratio(0.96, 0.95, 0.97), "no_difference"),
    ],
)
def test_a_verdict_needs_a_change_that_is_both_sure_and_worth_having(ratio, verdict):
    assert ratio.verdict == verdict


def test_the_interval_is_students_on_the_logarithms():
    # ln 2 ± 4.30 ln 2 / √3
    found = paired_ratio([1, 2, 4])
    assert (found.ratio, found.low, found.high) == pytest.approx((2, 0.358, 11.18), rel=0.002)


def verdicts(truth, noise, rounds):
    dice = random.Random(1)
    runs = ([truth * dice.lognormvariate(0, noise) for _ in range(rounds)] for _ in range(2000))
    return Counter(paired_ratio(ratios).verdict for ratios in runs)


@pytest.mark.parametrize("rounds", [2, 6, 12, 40])
@pytest.mark.parametrize("noise", [0.02, 0.3])
def test_noise_alone_raises_an_alarm_one_time_in_twenty_at_most(rounds, noise):
    assert verdicts(1, noise, rounds)["no_difference"] >= 0.935 * 2000  # 5%, and three standard errors


@pytest.mark.parametrize(("truth", "verdict"), [(1.25, "slower"), (0.8, "faster")])
def test_a_plain_change_is_found_through_noise(truth, verdict):
    assert verdicts(truth, 0.1, 6)[verdict] >= 0.95 * 2000
