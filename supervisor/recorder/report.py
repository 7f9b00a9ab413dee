"""How fast the requests were, and where their time went.

SQLite does the work on every row, since it releases the GIL meanwhile. Python sees only totals and samples.
"""

import json
import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from statistics import fmean, quantiles
from typing import Any, Literal

from msgspec import Struct

from supervisor.core.error_codes import has_failed
from supervisor.recorder.early_changes import EarlyChanges, read_early_changes
from supervisor.recorder.incidents import Incident
from supervisor.recorder.request_errors import ErrorCount, count_errors

By = Literal["model", "profile", "flags", "mtp", "client"]
Rows = Sequence[sqlite3.Row]

SLOWEST_SHOWN = 10
SAMPLE_SIZE = 20_000
"""The total for all groups."""
SMALLEST_SAMPLE = 200

PHASES = ("queued", "loading", "recovery", "prefill", "generation", "cache")
_KIND = ("model", "unit", "profile", "flags", "mtp_enabled", "client", "stop_reason", "status")
"""Requests that agree in these columns are one kind. SQLite totals each kind, and a group adds up its kinds."""
_SUMMED = (
    *(f"{phase}_seconds" for phase in PHASES),
    *(f"{kind}_tokens" for kind in ("prompt", "cached", "completion", "thinking", "answer", "draft")),
    "draft_accepted",
)
_FILTER = "start_time >= :start AND (:name IS NULL OR :name IN (unit, model))"
_KINDS = f"""
    SELECT {", ".join(_KIND)}, count(*) AS requests, {", ".join(f"total({name}) AS {name}" for name in _SUMMED)}
    FROM requests INDEXED BY requests_by_kind WHERE {_FILTER} GROUP BY {", ".join(_KIND)}
"""
# Multiples of the golden ratio pick ids evenly, and unlike every nth id cannot line up with a periodic client.
_SAMPLE = f"""
    SELECT json_group_array(first_token_time - start_time), json_group_array(
        iif(completion_tokens > 1 AND first_token_time,
            completion_tokens / coalesce(generation_seconds, end_time - first_token_time), NULL)
    )
    FROM requests INDEXED BY requests_by_kind
    WHERE {" AND ".join(f"{name} IS :{name}" for name in _KIND)} AND start_time >= :start
        AND (id * 2654435769) & 0xFFFFFFFF < :share * 0x100000000
"""
_SLOWEST = f"""
    SELECT id, start_time, model, route, status, stop_reason, prompt_tokens, cached_tokens, completion_tokens,
        thinking_tokens, client, waited_for, end_time - start_time AS seconds,
        {", ".join(f"{phase}_seconds" for phase in PHASES)}
    FROM requests INDEXED BY requests_by_duration
    WHERE {_FILTER} AND end_time IS NOT NULL ORDER BY end_time - start_time DESC LIMIT {SLOWEST_SHOWN}
"""


class Distribution(Struct):
    p50: float | None = None
    p95: float | None = None
    stdev: float | None = None


class Group(Struct):
    model: str | None
    key: str | None
    """The group's value of the column that `by` names."""
    requests: int
    errors: int
    sampled: bool
    first_token_seconds: Distribution
    tokens_per_second: Distribution
    prompt_tokens: int
    completion_tokens: int
    cache_hit_rate: float | None
    thinking_to_answer: float | None
    draft_acceptance: float | None
    stop_reasons: dict[str, int]
    seconds: dict[str, float]


class Report(Struct):
    by: By
    requests: int
    groups: list[Group]
    slowest: list[dict[str, Any]]
    early_changes: list[EarlyChanges]
    errors: list[ErrorCount]
    incidents: list[Incident] = []


def report(connection: sqlite3.Connection, start: float, name: str | None, by: By) -> Report:
    """Covers the requests since `start`; with `name`, only those to that unit or alias. Blocks."""
    connection.row_factory = sqlite3.Row
    connection.execute("BEGIN")
    chosen = {"start": start, "name": name}
    kinds: defaultdict[tuple[str | None, str | None], list[sqlite3.Row]] = defaultdict(list)
    for kind in connection.execute(_KINDS, chosen):
        kinds[kind["model"], ("on" if kind["mtp_enabled"] else "off") if by == "mtp" else kind[by]].append(kind)
    groups = []
    for (model, key), members in kinds.items():
        count = sum(kind["requests"] for kind in members)
        share = min(max(SAMPLE_SIZE / len(kinds), SMALLEST_SAMPLE) / count, 1.0)
        samples = [connection.execute(_SAMPLE, {**kind, **chosen, "share": share}).fetchone() for kind in members]
        groups.append(_group(model, key, members, samples, is_sampled=share < 1))
    groups.sort(key=lambda group: (group.model or "", -group.requests))
    slowest = [_breakdown(row) for row in connection.execute(_SLOWEST, chosen)]
    changes = read_early_changes(connection, start, name)
    errors = count_errors(connection, _KIND, _failed(chain(*kinds.values())), start)
    return Report(by, sum(group.requests for group in groups), groups, slowest, changes, errors)


def _failed(kinds: Iterable[sqlite3.Row]) -> Rows:
    return [kind for kind in kinds if has_failed(kind["status"], kind["stop_reason"])]


def _group(model: str | None, key: str | None, kinds: Rows, samples: Rows, *, is_sampled: bool) -> Group:
    total = {name: sum(kind[name] for kind in kinds) for name in ("requests", *_SUMMED)}
    stop_reasons: Counter[str] = Counter()
    for kind in kinds:
        if kind["stop_reason"]:
            stop_reasons[kind["stop_reason"]] += kind["requests"]

    def ratio(part: str, whole: str) -> float | None:
        return round(total[part] / total[whole], 4) if total[whole] else None

    return Group(
        model=model,
        key=key,
        requests=total["requests"],
        errors=sum(kind["requests"] for kind in _failed(kinds)),
        sampled=is_sampled,
        first_token_seconds=_distribution(sample[0] for sample in samples),
        tokens_per_second=_distribution(sample[1] for sample in samples),
        prompt_tokens=int(total["prompt_tokens"]),
        completion_tokens=int(total["completion_tokens"]),
        cache_hit_rate=ratio("cached_tokens", "prompt_tokens"),
        thinking_to_answer=ratio("thinking_tokens", "answer_tokens"),
        draft_acceptance=ratio("draft_accepted", "draft_tokens"),
        stop_reasons=dict(stop_reasons.most_common()),
        seconds={phase: round(total[f"{phase}_seconds"], 3) for phase in PHASES},
    )


def _distribution(json_arrays: Iterable[str]) -> Distribution:
    values = [value for array in json_arrays for value in json.loads(array) if value is not None]
    if not values:
        return Distribution()
    cuts = quantiles(values, n=20, method="inclusive") if len(values) > 1 else values * 19
    mean = fmean(values)
    stdev = math.sqrt(fmean((value - mean) ** 2 for value in values))
    return Distribution(round(cuts[9], 4), round(cuts[18], 4), round(stdev, 4))


def _breakdown(row: sqlite3.Row) -> dict[str, Any]:
    request = dict(row)
    seconds = {phase: request.pop(f"{phase}_seconds") or 0.0 for phase in PHASES}
    seconds["other"] = max(request["seconds"] - sum(seconds.values()), 0.0)
    return request | {
        "total_seconds": round(request["seconds"], 3),
        "seconds": {phase: round(spent, 3) for phase, spent in seconds.items()},
        "mostly": max(seconds, key=seconds.__getitem__),
    }
