"""Whether one set of flags is faster than another, from times that were taken in pairs."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

LEAST_CHANGE = 0.05
Verdict = Literal["faster", "slower", "no_difference"]

# Student's t for a two-sided 95% interval, by degrees of freedom. Between rows, the larger t is used.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 8: 2.31, 9: 2.26, 14: 2.14, 29: 2.05}


class Ratio(Struct, frozen=True):
    """B's time over A's, so less than 1 is faster."""

    ratio: float
    low: float
    high: float

    @property
    def verdict(self) -> Verdict:
        if self.low <= 1 <= self.high or abs(self.ratio - 1) < LEAST_CHANGE:
            return "no_difference"
        return "faster" if self.ratio < 1 else "slower"


def paired_ratio(ratios: Sequence[float]) -> Ratio:
    """The geometric mean of two or more ratios, with its 95% interval."""
    logs = [math.log(ratio) for ratio in ratios]
    t = _T[max(freedom for freedom in _T if freedom < len(logs))]
    centre, margin = statistics.fmean(logs), t * statistics.stdev(logs) / math.sqrt(len(logs))
    return Ratio(*(round(math.exp(value), 4) for value in (centre, centre - margin, centre + margin)))
