"""Deaths on backends that cannot run here are written out in their formats, and model-labelled."""

import pytest

from supervisor.core.crash import Cause
from supervisor.engines.crashes import CrashReader
from supervisor.engines.evidence import EVIDENCE_LINES, EVIDENCE_WIDTH

MIB = 2**20
LISTENING = "main: server is listening on http://127.0.0.1:8080"
TASK = "slot launch_slot_: id  0 | task 7 | processing task"
IDLE = "srv  update_slots: all slots are idle"
SUCCESS = "       eval time =      80.00 ms /     4 tokens (   20.00 ms per token,    50.00 tokens per second)"
CUDA_MALLOC = (
    "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 512,00 MiB on device 1: cudaMalloc failed: out of memory"
)
CUDA_ABORT = "/build/ggml-cuda.cu:90: CUDA error"
VULKAN_MALLOC = "ggml_vulkan: Device memory allocation of size 4096 failed."
VULKAN_REASON = "ggml_vulkan: vk::Device::allocateMemory: ErrorOutOfDeviceMemory"
METAL_FAILED = "ggml_metal_synchronize: error: command buffer 2 failed with status 5"
METAL_REASON = "error: Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)"
SYCL_MALLOC = "ggml_backend_sycl_buffer_type_alloc_buffer: can't allocate 8192 Bytes of memory on device"
NO_KV = "llama_init_from_model: failed to initialize the context: failed to allocate buffer for kv cache"
NO_COMPUTE = "graph_reserve: failed to allocate compute buffers"
COMPUTE_ERROR = "srv  update_slots: Compute error. i = 0, n_batch = 512, ret = -3"
TASK_ERROR = "srv    send_error: task id = 7, error: Compute error."
IMAGE = "srv  process_chun: processing image..."


def no_graph(buffer):
    return f"ggml_gallocr_reserve_n: failed to allocate {buffer} buffer of size 1024"


def no_weights(reason):
    return f"llama_model_load: error loading model: {reason}"


def thrown(kind, what):
    return [f"terminate called after throwing an instance of '{kind}'", f"  what():  {what}"]


def read(*lines):
    reader = CrashReader()
    for line in lines:
        reader.feed(line)
    return reader


SHORTAGES = {
    "cuda weights": ([CUDA_MALLOC, no_weights("unable to allocate CUDA1 buffer")], "oom_weights", "CUDA1", 512 * MIB),
    "2024 weights": ([CUDA_MALLOC, no_weights("failed to allocate buffer")], "oom_weights", "CUDA1", 512 * MIB),
    "vulkan weights": ([VULKAN_MALLOC, no_weights("vk::Device::allocateMemory")], "oom_weights", "Vulkan0", 4096),
    "sycl weights": ([SYCL_MALLOC, no_weights("unable to allocate SYCL1 buffer")], "oom_weights", "SYCL1", 8192),
    "mmap": ([no_weights("mmap failed: Cannot allocate memory")], "oom_weights", "CPU", None),
    "cuda kv": ([CUDA_MALLOC, NO_KV], "oom_kv", "CUDA1", 512 * MIB),
    "recurrent state": ([SYCL_MALLOC, NO_KV.replace("kv", "rs")], "oom_kv", "SYCL0", 8192),
    "rocm compute": ([CUDA_MALLOC, no_graph("ROCm1"), NO_COMPUTE], "oom_compute", "ROCm1", 1024),
    "pinned compute": ([no_graph("CUDA_Host"), NO_COMPUTE], "oom_compute", "CPU", 1024),
    "regrowth": ([LISTENING, TASK, CUDA_MALLOC, no_graph("CUDA1")], "oom_runtime", "CUDA1", 1024),
    "cache shift": (["llama_kv_cache_update_impl: failed to allocate compute buffers"], "oom_runtime", None, None),
    "pool, abort first": (
        [CUDA_ABORT, TASK, "ROCm error: out of memory", "  current device: 2, in function alloc at ggml-cuda.cu:400"],
        "oom_runtime",
        "ROCm2",
        None,
    ),
    "cublas": (["CUDA error: CUBLAS_STATUS_ALLOC_FAILED", CUDA_ABORT], "oom_runtime", "CUDA0", None),
    "cublas handle": (["CUDA error: the resource allocation failed", CUDA_ABORT], "oom_runtime", "CUDA0", None),
    "vulkan throw": (
        [TASK, VULKAN_MALLOC, *thrown("vk::OutOfDeviceMemoryError", "vk::Device::allocateMemory")],
        "oom_runtime",
        "Vulkan0",
        4096,
    ),
    "sycl kernel": (["backend failed with error: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)"], "oom_runtime", "SYCL0", None),
    "metal": ([METAL_FAILED, METAL_REASON], "oom_runtime", "Metal", None),
    "projector weights": (
        [CUDA_MALLOC, "ggml-backend.cpp:180: GGML_ASSERT(buffer) failed"],
        "oom_mmproj",
        "CUDA1",
        512 * MIB,
    ),
    "projector compute": ([TASK, IMAGE, VULKAN_MALLOC, no_graph("Vulkan1")], "oom_mmproj", "Vulkan1", 4096),
    "after the projector": (
        [TASK, IMAGE, "image slice encoded in 9 ms", no_graph("CUDA0")],
        "oom_runtime",
        "CUDA0",
        1024,
    ),
    "host": ([TASK, *thrown("std::bad_alloc", "std::bad_alloc")], "oom_host", "CPU", None),
    "no stage": ([CUDA_MALLOC], "unknown", "CUDA1", 512 * MIB),
}


@pytest.mark.parametrize("ending", ["1", "SIGSEGV", "SIGABRT", None])
@pytest.mark.parametrize(("lines", "cause", "device", "size"), SHORTAGES.values(), ids=SHORTAGES)
def test_the_stage_is_the_cause_whatever_the_exit(lines, cause, device, size, ending):
    crash = read(*lines).verdict(ending)
    assert (crash.cause, crash.device, crash.failed_bytes, crash.exit) == (cause, device, size, ending)


@pytest.mark.parametrize(
    ("lines", "ending", "cause"),
    [
        ([], "SIGSEGV", "unknown"),
        ([], "3", "unknown"),
        ([], "SIGKILL", "killed"),
        ([CUDA_MALLOC, NO_COMPUTE], "SIGTERM", "killed"),
        ([CUDA_ABORT], "SIGABRT", "unknown"),
        (["CUDA error: out of memory", CUDA_ABORT], "SIGKILL", "oom_runtime"),
        ([CUDA_ABORT, "CUDA error: unspecified launch failure"], "SIGABRT", "crash_other"),
        (["Memory access fault by GPU node-1 on address 0x7f00"], "SIGABRT", "crash_other"),
        (thrown("vk::DeviceLostError", "vk::Device::waitForFences: ErrorDeviceLost"), "SIGABRT", "crash_other"),
        ([METAL_FAILED, "error: Caused GPU Timeout Error"], "SIGABRT", "crash_other"),
        ([TASK, "/build/ops.cpp:12: GGML_ASSERT(n > 0) failed"], "SIGABRT", "crash_other"),
        (["clip_init: failed to load model 'p.gguf': unknown projector type: new"], "1", "config_error"),
        ([no_weights("unknown model architecture: 'new'")], "1", "config_error"),
        (["sh: 1: llama-server: not found"], "127", "config_error"),
        (["setpriv: failed to execute ./server: Permission denied"], "126", "config_error"),
        (["server: error while loading shared libraries: libcuda.so.1: cannot open"], "127", "config_error"),
        (["preset not found, using the default"], "SIGSEGV", "unknown"),
    ],
)
def test_other_deaths(lines, ending, cause):
    assert read(*lines).verdict(ending).cause == cause


SURVIVED = {
    "pipeline": [CUDA_MALLOC, NO_COMPUTE, "sched_reserve: allocation failed, retrying without pipeline parallelism"],
    "cuda pinned": ["ggml_cuda_host_malloc: failed to allocate 64.00 MiB of pinned memory: out of memory"],
    "vulkan pinned": ["ggml_vulkan: Failed to allocate pinned memory.", VULKAN_REASON],
    "mlock": ["warning: failed to mlock 4096-byte buffer (after previously locking 0 bytes): Cannot allocate memory"],
    "prompt cache": [TASK, "srv  alloc: failed to allocate memory for prompt cache state: std::bad_alloc"],
    "fit": ["common_fit_params: failed to fit params to free device memory: n_gpu_layers already set, abort"],
    "fit's dry run": [
        "llama_init_from_model: failed to initialize the context: needs another context",
        "common_fit_params: encountered an error while trying to fit params to free device memory: no context",
    ],
    "no driver": ["ggml_cuda_init: failed to initialize CUDA: out of memory"],
    "graph regrown": ["ggml_backend_sched_alloc_splits: failed to allocate graph, reserving"],
    "no room for a draft": [CUDA_MALLOC, NO_KV, LISTENING],
    "one failed batch": [TASK, CUDA_MALLOC, COMPUTE_ERROR, TASK_ERROR, TASK_ERROR, IDLE],
    "one failed batch on 1.0": [TASK, COMPUTE_ERROR, "srv  update_slots: decode() failed: Compute error.", IDLE],
    "bad grammars": [TASK, *["srv  update_slots: post_decode() failed: empty grammar stack", IDLE] * 3],
}


@pytest.mark.parametrize("lines", SURVIVED.values(), ids=SURVIVED)
def test_what_only_looks_fatal_breaks_nothing_and_colours_no_later_death(lines):
    reader = CrashReader()
    for line in lines:
        reader.feed(line)
        assert not reader.broken
    assert reader.verdict(None) is None
    assert reader.verdict("SIGKILL").cause is Cause.KILLED
    assert reader.verdict("SIGSEGV").cause is Cause.UNKNOWN


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([TASK, COMPUTE_ERROR, IDLE] * 2, "crash_other"),
        ([TASK, TASK_ERROR, IDLE] * 2, "crash_other"),
        ([TASK, no_graph("CUDA0"), COMPUTE_ERROR, IDLE] * 2, "oom_runtime"),
        ([METAL_FAILED, METAL_REASON, LISTENING, IDLE], "oom_runtime"),
        ([TASK, "ggml_vulkan: device lost on Vulkan0", IDLE], "crash_other"),
    ],
)
def test_alive_but_broken_until_a_success(lines, cause):
    reader = read(*lines)
    assert reader.broken
    assert reader.verdict(None).cause == reader.verdict("0").cause == cause
    reader.feed(SUCCESS)
    reader.feed(COMPUTE_ERROR)
    assert not reader.broken


def test_a_projector_starved_at_the_start_is_blamed_for_its_first_image_only():
    start = ["clip_ctx: CLIP using CUDA0", no_graph("CUDA0"), "srv  load_model: loaded multimodal model", LISTENING]
    crash = read(*start, TASK, IMAGE).verdict("SIGSEGV")
    assert (crash.cause, crash.failed_bytes) == (Cause.OOM_MMPROJ, 1024)
    assert read(*start, TASK).verdict("SIGSEGV").cause is Cause.UNKNOWN
    assert read(*start, IMAGE, "image processed in 5 ms", IMAGE).verdict("SIGSEGV").cause is Cause.UNKNOWN


@pytest.mark.parametrize(
    "echo",
    [
        ["0.01.000.000 D tokenized: secret ErrorDeviceLost", "secret: CUDA error: out of memory", METAL_REASON],
        ["srv    send_error: task id = 7, error: unknown role secret CUDA error: out of memory"],
        ['srv    operator(): got exception: {"error":{"message":"secret ErrorDeviceLost"}}'],
        ["srv  log_server_r: done request: GET /secret/ErrorDeviceLost 127.0.0.1 404"],
        ["WARNING: JSON schema conversion was incomplete: pattern ^(?=secret DeviceLost)$", "terminate called"],
        ["srv  handle_media: downloading image from 'http://host/secret/ErrorDeviceLost'"],
        ["parse: error parsing grammar: expecting name at", COMPUTE_ERROR.removeprefix("srv"), "secret DEVICE_LOST"],
    ],
)
def test_a_clients_words_neither_classify_nor_become_evidence(echo):
    reader = read(LISTENING, TASK, *echo)
    crash = reader.verdict("SIGSEGV")
    assert not reader.broken
    assert not reader.has_announced_its_abort
    assert (crash.cause, crash.evidence) == (Cause.UNKNOWN, ())


@pytest.mark.parametrize(
    "queued",
    [
        "srv    load_model: loading model 'm.gguf'",
        "log_info: verbosity = 4",
        "common_fit_params: fitting params to free memory took 0.01 seconds",
    ],
)
def test_an_allocator_line_that_overtook_the_log_of_a_load_still_names_the_device(queued):
    load = [VULKAN_MALLOC, queued, "print_info: f_norm_rms_eps = 1.0e-05"]
    crash = read(*load).verdict("SIGSEGV")
    assert (crash.cause, crash.failed_bytes, crash.evidence) == (Cause.UNKNOWN, 4096, (VULKAN_MALLOC,))
    assert crash.device == read(VULKAN_MALLOC).verdict("SIGSEGV").device is not None
    assert read(*load, LISTENING).verdict("SIGSEGV").device is None


def test_an_exception_loses_the_answer_that_it_quotes():
    crash = read(TASK, *thrown("std::runtime_error", "Failed to parse at pos 3: secret out of memory")).verdict(None)
    assert crash.cause is Cause.CRASH_OTHER
    assert crash.evidence[-1] == "what():  Failed to parse at pos 3"


def test_an_abort_counts_straight_after_a_debug_line():
    reader = read(TASK, "0.01.000.000 D decoding", *thrown("std::bad_alloc", "std::bad_alloc"))
    assert reader.verdict("SIGABRT").cause is Cause.OOM_HOST


@pytest.mark.parametrize("queued", [[TASK], [SUCCESS, IDLE, TASK]])
@pytest.mark.parametrize(
    ("first", "last", "cause"),
    [
        (["CUDA error: out of memory", "  current device: 0, in function alloc"], [CUDA_ABORT], "oom_runtime"),
        (thrown("std::bad_alloc", "std::bad_alloc"), [], "oom_host"),
    ],
)
def test_last_words_count_when_they_overtake_the_loggers_queue(first, queued, last, cause):
    assert read(LISTENING, *first, *queued, *last).verdict("SIGABRT").cause == cause


def test_an_abort_that_was_outlived_explains_no_other_death():
    reader = read(TASK, *thrown("std::bad_alloc", "std::bad_alloc"), SUCCESS)
    assert (reader.verdict(None), reader.verdict("SIGKILL").cause) == (None, Cause.KILLED)


def test_health_polls_during_a_load_hide_nothing():
    poll = "srv  log_server_r: request: GET /health 127.0.0.1 503"
    assert read(poll, CUDA_MALLOC, NO_KV).verdict("SIGSEGV").cause is Cause.OOM_KV


def test_evidence_is_short_unstamped_and_keeps_the_deciding_line():
    flood = [f"0.00.100.000 E {CUDA_MALLOC} {number} {'x' * 5000}" for number in range(500)]
    evidence = read(*flood, f"0.00.200.000 E {NO_KV}").verdict("1").evidence
    assert len(evidence) <= EVIDENCE_LINES
    assert max(map(len, evidence)) <= EVIDENCE_WIDTH
    assert evidence[0].startswith(CUDA_MALLOC)
    assert evidence[-1] == NO_KV


def test_whisper_at_work_is_serving_and_its_uploads_name_is_not_read():
    upload = "operator(): processing 'ErrorDeviceLost.wav' (16000 samples, 1.0 sec)"
    assert read(upload).verdict("SIGKILL").evidence == ()
    assert read(upload, no_graph("CUDA0")).verdict("SIGSEGV").cause is Cause.OOM_RUNTIME


def test_a_wrappers_last_words_are_evidence():
    assert read("mount is missing").verdict("2").evidence == ("mount is missing",)
