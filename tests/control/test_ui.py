"""The dashboard in real Chromium, against the real daemon on the simulated GPU: getting in, and the page as a whole."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from urllib.parse import unquote

import psutil
import pytest
from playwright.sync_api import expect

from tests.support import tools
from tests.support.browser import PHONE, visit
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
        expect(page.locator("#memory .legend").last).to_contain_text("(outside)")
        expect(page.locator("#memory line.mark.crash").first).to_be_attached()
        page.get_by_text("Crashes (✕) and swaps (⇄)").click()
        expect(page.locator("#marks")).to_contain_text("chat was killed")
        expect(page.locator("#marks")).to_contain_text("went to sleep, making room for chat")
        expect(page.locator("#speed circle").first).to_be_visible()
        expect(page.locator(".request").last.locator("[data-phase=loading]")).to_be_visible()
        expect(page.locator("#advice li").first).to_be_visible()
        with page.expect_response("**/timeline?since=7d") as week:
            page.get_by_text("7 d", exact=True).click()
        assert week.value.json()["start"] > psutil.Process(daemon.process.pid).create_time() - 60
        page.reload()
        expect(page.get_by_label("7 d")).to_be_checked()


def test_the_buttons_load_a_unit_and_put_it_to_sleep(browser, daemon):
    with dashboard(browser, daemon) as page:
        card = page.locator(".unit").first
        for button, state in (("Load", "ready"), ("Sleep", "asleep")):
            card.get_by_role("button", name=button, exact=True).click()
            expect(card.locator(".badge")).to_have_text(state)
            assert unit(daemon, HOSTILE)["state"] == state


def test_names_and_log_lines_stay_text_and_fit_a_phone(browser, daemon):
    daemon.post("/control/units/noisy/start", None, ADMIN)
    daemon.post("/control/units/noisy/stop", None, ADMIN)
    with dashboard(browser, daemon, **PHONE) as page:
        assert page.locator(".unit h3").first.text_content() == HOSTILE
        for name, line in ((HOSTILE, "listening"), ("noisy", HOSTILE_LINE)):
            page.get_by_label("Unit whose log is shown").select_option(value=name)
            expect(page.locator("#log")).to_contain_text(line)
        assert page.locator("main img, main script").count() == 0
        assert page.locator(".unit h3").first.evaluate("name => name.scrollWidth <= name.clientWidth")


def test_the_example_runs_as_it_is_copied(browser, serve):
    daemon = serve({'it\'s "$(x)" `y`': llama()}, server={"api_keys": [USER_KEY], "admin_keys": [ADMIN_KEY]})
    with visit(browser, daemon.url, permissions=["clipboard-read"]) as page:
        enter_key(page, ADMIN_KEY)
        page.get_by_role("button", name="Copy").click()
        copied = page.evaluate("navigator.clipboard.readText()")
    env = {"PATH": os.environ["PATH"], "LLAMA_API_KEY": USER_KEY}
    assert json.loads(subprocess.check_output(["sh", "-c", copied], env=env))["choices"]


def test_the_link_to_a_units_own_page_reaches_its_server(browser, serve):
    daemon = serve({HOSTILE: llama(), "other": llama()})
    with visit(browser, daemon.url) as page:
        link = page.locator(".unit").first.get_by_role("link", name="Its own page").evaluate("link => link.href")
    assert unquote(daemon.get(link.removeprefix(daemon.url)).headers["X-Supervisor-Unit"]) == HOSTILE


@pytest.mark.parametrize("form", ["config", "command"])
def test_with_no_admin_key_the_page_says_what_to_do_instead(browser, new_daemon, form):
    daemon = new_daemon().configure({"a": llama()}, {"api_keys": [USER_KEY]})
    daemon.start(*(["--", *shlex.split(llama(f"--port 0 --api-key {USER_KEY}"))] if form == "command" else []))
    with visit(browser, daemon.url, "/ui") as page:
        expect(page.locator("#login")).to_contain_text("supervisorctl top")
        expect(page.locator("#login")).to_contain_text("--api-key is for" if form == "command" else "add admin_keys")
        expect(page.get_by_label("Admin key")).to_have_count(0)
        if form == "config":
            daemon.configure({"a": llama()}, {"api_keys": [USER_KEY], "admin_keys": [ADMIN_KEY]})
            assert daemon.ctl("reload").returncode == 0
            enter_key(page, ADMIN_KEY)
            expect(page.locator(".unit")).to_have_count(1)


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
            expect(page.locator("#advice")).to_contain_text(finding[field].replace("`", ""))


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
        expect(page.locator("#requests")).to_contain_text("No requests in this range.")
        expect(page.locator("#speed")).to_contain_text("Nothing was generated in this range.")
        expect(page.locator("#memory .empty").first).to_be_visible()
        expect(page.locator("#advice")).not_to_contain_text("Loading")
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
        page.evaluate(
            "() => { const real = fetch; window.calls = []; fetch = (...a) => (calls.push(a[0]), real(...a)) }"
        )
        page.clock.run_for("10:00")
        assert page.evaluate("calls") == []
        assert {"../control/status", "../control/advice"} < set(page.evaluate(hide, False))


@pytest.mark.parametrize("since", ["soon", "0", "never", "400d"])
def test_a_bad_range_is_named(daemon, since):
    reply = daemon.get(f"/control/timeline?since={since}", ADMIN)
    assert reply.status == 400
    assert since in reply.error["message"]


def test_only_the_page_is_served_and_its_address_is_relative(daemon):
    assert [daemon.get(path).headers["Location"] for path in ("/", "/ui")] == ["ui/", "ui/"]
    assert "default-src 'none'" in daemon.get("/ui/").headers["Content-Security-Policy"]
    assert daemon.get("/ui/..%2Fdashboard.py").status == 404
