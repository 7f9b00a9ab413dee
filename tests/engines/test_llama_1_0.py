"""What llama.cpp 1.0 does differently: from its logs and --help, and on the real server if it is that build."""

import json
import shlex

import pytest

from supervisor.config.standalone import standalone_config
from supervisor.core.profile import FULL, Profile
from supervisor.core.quantities import GIB, MIB
from supervisor.core.spec import UnitSpec
from supervisor.engines.llama.build import read_help
from supervisor.engines.llama.engine import LlamaEngine
from supervisor.engines.llama.faults import fault_in
from supervisor.host.paths import locked
from supervisor.recorder.advice.command_rules import large_ubatch, rejected_flags
from supervisor.recorder.advice.facts import Model
from tests.engines.test_llama_log import LISTENING, of_type, read, warnings
from tests.recorder.test_advice_rules import SMALL, facts
from tests.runtime.test_recovery import answered, causes
from tests.support import tools
from tests.support.daemon import llama, needs_llama_1_0, wait_for
from tests.support.logs import FOLDER, lines_of

HELP = FOLDER / "1.0-help.txt"
BUILD = read_help(HELP.read_text())


@pytest.fixture
def program(tmp_path, monkeypatch):
    """A `llama` that answers `serve --help` as 1.0 does, with its config.ini at `tmp_path`/llama.cpp."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "llama.cpp").mkdir()
    says = '[ -f "$XDG_CONFIG_HOME/llama.cpp/config.ini" ] && echo "using config file: it"'
    (path := tmp_path / "llama").write_text(f'#!/bin/sh\n[ "$*" = "serve --help" ] || exit 1\n{says}\ncat {HELP}\n')
    path.chmod(0o755)
    return f"{path} serve"


def engine(command, **env):
    return LlamaEngine(UnitSpec("m", command=tuple(shlex.split(command)), env=env))


def launched(command, tmp_path, profile=FULL, **env):
    return " ".join(engine(command, **env).plan(profile, tmp_path / "s.sock", None).command.argv)


@pytest.mark.parametrize(
    ("flags", "addresses"),
    [
        ("", ["127.0.0.1:9931"]),
        ("--port 7 --fim-qwen-7b-default", ["127.0.0.1:8012"]),
        ("--gpt-oss-20b-default --port 7", ["127.0.0.1:7"]),
        ("--host 0.0.0.0,::", ["0.0.0.0:9931", ":::9931"]),
    ],
)
def test_it_listens_where_that_build_would(program, flags, addresses):
    config = standalone_config(f"{program} {flags}".split())
    assert [config.server.listen, *config.more_addresses] == addresses


def test_the_state_of_the_old_default_port_is_kept_unless_another_daemon_has_it(program, tmp_path):
    def state_dir(flags=""):
        return standalone_config(f"{program} {flags}".split()).server.state_dir.rpartition("/")[2]

    assert state_dir() == "port-9931"
    with locked(old := tmp_path / "llama-supervisor/port-8080"):
        assert (state_dir(), state_dir("--port 9931")) == ("port-8080", "port-9931")
        (old / "lock").write_text("1")
        assert state_dir() == "port-9931"
    assert state_dir() == "port-8080"


def test_llama_serve_is_run_directly_with_its_subcommand_first(program, tmp_path):
    assert launched(f"nice {program} -m a.gguf", tmp_path).startswith(f"nice {program} -m a.gguf -lv 4 --host ")


def test_only_the_variable_that_the_build_reads_sets_the_log_level(program, tmp_path):
    assert "-lv 4" in launched(program, tmp_path, LLAMA_LOG_VERBOSITY="2")
    assert "-lv" not in launched(program, tmp_path, LLAMA_ARG_LOG_VERBOSITY="2").split()


def test_config_ini_counts_below_variables_and_flags(program, tmp_path):
    before = engine(program).definition().identity
    ini = "c = 8192 ; tokens\r\napi-key = one\n[*]\nctx-size = 1\nLLAMA_ARG_UBATCH=64\nngl = 99\n[other]\nnp = 2\n"
    (tmp_path / "llama.cpp/config.ini").write_text(ini.replace("ctx-size = 1", "c = 1"))
    plain = engine(f"{program} --api-key two")
    assert (plain.traits.context, plain.traits.ubatch, plain.keys()) == (8192, 64, ["two", "one"])
    assert engine(f"{program} -ub 32", LLAMA_ARG_CTX_SIZE="512").traits.context == 512
    assert engine(program).definition().identity != before
    assert "-fit on -ngl auto" in launched(program, tmp_path, Profile(offload=True))
    assert engine("/bin/true-llama-server").traits.context is None


def test_a_tunnel_is_refused_by_name(program, tmp_path):
    with pytest.raises(ValueError, match="--connect cannot be used"):
        launched(f"{program} --connect", tmp_path)


@pytest.mark.parametrize(
    ("flag", "fix"),
    [
        ("--no-mmap", "In place of --no-mmap, use --load-mode none."),
        ("--mlock", "In place of --mlock, use --load-mode mmap+mlock."),
        ("--mlock --no-mmap", "In place of --no-mmap and --mlock, use --load-mode mlock."),
        ("-dio", "In place of -dio, use --load-mode dio."),
        ("--draft-max 4", "In place of --draft-max, try --spec-draft-n-max."),
        ("--ctx-siz 4", "In place of --ctx-siz, try --ctx-size."),
        ("--no-mmpr", "Remove --no-mmpr."),
    ],
)
def test_the_doctor_knows_what_replaced_a_flag(flag, fix):
    assert rejected_flags(facts(flag, build=BUILD)).fix == fix


def test_the_compute_buffer_holds_no_logits():
    smol = Model(size=8 * GIB - 100 * MIB, layers=30, vocabulary=49152, width=576, feed_forward=1536)
    assert "about 70 MiB" in large_ubatch(facts("-c 4096 -ub 2048", model=smol, gpus=[SMALL], build=BUILD)).evidence


def test_a_full_kv_cache_is_no_reason_to_kill_and_a_caught_exception_is_for_good():
    log, _ = read([])
    for line in lines_of("1.0-kv-full.log"):
        log.feed(line)
        assert not log.crashes.broken
    assert read(lines_of("1.0-gpu-oom-decode-thrown.log"))[0].crashes.broken


@pytest.mark.parametrize(
    ("status", "message", "cause", "is_fatal"),
    [
        (500, "decode() failed: vk::Device::allocateMemory: ErrorOutOfDeviceMemory", "oom_runtime", True),
        (500, "pre_decode() failed: std::bad_alloc", "oom_host", True),
        (500, "post_decode() failed: std::bad_alloc", "oom_host", True),
        (500, "got exception: std::bad_alloc", "oom_host", True),
        (500, "decode() failed: failed to process speculative batch", "crash_other", True),
        (500, "Compute error.", "crash_other", False),
        (400, "Automatic parser generation failed: \n---\nError: std::bad_alloc", "oom_host", False),
        (500, "Context size has been exceeded.", None, None),
        (500, "decode() failed: Context size has been exceeded.", None, None),
        (500, "got exception: Unexpected empty grammar stack after accepting piece: out of memory", None, None),
        (500, 'unknown role "message":"decode() failed: std::bad_alloc"', None, None),
        (400, "Error: Jinja Exception: unknown role\nError: std::bad_alloc", None, None),
    ],
)
def test_which_errors_are_the_servers_own_fault(status, message, cause, is_fatal):
    found = fault_in(status, json.dumps({"error": {"code": status, "message": message}}).encode())
    assert ((found.fault.cause, found.is_fatal) if found and found.fault else (None, None)) == (cause, is_fatal)
    assert bool(found and found.is_overflow) == message.endswith("Context size has been exceeded.")


def test_draft_counts_reach_the_perf_event():
    (perf,) = of_type(read(lines_of("1.0-speculative-draft.log"))[1], "perf")
    assert (perf.draft_tokens, perf.draft_accepted) == (44, 44)


def test_new_buffers_are_counted_as_what_they_are():
    log, events = read(
        [
            "llama_kv_cache:      CUDA0 rotation buffer size =     1.00 MiB",
            "llama_dsv4_comp_state:      CUDA0 DSV4 csa state buffer size =     2.00 MiB",
            "reserve_layer_inputs:      CUDA0 layer input buffer size =     4.00 MiB (3 layers)",
            "llama_moe_cache:      CUDA0 MoE cache size =     8.00 MiB for 90.00 MiB of host experts",
            "resolve: Flash Attention over K/V rows not supported, set to disabled",
            LISTENING,
        ]
    )
    sizes = [(event.kind, event.size_bytes // MIB) for event in of_type(events, "buffer")]
    assert (sizes, warnings(events)) == ([("kv", 1), ("kv", 2), ("compute", 4), ("model", 8)], [])
    assert log.observed.gpu_weights == 8 * MIB


def test_a_worker_that_is_missing_or_full_is_named():
    assert "127.0.0.1:18309" in of_type(read(lines_of("1.0-rpc-missing.log"))[1], "warning")[0].message
    crash = read(lines_of("1.0-rpc-oom.log"))[0].crashes.verdict("1")
    assert (crash.device, crash.lacked_local_gpu_memory) == ("RPC0[127.0.0.1:18329]", False)


@needs_llama_1_0
def test_llama_serve_recovers_and_keeps_its_cache(serve, simgpu):
    command = f"{tools.llama_server().with_name('llama')} serve -m {tools.tiny_model()} -t 1 -c 32768 -ub 32 -ngl 99"
    daemon = serve({"m": command}, simgpu(200))
    assert answered(daemon.chat("m", "word " * 300)).headers["X-Supervisor-Profile"] == "c18176"
    daemon.act("m", "sleep")
    assert daemon.chat("m", "word " * 300).json["timings"]["cache_n"] > 300


@needs_llama_1_0
@pytest.mark.parametrize(("flags", "ini"), [("-ngl 99 -ncffn 2", ""), ("", "ngl = 99")])
def test_offload_overrides_new_placements(serve, simgpu, tmp_path, flags, ini):
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text(ini)
    unit = llama(f"-c 512 {flags}", tools.smol_model())
    daemon = serve({"m": unit}, simgpu(130), {"XDG_CONFIG_HOME": str(tmp_path)})
    assert answered(daemon.chat("m")).headers["X-Supervisor-Profile"].startswith("offload")


@needs_llama_1_0
def test_an_expert_cache_that_does_not_fit_is_lowered(serve, simgpu):
    moe = tools.model_file("large", "moe.gguf", words=1000, layers=8, width=256, feed=256, kv_heads=1, experts=64)
    daemon = serve({"m": llama("-c 512 -ub 32 -ngl 99 --cpu-moe --moe-cache-mib 80", moe)}, simgpu(80))
    assert answered(daemon.chat("m")).headers["X-Supervisor-Profile"] == "moe40"
    assert causes(daemon) == ["oom_weights"]


def test_metrics_are_passed_on_only_where_they_do_not_wake_the_server(serve):
    daemon = serve({"m": llama("--metrics --sleep-idle-seconds 1")})
    daemon.chat("m")
    wait_for(lambda: "entering sleeping state" in daemon.get("/control/units/m/logs").body.decode())
    assert daemon.get("/upstream/m/metrics").status == (200 if tools.is_llama_1_0() else 503)
    assert daemon.get("/upstream/m/props").json["is_sleeping"]
