"""One name for several units, on the real server."""

import pytest

from supervisor.config.reader import load_config
from supervisor.config.tables import ConfigError
from tests.support.daemon import chat_body, free_port, llama, standin, wait_for


def served_by(reply):
    assert reply.status == 200, reply.body
    return reply.headers["X-Supervisor-Unit"]


def test_a_title_request_needs_no_swap_and_the_history_names_both_pool_and_unit(serve):
    pools = {"any": {"units": ["a", "b"], "prefer": "loaded"}, "first": {"units": ["a", "b"]}}
    daemon = serve({"a": llama(), "b": llama()}, pools=pools)
    daemon.chat("b")
    assert served_by(daemon.chat("any")) == "b"
    assert not daemon.events("state", unit="a")
    assert served_by(daemon.chat("first")) == "a"
    assert wait_for(lambda: daemon.events("request", model="any"))[0]["unit"] == "b"


def test_pools_are_listed_as_models_with_their_largest_context(serve):
    daemon = serve({"a": llama("-c 512"), "b": llama()}, pools={"any": {"units": ["a", "b"]}})
    listed = {model["id"]: model for model in daemon.get("/v1/models").json["data"]}
    assert list(listed) == ["a", "any", "b"]
    assert (listed["any"]["context_length"], listed["any"]["units"]) == (4096, ["a", "b"])
    assert daemon.get("/v1/models/any").json == listed["any"]
    assert "a, b, any" in daemon.chat("nope").error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_it_goes_on_to_the_next_unit_if_one_fails_before_any_output(serve, tmp_path, stream):
    units = {
        "missing": llama(model=tmp_path / "gone.gguf"),
        "away": {"kind": "remote", "url": f"http://127.0.0.1:{free_port()}"},
        "broken": standin("llama"),
        "stopped": llama(),
        "good": llama(),
    }
    daemon = serve(units, pools={"any": {"units": list(units)}})
    daemon.act("stopped", "stop")
    assert served_by(daemon.chat("any", "always hang up", stream=stream)) == "good"
    (event,) = wait_for(lambda: daemon.events("request"))
    assert (event["unit"], event["status"]) == ("good", 200)
    crashes = daemon.unit("missing")["restarts"]
    assert served_by(daemon.chat("any", "always hang up")) == "good"
    assert daemon.unit("missing")["restarts"] == crashes
    daemon.act("all", "stop")
    assert daemon.chat("any").status == 503


def test_a_prompt_goes_to_a_context_that_holds_it(serve):
    daemon = serve({"small": llama("-c 512"), "large": llama()}, pools={"any": {"units": ["small", "large"]}})
    assert served_by(daemon.chat("any", "word " * 2000)) == "large"
    assert not daemon.events("state", unit="small")
    # Each digit is a token, which only the server finds out.
    assert served_by(daemon.chat("any", "7" * 900)) == "large"
    assert daemon.events("state", unit="small")
    for too_long in ("word " * 5000, "word " * 50_000):
        reply = daemon.chat("any", too_long)
        assert (reply.status, reply.error["type"], reply.error["n_ctx"]) == (400, "exceed_context_size_error", 4096)


def test_a_unit_that_lacks_the_route_is_skipped(serve):
    units = {"chat": llama(), "embed": llama("--embeddings --pooling mean")}
    daemon = serve(units, pools={"any": {"units": list(units)}})
    assert served_by(daemon.post("/v1/embeddings", {"model": "any", "input": ["a", "b"]})) == "embed"
    assert not daemon.events("state", unit="chat")


def test_while_a_lease_has_the_gpu_another_machine_answers_even_a_request_that_already_waited(
    serve, simgpu, background
):
    laptop = serve({"its_model": llama()})
    units = {
        "gpu": llama("-ngl 99") + " --context-shift",
        "laptop": {"kind": "remote", "url": laptop.url, "model": "its_model"},
    }
    daemon = serve(units, card=simgpu(1000), pools={"any": {"units": ["gpu", "laptop"], "priority": "low"}})
    assert served_by(daemon.chat("any")) == "gpu"
    with daemon.busy("gpu"):
        lease = background(daemon.post, "/control/leases", {"ttl": "10m"})
        daemon.until("gpu", state="draining")
        waited = background(daemon.chat, "any")
        daemon.until("gpu", queued=1)
    assert lease.result().status == 200
    assert served_by(waited.result()) == served_by(daemon.chat("any")) == "laptop"
    assert {each["priority"] for each in laptop.events("request")} == {"low"}


def test_a_pools_priority_pauses_others_and_the_header_wins(serve, background):
    daemon = serve({"m": llama("-np 1 -c 32768")}, pools={"me": {"units": ["m"], "priority": "high"}})
    answer = background(daemon.chat, "m", max_tokens=10**8, ignore_eos=True)
    wait_for(lambda: [each for each in daemon.get("/control/requests").json["requests"] if each["tokens"]])
    with daemon.unanswered("POST", "/v1/chat/completions", chat_body("m")):
        assert served_by(daemon.chat("me")) == "m"
    demoted = background(daemon.post, "/v1/chat/completions", chat_body("me"), {"X-Supervisor-Priority": "normal"})
    daemon.until("m", in_flight=1, queued=1)
    daemon.request("DELETE", "/control/requests/1")
    assert (answer.result().status, demoted.result().status) == (410, 200)


def test_default_model_serves_a_request_with_no_name_or_an_unknown_one(serve):
    units = {"a": llama(), "b": {"command": llama(), "aliases": ["bee"]}}
    daemon = serve(units, server={"default_model": "any"}, pools={"any": {"units": ["bee"]}})
    assert [served_by(daemon.chat(name)) for name in (None, "gpt-4o-mini", "a")] == ["b", "b", "a"]
    assert daemon.get("/v1/models/gpt-4o-mini").status == 404
    daemon.amend(default_model="a")
    assert served_by(daemon.chat(None)) == "a"


@pytest.mark.parametrize("default_model", ["short", "any"])
def test_an_alias_brings_its_params_into_a_pool_and_as_the_default(serve, default_model):
    unit = {"command": llama(), "alias_params": {"short": {"set": {"max_tokens": 2}}}}
    daemon = serve({"m": unit}, server={"default_model": default_model}, pools={"any": {"units": ["short"]}})
    assert [daemon.chat(name).json["usage"]["completion_tokens"] for name in (None, "any", "m")] == [2, 2, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[pools.any]\nunits = ["chta"]', r'\[pools.any\] units: unknown unit "chta"; the nearest valid one is "chat"'),
        ("[pools.any]", "a pool needs some"),
        ('[pools.any]\nunits = "chat"', r"units: expected a \[list\]"),
        ('[pools.gpt]\nunits = ["chat"]', '"gpt" already names the unit chat'),
        ('[pools.any]\nunits = ["chat"]\nprefer = "load"', 'prefer: unknown value "load"; .* is "loaded"'),
        ('[pools.any]\nunits = ["chat"]\npriority = 1', 'priority: unknown value "1"'),
        ('[pools.any]\nunit = ["chat"]', 'unknown key "unit"'),
        ('[pools.qwen3.5]\nunits = ["chat"]', "a name with a dot in it needs quotes"),
        ('[pools.any]\nunits = ["comfy"]', "comfy"),
        ('[pools.any]\nunits = ["chat", "gpt"]', "it names a unit twice"),
        ('[server]\ndefault_model = "chats"', r'\[server\] default_model: unknown unit or pool "chats"'),
    ],
)
def test_a_mistake_in_the_config_is_named(tmp_path, text, message):
    units = '[units.chat]\ncommand = "llama-server"\naliases = ["gpt"]\n'
    units += '[units.comfy]\nkind = "comfyui"\ncommand = "python main.py --port ${PORT}"\n'
    (config := tmp_path / "config.toml").write_text(units + text)
    with pytest.raises(ConfigError, match=message):
        load_config(config)
