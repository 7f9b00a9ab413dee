"""A ComfyUI stand-in and the real llama-server, on a simulated card that cannot hold a render beside the model."""

import asyncio
import os
import signal
import time

import aiohttp
import pytest

from supervisor.core.spec import UnitSpec
from supervisor.core.turns import LIGHT_USE_AFTER_WORK
from supervisor.engines.comfyui.engine import ComfyEngine, ComfyLog
from tests.support import tools
from tests.support.daemon import free_port, llama, standin, wait_for

COMFY = "/upstream/comfy"


@pytest.fixture
def studio(serve, simgpu, tmp_path):
    def start(free="works", card_mib=240, server=None, **keys):
        comfy = {"kind": "comfyui", "command": standin("comfyui", "--free", free, "--folder", tmp_path)} | keys
        units = {"comfy": comfy, "llm": llama("-c 4096 -ngl 99", tools.tiny_model())}
        daemon = serve(units, simgpu(card_mib), server=server)
        assert daemon.chat("llm").status == 200  # so that its footprint is known
        return daemon

    return start


def job(**inputs):
    return {"prompt": {"1": {"class_type": "Lab", "inputs": inputs}}, "client_id": "tab"}


def submit(daemon, **inputs):
    reply = daemon.post(f"{COMFY}/api/prompt", job(**inputs))
    assert reply.status == 200, reply.body
    return reply.json["prompt_id"]


def outcome(daemon, prompt_id):
    return wait_for(lambda: daemon.get(f"{COMFY}/history/{prompt_id}").json)[prompt_id]["status"]["status_str"]


@pytest.mark.parametrize(
    ("free", "survives"), [("works", True), ("unheard-once", True), ("never", False), ("hangs", False)]
)
def test_a_render_is_never_cut_and_the_model_answers_after_it(studio, background, tmp_path, free, survives):
    daemon, finish = studio(free, server={"max_wait": "0.1s"}), tmp_path / "finish"
    render = submit(daemon, until=str(finish))
    assert daemon.unit("llm")["state"] == "asleep"
    answer = background(daemon.chat, "llm")
    pid = daemon.until("comfy", state="draining")["pid"]
    assert daemon.get(f"{COMFY}/prompt").json["exec_info"]["queue_remaining"] == 1
    assert not answer.done()

    finish.touch()
    assert outcome(daemon, render) == "success"
    assert answer.result().status == 200
    assert daemon.unit("comfy")["pid"] == (pid if survives else None)
    assert not daemon.events("crash")
    assert outcome(daemon, render) == "success"
    assert outcome(daemon, submit(daemon)) == "success"
    assert daemon.unit("llm")["state"] == "asleep"


def test_a_render_that_falls_between_two_readings_is_counted(studio):
    daemon = studio()
    for _ in range(3):
        submit(daemon)
        assert daemon.chat("llm").status == 200
    assert not daemon.events("crash")
    assert not daemon.events("state", unit="comfy", state="stopping")


def test_steady_submissions_do_not_starve_the_model(studio, background):
    daemon = studio(server={"max_wait": "0.3s"})
    renders = [submit(daemon, seconds=0.3)]
    answer = background(daemon.chat, "llm")
    while not answer.done():
        assert len(renders) < 50
        renders.append(submit(daemon, seconds=0.3))
        time.sleep(0.1)  # faster than they are rendered, so the queue never empties by itself
    assert answer.result().status == 200
    assert {outcome(daemon, render) for render in renders} == {"success"}


def test_the_page_starts_it_beside_the_model_but_an_open_tab_keeps_nothing_awake(studio):
    daemon = studio(idle="0.5s")

    async def tab():
        async with aiohttp.ClientSession() as http, http.ws_connect(f"{daemon.url}{COMFY}/ws"):
            assert b"ComfyUI" in daemon.get(f"{COMFY}/").body
            wait_for(lambda: poll_as_a_tab(daemon) and daemon.unit("comfy")["state"] == "asleep")
            assert poll_as_a_tab(daemon)

    asyncio.run(tab())
    assert "idle" in daemon.unit("comfy")["why"]
    assert len(daemon.events("state", unit="comfy", state="starting")) == 1
    assert not daemon.events("state", unit="llm", state="stopping")


def poll_as_a_tab(daemon):
    paths = ("prompt", "history?max_items=64", "jobs?status=in_progress,pending&limit=200&offset=0")
    daemon.get(f"{COMFY}/an-extension/status")
    return all(daemon.get(f"{COMFY}/api/{path}").status == 200 for path in paths)


def test_a_save_evicts_an_idle_model_if_it_must(studio, tmp_path):
    daemon = studio(card_mib=90)
    assert daemon.post(f"{COMFY}/api/userdata/mine.json", b"a workflow").status == 200
    assert (tmp_path / "mine.json").read_text() == "a workflow"
    assert daemon.unit("llm")["state"] == "asleep"


def test_with_no_room_the_page_names_the_holder(studio):
    daemon = studio(card_mib=90)
    page = daemon.get(f"{COMFY}/", {"Accept": "text/html,*/*"})
    assert (page.status, page.headers.get_content_type()) == (503, "text/html")
    assert b"no room for comfy beside llm" in page.body
    assert [daemon.unit(name)["state"] for name in ("comfy", "llm")] == ["asleep", "ready"]


@pytest.mark.parametrize("own_port", [False, True])
def test_a_browser_gets_the_page_and_follows_its_job(studio, own_port):
    address = f"127.0.0.1:{free_port()}"
    daemon = studio(listen=address)
    origin = f"http://{address}" if own_port else daemon.url
    base = origin if own_port else origin + COMFY

    async def browse():
        async with asyncio.timeout(30), aiohttp.ClientSession(headers={"Origin": origin}) as http:
            assert "ComfyUI" in await (await http.get(base)).text()
            foreign = await http.post(f"{base}/prompt", json=job(), headers={"Origin": "http://127.0.0.1:1"})
            assert foreign.status == 403
            async with http.ws_connect(f"{base}/ws?clientId=tab") as ws:
                assert (await ws.receive_json())["data"]["sid"] == "tab"
                assert (await http.post(f"{base}/api/prompt", json=job())).status == 200
                return [(await ws.receive_json())["type"] for _ in range(3)]

    assert asyncio.run(browse()) == ["status", "execution_start", "execution_success"]


def test_jobs_and_ooms_become_events_and_its_errors_stay_its_own(studio):
    daemon = studio()
    assert outcome(daemon, submit(daemon, seconds=0.05, oom=True)) == "error"
    assert wait_for(lambda: daemon.events("job", unit="comfy"))[0]["seconds"] == 0.05
    assert daemon.events("warning", unit="comfy", code="oom")
    refused = daemon.post(f"{COMFY}/prompt", {})
    assert (refused.status, refused.error["type"]) == (400, "no_prompt")
    assert daemon.chat("comfy").error["code"] == "wrong_kind"
    assert not daemon.events("crash")


def test_a_long_job_in_a_coloured_log():
    (event,) = ComfyLog().feed("\x1b[32m[INFO]\x1b[0m Prompt executed in 01:10:05")
    assert event.seconds == 4205


@pytest.mark.parametrize(
    "command", [("sh", "-c", "python /app/main.py"), ("sudo", "/usr/bin/docker", "run", "comfy", "python", "main.py")]
)
def test_an_enclosed_main_has_to_be_given_the_port(command):
    with pytest.raises(ValueError, match="PORT"):
        ComfyEngine(UnitSpec("comfy", "comfyui", command))


@pytest.mark.parametrize("how", ["sleep", "forced sleep", "SIGTERM"])
def test_a_page_load_is_answered_if_comfyui_is_sent_away_while_it_starts(serve, simgpu, background, tmp_path, how):
    go_on = tmp_path / "go-on"
    (script := tmp_path / "slow.sh").write_text(f'until [ -e {go_on} ]; do sleep 0.02; done; exec "$@"')
    daemon = serve({"comfy": {"kind": "comfyui", "command": f"sh {script} {standin('comfyui')}"}}, simgpu(600))
    page = background(daemon.get, f"{COMFY}/")
    daemon.until("comfy", state="starting")
    if how == "SIGTERM":
        sent_away = background(daemon.stop)
        wait_for(lambda: any(entry["event"] == "stopping" for entry in daemon.log_entries()))
    else:
        sent_away = background(daemon.act, "comfy", "sleep", force=how == "forced sleep")
        if how == "forced sleep":
            assert sent_away.result(60).status == 200
    go_on.touch()
    assert b"ComfyUI" in page.result(60).body
    sent_away.result(60)
    assert daemon.stop() == 0


def test_a_page_that_never_comes_does_not_keep_comfyui_awake(studio):
    daemon = studio()
    assert daemon.get(f"{COMFY}/").status == 200
    os.kill(daemon.until("comfy", in_flight=0)["pid"], signal.SIGSTOP)
    with daemon.unanswered("GET", f"{COMFY}/"):
        daemon.get("/health")  # by its end, the daemon has read the request before it
        assert daemon.act("comfy", "sleep").json["state"] == "asleep"


def test_an_interrupt_with_no_job_left_does_not_bring_back_a_server_that_is_leaving(studio, background):
    daemon = studio("hangs")
    daemon.get(f"{COMFY}/object_info")
    with daemon.unanswered("POST", f"{COMFY}/free", {"free_memory": True}):
        daemon.until("comfy", in_flight=1)
        asleep = background(daemon.act, "comfy", "sleep")
        daemon.until("comfy", state="draining")
        time.sleep(LIGHT_USE_AFTER_WORK)
        interrupt = background(daemon.post, f"{COMFY}/interrupt", {})
        wait_for(lambda: interrupt.done() or daemon.unit("comfy")["queued"])
    statuses = asleep.result().status, interrupt.result().status
    assert (len(daemon.events("state", unit="comfy", state="starting")), statuses) == (1, (200, 200))
