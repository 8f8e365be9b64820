"""Times `tilefarm report` on made-up runs of 100,000 trials, and Chromium on the result.

python benchmarks/report_speed.py [--trials N] [--repeats N]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import synthetic
from browser import chromium, drawn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    trials, repeats = vars(parser.parse_args()).values()
    print(f"{trials:,} trials; medians of {repeats}\nstudies  command (s)  page (s)  file (MB)")
    with tempfile.TemporaryDirectory() as scratch, chromium() as started:
        for studies in (1, 100):
            run = synthetic.write(Path(scratch, f"{studies}"), trials // studies, studies, {"A": 1})
            out, writing, showing = run / "report.html", [], []
            for _ in range(repeats):
                start = time.perf_counter()
                command = [sys.executable, "-m", "tilefarm", "report", run, "-o", out]
                subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
                writing.append(time.perf_counter() - start)
                with started.new_page() as page:
                    page.set_default_timeout(120_000)
                    start = time.perf_counter()
                    page.goto(out.as_uri())
                    drawn(page)
                    showing.append(time.perf_counter() - start)
            command_s, page_s = statistics.median(writing), statistics.median(showing)
            print(f"{studies:7}  {command_s:11.2f}  {page_s:8.2f}  {out.stat().st_size / 1e6:9.1f}")


if __name__ == "__main__":
    main()
