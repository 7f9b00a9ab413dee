import tomllib

import pytest

from supervisor.config.tables import ConfigError
from supervisor.config.writer import unit_as_toml
from supervisor.core.spec import UnitSpec
from supervisor.trials.trial import with_args
from supervisor.trials.workload import read_workload


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("hello", "malformed"),
        ("[]", "Expected `object`"),
        ('{"text": "hi"}', 'needs "prompt" or "messages"'),
        ('{"prompt": "hi", "max_tokens": 0}', "max_tokens"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, problem):
    (path := tmp_path / "own.jsonl").write_bytes(f'{{"prompt": "a\u2028b"}}\r\n\r\n{line}\r\n'.encode())
    with pytest.raises(ConfigError, match=f"line 3: .*{problem}"):
        read_workload(path)


@pytest.mark.parametrize(
    "fields",
    [
        {"command": ("llama-server", "--api-key", "sesame")},
        {"command": ("llama-server", "-hft", "sesame")},
        {"command": ("sh", "-c", "llama-server --api-key 'sesame' --port ${PORT}")},
        {"command": ("docker", "run", "-e", "HF_TOKEN=sesame", "image")},
        {"env": {"LLAMA_API_KEY": "sesame"}},
    ],
)
def test_a_secret_written_in_the_file_is_not_printed(fields):
    text = unit_as_toml(UnitSpec("u", **fields))
    assert "sesame" not in text
    assert "${env." in str(tomllib.loads(text))


def test_a_short_key_is_hidden_without_harm_to_the_rest():
    spec = UnitSpec("u", command=("/opt/llama/llama-server", "--api-key", "llama"), env={"MAX_TOKENS": "7"})
    unit = tomllib.loads(unit_as_toml(spec))["units"]["u"]
    assert unit["command"] == "/opt/llama/llama-server --api-key ${env.LLAMA_API_KEY}\n"
    assert unit["env"] == {"MAX_TOKENS": "7"}


def test_a_script_keeps_the_place_where_its_fallbacks_go():
    spec = UnitSpec("u", command=("sh", "-c", "./serve ${PORT} ${PROFILE_ARGS}"))
    assert with_args(spec, ["-ot", "a|b"]).command[-1] == "./serve ${PORT} -ot 'a|b' ${PROFILE_ARGS}"
