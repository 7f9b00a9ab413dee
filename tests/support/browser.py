"""The machine's own Chromium: the one that CHROMIUM names, or else the one on PATH."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 60_000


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
def visit(browser, url, **options):
    """A page in a fresh profile. It may log no error but a refused request, and may ask no other host."""
    errors, asked = [], []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: asked.append(request.url))
        page.goto(url)
        yield page
    assert [error for error in errors if "status of 401" not in error and "status of 403" not in error] == []
    assert [address for address in asked if not address.startswith(url)] == []
