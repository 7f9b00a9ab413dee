import sqlite3
from contextlib import closing

import pytest

from supervisor.recorder.past_requests import Page, read_requests
from supervisor.recorder.schema import MIGRATIONS
from tests.support.daemon import llama, wait_for

INSERT = """
    INSERT INTO requests (unit, status, error, stop_reason, start_time, first_token_time, end_time, completion_tokens,
        generation_seconds) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
"""


@pytest.fixture
def history():
    with closing(sqlite3.connect(":memory:")) as history:
        history.executescript("".join(MIGRATIONS))
        rows = [
            ("a", 200, None, "stop", 10, 11, 19, 800, 8),
            ("b", 200, None, None, 20, 25, 26, 10, 1),
            ("a", 503, "queue_timeout", "error", 30, None, 37, None, None),
            ("a", 200, "oom_runtime", "error", 40, 42, 43, 50, 1),
        ]
        history.executemany(INSERT, rows)
        yield history


@pytest.mark.parametrize(
    ("choices", "ids", "count"),
    [
        ({}, [4, 3, 2, 1], 4),
        ({"order": "oldest", "offset": 1, "limit": 2}, [2, 3], 4),
        ({"order": "longest"}, [1, 3, 2, 4], 4),
        ({"order": "slowest_first_token"}, [2, 4, 1, 3], 4),
        ({"order": "slowest_generation"}, [2, 4, 1, 3], 4),
        ({"outcome": "failed"}, [4, 3], 2),
        ({"outcome": "succeeded"}, [2, 1], 2),
        ({"unit": "a", "start": 15}, [4, 3], 2),
        ({"unit": "' OR 1 --"}, [], 0),
        ({"offset": 9}, [], 4),
    ],
)
def test_requests_are_chosen_sorted_and_paged(history, choices, ids, count):
    page = read_requests(history, Page(**{"start": 0} | choices))
    assert ([request.id for request in page.requests], page.count) == (ids, count)


def test_later_requests_do_not_shift_the_pages(history):
    first = read_requests(history, Page(0, limit=2))
    history.execute(INSERT, ("a", 200, None, "stop", 50, 51, 52, 5, 1))
    second = read_requests(history, Page(0, limit=2, offset=2, up_to=first.up_to))
    assert [request.id for request in first.requests + second.requests] == [4, 3, 2, 1]


def test_only_a_failed_request_has_a_failure_also_behind_a_200(history):
    cut, refused, *others = (request.failure for request in read_requests(history, Page(0)).requests)
    assert "ran out of" in cut
    assert "queue_timeout" in refused
    assert others == [None, None]


def test_the_route_takes_an_alias_and_a_removed_unit_and_names_a_bad_argument(serve):
    daemon = serve({"a": {"command": llama(), "aliases": ["alias"]}})
    daemon.chat("a")
    wait_for(lambda: daemon.get("/control/past-requests?unit=alias").json["count"])
    daemon.configure({"b": llama()}).post("/control/reload")
    wait_for(lambda: len(daemon.status()["units"]) == 1)
    assert daemon.get("/control/past-requests?unit=a").json["count"] == 1
    assert daemon.get("/control/past-requests?unit=nobody").status == 404
    for name, value in {"order": "fastest", "limit": 1001, "offset": -1}.items():
        assert name in daemon.get(f"/control/past-requests?{name}={value}").error["message"]
