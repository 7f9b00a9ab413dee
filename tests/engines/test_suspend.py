"""CUDA after a suspend. No GPU runs here: the lines follow public bug reports, and the cases are model-labelled."""

import pytest

from supervisor.core.crash import CURE_FOR_CUDA
from supervisor.core.events import WarningEvent
from supervisor.core.fallback import Action, CrashContext, choose_remedy, describe_remedy
from supervisor.core.profile import FULL, Observed, Profile, Traits
from supervisor.core.spec import Fallback, UnitSpec
from supervisor.engines.comfyui.engine import ComfyLog
from supervisor.engines.llama.explain import explain
from supervisor.engines.llama.log import LlamaLog
from supervisor.engines.whisper import WhisperLog

NO_CUDA = "ggml_cuda_init: failed to initialize CUDA: unknown error"
NO_DEVICE = "ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected"
NO_GPU = "warning: no usable GPU found, --gpu-layers option will be ignored"
LOADING = "srv    load_model: loading model 'chat.gguf'"
LISTENING = "main: server is listening on http://127.0.0.1:8080"
ABORT = "/build/ggml-cuda.cu:90: CUDA error"
NO_KV = "llama_init_from_model: failed to initialize the context: failed to allocate buffer for kv cache"
NO_RAM = ["ggml_backend_cpu_buffer_type_alloc_buffer: failed to allocate buffer of size 4096", NO_KV]
NO_VRAM = ["ggml_vulkan: Device memory allocation of size 4096 failed.", NO_KV]
TORCH = "RuntimeError: CUDA unknown error - this may be due to an incorrectly set up environment"


def warnings(log, *lines):
    events = [event for line in lines for event in log.feed(line)]
    return [(event.code, CURE_FOR_CUDA in event.message) for event in events if isinstance(event, WarningEvent)]


def remedy(lines, ending, profile=FULL, **spec):
    crash = explain(lines, ending).crash
    unit = UnitSpec(name="chat", command=("llama-server",), **spec)
    return choose_remedy(CrashContext(crash, unit, Traits(adjustable=True, context=32768), profile, Observed()))


@pytest.mark.parametrize(
    ("lines", "has_cure"), [([NO_CUDA, NO_GPU], True), ([NO_GPU, NO_CUDA], True), ([NO_DEVICE, NO_GPU], False)]
)
def test_a_model_that_ends_up_on_the_cpu_names_the_cure(lines, has_cure):
    assert warnings(LlamaLog(), *lines, LOADING, LISTENING) == [("cpu_fallback", has_cure)]


@pytest.mark.parametrize(("line", "has_cure"), [(NO_CUDA, True), (NO_DEVICE, False)])
def test_whisper_on_the_cpu_names_the_cure(line, has_cure):
    assert warnings(WhisperLog(), line, "whisper_backend_init_gpu: no GPU found") == [("cpu_fallback", has_cure)]


def test_comfyui_outlives_the_error_and_warns_once():
    job = ["RuntimeError: CUDA error: unspecified launch failure", "Prompt executed in 0.10 seconds"]
    assert warnings(ComfyLog(), *job, *job) == [("cuda_failed", True)]
    assert warnings(ComfyLog(), "RuntimeError: CUDA error: out of memory") == []


def test_comfyui_that_cannot_start_names_the_cure():
    log = ComfyLog()
    warnings(log, "Traceback (most recent call last):", "    torch._C._cuda_init()", TORCH)
    crash = log.crashes.verdict("1")
    assert (crash.cause, crash.evidence, describe_remedy(crash)) == ("crash_other", (TORCH,), CURE_FOR_CUDA)


@pytest.mark.parametrize("error", ["unknown error", "unspecified launch failure"])
def test_a_running_server_restarts_unchanged_and_names_the_cure(error):
    chosen = remedy([LISTENING, f"CUDA error: {error}", ABORT], "SIGABRT")
    assert (chosen.action, chosen.text) == (Action.RESTART, f"restart unchanged; {CURE_FOR_CUDA}")


@pytest.mark.parametrize("fallbacks", [None, (Fallback(name="small", args=("-c", "512")),)])
@pytest.mark.parametrize(
    ("lines", "ending"),
    [
        ([NO_CUDA, 'error while handling argument "-dev": invalid device: CUDA0'], "1"),
        ([NO_CUDA, LOADING, *NO_RAM], "1"),
        ([NO_CUDA, LOADING], "SIGSEGV"),
        ([TORCH], None),
    ],
)
def test_a_death_for_want_of_cuda_names_the_cure_and_reduces_nothing(lines, ending, fallbacks):
    chosen, crash = remedy(lines, ending, fallbacks=fallbacks), explain(lines, ending).crash
    assert (chosen.action, chosen.text, chosen.profile) == (Action.GIVE_UP, CURE_FOR_CUDA, None)
    assert (crash.evidence[0], describe_remedy(crash)) == (lines[0], CURE_FOR_CUDA)


@pytest.mark.parametrize("known", [{"gpus": ()}, {"profile": Profile(on_cpu=True)}])
def test_a_unit_that_wants_no_gpu_is_reduced_as_ever(known):
    assert remedy([NO_CUDA, LOADING, *NO_RAM], "1", **known).action is Action.REDUCE


@pytest.mark.parametrize(
    ("lines", "ending"),
    [
        ([NO_CUDA, LOADING, *NO_VRAM], "1"),
        ([NO_CUDA, LOADING, "gguf_init_from_file: failed to open GGUF file 'chat.gguf'"], "1"),
        ([NO_CUDA, LOADING, LISTENING], "SIGKILL"),
        ([NO_CUDA, LOADING, LISTENING, LOADING, *NO_RAM], "1"),
        ([LISTENING, "CUDA error: an illegal memory access was encountered", ABORT], "SIGABRT"),
    ],
    ids=["another backend", "a missing file", "killed", "an earlier run", "another fault"],
)
def test_other_deaths_are_not_blamed_on_a_suspend(lines, ending):
    assert CURE_FOR_CUDA not in remedy(lines, ending).text
