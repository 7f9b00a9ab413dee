import pytest

from supervisor.core.profile import Profile, Traits
from supervisor.core.quantities import MIB
from supervisor.engines.command import find_program
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.build import read_help
from supervisor.engines.llama.flags import LlamaFlags


def flags(text, **env):
    return LlamaFlags(text.split(), env)


def test_the_last_spelling_wins_and_beats_the_environment():
    assert flags("-c 1 --ctx_size 2", LLAMA_ARG_CTX_SIZE="3").number(f.CONTEXT) == 2
    assert flags("", LLAMA_ARG_CTX_SIZE="3").number(f.CONTEXT) == 3


@pytest.mark.parametrize(
    ("text", "context", "reduced"),
    [
        ("-np 4", 8192, "16384"),
        ("-np 4 -kvu", 32768, "4096"),
        ("-np 4 -kvu -no-kvu", 8192, "16384"),
        ("--kv-unified-per-slot 6000", 6000, "4096"),
    ],
)
def test_context_means_what_one_request_gets(text, context, reduced):
    given = flags(f"-c 32768 {text}")
    assert given.traits(Traits()).context == context
    assert given.in_profile(Profile(context=4096)).values(f.CONTEXT) == [reduced]


def test_offloading_removes_all_that_stops_fit():
    given = flags("-m x -ngl 99 -ot a=CPU -ot b=CPU -cmoe --n-cpu-moe 3 -ncffn 2 --fit off", LLAMA_ARG_N_GPU_LAYERS="5")
    offloaded = given.in_profile(Profile(offload=True, fit_target=512 * MIB))
    assert (" ".join(offloaded.args), offloaded.env) == ("-m x -fit on -fitt 512", {})


@pytest.mark.parametrize(
    ("command", "index"),
    [
        ("/opt/bin/llama-server -m x", 0),
        ("prlimit --core=0 taskset -c 0-3 llama-server -m x", 5),
        ("nice /opt/llama serve -m x", 1),
        ("llama server", 0),
        ("llama cli -m x", None),
        ("docker run llama-server", None),
        ("taskset -c 0 bash llama-server", None),
        ("./run-llama-server.sh", None),
    ],
)
def test_the_server_is_found_only_behind_wrappers_that_exec_it(command, index):
    assert find_program(command.split(), "llama-server") == index


def test_the_log_level_is_raised_only_where_it_logs_no_prompts():
    assert not read_help("--log-prefix          Enable prefix").traces_without_prompts
    assert read_help("--log-prefix, --no-log-prefix   Enable prefix").traces_without_prompts


def test_a_flag_that_help_lists_as_removed_is_not_accepted():
    text = "-c,    --ctx-size N    size\n--draft, --draft-max N   the argument has been removed. use --spec"
    assert read_help(text).flags == {"-c", "--ctx-size"}


INDENTED_HELP = """usage: llama-server [options]

general:

  -c,    --ctx-size N             how long
  -cram, --cache-ram N            how much
  -ckpt N, --ctx-checkpoints N    how many
         --fit                    a switch, unlike
                                  --fit-target, which it lacks
         --port PORT              where (default: 8080)
"""


def test_the_indented_help_of_a_fork_is_read_but_not_taken_for_complete():
    build = read_help(INDENTED_HELP)
    assert build.flags - build.flags_with_values == {"--fit"}
    assert build.flags_with_values == {
        "-c",
        "--ctx-size",
        "-cram",
        "--cache-ram",
        "-ckpt",
        "--ctx-checkpoints",
        "--port",
    }
    assert (build.default_port, build.can_fit, build.refuses_by_its_flags) == (8080, False, False)
    assert list(build.rejected(["--alias", "a"])) == []


@pytest.mark.parametrize(
    ("row", "negations"),
    [
        ("-kvo,  --kv-offload, -nkvo, --no-kv-offload", ("-nkvo", "--no-kv-offload")),
        ("--ui,  --webui, --no-ui, --no-webui", ("--no-ui", "--no-webui")),
        ("-nkvo, --no-kv-offload", ()),
        ("--spec-draft-cpu-moe, -cmoed, --cpu-moe-draft", ()),
    ],
)
def test_help_tells_which_spellings_turn_a_switch_off(row, negations):
    (option,) = read_help(f"{row}\n{'':40}what it does\n{'':40}(env: LLAMA_ARG_IT)").options
    assert (option.negations, option.variables, option.takes_value) == (negations, ("LLAMA_ARG_IT",), False)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("-m x", 0),
        ("-m x --mmproj p", 1120),
        ("-hf org/vision", 1120),
        ("-hf org/vision --no-mmproj", 0),
        ("-hf org/vision --image-max-tokens 280", 280),
        ("-m x -mmu http://host/p --image-min-tokens 2048", 2048),
    ],
)
def test_the_micro_batch_that_an_image_may_need(text, tokens):
    assert flags(text).traits(Traits()).image_tokens == tokens


def test_on_the_cpu_nothing_names_a_card_but_workers_stay():
    on_cpu = Profile(on_cpu=True)
    given = flags("-ngl 99 -dev CUDA0 -ot a=CUDA0 -md d -devd CUDA0 -mmdev CUDA0")
    assert " ".join(given.in_profile(on_cpu).args) == "-md d -dev none -ngl 0 -devd none -ngld 0 --no-mmproj-offload"
    assert " ".join(flags("-ngl 99 --rpc a:1").in_profile(on_cpu).args) == "--rpc a:1 -fit on --no-mmproj-offload"


def test_a_draft_model_on_the_card_keeps_the_unit_there():
    assert [flags(f"-ngl 0 -md d {text}").traits(Traits()).gpus for text in ("", "-ngld 99")] == [(), None]
