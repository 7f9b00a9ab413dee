import json
import subprocess
import tomllib

import anthropic
import ollama
import openai
import pytest

from tests.support import tools
from tests.support.daemon import llama

ODD_NAME = "org/it's $(a) model"
HELLO = [{"role": "user", "content": "hello"}]


def exported(settings, **env):
    shown = subprocess.run(["sh", "-c", f"{settings}\nenv -0"], env=env, capture_output=True, text=True, check=True)
    return dict(entry.split("=", 1) for entry in shown.stdout.split("\0") if entry)


@pytest.mark.parametrize("keys", [[], ["s3cret"]], ids=["open", "with a key"])
def test_each_clients_settings_reach_the_unit(serve, keys):
    agent = llama(f"-c 8192 -np 2 --chat-template-file {tools.AGENT_TEMPLATE}")
    daemon = serve({ODD_NAME: agent, "embed": llama("--embeddings")}, server={"api_keys": keys})
    env = {"LLAMA_API_KEY": "s3cret"} if keys else {}
    printed = {name: daemon.ctl("connect", name) for name in ("claude", "codex", "opencode", "open-webui", "ollama")}
    assert not any("s3cret" in each.stdout + each.stderr for each in printed.values())
    assert "has a context of 4,096 tokens" in printed["claude"].stderr

    def answers(base_url, key, model):
        with openai.OpenAI(base_url=base_url, api_key=key) as gpt:
            return gpt.responses.create(model=model, input="hello", max_output_tokens=1).usage.output_tokens == 1

    claude = exported(printed["claude"].stdout, **env)
    with anthropic.Anthropic(base_url=claude["ANTHROPIC_BASE_URL"], auth_token=claude["ANTHROPIC_AUTH_TOKEN"]) as sdk:
        assert sdk.messages.create(model=claude["ANTHROPIC_MODEL"], messages=HELLO, max_tokens=1).usage.output_tokens
    codex = tomllib.loads(printed["codex"].stdout)
    provider = codex["model_providers"][codex["model_provider"]]
    assert answers(provider["base_url"], env.get(provider.get("env_key"), "none"), codex["model"])
    opencode = json.loads(printed["opencode"].stdout)
    provider_name, _, model = opencode["model"].partition("/")
    provider = opencode["provider"][provider_name]
    assert answers(
        provider["options"]["baseURL"], provider["options"]["apiKey"].replace("{env:LLAMA_API_KEY}", "s3cret"), model
    )
    webui = exported(printed["open-webui"].stdout, **env)
    assert answers(webui["OPENAI_API_BASE_URL"], webui["OPENAI_API_KEY"], webui["DEFAULT_MODELS"])
    own = exported(printed["ollama"].stdout, **env)
    with ollama.Client(own["OLLAMA_HOST"], headers={"Authorization": f"Bearer {own.get('OLLAMA_API_KEY')}"}) as client:
        (running,) = client.ps().models
    contexts = claude["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], codex["model_context_window"]
    assert {*map(int, contexts), provider["models"][model]["limit"]["context"]} == {running.context_length} == {4096}


def test_a_context_that_the_command_leaves_open_is_found_by_a_load(serve):
    daemon = serve({"m": llama("--fit on -np 1"), "other": llama()}, server={"default_model": "m"})
    printed = daemon.ctl("connect", "codex")
    assert tomllib.loads(printed.stdout)["model_context_window"] == 32768
    assert ("Loading m" in printed.stderr, "no place for tools" in printed.stderr) == (True, True)
    other = json.loads(daemon.ctl("connect", "codex", "other", "--json", "--address", "box:1/v1/").stdout)
    assert 'base_url = "http://box:1/v1"' in other["settings"]
    assert tomllib.loads(other["settings"])["model_context_window"] == other["context"] == 4096
    assert daemon.unit("other")["state"] == "asleep"


def test_a_mistake_is_named(serve):
    daemon = serve({"m": llama(), "embed": llama("--embeddings")})
    for args, cause in (
        (["cursor"], "the clients are"),
        (["codex", "nope"], "valid names"),
        (["codex", "embed"], "no chat"),
    ):
        refused = daemon.ctl("connect", *args)
        assert (refused.returncode > 0, refused.stdout, cause in refused.stderr) == (True, "", True)
