"""What ComfyUI's clients get while it sleeps, and from a process that is newer than their job."""

import asyncio
import os
import signal
import time
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import urlencode

import aiohttp
import psutil
import pytest

from supervisor.gateway.passthrough import NoReplyError
from tests.engines.test_comfyui import COMFY, job, outcome, submit
from tests.support.daemon import standin, wait_for

ALLOWED = "https://studio.example"


@pytest.fixture
def daemon(serve, tmp_path):
    comfy = {"kind": "comfyui", "command": standin("comfyui", "--folder", tmp_path), "gpus": []}
    return serve({"comfy": comfy}, server={"allowed_origins": [ALLOWED]})


def sleep(daemon, **options):
    assert daemon.act("comfy", "sleep", **options).json["state"] == "asleep"


def starts(daemon):
    return len(daemon.events("state", state="starting"))


def image_of(daemon, prompt_id, headers=None):
    (image,) = daemon.get(f"{COMFY}/history/{prompt_id}").json[prompt_id]["outputs"]["1"]["images"]
    return daemon.get(f"{COMFY}/view?{urlencode(image)}", headers)


def history(daemon, query=""):
    return list(daemon.get(f"{COMFY}/api/history?{query}").json)


@asynccontextmanager
async def socket(daemon, query=""):
    async with (
        asyncio.timeout(60),
        aiohttp.ClientSession() as http,
        http.ws_connect(f"{daemon.url}{COMFY}/ws?{query}") as ws,
    ):
        yield ws


async def kinds_until(ws, last):
    kinds = []
    while last not in kinds:
        kinds.append((await ws.receive_json())["type"])
    return [kind for kind in kinds if kind != "status"]


def test_results_outlive_the_process_and_the_daemon_and_wake_nothing(daemon):
    saved, preview = submit(daemon, image="saved"), submit(daemon, image="a preview", kind="temp")
    outcome(daemon, preview)
    as_it_was = daemon.get(f"{COMFY}/history").body
    assert daemon.stop() == 0
    daemon.start()

    assert daemon.get(f"{COMFY}/history").body == as_it_was
    assert (image_of(daemon, saved).body, image_of(daemon, preview).body) == (b"saved", b"a preview")
    part = image_of(daemon, preview, {"Range": "bytes=2-4"})
    assert (part.status, part.body, part.headers["Content-Range"]) == (206, b"pre", "bytes 2-4/9")
    assert part.headers["Content-Type"] == "image/png"
    assert image_of(daemon, preview, {"Range": "bytes=9-"}).status == 416
    whole = image_of(daemon, preview, {"Range": "bytes=0-1,3-4"})
    assert (whole.status, whole.body) == (200, b"a preview")
    assert daemon.get(f"{COMFY}/history/unknown").json == {}
    assert daemon.get(f"{COMFY}/view?filename=unknown.png&type=temp").status == 404
    assert daemon.unit("comfy")["state"] == "asleep"
    assert {path.stat().st_mode & 0o077 for path in (daemon.state_dir / "results").rglob("*")} == {0}

    daemon.act("comfy", "start")
    assert image_of(daemon, preview).body == b"a preview"


def test_an_image_that_is_asked_for_at_once_does_not_undo_a_sleep(daemon, background, tmp_path):
    render = submit(daemon, image="fresh", until=str(finish := tmp_path / "finish"))
    asleep = background(sleep, daemon)
    daemon.until("comfy", state="draining")
    finish.touch()
    outcome(daemon, render)
    while not asleep.done():
        assert image_of(daemon, render).body == b"fresh"
    assert (asleep.result(), image_of(daemon, render).body, starts(daemon)) == (None, b"fresh", 1)


def test_lists_join_what_is_kept_to_what_the_new_process_knows(daemon):
    jobs = [submit(daemon, oom=number == 1) for number in range(4)]
    sleep(daemon)
    jobs.append(submit(daemon))
    outcome(daemon, jobs[-1])
    for _ in ("running", "asleep"):
        pages = [history(daemon, query) for query in ("", "max_items=2", "offset=1&max_items=2")]
        assert pages == [jobs, jobs[-2:], jobs[1:3]]
        listed = daemon.get(f"{COMFY}/api/jobs?status=completed&limit=2&offset=1").json
        assert [each["id"] for each in listed["jobs"]] == [jobs[3], jobs[2]]
        assert listed["pagination"] == {"offset": 1, "limit": 2, "total": 4, "has_more": True}
        assert daemon.get(f"{COMFY}/api/jobs/{jobs[1]}").json["status"] == "failed"
        assert daemon.get(f"{COMFY}/api/jobs/unknown").status == 404
        sleep(daemon)
    assert starts(daemon) == 2


def test_deleting_is_honoured_awake_and_asleep(daemon):
    first, second, third = (submit(daemon, image="private") for _ in range(3))
    outcome(daemon, third)
    assert daemon.post(f"{COMFY}/api/history", {"delete": [third]}).status == 200
    sleep(daemon)
    assert history(daemon) == [first, second]
    assert daemon.post(f"{COMFY}/history", {"delete": [first]}).status == 200
    assert history(daemon) == [second]
    assert daemon.post(f"{COMFY}/history", {"clear": True}).status == 200
    assert (history(daemon), list((daemon.state_dir / "results").iterdir()), starts(daemon)) == ([], [], 1)


def test_a_deletion_that_cannot_be_read_is_left_to_it(daemon):
    daemon.post(f"{COMFY}/history", b'{"clear": %s}' % (b"[" * 50_000 + b"]" * 50_000))
    assert starts(daemon) == 1


def test_a_disk_that_takes_no_results_is_a_warning_and_hinders_no_job(daemon):
    (daemon.state_dir / "results").touch()
    assert outcome(daemon, submit(daemon)) == "success"
    sleep(daemon)
    assert len(daemon.events("warning", code="state_not_saved")) == 1


def test_the_queue_is_empty_while_it_sleeps_and_only_what_needs_it_starts_it(daemon):
    assert daemon.get(f"{COMFY}/prompt").json == {"exec_info": {"queue_remaining": 0}}
    assert daemon.get(f"{COMFY}/api/queue").json == {"queue_running": [], "queue_pending": []}
    assert {daemon.post(f"{COMFY}/{path}", {}).status for path in ("free", "interrupt", "api/jobs/x/cancel")} == {200}
    assert starts(daemon) == 0
    stats = daemon.get(f"{COMFY}/system_stats").json
    sleep(daemon)
    assert (daemon.get(f"{COMFY}/api/system_stats").json, starts(daemon)) == (stats, 1)
    assert "Lab" in daemon.get(f"{COMFY}/object_info").json


def test_one_socket_follows_its_jobs_through_several_processes(daemon):
    async def script():
        async with socket(daemon) as ws:
            client_id = (await ws.receive_json())["data"]["sid"]
            await ws.send_json({"type": "feature_flags", "data": {}})
            assert starts(daemon) == 0
            for _ in range(2):
                daemon.post(f"{COMFY}/prompt", job() | {"client_id": client_id})
                told = await kinds_until(ws, "executing")
                assert sorted(told) == ["executing", "execution_start", "execution_success", "feature_flags"]
                sleep(daemon)

    asyncio.run(script())


def sleep_under_a_slow_reader(daemon, background):
    asleep = background(sleep, daemon)
    wait_for(lambda: daemon.events("state", state="stopping"))
    time.sleep(0.5)  # in which a server that is not waited for is gone
    return asleep


def test_a_stop_waits_for_a_slow_client_to_get_its_last_messages(daemon, background):
    async def script():
        async with socket(daemon, "clientId=tab") as ws:
            outcome(daemon, submit(daemon, frames=60))
            asleep, frames = sleep_under_a_slow_reader(daemon, background), 0
            while (message := await ws.receive()).type is aiohttp.WSMsgType.BINARY or "executing" not in message.data:
                frames += message.type is aiohttp.WSMsgType.BINARY
            assert (frames, asleep.result()) == (60, None)

    asyncio.run(script())


def test_a_stop_that_cannot_wait_for_the_last_messages_closes_the_socket(daemon):
    async def script():
        async with socket(daemon, "clientId=tab") as ws:
            outcome(daemon, submit(daemon, frames=60))
            time.sleep(0.5)  # noqa: ASYNC251 - for its queue to be counted, while the client reads nothing
            sleep(daemon, force=True)
            async for _ in ws:
                pass
            assert ws.close_code == 1001

    asyncio.run(script())


def test_a_stop_waits_for_a_slow_download(daemon, background, tmp_path):
    (tmp_path / "film.mp4").write_bytes(film := bytes(60 << 20))
    daemon.act("comfy", "start")
    with daemon.open("GET", f"{COMFY}/view?filename=film.mp4") as download:
        asleep = sleep_under_a_slow_reader(daemon, background)
        assert (len(download.read()), asleep.result()) == (len(film), None)


def test_a_result_that_found_the_disk_full_is_kept_once_there_is_room(daemon):
    daemon.act("comfy", "start")
    limit = partial(psutil.Process(daemon.process.pid).rlimit, psutil.RLIMIT_FSIZE)
    before = limit()
    limit((0, before[1]))
    render = submit(daemon, image="late")
    wait_for(lambda: any("results" in each["message"] for each in daemon.events("warning")))
    limit(before)
    sleep(daemon)
    assert image_of(daemon, render).body == b"late"


@pytest.mark.parametrize("how", ["crash", "forced sleep"])
def test_a_lost_job_closes_the_socket_and_earlier_results_stay(daemon, tmp_path, how):
    async def script():
        async with socket(daemon, "clientId=tab") as ws:
            finished = submit(daemon, image="kept", kind="temp")
            submit(daemon, until=str(tmp_path / "never"))
            wait_for(lambda: list(daemon.state_dir.glob("results/*/manifest.json")))
            if how == "crash":
                os.kill(daemon.unit("comfy")["pid"], signal.SIGKILL)
            else:
                sleep(daemon, force=True)
            async for _ in ws:
                pass
            assert (ws.close_code, image_of(daemon, finished).body) == (1001, b"kept")

    asyncio.run(script())


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_requests_wait_while_its_manager_restarts_it(daemon, background, tmp_path, method):
    pid = daemon.act("comfy", "start").json["pid"]
    (hold := tmp_path / "hold").touch()
    reboot = background(daemon.request, method, f"{COMFY}/api/manager/reboot")
    daemon.until("comfy", state="starting")
    render, save = background(submit, daemon), background(daemon.post, f"{COMFY}/userdata/mine.json", b"{}")
    daemon.until("comfy", queued=3)
    hold.unlink()
    assert (reboot.result().status, save.result().status, outcome(daemon, render.result())) == (200, 200, "success")
    assert (daemon.unit("comfy")["pid"], daemon.events("crash"), starts(daemon)) == (pid, [], 2)


def test_it_refuses_no_page_that_the_config_allows_and_still_refuses_others(daemon):
    for origin, status in {ALLOWED: 200, "https://other.example": 403, "app://unlisted": 403}.items():
        page = {"Origin": origin, "Sec-Fetch-Site": "cross-site"}
        replies = [daemon.post(f"{COMFY}/{path}", job(), page) for path in ("prompt", "history")]
        assert {reply.status for reply in (*replies, daemon.get(f"{COMFY}/history", page))} == {status}


def test_a_lost_connection_is_told_in_plain_words():
    failure = aiohttp.ClientPayloadError(f"Response payload is not completed: {ConnectionResetError(104)!r}")
    assert NoReplyError("comfy", failure).message == "comfy went away: the connection closed early"
