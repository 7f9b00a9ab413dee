"""The machine's own Chromium: the one that CHROMIUM names, or else the one on PATH."""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 60_000
MOST_TABS = 200
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True}


@contextmanager
def chromium():
    name = os.environ.get("CHROMIUM", "chromium")
    if not (program := shutil.which(name)):
        give_up = pytest.fail if "CI" in os.environ else pytest.skip
        give_up(f"{name} was not found; install Chromium, or name it with CHROMIUM=/path/to/it")
    # With --quick, this is where the test is skipped. Inside Playwright, a skip would leave its event loop running.
    subprocess.run([program, "--version"], check=True)
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@contextmanager
def visit(browser, url, path="", **options):
    """A page in a fresh profile. It may log no error but a failed request, ask no other host, nor scroll sideways."""
    errors, asked = [], []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: asked.append(request.url))
        page.goto(url + path)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    assert [error for error in errors if not re.search(r"status of (401|403|409|422|503)|net::ERR_", error)] == []
    assert [address for address in asked if not address.startswith(url)] == []


def tab_to(target):
    """Presses Tab until the target has the focus."""
    expect(target).to_be_visible()
    for _ in range(MOST_TABS):
        if target.evaluate("element => element === document.activeElement"):
            return
        target.page.keyboard.press("Tab")
    pytest.fail(f"Tab never reaches {target}")


def press_with_keyboard(target):
    expect(target).to_be_enabled()
    tab_to(target)
    target.page.keyboard.press("Enter")
