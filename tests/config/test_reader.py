from pathlib import Path

import pytest

from supervisor.config.reader import load_config
from supervisor.config.tables import ConfigError
from supervisor.config.writer import unit_as_toml
from supervisor.core.spec import CapabilitiesSpec

UNIT = "[units.chat]\ncommand = '''\nA=1 taskset -c 0 llama-server \\\n  -m ~/m.gguf\n'''\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(text):
        (tmp_path / "my.toml").write_bytes(text.encode())
        return load_config(tmp_path / "my.toml")

    return write_and_load


@pytest.mark.parametrize("text", [UNIT, "\ufeff" + UNIT, UNIT.replace("\n", "\r\n")])
def test_a_bom_or_crlf_reads_the_same(load, text):
    unit = load(text).units["chat"]
    assert unit.command == ("taskset", "-c", "0", "llama-server", "-m", str(Path.home() / "m.gguf"))
    assert unit.env == {"A": "1"}


def test_a_folder_is_merged_and_defaults_reach_every_file(tmp_path):
    (tmp_path / "a.toml").write_text(UNIT + "env = {B = 2}")
    (tmp_path / "b.toml").write_text('[defaults]\nidle = "1h"\nenv = {B = 0, C = 3}')
    (tmp_path / ".draft.toml").write_text("not TOML")
    unit = load_config(tmp_path).units["chat"]
    assert (unit.idle, unit.env) == (3600, {"A": "1", "B": "2", "C": "3"})

    (tmp_path / "c.toml").write_text(UNIT)
    with pytest.raises(ConfigError, match=r'c\.toml.*"chat" is also set in .*a\.toml'):
        load_config(tmp_path)


def test_a_command_sees_the_defaults_of_another_file(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELS", "/the-daemons")
    (tmp_path / "a.toml").write_text('[units.a]\ncommand = "cd bin; llama-server $MODELS $N $PWD"\nenv.N = 2')
    (tmp_path / "b.toml").write_text('[defaults]\ncwd = "work"\nenv = {MODELS = "/m", N = 1}')
    unit = load_config(tmp_path).units["a"]
    assert unit.command[1:] == ("/m", "2", str(tmp_path / "work/bin"))
    assert unit.cwd == str(tmp_path / "work/bin")


def test_a_unit_is_not_its_own_alias(load):
    unit = load(UNIT + "alias_params = {chat.set.seed = 1, other.set.seed = 2}").units["chat"]
    assert (unit.aliases, list(unit.alias_params)) == (("other",), ["chat", "other"])


def test_sudo_may_start_a_command_that_has_its_port(load):
    assert load('units.a.command = "sudo -n docker run -p ${PORT}:80 image"').units["a"].command[0] == "sudo"


def test_a_unit_is_written_as_it_was_read(load):
    unit = load(UNIT + 'capabilities.tools = false\nmetadata = {a = [1, {b = "c"}]}').units["chat"]
    assert unit.capabilities == CapabilitiesSpec(tools=False)
    assert load(unit_as_toml(unit)).units["chat"] == unit


def test_yaml_is_sent_to_the_importer(tmp_path):
    (tmp_path / "config.yaml").write_text("models: {}")
    with pytest.raises(ConfigError, match="supervisorctl import"):
        load_config(tmp_path / "config.yaml")


def test_relative_paths_start_at_the_file(load, tmp_path):
    config = load('server.state_dir = "state"\n[units.a]\ncommand = "llama-server -m $PWD/m"\ncwd = "models"')
    assert config.server.state_dir == str(tmp_path / "state")
    assert config.units["a"].cwd == str(tmp_path / "models")
    assert config.units["a"].command[-1] == str(tmp_path / "models/m")


def test_a_value_from_the_environment_stays_one_word(load, monkeypatch):
    monkeypatch.setenv("KEY", "a 'b $c")
    config = load('server.api_keys = ["${env.KEY}"]\n[units.a]\ncommand = "llama-server --api-key ${env.KEY}"')
    assert config.server.api_keys == config.units["a"].command[2:] == ("a 'b $c",)


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("min_contxt = 1", '[units.chat]: unknown key "min_contxt"; the nearest valid one is "min_context"'),
        ("ttl = 1", 'the nearest valid one is "idle"'),
        ("[sever]", 'the nearest valid one is "server"'),
        ("idle =\N{NO-BREAK SPACE}1", "that is a no-break space"),
        ("```", "leave out the ``` lines"),
        ("idle = -1", "[units.chat] idle: -1 is not a duration"),
        ("idle = 0", "ambiguous"),
        ("idle = 1e300", "not a duration"),
        ("max_requests = 0", "max_requests: expected a whole number >= 1"),
        ("min_ubatch = -8", "min_ubatch: expected a whole number >= 1"),
        ('preload = "maybe"', "preload: expected true or false"),
        ('env = {"A=secret" = ""}', "env: write each variable"),
        ('cwd = "${env.NO_SUCH}"', "cwd: the environment variable NO_SUCH is not set"),
        ('fallbacks = [{name = "a", arg = "-c 1"}]', 'the nearest valid one is "args"'),
        ('[units.b]\ncommand = "llama-server"\naliases = ["chat"]', "already names the unit chat"),
        ('[units.qwen3.5]\ncommand = "llama-server"', "needs quotes"),
        ('[units.b]\ncommand = [""]', "missing or empty"),
        ('[units.b]\ncommand = "run.sh --api-key secret"', "${PORT}"),
        ('[units.b]\ncommand = "--model a.gguf --port ${PORT}"', "starts with a flag; put the program before"),
        ('[units.b]\ncommand = "Exec=/opt/llama-server -m a.gguf"', "starts with a flag"),
        ('[units.b]\ncommand = "sudo A=secret ./llama-server"', "sudo would wait for a password"),
        ('[units.b]\ncommand = "screen -dmS ai llama serve"', "llama-server behind 'screen'; leave that out"),
        ('[units.b]\ncommand = "$ llama-server -m a.gguf"', "behind '$'"),
        ('[units.b]\ncommand = "docker run image llama-server"', "it needs ${PORT}"),
        ('capabilities = {in = ["text"]}', 'capabilities: unknown key "in"; the nearest valid one is "input"'),
        ('capabilities = {input = "text"}', "capabilities: expected a [list] - at `$.input`"),
        ('capabilities = ["tools"]', "capabilities: this must be a table"),
        (
            "metadata = {a = {since = [2026-01-02]}}",
            'metadata: JSON has no dates, times, inf or nan; put the value of "since"',
        ),
        ("metadata = {score = nan}", 'the value of "score"'),
        ('metadata = "mine"', "metadata: this must be a table"),
        ('[server]\nlist_aliases = "all"', "list_aliases: expected true or false"),
        ('[units.b]\ncommand = "llama-server -ot a\\.b"', "triple single quotes"),
        ('[server]\napi_keys = "secret"', "api_keys: expected a [list]"),
        ('[server]\nadmin_keys = ["secret\\n"]', "admin_keys: no client can send"),
        ('[server]\nlisten = "0.0.0.0:80"', "set api_keys"),
        ('[server]\nlisten = "localhost:99999"', "not an address"),
        ("[server]\nmax_body = 0", "max_body: 0 would refuse"),
        ("[server]\nmax_buffered = 0", "max_buffered: 0 would refuse"),
        ('[server]\ntls_key = "k"', "tls_key: TLS needs"),
        pytest.param("aliases = " + "[" * 5000, "nested too deeply", id="nesting"),
    ],
)
def test_a_mistake_says_where_and_what_and_tells_no_secret(load, tmp_path, addition, message):
    with pytest.raises(ConfigError) as refusal:
        load(UNIT + addition)
    file, _, rest = str(refusal.value).partition(": ")
    assert file == str(tmp_path / "my.toml")
    assert message in rest
    assert "secret" not in rest.replace(str(tmp_path / "secrets.env"), "")


@pytest.mark.parametrize(
    ("keys", "mib"), [("", 512), ('max_body = "1GiB"', 1024), ('max_body = "1GiB"\nmax_buffered = "100MiB"', 100)]
)
def test_max_buffered_has_room_for_the_largest_body_unless_it_is_set(load, keys, mib):
    assert load(f"[server]\n{keys}\n{UNIT}").server.max_buffered == mib << 20
