"""Times `tilefarm report` on made-up runs of 100,000 trials, and Chromium on the result.

python benchmarks/report_speed.py [--trials N] [--repeats N]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from rigs import synthetic
from rigs.browser import chromium, drawn, undisturbed_seconds


def seconds(run: Path, out: Path) -> dict[str, float]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "tilefarm", "report", run, "-o", out]
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    taken = {"writing": time.perf_counter() - start}
    taken["first tables"], taken["every chart"] = undisturbed_seconds(out)
    with chromium() as started, started.new_page() as page:
        page.set_default_timeout(120_000)
        start = time.perf_counter()
        page.goto(out.as_uri())
        drawn(page)
        return taken | {"under Playwright": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=7)
    trials, repeats = vars(parser.parse_args()).values()
    with tempfile.TemporaryDirectory() as scratch:
        for studies in (1, 100):
            run = synthetic.write(Path(scratch, f"{studies}"), trials // studies, studies, {"A": 1})
            out = run / "report.html"
            table = pd.DataFrame(seconds(run, out) for _ in range(repeats))
            print(f"{studies} studies, {out.stat().st_size / 1e6:.1f} MB; in seconds:")
            print(table.agg(["min", "median", "max"]).round(1), flush=True)


if __name__ == "__main__":
    main()
