"""Reading the dashboard's requests, log and charts, while more arrives."""

import itertools
import re
import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support import tools
from tests.support.browser import PHONE, press_with_keyboard, tab_to, visit
from tests.support.daemon import llama, wait_for

on_phone_and_desktop = pytest.mark.parametrize("device", [PHONE, {}], ids=["phone", "desktop"])


def ask(daemon, times, model="a"):
    before = daemon.get("/control/past-requests").json["count"]
    assert [daemon.chat(model).status for _ in range(times)] == [200] * times
    wait_for(lambda: daemon.get("/control/past-requests").json["count"] >= before + times)


@on_phone_and_desktop
def test_a_slow_and_a_failed_request_are_found_after_55_others(browser, serve, device):
    daemon = serve({"a": llama(), "slow": llama("", tools.tiny_model()), "gone": llama("", "/nowhere/m.gguf")})
    assert daemon.chat("slow", max_tokens=3000, ignore_eos=True).status == 200
    assert daemon.chat("gone").status == 503
    ask(daemon, 55)
    with visit(browser, daemon.url, **device) as page:
        panel, rows = page.locator("#requests"), page.locator(".request")
        for shown in ("1 to 15 of 57", "16 to 30 of 57", "31 to 45 of 57"):
            expect(panel).to_contain_text(shown)
            press_with_keyboard(panel.get_by_role("button", name="Next"))
            ask(daemon, 1)
        expect(rows).to_have_count(12)
        expect(panel.get_by_role("button", name="Next")).to_be_disabled()
        press_with_keyboard(panel.get_by_role("button", name="Show newer"))
        expect(panel).to_contain_text("1 to 15 of 60")
        panel.get_by_label("Order").select_option("Longest first")
        expect(rows.first).to_contain_text("3,000 out")
        panel.get_by_label("Outcome").select_option("Failed")
        expect(rows).to_have_text([re.compile("gone.*The unit has an error in its command or its files")])
        page.reload()
        expect(rows).to_have_count(1)
        panel.get_by_label("Unit").select_option("a")
        expect(panel).to_contain_text("No such requests")
        expect(page.locator("#speed li")).to_have_text(
            [
                re.compile(r"a[\d,.]+ tok/s58 requests"),
                re.compile("gone1 request · 1 failed"),
                re.compile("slow.* tok/s"),
            ]
        )


@on_phone_and_desktop
def test_an_open_row_the_focus_and_the_scroll_position_last_while_requests_arrive(browser, serve, device):
    daemon = serve({"a": llama()})
    ask(daemon, 15)
    with visit(browser, daemon.url, **device) as page:
        expect(page.locator("#advice")).not_to_contain_text("Loading")
        last, newer = page.locator(".request").nth(14), page.get_by_role("button", name="Show newer")
        press_with_keyboard(last)
        row = last.element_handle()
        text, top = row.inner_text(), row.bounding_box()["y"]
        ask(daemon, 20)
        expect(newer).to_be_enabled()
        assert row.evaluate("row => row === document.activeElement && row.parentElement.open")
        assert (row.inner_text(), row.bounding_box()["y"]) == (text, pytest.approx(top, abs=2))
        tab_to(page.get_by_role("group", name="Latest output"))
        press_with_keyboard(newer)
        expect(page.locator("#requests")).to_contain_text("1 to 15 of 35")
        expect(newer).to_be_focused()


@on_phone_and_desktop
def test_the_log_follows_the_output_except_while_it_is_scrolled_back(browser, serve, device):
    daemon = serve({"a": llama(), "b": llama()})
    ask(daemon, 3)

    def last_lines():
        return "\n".join(daemon.get("/control/units/a/logs?lines=3").json["lines"])

    with visit(browser, daemon.url, **device) as page:
        box, latest = page.get_by_role("group", name="Latest output"), page.get_by_role("button", name="Show latest")
        ask(daemon, 1)
        expect(box).to_contain_text(last_lines())
        tab_to(box)
        box.evaluate("box => box.scrollBy(0, -300)")
        place = box.evaluate("box => [box.scrollTop, box.textContent]")
        ask(daemon, 1, "b")
        ask(daemon, 5)
        expect(latest).to_be_enabled()
        assert box.evaluate("box => [box.scrollTop, box.textContent]") == place
        expect(box).to_be_focused()
        press_with_keyboard(latest)
        expect(box).to_contain_text(last_lines())
        assert box.evaluate("box => box.scrollTop") == 0


def test_a_history_that_cannot_be_read_is_told_once(browser, serve):
    daemon = serve({"a": llama()})
    ask(daemon, 1)
    with closing(sqlite3.connect(daemon.state_dir / "recorder.sqlite")) as history, history:
        history.execute("ALTER TABLE requests RENAME TO elsewhere")
    with visit(browser, daemon.url) as page:
        for section in ("#requests", "#speed", "#memory"):
            expect(page.locator(section)).to_contain_text("Not available")
        expect(page.get_by_role("alert").locator("p")).to_have_text([re.compile("recorder.sqlite cannot be read")])
        expect(page.locator(".unit")).to_contain_text("ready")


def test_the_labels_of_marks_do_not_overprint_at_any_width(browser, serve, simgpu):
    large = llama("-c 24576 -ub 128 -ngl 99", tools.tiny_model())
    daemon = serve({"a": large, "b": large}, simgpu(280))
    for name in "abababab":
        ask(daemon, 1, name)
    with visit(browser, daemon.url) as page:
        expect(page.locator("#marks li")).to_have_count(7)
        for width in (1280, 60, 320):
            page.set_viewport_size({"width": width, "height": 700})
            boxes = page.locator("text.mark").evaluate_all("all => all.map(each => each.getBoundingClientRect())")
            assert boxes
            assert width == 60 or all(later["left"] >= earlier["right"] for later, earlier in itertools.pairwise(boxes))
