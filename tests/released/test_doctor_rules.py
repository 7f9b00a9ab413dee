"""Every released rule still fires under its name, on commands and on rows in the released history's format."""

import json
import shutil
import time

from tests.released import stored

FAST = "./llama-server -m fast.gguf -t 1"
COMMAND_RULES = {
    "rejected_flags": f"{FAST} --no-such-flag",
    "mythical_flags": f"{FAST} -ctk turbo3",
    "too_many_threads": f"{FAST} -tb 100000",
    "large_ubatch": f"{FAST} -c 1000000 -b 1000000 -ub 1000000",
    "flash_attention_off": f"{FAST} -fa off",
    "row_split_on_mixed_cards": f"{FAST} -sm row",
    "i_quant_on_cpu": "./llama-server -m absent-IQ2_XS.gguf -ot exps=CPU",
    "first_layers_experts": "./llama-server -m absent-30B-A3B.gguf --n-cpu-moe 3",
}
WARNINGS = ("cpu_offload", "cpu_fallback", "speculation_off", "kv_cache_full")
STORED_EVICTION = "making room for another"
USUAL_REQUEST = {"route": "/v1/chat/completions", "status": 200, "context": 4096, "generation_seconds": 2}
USUAL_REQUEST |= {"prompt_tokens": 500, "completion_tokens": 100}
REQUESTS = {
    "kv_cache_full": [{}],
    "swap_thrash": [{}],
    "prompt_cache_missed": [{"messages": 2 * n, "prompt_tokens": 300 * n, "cached_tokens": 0} for n in range(1, 7)],
    "context_nearly_full": [{"prompt_tokens": 3900}] * 3,
    "drafts_rarely_accepted": [{"draft_tokens": 100, "draft_accepted": 10}] * 5,
    "only_thinking": [{"thinking_tokens": 100, "answer_tokens": 0, "stop_reason": "length"}] * 3,
    "unused_mmproj": [{}] * 20,
    "speed_drop": [{"flags": "earlier"}] * 5 + [{"generation_seconds": 4}] * 5,
}
UNITS = {
    rule: {"command": command}
    for rule, command in {
        **dict.fromkeys((*WARNINGS, *REQUESTS, "vram_nearly_full"), f"{FAST} -ngl 99 --mmproj absent.gguf"),
        **COMMAND_RULES,
    }.items()
}
"""Each is named after the rule that it sets off."""


def write_state(daemon):
    has_run = {"served_context": {"full": 4096}}
    units = {
        name: {"identity": stored.identity(UNITS[name], daemon.folder), "learned": has_run}
        for name in UNITS.keys() - COMMAND_RULES
    }
    (daemon.state_dir / "state.json").write_text(json.dumps({"version": 1, "units": units}))


def write_history(daemon):
    shutil.copy(stored.STATE_DIR / "recorder.sqlite", daemon.state_dir)
    began = time.time() - 600
    moments = (began + step / 10 for step in range(1000))

    def insert(table, **row):
        history.execute(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", [*row.values()])

    def event(kind, unit, **fields):
        row = {"time": next(moments), "type": kind, "unit": unit}
        insert("events", **row, data=json.dumps(row | fields))

    with stored.history_of(daemon) as history:
        for unit, requests in REQUESTS.items():
            own = {
                "unit": unit,
                "model": unit,
                "flags": stored.flags_column(UNITS[unit]),
                "build": stored.build_column(),
            }
            for request in requests:
                insert("requests", **USUAL_REQUEST | own | request, start_time=next(moments), end_time=next(moments))
        for unit in (*WARNINGS, "vram_nearly_full"):
            event("state", unit, state="starting", previous="asleep", why="")
        for code in WARNINGS:
            event("warning", code, code=code, message=code)
        for _ in range(6):
            event("state", "swap_thrash", state="stopping", previous="ready", why=STORED_EVICTION)
        holders = json.dumps([{"name": "vram_nearly_full", "kind": "unit", "memory_bytes": 1 << 30}])
        for _ in range(5):
            full_and_hot = {"total_bytes": 1 << 30, "free_bytes": 0, "throttled": "thermal", "holders": holders}
            insert("gpu_samples", time=next(moments), gpu=0, **full_and_hot)


def fired(daemon):
    return {(finding["rule"], finding["unit"]) for finding in daemon.get("/control/advice").json["findings"]}


def test_every_released_rule_fires_under_its_name(new_daemon, simgpu):
    daemon = new_daemon(simgpu(100, 200).env).configure(UNITS)
    stored.link_files(daemon.folder)
    daemon.state_dir.mkdir()
    write_state(daemon)
    write_history(daemon)
    lost = {*zip(UNITS, UNITS, strict=True), ("thermal_throttling", None)} - fired(daemon.start())
    assert not lost, f"the doctor has lost {sorted(rule for rule, _ in lost)}"

    with stored.history_of(daemon) as history:
        history.execute("UPDATE requests SET status = 'damaged'")
    assert ("history_unreadable", None) in fired(daemon)
