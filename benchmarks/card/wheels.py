"""Packs the libraries that a bare GPU machine lacks into one small archive.

docs/benchmarks.md lists those that the machine must have itself.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = [
    *("iree-base-runtime", "ray", "optuna", "colorlog", "jiter", "platformdirs", "ruamel.yaml"),
    *("pydantic", "pydantic-core", "annotated-types", "typing-inspection"),
    *("jsonschema", "jsonschema-specifications", "referencing", "rpds-py"),
]
# A sweep uses none of these.
UNUSED = [
    *(f"ray/{name}" for name in ("rllib", "serve", "data", "train", "tune", "llm", "jars", "cpp")),
    *("ray/dashboard/client", "iree/_runtime_libs_tracy", "bin"),
]


def pack(archive: Path, python: str) -> None:
    """For the version `python` on x86-64 Linux, at the versions that CI pins."""
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_17", "2014")]
    wanted = [f"--python-version={python}", *platforms, "-c", ROOT / "constraints.txt", *PACKAGES]
    with tempfile.TemporaryDirectory() as site:
        options = ["-q", "--no-deps", "--no-compile", "--only-binary=:all:", f"--target={site}"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *wanted], check=True)
        subprocess.run(["rm", "-rf", *UNUSED], cwd=site, check=True)
        programs = [*Path(site).glob("ray/core/src/ray/*/*"), *Path(site).glob("ray/_raylet*.so")]
        subprocess.run(["strip", *(p for p in programs if p.stat().st_size > 1 << 20)], check=True)
        squeeze = "--use-compress-program=xz --x86 --lzma2=preset=4,dict=128MiB"
        subprocess.run(["tar", "-c", squeeze, "-f", archive, "-C", site, "."], check=True)


def unpack(archive: Path, site: Path) -> None:
    subprocess.run(["tar", "-xJf", archive, "-C", site], check=True)
