"""The dashboard in real Chromium, against the real daemon on the simulated GPU."""

import json
import os
import shlex
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import psutil
import pytest
from playwright.sync_api import expect

from supervisor.recorder.schema import MIGRATIONS
from supervisor.recorder.timeline import MOST_REQUESTS, STEPS, read_timeline
from tests.support import tools
from tests.support.browser import chromium, visit
from tests.support.daemon import Daemon, chat_body, free_port, llama, wait_for
from tests.support.simgpu import SimGpu

ADMIN_KEY, USER_KEY = "admin-clé", "user-key"
ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}".encode()}
HOSTILE = '<img src=x onerror=alert(1)>/"a"  ?#%&' + "w" * 60
HOSTILE_LINE = "</pre><script>alert(1)</script>" + "x" * 300
NGINX = """
user root root; # ignored for anyone else
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    server {{ listen 127.0.0.1:{port}; location /llm/ {{ proxy_pass {url}/; }} }}
}}
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """One that has seen an outside tenant, a swap and a crash."""
    folder = tmp_path_factory.mktemp("ui")
    card, big = SimGpu(folder / "gpu", 320), llama("-c 24576 -ub 128 -ngl 99", tools.tiny_model())
    units = {
        HOSTILE: big,
        "chat": big,
        "noisy": {"command": [sys.executable, "-c", f"print({HOSTILE_LINE!r})", "${PORT}"]},
    }
    keys = {"admin_keys": [ADMIN_KEY], "api_keys": [USER_KEY]}
    with closing(Daemon(folder, card.env)) as daemon, card.hold(30):
        daemon.configure(units, keys, gpu={"headroom": "32MiB"}).start()

        def ask(name):
            assert daemon.post("/v1/chat/completions", chat_body(name, max_tokens=16), ADMIN).status == 200

        ask(HOSTILE)
        ask("chat")
        os.kill(unit(daemon, "chat")["pid"], signal.SIGKILL)
        ask("chat")
        wait_for(lambda: daemon.get("/control/timeline", ADMIN).json.get("request_count") == 3)
        yield daemon
    assert "Traceback" not in daemon.log.read_text()


def unit(daemon, name):
    return next(unit for unit in daemon.get("/control/status", ADMIN).json["units"] if unit["name"] == name)


def enter_key(page, key):
    page.get_by_label("Admin key").fill(key)
    page.get_by_role("button", name="Open").click()


@contextmanager
def dashboard(browser, daemon, **options):
    with visit(browser, daemon.url, **options) as page:
        enter_key(page, ADMIN_KEY)
        expect(page.locator(".request")).to_have_count(3)
        yield page


def test_the_page_is_public_and_its_data_needs_an_admin_key(browser, daemon):
    assert daemon.get("/control/timeline").status == 401
    with visit(browser, daemon.url) as page:
        for key, refusal in (("wrong", "not valid"), (USER_KEY, "inference only")):
            enter_key(page, key)
            expect(page.locator("#login")).to_contain_text(refusal)
        enter_key(page, ADMIN_KEY)
        expect(page.locator(".unit")).to_have_count(3)
        page.reload()
        expect(page.locator(".unit")).to_have_count(3)


def test_the_history_is_drawn(browser, daemon):
    with dashboard(browser, daemon) as page:
        expect(page.locator("#memory .legend")).to_contain_text("(outside)")
        expect(page.locator("#memory .mark.crash title").last).to_contain_text("chat")
        expect(page.locator("#memory .mark.swap title").last).to_contain_text("making room for chat")
        expect(page.locator("#speed circle").first).to_be_visible()
        expect(page.locator(".request").last.locator("[data-phase=loading]")).to_be_visible()
        expect(page.locator("#advice > *").first).to_be_visible()
        with page.expect_response("**/timeline?since=7d") as week:
            page.get_by_text("7 d", exact=True).click()
        assert week.value.json()["start"] > psutil.Process(daemon.process.pid).create_time() - 60


def test_the_buttons_swap_a_unit_in_and_put_it_to_sleep(browser, daemon):
    with dashboard(browser, daemon) as page:
        card = page.locator(".unit").first
        for button, state in (("Swap in", "ready"), ("Sleep", "asleep")):
            card.get_by_role("button", name=button).click()
            expect(card.locator(".badge")).to_have_text(state)
            assert unit(daemon, HOSTILE)["state"] == state


def test_names_and_log_lines_stay_text_and_fit_a_phone(browser, daemon):
    daemon.post("/control/units/noisy/start", None, ADMIN)
    daemon.post("/control/units/noisy/stop", None, ADMIN)
    with dashboard(browser, daemon, viewport={"width": 360, "height": 740}) as page:
        assert page.locator(".unit h3").first.text_content() == HOSTILE
        for name, line in ((HOSTILE, "listening"), ("noisy", HOSTILE_LINE)):
            page.locator("#log-unit").select_option(value=name)
            expect(page.locator("#log")).to_contain_text(line)
        assert page.locator("main img, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_it_works_under_a_sub_path_of_a_proxy(browser, daemon, tmp_path):
    port, config = free_port(), tmp_path / "nginx.conf"
    config.write_text(NGINX.format(port=port, url=daemon.url))
    with subprocess.Popen([tools.nginx(), "-p", tmp_path, "-c", config, "-e", "stderr"]) as nginx:
        try:
            wait_for(psutil.Process(nginx.pid).net_connections)
            with visit(browser, f"http://127.0.0.1:{port}/llm/") as page:
                enter_key(page, ADMIN_KEY)
                expect(page.locator(".request")).to_have_count(3)
        finally:
            nginx.kill()


def test_advice_comes_with_its_fix(browser, serve, simgpu):
    daemon = serve({"a": llama("-ngl 99 -fa off", tools.tiny_model())}, simgpu(280))
    daemon.chat("a")
    finding = wait_for(lambda: daemon.get("/control/advice").json["findings"])[0]
    with visit(browser, daemon.url) as page:
        for field in ("message", "fix"):
            expect(page.locator("#advice")).to_contain_text(finding[field])


def test_in_the_no_config_form_the_root_stays_with_the_server(new_daemon):
    daemon = new_daemon().start("--", *shlex.split(llama("--port 0")))
    assert "X-Supervisor-Unit" in daemon.get("/").headers
    assert daemon.get("/ui/").status == 200


def test_the_colours_follow_the_system(browser, daemon):
    with visit(browser, daemon.url, color_scheme="dark") as page:
        expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 25)")
        page.emulate_media(color_scheme="light")
        expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")


def test_a_new_daemon_has_empty_states_and_watching_it_wakes_nothing(browser, serve):
    daemon = serve({"a": llama()}, env={"CUDA_VISIBLE_DEVICES": ""})
    with visit(browser, daemon.url) as page:
        expect(page.locator("#requests")).to_have_text("No requests in this range.")
        expect(page.locator("#speed")).to_have_text("Nothing was generated in this range.")
        expect(page.locator("#memory .empty").first).to_be_visible()
        expect(page.locator("#advice > *").first).to_be_visible()
    assert not daemon.events("state")


def test_a_hidden_page_stops_polling(browser, daemon):
    hide = """hidden => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
        return window.calls;
    }"""
    with visit(browser, daemon.url) as page:
        page.clock.install()
        enter_key(page, ADMIN_KEY)
        expect(page.locator(".request")).to_have_count(3)
        page.evaluate(hide, True)
        page.evaluate("() => { const real = fetch; window.calls = 0; fetch = (...a) => (calls++, real(...a)) }")
        page.clock.run_for("10:00")
        assert page.evaluate("calls") == 0
        assert page.evaluate(hide, False) == 4


@pytest.mark.parametrize("since", ["soon", "0", "never", "400d"])
def test_a_bad_range_is_named(daemon, since):
    reply = daemon.get(f"/control/timeline?since={since}", ADMIN)
    assert reply.status == 400
    assert since in reply.error["message"]


def test_only_the_page_is_served_and_its_address_is_relative(daemon):
    assert [daemon.get(path).headers["Location"] for path in ("/", "/ui")] == ["ui/", "ui/"]
    assert "default-src 'none'" in daemon.get("/ui/").headers["Content-Security-Policy"]
    assert daemon.get("/ui/..%2Fdashboard.py").status == 404


def test_a_long_history_is_thinned_and_keeps_its_peak(tmp_path):
    path, seconds = tmp_path / "history", range(36_000)
    assert read_timeline(path, 0, 36_000).requests == []
    with closing(sqlite3.connect(path)) as history, history:
        history.executescript("".join(MIGRATIONS))
        held = {time: 90 if time == 12_345 else 10 for time in seconds}
        history.executemany(
            "INSERT INTO gpu_samples (time, gpu, total_bytes, free_bytes, holders) VALUES (?, 0, 100, ?, ?)",
            [(t, 100 - n, json.dumps([{"name": "a", "kind": "unit", "memory_bytes": n}])) for t, n in held.items()],
        )
        history.executemany(
            "INSERT INTO requests (start_time, unit, completion_tokens, generation_seconds) VALUES (?, 'a', 50, 2)",
            zip(seconds),
        )
    timeline = read_timeline(path, 0, 36_000)
    points = timeline.gpus[0].points
    assert (len(points), len(timeline.requests), timeline.request_count) == (2 * STEPS, MOST_REQUESTS, 36_000)
    assert [point.time for point in points if point.holders[0].memory_bytes == 90] == [12_345]
    assert [point.tokens_per_second for point in timeline.speeds] == [25] * STEPS
