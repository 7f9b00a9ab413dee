"""Real servers on the simulated GPU, which download from a hub on loopback while another unit has the card."""

import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from supervisor.core.spec import UnitSpec
from supervisor.engines.llama.engine import LlamaEngine
from tests.support import tools
from tests.support.daemon import chat_body, is_running, llama, wait_for
from tests.support.hub import TOKEN, Hub

FILE = "tiny-Q8_0.gguf"
FILLS_THE_CARD = "-c 24576 -ub 128 -ngl 99"


def fetched(flags="-hf org/tiny", **keys):
    return {"command": f"{shlex.quote(str(tools.llama_server()))} -t 1 {FILLS_THE_CARD} {flags}", **keys}


@pytest.fixture
def weights():
    return tools.tiny_model().read_bytes()


@pytest.fixture
def hub(tmp_path, weights):
    hub = Hub(tmp_path / "cache")
    hub.publish("org/tiny", {FILE: weights})
    yield hub
    hub.close()


@pytest.fixture
def beside_chat(serve, simgpu, hub):
    """Starts a daemon with these units, on a card that `chat` has."""

    def start(chat=None, **units):
        resident = {"command": llama(FILLS_THE_CARD, tools.tiny_model())} | (chat or {})
        daemon = serve({"chat": resident, **units}, simgpu(280), hub.env)
        assert daemon.chat("chat").status == 200
        return daemon

    return start


def half_way(daemon, name="new"):
    return wait_for(lambda: ": 1 MiB" in (unit := daemon.unit(name))["why"] and unit)


def was_left_alone(daemon):
    return [event["state"] for event in daemon.events("state", unit="chat")] == ["starting", "ready"]


def starts(daemon, name="new"):
    return [event["reason"] for event in daemon.events("state", unit=name, state="starting")]


def in_two_parts(model, folder):
    splitter = tools.llama_prefix() / "bin" / "llama-gguf-split"
    subprocess.run([splitter, "--split-max-size", "2M", model, folder / "m-Q8_0"], check=True, capture_output=True)
    return {part.name: part.read_bytes() for part in sorted(folder.glob("m-Q8_0-*-of-00002.gguf"))}


def model_of(daemon, name="new"):
    return Path(daemon.get(f"/upstream/{name}/props").json["model_path"])


def test_a_model_is_estimated_as_soon_as_it_is_downloaded_and_so_evicts_nothing_that_it_fits_beside(beside_chat):
    daemon = beside_chat({"command": llama("-ub 128 -ngl 99", tools.tiny_model())}, new=fetched("-hf org/tiny -c 2048"))
    assert "not been downloaded" in daemon.get("/control/plan").json["units"][1]["note"]
    assert daemon.chat("new").status == 200
    assert was_left_alone(daemon)


@pytest.mark.parametrize("flags", ["-hf org/tiny --device CUDA0", f"-mu HUB/org/tiny/resolve/main/{FILE}"])
def test_the_card_is_taken_only_after_the_download(beside_chat, hub, background, weights, flags):
    daemon = beside_chat(new=fetched(flags.replace("HUB", hub.url)))
    with hub.holding():
        reply = background(daemon.chat, "new")
        unit = half_way(daemon)
        assert unit["state"] == "starting"
        assert [holder["name"] for holder in daemon.status()["gpus"][0]["holders"]] == ["chat"]
        total = " of 3 MiB" if tools.is_llama_1_0() else ""
        assert f": 1 MiB{total};" in daemon.ctl("status").stdout
        assert daemon.chat("chat").status == 200
        assert was_left_alone(daemon)
    assert reply.result().status == 200
    assert (starts(daemon), daemon.unit("chat")["state"]) == (["files", "requested"], "asleep")
    assert hub.sent == len(weights)
    assert not daemon.events("crash")
    assert not daemon.events("warning")


def test_later_starts_take_one_process_and_no_hub_and_reset_fetches_a_newer_revision(beside_chat, hub, background):
    daemon = beside_chat(new=fetched())
    assert daemon.chat("new").status == 200
    first, newer = model_of(daemon), tools.tiny_model().read_bytes() + bytes(32)
    hub.publish("org/tiny", {FILE: newer})
    hub.requests.clear()
    daemon.stop()
    assert daemon.start().chat("new").status == 200
    assert (starts(daemon), hub.requests, model_of(daemon)) == (["requested"], [], first)

    assert daemon.chat("chat").status == 200
    assert daemon.ctl("reset", "new").returncode == 0
    with hub.holding():
        reply = background(daemon.chat, "new")
        half_way(daemon)
        assert was_left_alone(daemon)
    assert reply.result().status == 200
    assert model_of(daemon).read_bytes() == newer


def test_a_model_that_has_left_the_cache_is_downloaded_again(beside_chat, hub):
    daemon = beside_chat(new=fetched())
    assert [daemon.chat(name).status for name in ("new", "chat")] == [200, 200]
    shutil.rmtree(hub.cache)
    assert daemon.chat("new").status == 200
    assert starts(daemon) == ["files", "requested"] * 2


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("-hf org/tniy", "org/tniy"),
        ("-hf tiny", "tiny"),
        ("-hf org/tiny:Q2_K", "org/tiny:Q2_K"),
        ("-hf org/tiny -hff other.gguf", "org/tiny"),
        ("-hf org/tiny -hfd org/drfat", "org/drfat"),
        ("-hf org/tiny --offline", "org/tiny"),
        ("-hf org/gated", "HF_TOKEN"),
        ("-mu HUB/org/tiny/resolve/main/other.gguf", "other.gguf"),
        ("-hf org/tiny -mmu HUB/org/tiny/resolve/main/eyes.gguf", "eyes.gguf"),
        ("--fim-qwen-3b-default", "--fim-qwen-3b-default"),
    ],
)
def test_what_the_hub_does_not_give_is_a_config_error_that_evicts_nothing(beside_chat, hub, weights, flags, named):
    hub.publish("org/gated", {FILE: weights}, gated=True)
    daemon = beside_chat(new=fetched(flags.replace("HUB", hub.url)))
    reply = daemon.chat("new")
    assert (reply.status, reply.error["code"]) == (503, "config_error")
    assert named in reply.error["message"]
    assert ([crash["cause"] for crash in daemon.events("crash")], daemon.unit("new")["state"]) == (
        ["config_error"],
        "failed",
    )
    assert was_left_alone(daemon)


def test_a_token_opens_a_gated_repository(beside_chat, hub, weights):
    hub.publish("org/gated", {FILE: weights}, gated=True)
    daemon = beside_chat(new=fetched("-hf org/gated", env={"HF_TOKEN": TOKEN}))
    assert daemon.chat("new").status == 200
    assert TOKEN not in daemon.ctl("logs", "new").stdout


def test_a_preset_and_its_draft_model_are_fetched_first(beside_chat, hub, weights):
    for size, content in (("7B", weights), ("0.5B", weights + bytes(32))):
        hub.publish(f"ggml-org/Qwen2.5-Coder-{size}-Q8_0-GGUF", {f"qwen2.5-coder-{size.lower()}-q8_0.gguf": content})
    daemon = beside_chat(new=fetched("--fim-qwen-7b-spec -c 1024"))
    assert daemon.chat("new").status == 200
    assert (starts(daemon), hub.sent) == (["files", "requested"], 2 * len(weights) + 32)


def test_the_projector_comes_with_the_model(beside_chat, hub, weights):
    hub.publish("org/tiny", {FILE: weights, "mmproj-F16.gguf": bytes(len(weights))})
    daemon = beside_chat(new=fetched())
    with hub.holding(), daemon.unanswered("POST", "/v1/chat/completions", chat_body("new")):
        wait_for(lambda: ": 3 MiB" in daemon.unit("new")["why"])
    daemon.until("new", state="asleep")
    assert {file.name for file in hub.cache.glob("*/snapshots/*/*")} == {FILE, "mmproj-F16.gguf"}
    assert was_left_alone(daemon), "nobody waits for the new unit any more"


def test_stop_ends_a_download_and_the_next_start_resumes_it(beside_chat, hub, background, weights):
    daemon = beside_chat(new=fetched())
    with hub.holding():
        reply = background(daemon.chat, "new")
        pid = half_way(daemon)["pid"]
        assert daemon.ctl("stop", "new").returncode == 0
        assert (reply.result().error["code"], is_running(pid)) == ("stopped", False)
        started = background(daemon.act, "new", "start")
        half_way(daemon)
    assert started.result().json["state"] == "ready"
    assert model_of(daemon).read_bytes() == weights
    assert len(hub.resumed_at) == 1
    assert not daemon.events("crash")


def test_a_shutdown_does_not_wait_for_a_download(beside_chat, hub, background):
    daemon = beside_chat(new=fetched())
    with hub.holding():
        reply = background(daemon.chat, "new")
        pid = half_way(daemon)["pid"]
        assert daemon.stop() == 0
    assert (reply.result().error["code"], is_running(pid)) == ("shutting_down", False)


def test_a_reload_that_changes_the_repository_serves_the_waiting_request_from_it(beside_chat, hub, background, weights):
    hub.publish("org/other", {FILE: weights})
    daemon = beside_chat(new=fetched())
    with hub.holding():
        reply = background(daemon.chat, "new")
        half_way(daemon)
        daemon.config.write_text(daemon.config.read_text().replace("org/tiny", "org/other"))
        assert daemon.post("/control/reload").status == 200
        wait_for(lambda: "org/other" in daemon.unit("new")["why"])
    assert reply.result().status == 200
    assert "org--other" in str(model_of(daemon))


def test_a_download_that_is_cut_or_killed_goes_on_where_it_was(beside_chat, hub, background, weights):
    daemon = beside_chat(new=fetched())
    hub.cuts = True
    reply = background(daemon.chat, "new")
    first = half_way(daemon)["pid"]
    second = wait_for(lambda: (pid := daemon.unit("new")["pid"]) != first and pid)
    assert not daemon.events("crash")
    hub.cuts = False
    psutil.Process(second).send_signal(signal.SIGKILL)
    assert reply.result().status == 200
    assert model_of(daemon).read_bytes() == weights


@pytest.mark.parametrize("key", ["start_timeout", "stall"])
def test_a_hub_that_stalls_fails_the_unit_and_costs_the_others_nothing(beside_chat, hub, key):
    daemon = beside_chat(new=fetched(**{key: "1s"}))
    with hub.holding():
        error = daemon.chat("new").error
    assert (error["code"], daemon.unit("new")["state"]) == ("stalled", "failed")
    assert "org/tiny could not be downloaded" in error["message"]
    assert was_left_alone(daemon)
    assert daemon.act("new", "start").json["state"] == "ready"


@pytest.mark.parametrize("how", ["refuses", "is silent"])
def test_a_cached_model_starts_without_its_hub(beside_chat, hub, how):
    daemon = beside_chat(first=fetched(), new=fetched(start_timeout="4s"))
    assert daemon.chat("first").status == 200
    hub.close() if how == "refuses" else hub.answering.clear()
    assert daemon.chat("new").status == 200
    assert len(daemon.events("warning", code="download_failed", unit="new")) == 1
    assert not daemon.events("crash")


def test_two_preloads_of_one_repository_download_it_once(serve, simgpu, hub, weights):
    units = {name: fetched("-hf org/tiny -c 1024", preload=True) for name in "ab"}
    with hub.holding():
        daemon = serve(units, simgpu(280), hub.env)
        assert half_way(daemon, "a")["why"] == half_way(daemon, "b")["why"]
    wait_for(lambda: [unit["state"] for unit in daemon.status()["units"]] == ["ready", "ready"])
    assert (hub.sent, model_of(daemon, "b").read_bytes()) == (len(weights), weights)


@pytest.mark.parametrize(
    "flags", ["-hf org/many", "-hf org/many:f16", "-hf org/many -hff x/m-BF16.gguf", "-hf org/split"]
)
def test_the_main_model_is_the_file_that_the_server_loads(serve, hub, weights, tmp_path, flags):
    names = ("a-mmproj-Q4_K_M.imatrix.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "x/m-BF16.gguf", "y/m-F16.gguf")
    hub.publish("org/many", {name: weights + bytes(32 * number) for number, name in enumerate(names)})
    hub.publish("org/split", in_two_parts(tools.tiny_model(), tmp_path))
    unit = fetched(f"{flags} -c 512 --no-mmproj")
    engine = LlamaEngine(UnitSpec("new", command=tuple(shlex.split(unit["command"])), env=hub.env))
    assert engine.main_model() is None
    daemon = serve({"new": unit}, env=hub.env)
    assert daemon.chat("new").status == 200
    assert engine.main_model() == model_of(daemon)


@pytest.mark.parametrize("missing", ["model.gguf", "bin", "folder", "template"])
def test_a_missing_file_evicts_nothing_and_the_unit_works_once_it_is_there(beside_chat, tmp_path, missing):
    targets = {"model.gguf": tools.tiny_model(), "bin": tools.llama_server().parent, "folder": tmp_path}
    targets["template"] = tmp_path / "plain.jinja"
    targets["template"].write_text("{{ messages[0].content }}")
    for name in targets.keys() - {missing}:
        (tmp_path / name).symlink_to(targets[name])
    command = f"{tmp_path}/bin/llama-server -t 1 -m {tmp_path}/model.gguf {FILLS_THE_CARD}"
    command += f" --chat-template-file {tmp_path}/template"
    daemon = beside_chat(new={"command": command, "cwd": f"{tmp_path}/folder", "group": "g"}, chat={"group": "g"})
    for ask in (lambda: daemon.chat("new"), lambda: daemon.act("new", "start")):
        error = ask().error
        assert (error["code"], daemon.unit("new")["state"]) == ("config_error", "failed")
        assert str(tmp_path / missing) in error["message"]
    assert {crash["cause"] for crash in daemon.events("crash")} == {"config_error"}
    assert was_left_alone(daemon)
    (tmp_path / missing).symlink_to(targets[missing])
    wait_for(lambda: daemon.chat("new").status == 200)


def test_swap_evicts_only_once_it_has_the_files(beside_chat, hub, background):
    daemon = beside_chat(new=fetched(), typo=fetched("-hf org/tniy"), gone=llama(model="gone.gguf"))
    assert [daemon.act(name, "swap").error["code"] for name in ("typo", "gone")] == ["config_error"] * 2
    with hub.holding():
        swapped = background(daemon.ctl, "swap", "new")
        assert half_way(daemon)["download"]["source"] == "org/tiny"
        assert was_left_alone(daemon)
    assert swapped.result().returncode == 0
    assert [daemon.unit(name)["state"] for name in ("chat", "new")] == ["asleep", "ready"]


def test_a_download_keeps_no_unit_of_its_group_from_starting(beside_chat, hub, background):
    daemon = beside_chat(new=fetched(group="g"), chat={"group": "g"})
    with hub.holding():
        reply = background(daemon.chat, "new")
        pid = half_way(daemon)["pid"]
        assert daemon.act("chat", "restart").json["state"] == "ready"
        assert daemon.unit("new")["pid"] == pid
    assert reply.result().status == 200
