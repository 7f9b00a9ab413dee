"""`bench`: how fast a unit is, and whether some flags change that."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from msgspec import Struct

from supervisor.core.comparison import Ratio, Verdict, paired_ratio
from supervisor.core.spec import Config, UnitSpec
from supervisor.trials.trial import Answer, Progress, Server, TrialError, trial
from supervisor.trials.workload import Prompt, standard_workload, user_message


class KindResult(Struct):
    """Medians over all rounds. A spread is the standard deviation from round to round, over the mean."""

    kind: str
    prompt_tokens: int
    first_token_ms: float
    first_token_spread: float
    ms_per_token: float
    per_token_spread: float
    draft_acceptance: float | None
    answers: int
    ended_by_themselves: int


class Side(Struct):
    args: list[str]
    idle_vram_bytes: int | None
    peak_vram_bytes: int | None
    steady_vram_bytes: int | None
    kinds: list[KindResult]


class Bench(Struct):
    unit: str
    rounds: int
    a: Side
    b: Side | None = None
    verdict: Verdict | None = None
    ratio: Ratio | None = None
    ratio_by_kind: dict[str, Ratio] = {}
    memory_cost_bytes: int | None = None


@dataclass(frozen=True)
class _Pass:
    """One process, which ran the workload once."""

    answers: dict[str, list[Answer]]
    idle: int | None
    peak: int | None
    steady: int | None


async def bench(
    config: Config,
    spec: UnitSpec,
    versus: Sequence[str] | None,
    own_prompts: list[Prompt] | None,
    progress: Progress,
    *,
    rounds: int,
    quick: bool,
) -> Bench:
    """Raises TrialError. Each pass has a process of its own, since two starts of one command differ in speed too."""
    sides = {"A": []} if versus is None else {"A": [], "B": list(versus)}
    passes: dict[str, list[_Pass]] = {side: [] for side in sides}
    prompts, context = own_prompts or [], 1 << 30

    async def size_workload(server: Server) -> None:
        nonlocal prompts, context
        context = min(context, server.context)
        prompts = own_prompts or await standard_workload(server, context, quick=quick)

    side = "A"
    try:
        for side, args in sides.items():
            progress(f"starting {side}, to size the workload")
            await trial(config, spec, args, size_workload)
        for number in range(rounds):
            for side in sorted(sides, reverse=number % 2 == 1):  # A B, B A, ..., so that a drift favours neither
                step = f"round {number + 1} of {rounds}, {side}"
                passes[side].append(await trial(config, spec, sides[side], partial(_run_pass, prompts, step, progress)))
    except TrialError as error:
        error.args = (f"{spec.name} {' '.join(sides[side]) or 'as configured'} failed: {error}",)
        raise
    result = Bench(spec.name, rounds, _summarise([], passes["A"]))
    if versus is not None:
        result.b = _summarise(list(versus), passes["B"])
        _compare(result, passes["A"], passes["B"])
    return result


async def _run_pass(prompts: list[Prompt], step: str, progress: Progress, server: Server) -> _Pass:
    idle = await server.memory()
    await server.chat(user_message("Say hello."), 4)  # the warm-up
    answers: dict[str, list[Answer]] = {}
    for prompt in prompts:
        progress(f"{step}: {prompt.kind}")
        answers.setdefault(prompt.kind, []).extend(await prompt.run(server))
    steady = await server.memory()
    return _Pass(answers, idle, server.peak_bytes, steady)


def _summarise(args: list[str], passes: list[_Pass]) -> Side:
    readings = zip(*((each.idle, each.peak, each.steady) for each in passes), strict=True)
    idle, peak, steady = (max((size for size in sizes if size is not None), default=None) for sizes in readings)
    kinds = [_summarise_kind(kind, [each.answers[kind] for each in passes]) for kind in passes[0].answers]
    return Side(args, idle, peak, steady, kinds)


def _summarise_kind(kind: str, rounds: list[list[Answer]]) -> KindResult:
    first = [statistics.fmean(answer.first_token_seconds for answer in answers) for answers in rounds]
    per_token = [statistics.fmean(answer.seconds_per_token for answer in answers) for answers in rounds]
    every = [answer for answers in rounds for answer in answers]
    drafted = sum(answer.draft_tokens for answer in every)
    return KindResult(
        kind,
        prompt_tokens=max(answer.prompt_tokens for answer in every),
        first_token_ms=round(1000 * statistics.median(first), 2),
        first_token_spread=_spread(first),
        ms_per_token=round(1000 * statistics.median(per_token), 3),
        per_token_spread=_spread(per_token),
        draft_acceptance=round(sum(answer.draft_accepted for answer in every) / drafted, 3) if drafted else None,
        answers=len(every),
        ended_by_themselves=sum(answer.ended_by_itself for answer in every),
    )


def _spread(values: list[float]) -> float:
    return round(statistics.stdev(values) / (statistics.fmean(values) or 1), 3)


def _compare(result: Bench, a: list[_Pass], b: list[_Pass]) -> None:
    by_kind = {
        kind: [_time_ratio(first.answers[kind], second.answers[kind]) for first, second in zip(a, b, strict=True)]
        for kind in a[0].answers
    }
    result.ratio_by_kind = {kind: paired_ratio(ratios) for kind, ratios in by_kind.items()}
    result.ratio = paired_ratio([statistics.geometric_mean(ratios) for ratios in zip(*by_kind.values(), strict=True)])
    result.verdict = result.ratio.verdict
    if result.b and result.b.peak_vram_bytes is not None and result.a.peak_vram_bytes is not None:
        result.memory_cost_bytes = result.b.peak_vram_bytes - result.a.peak_vram_bytes


def _time_ratio(a: list[Answer], b: list[Answer]) -> float:
    """B's time over A's at equal answer lengths, so that flags get no credit for shorter answers."""
    lengths = [max(min(first.tokens, second.tokens) - 1, 0) for first, second in zip(a, b, strict=True)]

    def seconds(answers: list[Answer]) -> float:
        pairs = zip(answers, lengths, strict=True)
        return sum(answer.first_token_seconds + length * answer.seconds_per_token for answer, length in pairs)

    return seconds(b) / seconds(a)
