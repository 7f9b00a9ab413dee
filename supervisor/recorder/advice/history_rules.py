"""Rules that read the history. Each needs enough cases that one odd request cannot trigger it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from supervisor.core.crash import CURE_FOR_CUDA
from supervisor.core.diagnosis import is_nearly_full
from supervisor.core.events import RequestEvent, StateEvent, WarningEvent
from supervisor.core.fallback import USABLE_CONTEXT
from supervisor.core.lifecycle import making_room_for
from supervisor.core.quantities import MIB, format_duration, format_size
from supervisor.core.sizes import CONTEXT_STEP
from supervisor.engines.llama import flags as f
from supervisor.host.times import format_time
from supervisor.recorder.advice.facts import Advice, Facts

A_FEW, SEVERAL, MANY = 3, 5, 20
PROMPT_WORTH_CACHING = 256
SIDE_REQUESTS = 4
"""How many may come between two turns: chat apps also ask for titles, tags and suggestions."""
MIN_TOKENS_FOR_SPEED = 16
THRASH_EVICTIONS, THRASH_WINDOW = 6, 3600.0
CUT_SHORT = ("length", "max_tokens", "deadline", "loop")


def cpu_offload(facts: Facts) -> Advice | None:
    warning = facts.load_warning("cpu_offload")
    if not warning or (facts.flags.has(f.NO_KV_OFFLOAD) and "KV cache" in warning):
        return None
    return Advice(
        "Part of the model is quietly on the CPU, which slows every token.",
        warning,
        "Lower -c, shrink the cache with -ctk q8_0 -ctv q8_0, lower --fit-target, or use a smaller quantisation.",
    )


def cpu_fallback(facts: Facts) -> Advice | None:
    if facts.traits.gpus == () or not (warning := facts.load_warning("cpu_fallback")):
        return None
    return Advice(
        "The whole model is on the CPU, although the command asks for a GPU.",
        warning,
        "Put every unit to sleep, and reload nvidia_uvm as the evidence says."
        if CURE_FOR_CUDA in warning
        else "Check the driver and the build with `llama-server --list-devices`, or set -ngl 0 if this is meant.",
    )


def speculation_off(facts: Facts) -> Advice | None:
    if not (warning := facts.load_warning("speculation_off")):
        return None
    return Advice(
        "The server could not set up speculative decoding, and went on without it.",
        warning,
        "If memory ran out, lower -c or -ub to make room for the draft; otherwise remove -md and --spec-type.",
    )


def vram_nearly_full(facts: Facts) -> Advice | None:
    full = [sample for sample in facts.samples if is_nearly_full(sample.free_bytes, sample.total_bytes)]
    if not _is_frequent(len(full), len(facts.samples), 0.25):
        return None
    worst = min(full, key=lambda sample: sample.free_bytes)
    return Advice(
        "GPU memory is over 95% full, so a long prompt may crash the server.",
        f"{len(full)} of {len(facts.samples)} readings; at worst GPU {worst.gpu} had {format_size(worst.free_bytes)}"
        f" of {format_size(worst.total_bytes)} free",
        f"Lower {_flag_now('-c', facts.traits.context)} or {_flag_now('-ub', facts.traits.ubatch)},"
        " or raise --fit-target.",
    )


def kv_cache_full(facts: Facts) -> Advice | None:
    warnings = (event for event in facts.events_since_change if isinstance(event, WarningEvent))
    if not (times := [warning.time for warning in warnings if warning.code == "kv_cache_full"]):
        return None
    return Advice(
        "Requests that run together fill the KV cache, so the server halves its batch and may drop them all.",
        f"the cache filled up {_times(len(times))}, last at {format_time(times[-1])}",
        f"Raise {_flag_now('-c', facts.traits.context)}, or run fewer at once with `parallel` or -np.",
    )


def prompt_cache_missed(facts: Facts) -> Advice | None:
    turns = list(_successive_turns(facts.requests))
    missed = [after for before, after in turns if (after.cached_tokens or 0) < (before.prompt_tokens or 0) / 2]
    if len(missed) < SEVERAL or not _is_frequent(len(missed), len(turns), 0.8):
        return None
    return Advice(
        "Conversations are read again from the start, turn after turn.",
        f"{len(missed)} of {len(turns)} follow-up turns reused under half of the previous prompt{_clients(missed)}",
        "Keep the start of the prompt the same (no clock in the system prompt), remove --no-cache-prompt, and try"
        " --cache-reuse 256, or --swa-full for a sliding-window model.",
    )


def early_message_changed(facts: Facts) -> Advice | None:
    """A client that compacts its conversation changes it once, and rightly."""
    changes: defaultdict[tuple[str | None, str | None], list[RequestEvent]] = defaultdict(list)
    for request in facts.all_requests:
        if (request.reread_tokens or 0) >= PROMPT_WORTH_CACHING:
            changes[request.client, request.changed_message].append(request)
    repeated = {key: requests for key, requests in changes.items() if len(requests) >= A_FEW}
    if not repeated:
        return None
    (client, message), requests = max(repeated.items(), key=lambda item: _seconds_rereading(item[1]))
    tokens, seconds = sum(request.reread_tokens or 0 for request in requests), _seconds_rereading(requests)
    return Advice(
        f"{client or 'A client with no User-Agent'} keeps changing {message}, so all that follows it is read again.",
        f"{len(requests)} requests read {tokens} tokens again, which took {format_duration(seconds)}",
        "Keep a time stamp, or whatever else changes, out of that message, or move it to the last one.",
    )


def _seconds_rereading(requests: Iterable[RequestEvent]) -> float:
    def share(request: RequestEvent) -> float:
        return (request.reread_tokens or 0) / max((request.prompt_tokens or 0) - (request.cached_tokens or 0), 1)

    return sum((request.prefill_seconds or 0) * share(request) for request in requests)


def context_nearly_full(facts: Facts) -> Advice | None:
    fix = "Raise -c, or lower -np if that divides it."
    own = facts.current_requests
    refused = [each for each in own if each.error == "exceed_context_size_error"]
    if _is_frequent(len(refused), len(own), 0.05):
        limit = f" for its {refused[-1].context} tokens" if refused[-1].context else ""
        evidence = f"{len(refused)} of {len(own)} were refused as too long{limit}"
        return Advice("Prompts do not fit the context.", evidence, fix)
    used = [((each.prompt_tokens or 0) + (each.completion_tokens or 0), each.context) for each in facts.requests]
    full = [(tokens, context) for tokens, context in used if context and tokens >= 0.9 * context]
    if not _is_frequent(len(full), len(used), 0.05):
        return None
    tokens, context = max(full)
    return Advice(
        "Requests come close to the end of the context.",
        f"{len(full)} of {len(used)} used over 90% of it; the longest had {tokens} of {context} tokens",
        fix,
    )


def drafts_rarely_accepted(facts: Facts) -> Advice | None:
    drafting = [each for each in facts.requests if each.draft_tokens and each.draft_accepted is not None]
    offered = sum(each.draft_tokens or 0 for each in drafting)
    accepted = sum(each.draft_accepted or 0 for each in drafting)
    if len(drafting) < SEVERAL or offered < 200 or accepted >= 0.3 * offered:
        return None
    return Advice(
        "Speculation is rarely right, so it probably costs more than it saves.",
        f"{accepted} of {offered} draft tokens were accepted ({accepted / offered:.0%})",
        "Lower --spec-draft-n-max (--draft-max on older builds), or remove -md and --spec-type.",
    )


def only_thinking(facts: Facts) -> Advice | None:
    # Only the latest: the fix may be in `params` or in the client, which no fingerprint covers.
    latest = facts.requests[-MANY:]
    spent = [each for each in latest if each.thinking_tokens and each.answer_tokens == 0]
    cut = [each for each in spent if each.stop_reason in CUT_SHORT]
    if len(cut) < A_FEW:
        return None
    shortest = min(each.thinking_tokens or 0 for each in cut)
    return Advice(
        "Replies run out while the model is still thinking, so the client gets no answer.",
        f"{len(cut)} of the last {len(latest)} replies were all thinking{_clients(cut)}",
        f"Set --reasoning-budget below {shortest}, where the shortest was cut off, or raise the requests' max_tokens.",
    )


def unused_mmproj(facts: Facts) -> Advice | None:
    if not facts.flags.has(f.MMPROJ) or len(facts.requests) < MANY or any(r.has_media for r in facts.all_requests):
        return None
    return Advice(
        "The projector takes memory, but no request has used it.",
        f"none of {len(facts.requests)} requests had an image or audio",
        "Remove --mmproj, or keep it off the GPU with --no-mmproj-offload.",
    )


def swap_thrash(facts: Facts) -> Advice | None:
    evictions = [event for event in facts.events_since_change if isinstance(event, StateEvent) and event.is_eviction]
    times = [event.time for event in evictions]
    spans = [last - first for first, last in zip(times, times[THRASH_EVICTIONS - 1 :], strict=False)]
    if not spans or min(spans) > THRASH_WINDOW:
        return None
    # The history has the rival's name only in this sentence.
    rivals = Counter(event.why.removeprefix(making_room_for("").text) for event in evictions).most_common(A_FEW)
    (rival, _), loading = rivals[0], sum(request.loading_seconds for request in facts.requests)
    longer_turns = f"raise [server] max_wait from {format_duration(facts.max_wait)}, so that each turn lasts longer"
    return Advice(
        f"It keeps being swapped out for {rival}, and loaded again.",
        f"it made room {', '.join(f'{_times(count)} for {name}' for name, count in rivals)};"
        f" {THRASH_EVICTIONS} swaps came within {format_duration(min(spans))};"
        f" its requests waited {format_duration(loading)} for loads",
        f"{_to_fit_together(facts, rival)}, or {longer_turns}.",
    )


def _to_fit_together(facts: Facts, rival: str) -> str:
    """With figures, if the plan has them for two units on the same GPU."""
    plan, vague = facts.plan, f"Lower {_flag_now('-c', facts.traits.context)} until it fits beside {rival}"
    units = {unit.name: unit for unit in plan.units} if plan else {}
    own, other = units.get(facts.unit), units.get(rival)
    if not (plan and own and other and own.memory_bytes and other.memory_bytes):
        return vague
    shared = [gpu for gpu in plan.gpus if own.gpus == other.gpus == [gpu.index]]
    room = shared[0].available_bytes - plan.headroom_bytes if shared else None
    if room is None or (missing := own.memory_bytes + other.memory_bytes - room) <= 0:
        return vague
    needs = (
        f"It needs {format_size(own.memory_bytes)} and {rival} needs {format_size(other.memory_bytes)},"
        f" which together is {format_size(max(missing, MIB))} too much."
    )
    if own.kv_bytes and own.context:
        context = own.context * (own.kv_bytes - missing) // own.kv_bytes // CONTEXT_STEP * CONTEXT_STEP
        if context >= USABLE_CONTEXT:
            return f"{needs} Lower its context from {own.context} to {context} with -c"
    return f"{needs} Free that much with a lower -c or -ub or a smaller model"


def speed_drop(facts: Facts) -> Advice | None:
    if not facts.earlier_requests:
        return None
    last = facts.earlier_requests[-1]
    before = _speeds(each for each in facts.earlier_requests if (each.flags, each.build) == (last.flags, last.build))
    now = _speeds(facts.requests)
    comparable = [size for size in now if min(len(now[size]), len(before[size])) >= SEVERAL]
    if not comparable:
        return None
    size = max(comparable, key=lambda size: len(now[size]))
    old, new = median(before[size]), median(now[size])
    if new >= 0.8 * old:
        return None
    pairs = zip(("flags", "binary"), (last.flags, last.build), facts.version, strict=True)
    changed = " and ".join(name for name, was, today in pairs if was != today)
    return Advice(
        f"Generation has been slower since the {changed} changed.",
        f"the median fell from {old:.1f} to {new:.1f} tokens a second, on prompts of like length",
        f"Go back to the previous {changed}; `report --by flags` compares them.",
    )


def thermal_throttling(facts: Facts) -> Advice | None:
    hot = [sample for sample in facts.samples if "thermal" in sample.throttled]
    if len(hot) < SEVERAL:
        return None
    gpus = ", ".join(map(str, sorted({sample.gpu for sample in hot})))
    peak = max(sample.temperature or 0 for sample in hot)
    return Advice(
        "A GPU slows itself down because it is too hot.",
        f"GPU {gpus} was throttled in {len(hot)} readings" + (f", at up to {peak} °C" if peak else ""),
        "Improve the airflow, or lower the power limit with `nvidia-smi -pl`.",
    )


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def _flag_now(flag: str, value: int | None) -> str:
    return f"{flag} from {value}" if value else flag


def _clients(requests: Iterable[RequestEvent]) -> str:
    most = Counter(request.client for request in requests if request.client).most_common(1)
    return "".join(f"; {count} came from {client}" for client, count in most)


def _is_frequent(count: int, among: int, share: float) -> bool:
    return count >= max(A_FEW, share * among)


def _successive_turns(requests: Sequence[RequestEvent]) -> Iterator[tuple[RequestEvent, RequestEvent]]:
    chats = [request for request in requests if request.messages and request.prompt_tokens]
    for place, after in enumerate(chats):
        recent = reversed(chats[max(place - SIDE_REQUESTS - 1, 0) : place])
        if earlier := [before for before in recent if _is_next_turn(before, after)]:
            yield max(earlier, key=lambda before: before.messages or 0), after


def _is_next_turn(before: RequestEvent, after: RequestEvent) -> bool:
    """The history has no text, so a conversation shows only as a prompt that grows by a few messages."""
    return (
        2 <= (after.messages or 0) - (before.messages or 0) <= 4
        and PROMPT_WORTH_CACHING <= (before.prompt_tokens or 0) < (after.prompt_tokens or 0)
        and after.cached_tokens is not None
        and not after.loading_seconds
    )


def _speeds(requests: Iterable[RequestEvent]) -> defaultdict[int, list[float]]:
    """Grouped by prompt length, in powers of two, since generation slows as the context fills."""
    speeds = defaultdict(list)
    for each in requests:
        if each.generation_seconds and (tokens := each.completion_tokens or 0) >= MIN_TOKENS_FOR_SPEED:
            speeds[((each.prompt_tokens or 0) // 2048).bit_length()].append(tokens / each.generation_seconds)
    return speeds
