import re
from pathlib import Path

import pytest

from supervisor.core import scheduler
from supervisor.core.loops import LoopWatch
from tests.support.daemon import ROOT


def trips_at(text):
    """Splits much as a tokenizer does: words, single digits and single marks."""
    watch, tokens = LoopWatch(), re.findall(r" ?[A-Za-z]{1,6}|\s+|.", text)
    return next((count for count, token in enumerate(tokens, 1) if watch.is_looping_after(token)), None)


SENTENCE = "Wait, let me check that again, because the answer might not be what it seems at first sight. "


@pytest.mark.parametrize("unit", ["no ", "!", "\n\nOK.", SENTENCE, SENTENCE * 2 + "So I will start over. "])
def test_a_loop_is_noticed_within_300_tokens(unit):
    assert trips_at("Let me think. " + unit * 2000) <= 300


@pytest.mark.parametrize("unit", ["0, ", "".join(f"Step {n}: {SENTENCE}" for n in range(12))])
def test_a_loop_of_figures_or_of_whole_paragraphs_is_noticed_later(unit):
    assert 300 < trips_at(unit * 1000) < 2000


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"| {n} | yes | yes | n/a | not supported on this platform |\n" for n in range(300)),
        "".join(f"{n}. Check the logs and restart the server.\n" for n in range(300)),
        "grid = [\n" + ("    [" + "0, " * 9 + "0],\n") * 10 + "]",
        "".join(f"    assert parse(cases[{n}]) == expected[{n}]\n" for n in range(200)),
        ("La la la, and the chorus comes again,\n" * 4 + "and then a verse.\n") * 2,
        Path(scheduler.__file__).read_text(),
        (ROOT / "docs/http.md").read_text(),
    ],
    ids=["table", "list", "matrix", "asserts", "song", "code", "manual"],
)
def test_tables_lists_and_code_do_not_trip_it(text):
    assert trips_at(text) is None
