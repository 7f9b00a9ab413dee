"""Running the machine from the dashboard, on a simulated card of 700 MiB."""

import os
import re
import signal
from contextlib import ExitStack, closing
from dataclasses import dataclass

import pytest
from playwright.sync_api import Locator, Page, expect

from tests.runtime.test_downloads import FILE, fetched
from tests.support import tools
from tests.support.browser import PHONE, press_with_keyboard, visit
from tests.support.daemon import chat_body, llama
from tests.support.hub import Hub


@dataclass
class Dashboard:
    page: Page
    activate: callable

    def card(self, name):
        return self.page.get_by_role("article", name=name, exact=True)

    def press(self, label, within=None):
        self.activate((within or self.page).get_by_role("button", name=label, exact=True))

    def until(self, name, state):
        expect(self.card(name).locator(".badge")).to_have_text(state)

    def load(self, name):
        self.press("Load", self.card(name))
        self.until(name, "ready")


@pytest.fixture
def open_dashboard(request, browser, serve):
    """On a phone, or with `by_touch_and_by_keyboard` also on a desktop with no mouse. Closes before the daemons do."""
    has_keyboard = getattr(request, "param", "") == "keyboard"
    options, activate = ({}, press_with_keyboard) if has_keyboard else (PHONE, Locator.tap)
    with ExitStack() as pages:
        yield lambda daemon: Dashboard(pages.enter_context(visit(browser, daemon.url, **options)), activate)


by_touch_and_by_keyboard = pytest.mark.parametrize("open_dashboard", ["touch", "keyboard"], indirect=True)


def taking(context, flags=""):
    """8,192 tokens take about 100 MiB of the GPU, and 65,536 about 560."""
    return llama(f"-c {context} -ub 128 -ngl 99 {flags}", tools.tiny_model())


def test_a_fresh_daemon_shows_how_to_connect_what_fits_and_what_is_missing(open_dashboard, serve, simgpu):
    units = {"gone": llama("", "/nowhere/m.gguf"), "a": {"command": taking(8192), "aliases": ["gpt-4o"]}}
    units |= {"b": taking(8192), "huge": taking(131072)}
    daemon = serve(units, simgpu(700), pools={"any": {"units": ["a", "b"], "prefer": "loaded"}})
    board = open_dashboard(daemon)
    for text in (f"{daemon.url}/v1", "a or gpt-4o", "any is a pool of a and b", '{"model":"a",'):
        expect(board.page.locator("#connect")).to_contain_text(text)
    expect(board.card("gone")).to_contain_text("The file /nowhere/m.gguf does not exist")
    for text in ("a + b", re.compile(r"huge is \d+ MiB too large as written. It would fit with -c \d+")):
        expect(board.page.locator("#plan")).to_contain_text(text)
    expect(board.page.locator("#memory")).to_contain_text("0 MiB of 700 MiB in use")
    assert not daemon.events("state")


@by_touch_and_by_keyboard
def test_a_stream_shows_its_progress_and_who_waits_for_it_and_can_be_cancelled(open_dashboard, serve, simgpu):
    daemon = serve({"a": taking(65536), "b": taking(65536)}, simgpu(700))
    board = open_dashboard(daemon)
    with daemon.busy("a") as stream, daemon.unanswered("POST", "/v1/chat/completions", chat_body("b")):
        rows = board.page.locator("#running li")
        expect(rows.first).to_contain_text(re.compile(r"a · [\d.]+ m?s · has written [\d,]+ tokens"))
        expect(rows.last).to_contain_text("waits for the work on a")
        board.press("Cancel request 1")
        assert b'"code":"cancelled"' in stream.read()
        board.until("b", "ready")
    expect(board.page.locator("#running")).to_contain_text("No request is running")


@by_touch_and_by_keyboard
def test_running_out_of_memory_is_explained_also_after_a_restart_and_can_be_reset(open_dashboard, serve, simgpu):
    daemon = serve({"a": llama("-c 8192 -b 4096 -ub 4096 -fa off -ngl 99", tools.tiny_model())}, simgpu(700))
    board = open_dashboard(daemon)
    said = re.compile(r"Ran out of GPU memory; -ub lowered from 4096 to \d+\..*cudaMalloc failed: out of memory", re.S)
    board.load("a")
    expect(board.card("a")).to_contain_text(said)
    expect(board.card("a").locator("pre")).to_be_visible()
    expect(board.page.locator("#log")).to_contain_text("cudaMalloc failed")

    daemon.amend(listen=f"127.0.0.1:{daemon.port}")
    daemon.stop()
    daemon.start()
    board.page.reload()
    board.until("a", "asleep")
    expect(board.card("a")).to_contain_text(said)
    expect(board.page.locator("#crash-output")).to_contain_text("cudaMalloc failed")
    board.press("Reset")
    expect(board.card("a").locator(".notice")).to_have_count(0)
    assert not daemon.unit("a")["profile"]["reduced"]


@by_touch_and_by_keyboard
def test_units_that_fit_stay_together_and_a_warning_names_who_would_go(open_dashboard, serve, simgpu):
    daemon = serve({"a": taking(32768), "b": taking(4096), "large": taking(49152)}, simgpu(700))
    board = open_dashboard(daemon)
    board.load("a")
    expect(board.card("large").locator(".eviction")).to_have_text("Loading it takes the GPU from a.")
    expect(board.card("b").locator(".eviction")).to_have_count(0)
    board.load("b")
    assert daemon.unit("a")["state"] == "ready"
    board.load("large")
    assert [daemon.unit(name)["state"] for name in "ab"] == ["asleep", "ready"]

    board.page.get_by_text("7 d", exact=True).click()
    board.press("Sleep all units")
    expect(board.page.locator("#memory")).to_contain_text(" 0 MiB of 700 MiB in use")


@by_touch_and_by_keyboard
def test_a_lease_is_shown_and_ended_and_the_error_that_it_caused_goes(open_dashboard, serve, simgpu):
    daemon = serve({"a": taking(49152)}, simgpu(700))
    daemon.post("/control/leases", {"memory": "400MiB", "ttl": "1h", "note": "a <b>render</b>"})
    board = open_dashboard(daemon)
    for text in ("400 MiB reserved", "Lease of 400 MiB of GPU 0: a <b>render</b>"):
        expect(board.page.locator("#memory")).to_contain_text(text)
    expect(board.card("a")).to_contain_text("Loading it has to wait for lease")
    board.activate(board.card("a").locator("summary"))
    board.press("Load alone")
    expect(board.card("a").get_by_role("alert")).to_contain_text("no room for a")
    board.press("End lease")
    expect(board.page.locator("#leases li")).to_have_count(0)
    expect(board.card("a").get_by_role("alert")).to_have_count(0)

    board.load("a")
    board.press("Keep free for 2 h")
    expect(board.page.locator("#leases")).to_contain_text("Lease of all of GPU 0")
    board.until("a", "asleep")


def test_loads_that_wait_for_a_lease_do_not_keep_it_from_being_ended(open_dashboard, serve, simgpu):
    daemon = serve(dict.fromkeys("abcdefg", taking(1024)), simgpu(700))
    daemon.post("/control/leases", {"ttl": "1h"})
    board = open_dashboard(daemon)
    for name in "abcdefg":
        board.press("Load", board.card(name))
        expect(board.card(name)).to_contain_text("Waits for lease")
    board.press("End lease")
    expect(board.page.locator(".unit .badge")).to_have_text(["ready"] * 7)
    expect(board.page.get_by_role("alert")).to_have_count(0)


def test_a_failed_load_is_told_once_and_no_longer_when_the_unit_is_ready(open_dashboard, serve, tmp_path):
    model = tmp_path / "late.gguf"
    daemon = serve({"a": llama("", model)})
    board = open_dashboard(daemon)
    board.press("Load")
    board.until("a", "failed")
    expect(board.card("a").get_by_role("button", name="Load", exact=True)).to_be_enabled()
    assert board.card("a").inner_text().count("late.gguf") == 1
    model.symlink_to(tools.fast_model())
    assert daemon.act("a", "start").status == 200
    board.until("a", "ready")
    expect(board.card("a").locator(".notice, .problem")).to_have_count(0)


def test_a_daemon_that_hangs_gets_a_warning_and_dimmed_cards_until_it_answers(open_dashboard, serve):
    daemon = serve({"a": llama()})
    board = open_dashboard(daemon)
    board.until("a", "asleep")
    os.kill(daemon.process.pid, signal.SIGSTOP)
    try:
        expect(board.page.get_by_role("alert")).to_contain_text("The daemon does not answer")
        expect(board.page.locator("main")).to_have_css("opacity", "0.45")
        expect(board.page.get_by_role("button", name="Load", exact=True)).to_be_disabled()
    finally:
        os.kill(daemon.process.pid, signal.SIGCONT)
    expect(board.page.get_by_role("alert")).to_have_count(0)
    expect(board.page.locator("main")).to_have_css("opacity", "1")
    daemon.stop()
    expect(board.page.get_by_role("alert")).to_have_text([re.compile("The daemon does not answer")])


def test_an_edited_config_can_be_reloaded_and_a_mistake_in_it_is_named(open_dashboard, serve):
    daemon = serve({"a": llama()})
    board = open_dashboard(daemon)
    daemon.configure({"a": {"command": llama(), "idel": "1m"}})
    board.press("Reload")
    expect(board.page.locator("#reload")).to_contain_text("idel")
    daemon.configure({"a": llama(), "b": llama()})
    board.press("Reload")
    board.until("b", "asleep")
    expect(board.page.locator("#reload")).to_have_count(0)


def test_many_units_have_colours_and_names_of_their_own_and_can_be_searched(open_dashboard, serve):
    names = [f"qwen3.5-35b-a3b-instruct-2507-ud-quantised-{number}" for number in range(12)]
    page = open_dashboard(serve(dict.fromkeys(names, llama()))).page
    expect(page.locator(".unit h3")).to_have_text(names)
    colours = page.locator(".unit .swatch").evaluate_all("all => all.map(each => getComputedStyle(each).background)")
    assert len(set(colours)) == 12
    page.get_by_role("searchbox").press_sequentially("ED-11")
    expect(page.locator(".unit h3")).to_have_text(names[11:])


def test_a_context_beyond_the_models_training_is_explained(open_dashboard, serve):
    board = open_dashboard(serve({"a": llama("-c 16384 -np 1", tools.smol_model())}))
    board.load("a")
    expect(board.card("a")).to_contain_text(
        re.compile(r"8,192 .* not 16,384, because the model is trained for no more")
    )


def test_a_download_has_a_progress_bar(open_dashboard, serve, tmp_path):
    with closing(Hub(tmp_path / "cache")) as hub:
        hub.publish("org/tiny", {FILE: tools.tiny_model().read_bytes()})
        board = open_dashboard(serve({"new": fetched()}, env=hub.env))
        with hub.holding():
            board.press("Load")
            expect(board.card("new")).to_contain_text("org/tiny")
            expect(board.card("new")).to_contain_text(": 1 MiB")
            position = board.card("new").get_by_role("progressbar").evaluate("bar => bar.position")
            assert 0.2 < position <= 0.5 if tools.is_llama_1_0() else position == -1
        board.until("new", "ready")


def test_saved_conversations_are_listed(open_dashboard, serve):
    daemon = serve({"a": llama("", tools.tiny_model())})
    tokens = daemon.chat("a", "hello there " * 300).json["usage"]["prompt_tokens"]
    daemon.act("a", "sleep")
    (saved,) = daemon.get("/control/cache").json["units"][0]["conversations"]
    board = open_dashboard(daemon)
    board.activate(board.page.locator("#cache summary", has_text="a: 1 conversation"))
    assert saved["tokens"] >= tokens
    expect(board.page.locator("#cache").get_by_text(f"{saved['tokens']:,} tokens")).to_be_visible()
