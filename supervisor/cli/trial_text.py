"""The results of `bench` and `tune`, as text for a terminal."""

import shlex

from supervisor.cli.layout import table
from supervisor.cli.show import Json
from supervisor.core.quantities import format_size


def _size(size: int | None) -> str:
    return "-" if size is None else format_size(size)


def bench_text(result: Json) -> str:
    parts = [_side_text(name, result[name.lower()]) for name in "AB" if result[name.lower()]]
    if result["verdict"]:
        rows = [*result["ratio_by_kind"].items(), ("all", result["ratio"])]
        ratios = [(kind, f"{each['ratio']:.2f}", f"{each['low']:.2f} to {each['high']:.2f}") for kind, each in rows]
        extra = result["memory_cost_bytes"]
        cost = f"; B takes {format_size(abs(extra))} {'more' if extra > 0 else 'less'} VRAM" if extra else ""
        parts += [table([("KIND", "TIME OF B / A", "95% INTERVAL"), *ratios]), f"verdict: {result['verdict']}{cost}"]
    return "\n\n".join(parts)


def _side_text(name: str, side: Json) -> str:
    rows = [
        (
            kind["kind"],
            kind["prompt_tokens"],
            f"{kind['first_token_ms']:.0f} ms ±{kind['first_token_spread']:.0%}",
            f"{kind['ms_per_token']:.1f} ms ±{kind['per_token_spread']:.0%}",
            None if kind["draft_acceptance"] is None else f"{kind['draft_acceptance']:.0%}",
            f"{kind['ended_by_themselves']} of {kind['answers']}",
        )
        for kind in side["kinds"]
    ]
    memory = ", ".join(f"{when} {_size(side[f'{when}_vram_bytes'])}" for when in ("idle", "peak", "steady"))
    header = ("KIND", "PROMPT", "FIRST TOKEN", "PER TOKEN", "DRAFTS ACCEPTED", "ENDED BY THEMSELVES")
    return f"{name}: {' '.join(side['args']) or 'as configured'}\n{table([header, *rows])}\nVRAM: {memory}"


def tune_text(result: Json) -> str:
    rows = [
        (
            each["result"],
            each["prefill_tps"],
            each["generation_tps"],
            _size(each["free_vram_bytes"]),
            (" ".join(each["args"]) or "as configured")[:100] + (f" ({each['detail'][:80]})" if each["detail"] else ""),
        )
        for each in result["tried"]
    ]
    tried = table([("RESULT", "PREFILL T/S", "ANSWER T/S", "FREE", "FLAGS"), *rows])
    if result["args"] is None:
        return tried
    winner = shlex.join(result["args"]) or "none; the unit is fastest as configured"
    headroom = format_size(result["headroom_bytes"])
    return f"{tried}\n\nflags to add, leaving {headroom} free: {winner}\n\n{result['toml']}"
