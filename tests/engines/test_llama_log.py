import json

import pytest

from supervisor.core.events import PerfEvent, ProgressEvent
from supervisor.engines.llama.log import LlamaLog
from tests.support.logs import INDEX, lines_of

MIB = 2**20
LISTENING = "0.01.000.000 I srv  llama_server: listening on http://127.0.0.1:8080"
PROMPT = "prompt eval time =     100,50 ms /    10 tokens (   10,05 ms per token,    99,50 tokens per second)"
EVAL = "       eval time =     200.00 ms /     4 tokens (   50.00 ms per token,    20.00 tokens per second)"
TOTAL = "      total time =     300.50 ms /    14 tokens"
DRAFT = "draft acceptance = 0.50000 (    3 accepted /     6 generated), mean len = 2.50"
IDLE = "srv  update_slots: all slots are idle"


def feed(log, lines):
    return [event for line in lines for event in log.feed(line)]


def read(lines):
    log = LlamaLog()
    return log, feed(log, lines) + log.close()


def of_type(events, name):
    return [event for event in events if event.type == name]


def warnings(events):
    return [event.code for event in of_type(events, "warning")]


def of_slot(slot, row):
    return f"slot print_timing: id  {slot} | task 9 | {row}"


@pytest.mark.parametrize("name", [row["file"] for row in INDEX])
def test_every_timing_block_becomes_one_event(name):
    lines = lines_of(name)
    assert len(of_type(read(lines)[1], "perf")) == sum("prompt eval time" in line for line in lines)


def test_a_block_waits_for_its_draft_line_and_no_longer():
    log = LlamaLog()
    assert feed(log, [PROMPT, EVAL]) + log.flush() + log.feed(TOTAL) == []
    assert log.feed(DRAFT) == [
        PerfEvent(
            prompt_tokens=10,
            prompt_ms=100.5,
            prompt_tps=99.5,
            completion_tokens=4,
            completion_ms=200.0,
            completion_tps=20.0,
            draft_tokens=6,
            draft_accepted=3,
        )
    ]
    assert len(feed(log, [PROMPT, EVAL, TOTAL, IDLE])) == 1
    assert feed(log, [PROMPT, EVAL, TOTAL]) == []
    assert len(log.flush()) == 1
    assert log.close() == []


def test_interleaved_slots_keep_their_own_figures():
    rows = [(0, PROMPT), (1, PROMPT.replace("10 tokens", "77 tokens")), (1, EVAL), (0, EVAL), (0, TOTAL), (1, TOTAL)]
    lines = [of_slot(*row) for row in [*rows, (0, "graphs reused = 3")]]
    _, events = read([*lines, "srv  log_server_r: done request: POST /completion ::1 200", of_slot(0, DRAFT)])
    assert [(event.prompt_tokens, event.draft_tokens) for event in events] == [(10, 6), (77, None)]


def test_the_other_tools_report_unaccounted_time_and_no_infinite_speed():
    [perf] = of_type(read(lines_of("b9222-completion.log"))[1], "perf")
    assert (perf.prompt_tps, perf.completion_tokens, perf.unaccounted_ms) == (None, 8, 0.65)
    rows = [PROMPT, EVAL.replace("20.00 tokens", "-nan tokens"), TOTAL]
    [perf] = read(f"llama_perf_context_print: {row}" for row in rows)[1]
    assert (perf.prompt_tokens, perf.completion_tps) == (10, None)


def test_progress_in_each_format():
    events = of_type(read(lines_of("b9222-long-generation.log"))[1], "progress")
    assert events[0] == ProgressEvent(phase="prefill", tokens=160, fraction=0.61, tps=47.35)
    assert events[-1] == ProgressEvent(phase="generation", tokens=212, tps=16.77)
    assert of_type(read(lines_of("b5649-ok.log"))[1], "progress")[1].fraction == pytest.approx(0.372, abs=0.001)
    assert read([of_slot(0, "n_gen = 300, tg = 9.50 t/s, tg_3s = 9.00 t/s")])[1][0].tps == 9.5


def test_only_the_real_buffers_are_reported_however_often_the_log_falls_quiet():
    log, events = LlamaLog(), []
    for line in lines_of("b9222-gpu-fit-layers.log"):
        events += log.feed(line) + log.flush()
    on_gpu = [(e.kind, round(e.size_bytes / MIB)) for e in of_type(events, "buffer") if e.device == "CUDA0"]
    assert on_gpu == [("model", 79), ("kv", 168), ("compute", 97)]
    seen = log.observed
    assert (seen.context, seen.trained_context, seen.served_context, seen.ubatch) == (16384, 8192, 8192, 512)
    assert (round(seen.gpu_weights / MIB), seen.prompt_tokens) == (79, 1)


def test_a_death_reports_the_buffers_so_far_but_none_from_the_dry_run():
    lines = lines_of("b9222-gpu-oom-kv.log")
    assert [event.kind for event in read(lines)[1]] == ["model", "model", "output"]
    fitted = next(index for index, line in enumerate(lines) if "projected to use" in line)
    assert read(lines[:fitted])[1] == []


@pytest.mark.parametrize(
    ("name", "context", "gpu_layers", "squeezed", "codes"),
    [
        ("fit-roomy", 4096, 31, False, []),
        ("fit-layers", 16384, 15, True, ["cpu_offload"]),
        ("fit-context", 5120, 31, True, []),
        ("fit-none", 4096, 0, True, ["cpu_offload"]),
        ("ngl-10", 4096, 10, False, []),
        ("nkvo", 2048, 31, False, ["cpu_offload"]),
        ("draft", 1024, 31, False, []),
    ],
)
def test_placement_on_the_simulated_gpu(name, context, gpu_layers, squeezed, codes):
    log, events = read(lines_of(f"b9222-gpu-{name}.log"))
    seen = log.observed
    assert (seen.context, seen.gpu_layers, seen.layers, seen.fit_reduced) == (context, gpu_layers, 31, squeezed)
    assert warnings(events) == codes


@pytest.mark.parametrize(("overflowing", "squeezed"), [((0, 12), True), ((1, 0), False)])
def test_experts_are_squeezed_when_they_overflow_the_last_card(overflowing, squeezed):
    rows = [f"fit_impl:   - CUDA0 (A): 20 layers ({n:2} overflowing), 90 MiB used, 9 MiB free" for n in overflowing]
    log, events = read([*rows, "load_tensors: offloaded 40/40 layers to GPU", LISTENING])
    assert log.observed.fit_reduced is squeezed
    assert warnings(events) == ["cpu_offload"] * squeezed


@pytest.mark.parametrize(("buffer", "codes"), [("CPU", ["cpu_fallback"]), ("Vulkan0", [])])
def test_buffer_names_decide_whether_the_gpu_was_lost(buffer, codes):
    lines = [
        "ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected",
        "llm_load_tensors: offloaded 33/33 layers to GPU",
        f"llm_load_tensors: {buffer} buffer size = 900,25 MiB",
    ]
    assert warnings(read(lines)[1]) == codes


def test_warnings_come_once():
    assert warnings(read(lines_of("b9222-no-gpu.log"))[1]) == ["cpu_fallback"]
    assert warnings(read(lines_of("b9222-kv-full.log") * 2)[1]) == ["kv_cache_full"] * 2
    lines = [line.replace("set to enabled", "set to disabled") for line in lines_of("b9222-verbose4.log")]
    assert warnings(read(lines)[1]) == ["flash_attention_off"]


def test_dozing():
    log = LlamaLog()
    states = [log.observed.self_sleeping]
    for line in lines_of("b9222-sleep-wake.log"):
        log.feed(line)
        if log.observed.self_sleeping != states[-1]:
            states.append(log.observed.self_sleeping)
    assert states[:3] == [False, True, False]


def test_probes_are_not_progress():
    log = LlamaLog()
    polls = [f"srv  log_server_r: done request: GET {path} 127.0.0.1 200" for path in ("/health", "/props", "/slots")]
    feed(log, [*polls, IDLE, "srv  params_from_: Chat format: plain", ""])
    assert log.progress == 0
    log.feed("slot update_slots: id  0 | task 3 | cached n_tokens = 512, memory_seq_rm [512, end)")
    assert log.progress == 1


def test_json_records_read_like_plain_lines():
    block = "\n".join([of_slot(0, ""), PROMPT, EVAL, TOTAL, ""])
    records = [
        {"type": "fit_memory_breakdown", "data": {"rows": []}},
        {"type": "log", "level": "debug", "msg": f"prompt:\n{block}"},
        {"type": "log", "level": "info", "msg": block},
        {"type": "log", "level": "error", "msg": "CUDA error: out of memory\n"},
    ]
    log, events = read([*map(json.dumps, records), '{"cut sho'])
    assert [event.prompt_tokens for event in events] == [10]
    assert log.crashes.verdict("SIGABRT").evidence == ("CUDA error: out of memory",)


@pytest.mark.parametrize(
    "piece", ["a", "9", ".", " ", "\x1b[", '{"a":', "error loading model: ", "what(): ", "failed "]
)
def test_a_huge_line_is_cheap(piece):
    """At this length, a pattern that backtracks over the line would take hours."""
    assert read([piece * 2_000_000, "error " + piece * 2_000_000])[1] == []


def test_a_model_too_big_for_its_card_is_no_missing_gpu():
    lines = ["ggml_vulkan: No devices found.", *lines_of("b9222-gpu-fit-none.log")]
    (warning,) = of_type(read(line for line in lines if "CUDA0 compute buffer" not in line)[1], "warning")
    assert (warning.code, warning.message.partition("; ")[2]) == ("cpu_offload", "the model is 963 MiB too big for it")
