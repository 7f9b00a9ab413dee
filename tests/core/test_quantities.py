import math

import pytest

from supervisor.core.quantities import GIB, MIB, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(90, 90), (".5s", 0.5), ("250ms", 0.25), ("1h 30m", 5400), ("5 MIN", 300), ("never", math.inf)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(("text", "size"), [(0, 0), ("512MiB", 512 * MIB), ("7.5 GB", 7.5 * GIB), ("8g", 8 * GIB)])
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("value", ["", "-5m", "1,5m", "1h30", "9" * 400 + "m", True, math.nan, math.inf, [1]])
@pytest.mark.parametrize("parse", [parse_duration, parse_size])
def test_nonsense_is_refused(parse, value):
    with pytest.raises(ValueError, match="is not a"):
        parse(value)


def test_a_size_needs_its_unit():
    with pytest.raises(ValueError, match="with a unit"):
        parse_size(512)
