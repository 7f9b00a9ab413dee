import json
import math
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from supervisor.config.importing import import_config
from supervisor.config.reader import load_config
from supervisor.config.tables import ConfigError
from supervisor.core.spec import CapabilitiesSpec, Params
from tests.support import tools
from tests.support.daemon import chat_body, ctl, free_port

EVERY_FORM = r"""
globalTTL: 600
apiKeys: ["${env.SWAP_KEY}", 0123]
macros:
  ctx: 4096
  heat: 0.25
  server: >
    /opt/llama-server --port ${PORT}
  base: "${server} -c ${ctx}"
x-shared: &shared {ttl: 0, unlisted: yes, env: ["A=b=c", "WHO=${MODEL_ID}"]}
models:
  org/chat.1:
    macros: {ctx: 8192}
    cmd: |
      ${base} \
      # it's off: ${gone}
      -m "${env.SWAP_DIR}/a b.gguf" --alias '$HOME;'
    proxy: http://127.0.0.1:9001
    name: Chat
    aliases: [no, "1:30"]
    useModelName: inner
    concurrencyLimit: "3"
    filters:
      stripParams: "top_k, model"
      setParams: {temperature: "${heat}", min_p: 1e-2, "seed?": 7, stop: null}
      setParamsByID:
        "${MODEL_ID}:low": {chat_template_kwargs: {effort: low}}
  boxed:
    <<: *shared
    ttl: 30
    cmd: docker run --name ${MODEL_ID} -p 9002:8080 example/llama.cpp:server
    cmdStop: docker stop ${MODEL_ID}
    proxy: http://127.0.0.1:9002
    checkEndpoint: /v1/models
  ears: {<<: *shared, cmd: whisper-server -m w.bin, cmdStop: "kill ${PID}"}
  paint: {cmd: "python /opt/ComfyUI/main.py --port ${PORT}"}
  other: {cmd: "sd-server -m /opt/ComfyUI/models/x --port ${PORT}", colour: red}
  portless: {cmd: some-server}
hooks: {on_startup: {preload: [no, nobody]}}
peers:
  far: {proxy: "${env.SWAP_PEER}", apiKey: "${env.SWAP_KEY}", models: [big, boxed]}
"""
GROUPS = "{pair: {members: [a, b]}, always: {swap: false, persistent: true, exclusive: false, members: [c]}}"
FIVE = "models: {a: &m {cmd: llama-server}, b: *m, c: *m, d: *m, e: *m}\n"


def imported(folder, source):
    (folder / "config.yaml").write_text(source)
    draft = import_config(folder / "config.yaml")
    (folder / "config.toml").write_text(draft.as_toml())
    return draft, load_config(folder / "config.toml")


def test_every_form_arrives_and_every_loss_is_told(tmp_path, monkeypatch):
    for name, value in {"SWAP_KEY": "hush-hush", "SWAP_DIR": "/m", "SWAP_PEER": "http://127.0.0.1:9003"}.items():
        monkeypatch.setenv(name, value)
    draft, config = imported(tmp_path, EVERY_FORM)
    assert "hush-hush" not in draft.as_toml()
    assert tomllib.loads(draft.as_toml()).keys() == {"server", "units"}
    assert config.server.admin_keys == ("hush-hush", "0123")
    kinds = [unit.kind for unit in config.units.values()]
    assert kinds == ["llama", "llama", "whisper", "comfyui", "generic", "remote", "remote"]
    chat, boxed, ears, _, _, big, far_boxed = config.units.values()
    assert "|".join(chat.command) == "/opt/llama-server|--port|${PORT}|-c|8192|-m|/m/a b.gguf|--alias|$HOME;"
    assert (chat.url, chat.title, chat.model, chat.max_requests) == (None, "Chat", "inner", 3)
    assert (chat.aliases, chat.idle, chat.preload) == (("no", "1:30", "org/chat.1:low"), 600, True)
    assert chat.params == Params({"seed": 7}, {"temperature": 0.25, "min_p": 0.01}, ("top_k",))
    assert chat.alias_params == {"org/chat.1:low": Params(set={"chat_template_kwargs": {"effort": "low"}})}
    assert (boxed.url, boxed.health, boxed.idle, boxed.unlisted) == ("http://127.0.0.1:9002", "/v1/models", 30, True)
    assert (boxed.stop_command, boxed.env) == (("docker", "stop", "boxed"), {"A": "b=c", "WHO": "boxed"})
    assert (ears.idle, ears.stop_command) == (math.inf, ())
    assert (big.name, big.model, big.aliases, big.api_key) == ("far/big", "big", ("big",), "hush-hush")
    assert far_boxed.aliases == ()
    losses = [
        "null",
        "out model",
        "cmdStop",
        "other.cmd, models.portless.cmd",
        "alias boxed",
        "nobody",
        "x-shared",
        "other.colour",
        "portless",
    ]
    for loss, warning in zip(losses, draft.warnings, strict=True):
        assert loss in warning
        assert f"# Warning: {warning}\n" in draft.as_toml()
    assert "# [units.portless]" in draft.as_toml()


@pytest.mark.parametrize(
    ("command", "path", "health"),
    [
        ("llama-server", "none", None),
        ("other-server ${PORT}", "none", "none"),
        ("llama-server --api-prefix /x", "/x/health", None),
        ("whisper-server --request-path /x", "/x/", None),
        ("docker run -p ${PORT}:80 whisper.cpp:main --request-path /x", "/x/", "/x/"),
    ],
)
def test_a_check_that_would_pass_too_early_or_never_gives_way_to_ours(tmp_path, command, path, health):
    _, config = imported(tmp_path, json.dumps({"models": {"a": {"cmd": command, "checkEndpoint": path}}}))
    assert config.units["a"].health == health


@pytest.mark.parametrize("start", ["env ", ""])
def test_a_variable_with_blanks_or_quotes_is_set_for_the_program(tmp_path, start):
    command = f"""{start}A='-t 1' B='{{"it":"$is"}}' llama-server --override-kv 'k=str:a b'"""
    _, config = imported(tmp_path, json.dumps({"models": {"a": {"cmd": command}}}))
    unit = config.units["a"]
    assert (unit.kind, unit.command) == ("llama", ("llama-server", "--override-kv", "k=str:a b"))
    assert unit.env == {"A": "-t 1", "B": '{"it":"$is"}'}


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ("bash -c 'source /opt/vars.sh && exec /opt/llama-server -m /models/a.gguf'", "llama"),
        ("sh -c 'cd /opt;llama serve -m /models/a.gguf'", "llama"),
        ("sh -c '/opt/whisper-server -m /models/a.bin'", "whisper"),
        ("sh -c 'python /opt/ComfyUI/main.py --output-directory /srv/out'", "comfyui"),
        ("docker run example/llama-cpp-arm:latest -m /models/comfy.gguf", "llama"),
        ("podman run localhost:5000/llamacpp -m /models/a.gguf", "llama"),
        ("docker run example/ik_llama:cuda -m /models/a.gguf", "llama"),
        ("docker run -v cache:/root/.cache/llama.cpp example/whisper.cpp:main", "whisper"),
        ("docker run example/llama-cpp-python", "generic"),
        ("docker run -v /opt/llama.cpp:/x example/vllm --model /models/llama-cpp", "generic"),
        ("docker run --network llama-cpp -e PEER=llama-cpp:8080 example/speech", "generic"),
        ("docker run --name llama-cpp-ears example/whisper.cpp:main", "whisper"),
        ("python -m llama_cpp.server", "generic"),
        ("./start.sh", "generic"),
    ],
)
def test_the_kind_is_recognised_or_a_warning_says_that_it_is_not(tmp_path, command, kind):
    draft, config = imported(tmp_path, json.dumps({"models": {"a": {"cmd": command + " ${PORT}"}}}))
    assert config.units["a"].kind == kind
    assert ['set kind = "llama"' in warning for warning in draft.warnings] == ([True] if kind == "generic" else [])


def test_what_the_model_list_shows_is_kept(tmp_path):
    draft, config = imported(
        tmp_path,
        """
        includeAliasesInList: true
        macros: {size: 7}
        models:
          eyes:
            cmd: llama-server
            capabilities: {in: [text, image], out: [text], tools: false}
            metadata: {size: "${size}", since: 2026-01-02, parts: [{name: "${MODEL_ID}"}, 1.5]}
          plain: {cmd: llama-server, capabilities: {}}
        """,
    )
    eyes, plain = config.units.values()
    assert (config.server.list_aliases, draft.warnings) == (True, [])
    assert eyes.capabilities == CapabilitiesSpec(("text", "image"), ("text",), tools=False)
    assert eyes.metadata == {"size": 7, "since": "2026-01-02", "parts": [{"name": "eyes"}, 1.5]}
    assert (plain.capabilities, plain.metadata) == (None, {})


def test_a_key_of_many_models_gets_one_warning(tmp_path):
    model = "{cmd: llama-server, cmdStop: 'kill ${PID}', colour: red, shade: 1, capabilities: {context: 512}}"
    draft, _ = imported(tmp_path, FIVE.replace("{cmd: llama-server}", model))
    assert [warning.partition(": ")[0] for warning in draft.warnings] == [
        f"models.a.{key}, models.b.{key}, models.c.{key} and 2 more"
        for key in ("cmdStop", "colour", "shade", "capabilities.context")
    ]


def test_a_filters_key_with_dots_is_a_path(tmp_path):
    filters = "{stripParams: a.b, setParams: {kwargs.think: false, kwargs: {effort: low}, 'x.y.z?': 1}}"
    draft, config = imported(tmp_path, f"models: {{a: {{cmd: llama-server, filters: {filters}}}}}")
    assert config.units["a"].params.set == {"kwargs": {"effort": "low", "think": False}}
    assert config.units["a"].params.default == {"x": {"y": {"z": 1}}}
    assert "a.b will not be stripped" in draft.as_toml()


def test_a_no_break_space_from_a_web_page_parts_words(tmp_path):
    _, config = imported(tmp_path, "models: {a: {cmd: llama-server\xa0-c\xa01}}")
    assert config.units["a"].command == ("llama-server", "-c", "1")


@pytest.mark.parametrize("groups", [f"groups: {GROUPS}", f"routing:\n router:\n  settings:\n   groups: {GROUPS}"])
def test_groups_in_either_place(tmp_path, groups):
    draft, config = imported(tmp_path, FIVE + groups)
    assert [unit.group for unit in config.units.values()] == ["pair", "pair", None, "one-at-a-time", "one-at-a-time"]
    assert [unit.name for unit in config.units.values() if unit.pinned] == ["c"]
    assert "pair: it is no longer exclusive" in draft.as_toml()


def test_persistent_units_that_swap_are_not_pinned(tmp_path):
    _, config = imported(tmp_path, FIVE + "groups: {g: {persistent: true, members: [a, b]}}")
    assert (config.units["a"].pinned, config.units["a"].priority, config.units["a"].group) == (False, 1, "g")


def test_the_schedulers_priority_is_kept_with_a_warning(tmp_path):
    draft, config = imported(tmp_path, FIVE + "routing: {scheduler: {settings: {fifo: {priority: {b: 5}}}}}")
    assert (config.units["a"].priority, config.units["b"].priority) == (0, 5)
    assert "does not order the queue" in draft.as_toml()


def test_a_matrix_gives_way_to_measured_memory(tmp_path):
    draft, config = imported(tmp_path, FIVE + "matrix: {sets: {both: a & b}}")
    assert {unit.group for unit in config.units.values()} == {None}
    assert "# Warning: matrix: left out, since it has no equivalent; measured memory" in draft.as_toml()
    assert tomllib.loads(draft.as_toml()).keys() == {"units"}


def tenfold(line):
    return "".join(line(f"n{level + 1}", f"n{level}") for level in range(12))


USE = "models: {a: {cmd: '${n12}'}}\nmacros:\n"
REFUSED = {
    "anchors expand": "n0: &n0 x\n" + tenfold(lambda new, old: f"{new}: &{new} [{f'*{old},' * 10}]\n"),
    "its anchors": "n0: &n0 {}\n" + tenfold(lambda new, old: f"{new}: &{new} {{<<: [{f'*{old},' * 10}]}}\n"),
    "macros expand": USE + " n0: ''\n" + tenfold(lambda new, old: f" {new}: {f'${{{old}}}' * 10}\n"),
    "cycle: n12 -> b -> n12": USE + " n12: ${b}\n b: x ${n12}",
    "models.a.cmd: there is no macro n12": USE,
    "macro n12 has to be text": USE + " n12: [a]",
    "contains itself": "models: &a {a: *a}",
    "nested too deeply": "models:\n" + "- " * 5000,
    "larger than": "#" * 600_000,
    "line 2 is not valid YAML": "models:\n\ta: b",
    "line 2 has a no-break space": "models:\n  a:\xa0\n    cmd: x",
    "repeats the key 'a'": "models: {a: {}, a: {}}",
    "not UTF-8": r'models: {a: {cmd: "\ud800"}}',
    "not a llama-swap config": "",
    "models: expected keys": "models: [a]",
    "models.a.ttl: expected a whole number": "models: {a: {ttl: soon}}",
    "never closed": "models: {a: {cmd: x 'y}}",
    "an Ollama Modelfile": '# mine\nfrom ./a.gguf\nPARAMETER num_ctx 512\nSYSTEM """Be: brief."""',
    "a config of llama-supervisor already": '[units.a]\ncommand = "llama-server"',
    "no unit that could run": "models: {a: {}}",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, cause):
    with pytest.raises(ConfigError) as refusal:
        imported(tmp_path, REFUSED[cause])
    assert cause in str(refusal.value)


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*"\n\r\0\x1b\x7f\x85\u2028\\\"'#é ", "'''", '"""', "[server]\n"]), min_size=1))
def test_text_stays_text(tmp_path_factory, pieces):
    text = "".join(pieces)
    odd = {"cmd": "llama-server", "description": text, "filters": {"setParams": {text: text}}, text: 1}
    source = json.dumps({"models": {"plain": {"cmd": "llama-server"}, "odd": odd, text: odd}})
    draft, config = imported(tmp_path_factory.mktemp("text"), source)
    assert tomllib.loads(draft.as_toml()).keys() == {"units"}
    assert config.units.keys() <= {"plain", "odd", text}
    if "\0" not in text:
        assert (config.units["odd"].description, config.units["odd"].params.set) == (text, {text: text})


def test_an_imported_config_serves(tmp_path, new_daemon):
    port = free_port()
    (tmp_path / "config.yaml").write_text(f"""
        startPort: 9000
        apiKeys: ["${{env.SWAP_KEY}}"]
        macros: {{server: "{tools.llama_server()} -m {tools.fast_model()} -t 1 -c 512"}}
        models:
          direct:
            cmd: ${{server}} --port ${{PORT}}
            filters: {{setParamsByID: {{short: {{max_tokens: 2}}}}}}
          fixed:
            cmd: sh -c 'exec ${{server}} --port {port}'
            proxy: http://127.0.0.1:{port}
    """)
    result = ctl("import", tmp_path / "config.yaml")
    assert result.stderr.startswith("warning: startPort")
    assert json.loads(ctl("import", tmp_path / "config.yaml", "--json").stdout)["toml"] == result.stdout
    daemon, key = new_daemon({"SWAP_KEY": "sesame"}), {"Authorization": "Bearer sesame"}
    daemon.config.write_text(result.stdout)
    assert daemon.ctl("check", daemon.config).returncode == 0
    daemon.start("--config", daemon.config, "--listen", ":0")
    assert daemon.chat("direct").status == 401
    for model, unit, tokens in [("short", "direct", 2), ("fixed", "fixed", 4)]:
        reply = daemon.post("/v1/chat/completions", chat_body(model), key)
        assert reply.json["usage"]["completion_tokens"] == tokens
        assert [running["model"] for running in daemon.get("/running", key).json["running"]] == [unit]
