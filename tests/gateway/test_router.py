"""The model list, and the other routes of llama.cpp's router mode."""

import asyncio
import json
import os

import aiohttp
import anthropic

from tests.support import tools
from tests.support.daemon import ENDLESS, chat_body, llama, needs_llama_1_0, standin, wait_for
from tests.support.slow_load import let_it_load, slow_load

KEYS = {"api_keys": ["inference"], "admin_keys": ["admin"]}
INFERENCE = {"x-api-key": "inference"}


def listed(daemon, query=""):
    return {model["id"]: model for model in daemon.get(f"/v1/models{query}").json["data"]}


def next_change(reply):
    event = json.loads(next(line for line in reply if line.startswith(b"data: "))[6:])
    return event["model"], event.get("data", {}).get("status", event["event"])


def test_the_list_is_read_from_the_files_without_a_load(serve):
    script = {"command": standin("llama"), "capabilities": {"input": ["text", "image"], "tools": False}}
    units = {
        "eyes": llama(f"--mmproj {tools.projector()} --chat-template-file {tools.AGENT_TEMPLATE}"),
        "greedy": llama("-np 1 -c 65536", tools.smol_model()),
        "missing": llama("--fit on", "nowhere.gguf"),
        "script": script | {"metadata": {"family": "demo"}},
        "ears": {"kind": "whisper", "command": f"{tools.whisper_server()} -m {tools.whisper_model()}"},
    }
    models = listed(daemon := serve(units))
    assert {name: model["architecture"]["input_modalities"] for name, model in models.items()} == {
        "ears": ["audio"],
        "eyes": ["text", "image"],
        "greedy": ["text"],
        "missing": ["text"],
        "script": ["text", "image"],
    }
    assert [name for name, model in models.items() if model["capabilities"]["function_calling"]] == ["eyes", "missing"]
    contexts = {name: model["meta"]["n_ctx"] for name, model in models.items() if "n_ctx" in model["meta"]}
    assert contexts == {"eyes": 4096, "greedy": 8192}
    assert models["script"]["meta"]["llamaswap"] == {"family": "demo"}
    assert {model["status"]["value"] for model in models.values()} == {"unloaded"}

    for name in ("eyes", "greedy"):
        asleep, awake = (daemon.get(f"/props?model={name}&autoload={flag}").json for flag in ("false", "true"))
        assert (asleep["is_sleeping"], daemon.unit(name)["state"]) == (True, "ready")
        assert asleep["default_generation_settings"]["n_ctx"] == awake["default_generation_settings"]["n_ctx"]
        assert asleep["chat_template"].strip() == awake["chat_template"].strip()
        assert asleep["modalities"]["vision"] == awake["modalities"]["vision"]
        assert asleep["chat_template_caps"]["supports_tools"] == awake["chat_template_caps"]["supports_tools"]
    own = daemon.get("/upstream/greedy/v1/models").json["data"][0]["meta"]
    assert all(models["greedy"]["meta"][key] == own[key] for key in ("n_params", "n_embd", "n_vocab", "n_ctx_train"))


def test_a_file_that_hangs_does_not_keep_the_list_from_being_answered(serve, tmp_path):
    (template := tmp_path / "own.jinja").write_text("tools")
    daemon = serve({"hangs": llama(f"--chat-template-file {template}"), "fine": llama()})
    template.unlink()
    os.mkfifo(template)
    assert {name: "size" in model["meta"] for name, model in listed(daemon).items()} == {"fine": True, "hangs": False}


def test_aliases_are_listed_on_request_and_anthropics_sdk_reads_the_list(serve):
    daemon = serve({"m": {"command": llama(), "aliases": ["coding"], "title": "My model"}})
    assert (list(listed(daemon)), list(listed(daemon, "?aliases=1"))) == (["m"], ["coding", "m"])
    daemon.amend(list_aliases=True)
    with anthropic.Anthropic(base_url=daemon.url, api_key="none") as claude:
        models = list(claude.models.list())
    assert [(each.id, each.type, each.display_name) for each in models] == [
        ("coding", "model", "coding"),
        ("m", "model", "My model"),
    ]
    assert models[0].created_at.year > 2000


def test_a_load_returns_at_once_and_is_followed_as_events(serve):
    daemon = serve({"m": slow_load(), "broken": llama("--nonsense")})
    with daemon.open("GET", "/models/sse") as changes:
        assert daemon.post("/models/load", {"model": "m"}).json == {"success": True}
        assert (next_change(changes), listed(daemon)["m"]["status"]["value"]) == (("m", "loading"), "loading")
        let_it_load(daemon)
        assert next_change(changes) == ("m", "loaded")
        with daemon.open("GET", "/models/sse") as latecomer:
            assert next_change(latecomer) == ("m", "loaded")
        assert daemon.post("/models/unload", {"model": "m"}).json == {"success": True}
        assert (next_change(changes), daemon.unit("m")["state"]) == (("m", "unloaded"), "asleep")
        daemon.post("/models/load", {"model": "broken"})
        assert [next_change(changes) for _ in range(2)] == [("broken", "loading"), ("broken", "unloaded")]
        assert listed(daemon)["broken"]["status"]["failed"]
        daemon.configure({"m": slow_load()}).post("/control/reload")
        assert [next_change(changes) for _ in range(2)] == [("broken", "model_remove"), ("*", "models_reload")]


def test_an_unload_with_an_inference_key_waits_for_running_work(new_daemon, background):
    daemon = new_daemon().configure({"m": llama("--context-shift")}, KEYS).start()

    def state():
        return daemon.get("/v1/models/m", INFERENCE).json["status"]["state"]

    with daemon.open("POST", "/v1/chat/completions", chat_body("m", stream=True, **ENDLESS), INFERENCE) as running:
        unloaded = background(daemon.post, "/models/unload", {"model": "m"}, INFERENCE)
        wait_for(lambda: state() == "draining")
        assert b"error" not in running.read(1 << 16)
        assert not unloaded.done()
    assert (unloaded.result().status, state()) == (200, "asleep")
    assert daemon.post("/models/unload", {"model": "m"}).status == 401


def test_a_client_overrides_no_operator(serve):
    worker = {"kind": "rpc", "command": "rpc-server -p 1", "pinned": False, "preload": False}
    daemon = serve({"stopped": llama(), "held": llama(), "worker": worker})
    daemon.act("stopped", "stop")
    daemon.act("held", "swap", hold="1h")
    assert daemon.post("/models/load", {"model": "stopped"}).error["code"] == "stopped"
    assert daemon.post("/models/unload", {"model": "stopped"}).status == 200
    assert {daemon.post("/models/unload", {"model": name}).status for name in ("held", "worker")} == {409}
    assert [daemon.unit(name)["state"] for name in ("stopped", "held")] == ["stopped", "ready"]
    assert daemon.post("/models/load", {"model": "nope"}).status == 404
    assert [daemon.request(method, "/models", {"model": "a/b"}).status for method in ("POST", "DELETE")] == [501, 501]


def test_a_servers_own_routes_are_found_by_model_and_only_work_wakes_it(serve):
    daemon = serve({"m": llama("-np 2"), "other": llama()})
    looks = [daemon.get(f"{path}?model=m") for path in ("/slots", "/lora-adapters", "/tools")]
    looks += [daemon.post("/v1/chat/completions/control", {"model": "m", "id": "a", "action": "reasoning_end"})]
    assert {reply.error["code"] for reply in looks} == {"not_running"}
    assert daemon.post("/v1/streams/lookup", {"conversation_ids": ["a"]}).json == []
    assert daemon.unit("m")["state"] == "asleep"
    assert daemon.post("/lora-adapters?model=m", []).status == 200
    assert len(daemon.get("/slots?model=m").json) == 2
    assert daemon.post("/slots/0?action=erase", {"model": "m"}).status == 403
    assert [daemon.post(path, {"model": "other"}).status for path in ("/tts", "/audio/speech")] == [501, 501]
    assert daemon.unit("other")["state"] == "asleep"


@needs_llama_1_0
def test_an_answer_can_be_steered_and_stopped_while_its_unit_drains(serve, background):
    thinker = llama(f"--context-shift --chat-template-file {tools.AGENT_TEMPLATE}")
    daemon = serve({"m": thinker, "other": llama()})
    body = chat_body("m", stream=True, reasoning_control=True, **ENDLESS)
    with daemon.open("POST", "/v1/chat/completions", body, {"X-Conversation-Id": "talk"}) as reply:
        chunks = (json.loads(line[6:]) for line in reply if line.startswith(b"data: "))
        completion = next(chunks)["id"]
        asleep = background(daemon.act, "m", "sleep")
        daemon.until("m", state="draining")
        assert daemon.post("/v1/chat/completions/control", {"id": completion, "action": "reasoning_end"}).json[
            "success"
        ]
    assert daemon.post("/v1/streams/lookup", {"conversation_ids": ["talk"]}).json[0]["is_done"] is False
    assert daemon.request("DELETE", "/v1/stream?conv_id=talk").status == 204
    assert asleep.result().json["state"] == "asleep"


def in_session(daemon, work):
    async def connect():
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{daemon.url}/v1/realtime?model=m") as socket,
        ):
            return await work(socket)

    return asyncio.run(connect())


@needs_llama_1_0
def test_a_realtime_session_wakes_the_real_server(serve):
    daemon = serve({"m": llama(), "other": llama()})
    assert "does not support realtime" in in_session(daemon, lambda socket: socket.receive_json())["error"]["message"]


def test_a_silent_realtime_session_keeps_its_unit_and_is_no_stall(serve):
    """A stand-in, since no model that listens can be had here."""
    daemon = serve({"m": {"command": standin("llama", "--realtime"), "idle": "0.2s", "stall": "1s"}})

    async def stay_silent(socket):
        await asyncio.to_thread(wait_for, lambda: len((daemon.folder / "slots_asked").read_text()) >= 8)
        await socket.send_str("still there?")
        return await socket.receive_str(), daemon.unit("m")["in_flight"]

    assert in_session(daemon, stay_silent) == ("still there?", 1)
    daemon.until("m", state="asleep")
    assert daemon.events("crash") == []
