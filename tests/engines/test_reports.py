"""The kinds of crash that people report, written out in each backend's and driver's format, and model-labelled."""

import pytest

from supervisor.core.fallback import describe_remedy
from supervisor.engines.llama.explain import explain
from tests.engines.test_crashes import CUDA_ABORT, CUDA_MALLOC, IDLE, LISTENING, NO_KV, TASK, no_weights, thrown
from tests.support.logs import lines_of

LOADING = "0.00.100.000 I srv    load_model: loading model 'm.gguf'"
DRAFT = "0.02.000.000 I srv    load_model: loading draft model 'd.gguf'"
GAVE_UP = "0.03.000.000 E srv  llama_server: exiting due to model loading error"
KERNEL = "Mar 04 09:15:02 box kernel: "
RADV = "radv/amdgpu: Not enough memory for command submission."


@pytest.mark.parametrize(
    "reason",
    [
        "CUDA error: no kernel image is available for execution on the device",
        "CUDA error: the provided PTX was compiled with an unsupported toolchain.",
        "ROCm error: invalid device function",
        "ROCm error: shared object initialization failed",
        "CUDA error: CUBLAS_STATUS_ARCH_MISMATCH",
        "rocBLAS error: Cannot read /usr/lib/TensileLibrary.dat: No such file or directory for GPU arch : gfx1012",
        'hip_code_object.cpp:92: guarantee(false && "hipErrorNoBinaryForGpu: Unable to find code object")',
        "mmq.cuh:2600: ERROR: CUDA kernel mul_mat_q has no device code compatible with CUDA arch 520.",
        "ggml_sycl: error: No kernel named _ZTS7softmax was found",
    ],
)
@pytest.mark.parametrize("before", [[LOADING], [LISTENING, TASK]], ids=["loading", "serving"])
def test_a_build_for_other_hardware_is_a_config_error_that_says_so(before, reason):
    crash = explain([*before, reason, CUDA_ABORT, "WARNING: Using native backtrace."], "SIGABRT").crash
    assert (crash.cause, crash.evidence) == ("config_error", (reason,))
    assert "does not match the hardware" in describe_remedy(crash)


@pytest.mark.parametrize(("last", "ending"), [([], "132"), (["Illegal instruction (core dumped)"], None)])
def test_so_is_an_illegal_instruction(last, ending):
    crash = explain([LOADING, *last], ending).crash
    assert (crash.cause, crash.evidence) == ("config_error", ("Illegal instruction",))


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        ("NVRM: Xid (PCI:0000:01:00): 79, pid=812, GPU has fallen off the bus.", "restart unchanged"),
        ("NVRM: Xid (PCI:0000:41:00): 31, pid=812, name=llama-server, MMU Fault", "restart unchanged"),
        ("amdgpu 0000:03:00.0: amdgpu: [gfxhub] page fault (src_id:0 ring:24 vmid:8)", "restart unchanged"),
        ("amdgpu 0000:03:00.0: amdgpu: GPU reset begin!", "restart unchanged"),
        ("amdgpu 0000:03:00.0: amdgpu: GPU fault detected: 146", "restart unchanged"),
        ("amdgpu: qcm fence wait loop timeout expired", "restart unchanged"),
        ("i915 0000:00:02.0: [drm] GPU HANG: ecode 12:1:85dffffb", "restart unchanged"),
        ("Memory critical error by agent node-1 on address 0x7f00. Reason: Memory in use.", "restart unchanged"),
        ("[drm:amdgpu_job_timedout [amdgpu]] *ERROR* ring gfx_0.0.0 timeout, signaled seq=5", "halve -ub"),
        ("xe 0000:03:00.0: [drm] GT0: Timedout job: seqno=7", "halve -ub"),
    ],
)
@pytest.mark.parametrize("prefix", ["", KERNEL, "[ 8123.456789] "])
def test_a_gpu_fault_is_never_nothing_fatal(fault, remedy, prefix):
    for ending in (None, "alive", "SIGKILL"):
        crash = explain([LISTENING, TASK, prefix + fault], ending).crash
        assert (crash.cause, describe_remedy(crash)) == ("crash_other", remedy)
        assert [line.endswith(fault) for line in crash.evidence] == [True]


def test_a_library_that_falls_back_or_runs_out_of_memory_is_no_wrong_build():
    survived = "rocblaslt error: Cannot read TensileLibrary_lazy_gfx1151.dat"
    assert explain([LISTENING, TASK, survived, "ROCm error: out of memory"], "SIGABRT").crash.cause == "oom_runtime"
    assert explain([LISTENING, TASK, survived], "SIGKILL").crash.cause == "killed"


def test_an_embedding_model_was_never_meant_to_speculate():
    assert (
        explain([LOADING, "srv load_model: speculative decoding not supported by this context", LISTENING], None).events
        == []
    )


def test_a_drivers_ordinary_lines_are_no_fault():
    lines = [
        "NVRM: loading NVIDIA UNIX x86_64 Kernel Module",
        "amdgpu 0000:03:00.0: amdgpu: ring gfx uses VM inv eng 0",
    ]
    assert explain([LISTENING, *(KERNEL + line for line in lines), IDLE], None).crash is None


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([no_weights("invalid vector subscript")], "oom_weights"),
        (
            [CUDA_MALLOC, no_weights("unable to allocate CUDA1 buffer"), "failed to load draft model, 'd'"],
            "oom_weights",
        ),
        ([CUDA_MALLOC, NO_KV], "oom_kv"),
    ],
)
def test_a_draft_model_that_does_not_fit_is_moved(lines, cause):
    crash = explain([LOADING, DRAFT, *lines, GAVE_UP], "1").crash
    assert (crash.cause, "draft model on the CPU" in describe_remedy(crash)) == (cause, True)


def test_radv_is_out_of_memory_for_the_weights_and_wants_a_smaller_batch_later():
    lost = "vk::Queue::submit: ErrorDeviceLost"
    assert explain([LOADING, RADV, no_weights(lost)], "1").crash.cause == "oom_weights"
    later = explain([LISTENING, TASK, RADV, *thrown("vk::DeviceLostError", lost)], "SIGABRT").crash
    assert (later.evidence[0], describe_remedy(later)) == (RADV, "halve -ub")


def test_an_image_larger_than_the_micro_batch_names_the_flags():
    line = (
        'llama-context.cpp:9: GGML_ASSERT(n_ubatch >= n && "non-causal attention requires n_ubatch >= n_tokens") failed'
    )
    assert "raise -ub" in describe_remedy(explain([TASK, line], "SIGABRT").crash)


def test_a_draft_model_is_moved_although_the_lines_after_the_allocator_s_are_lost():
    crash = explain([LOADING, DRAFT, CUDA_MALLOC], "1").crash
    assert (crash.cause, "draft model on the CPU" in describe_remedy(crash)) == ("oom_weights", True)


def test_a_draft_context_that_failed_is_a_warning():
    failed = "llama_init_from_model: failed to initialize the context: failed to allocate compute pp buffers"
    reading = explain([LOADING, CUDA_MALLOC, failed, LISTENING], None)
    assert (reading.crash, [event.code for event in reading.events]) == (None, ["speculation_off"])


@pytest.mark.parametrize(
    ("lines", "kept"),
    [
        (
            ["mtmd_init: error: the projector is for a wider model", "srv load_model: failed to load multimodal model"],
            [0, 1],
        ),
        (["common_init: error: an old complaint", "print_info: arch = llama", no_weights("bad tensor")], [2]),
        (
            ["get_repo_commit: error: GET failed (401): gated", LOADING, "llama_model_load_impl: a path must be set"],
            [0, 2],
        ),
        (["get_repo_commit: error: GET failed (503)", LOADING, no_weights("unknown model architecture")], [2]),
        (["llama_init_from_model: this draft cannot stand alone", CUDA_MALLOC, NO_KV], [1, 2]),
    ],
)
def test_the_evidence_is_the_reason_and_nothing_unrelated(lines, kept):
    assert explain([LOADING, *lines, GAVE_UP], "1").crash.evidence == tuple(lines[index] for index in kept)


def test_a_real_card_with_no_room_for_a_context():
    crash = explain(lines_of("1.0-h100-card-full.log"), "SIGABRT").crash
    assert "cudaMemGetInfo failed (out of memory)" in crash.evidence[0]
    assert "run on the CPU" in describe_remedy(crash)


@pytest.mark.parametrize("stage", ["weights", "kv", "compute"])
@pytest.mark.parametrize("run", ["b9222-gpu", "1.0-h100"])
def test_a_log_that_is_cut_after_the_dry_run_names_the_same_stage(run, stage):
    lines = lines_of(f"{run}-oom-{stage}.log")
    cut = next(
        index
        for index, line in enumerate(lines)
        if "loading model tensors" in line and "projected" in "".join(lines[:index])
    )
    assert explain(lines[:cut], "SIGSEGV").crash.cause == f"oom_{stage}"


@pytest.mark.parametrize("name", ["b9222-gpu-fit-layers.log", "1.0-gpu-fit-layers.log", "1.0-gpu-ok.log"])
def test_a_load_that_fits_is_not_blamed_for_a_silent_death(name):
    lines = lines_of(name)
    cut = max(index for index, line in enumerate(lines) if "loading model tensors" in line)
    assert explain(lines[:cut], "SIGSEGV").crash.cause == "unknown"
