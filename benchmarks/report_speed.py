"""Times `tilefarm report` on made-up runs of 100,000 trials, and Chromium on the result.

python benchmarks/report_speed.py [--trials N] [--repeats N]
"""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import synthetic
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    trials, repeats = vars(parser.parse_args()).values()
    print(f"{trials:,} trials; medians of {repeats}\nstudies  command (s)  page (s)  file (MB)")
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        for studies in (1, 100):
            run = synthetic.write(Path(scratch, f"{studies}"), trials // studies, studies, {"A": 1})
            out, writing, showing = run / "report.html", [], []
            for _ in range(repeats):
                start = time.perf_counter()
                command = [sys.executable, "-m", "tilefarm", "report", run, "-o", out]
                subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
                writing.append(time.perf_counter() - start)
                with browser.new_page() as page:
                    page.set_default_timeout(120_000)
                    start = time.perf_counter()
                    page.goto(out.as_uri())
                    drawn(page)
                    showing.append(time.perf_counter() - start)
            command_s, page_s = statistics.median(writing), statistics.median(showing)
            print(f"{studies:7}  {command_s:11.2f}  {page_s:8.2f}  {out.stat().st_size / 1e6:9.1f}")


if __name__ == "__main__":
    main()
