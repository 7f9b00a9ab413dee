import json
import sqlite3
from contextlib import closing

from supervisor.recorder.schema import MIGRATIONS
from supervisor.recorder.timeline import MOST_REQUESTS, STEPS, read_timeline


def test_a_long_history_is_thinned_and_keeps_its_peak(tmp_path):
    path, seconds = tmp_path / "history", range(36_000)
    assert read_timeline(path, 0, 36_000).requests == []
    with closing(sqlite3.connect(path)) as history, history:
        history.executescript("".join(MIGRATIONS))
        held = {time: 90 if time == 12_345 else 10 for time in seconds}
        history.executemany(
            "INSERT INTO gpu_samples (time, gpu, total_bytes, free_bytes, holders) VALUES (?, 0, 100, ?, ?)",
            [(t, 100 - n, json.dumps([{"name": "a", "kind": "unit", "memory_bytes": n}])) for t, n in held.items()],
        )
        history.executemany(
            "INSERT INTO requests (start_time, first_token_time, unit, completion_tokens, generation_seconds) "
            "VALUES (?1, ?1, 'a', 50, 2)",
            zip(seconds),
        )
    timeline = read_timeline(path, 0, 36_000)
    points = timeline.gpus[0].points
    assert (len(points), len(timeline.requests), timeline.request_count) == (2 * STEPS, MOST_REQUESTS, 36_000)
    assert [point.time for point in points if point.holders[0].memory_bytes == 90] == [12_345]
    assert [point.tokens_per_second for point in timeline.speeds] == [25] * STEPS
