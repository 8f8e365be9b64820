"""Chromium, for timing and testing the report."""

import contextlib
import os
import shutil

from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync", "--no-proxy-server"]
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextlib.contextmanager
def chromium():
    """Headless, and unable to look up any host. Only root goes without the sandbox."""
    with sync_playwright() as playwright:
        sandbox = os.geteuid() != 0
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=FLAGS, chromium_sandbox=sandbox
        )


def drawn(page) -> None:
    """Waits for every table and chart."""
    page.wait_for_selector('body[data-shown]:not([aria-busy="true"])')
