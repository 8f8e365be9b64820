"""Where a program's time goes: one run of it under IREE's own device statistics."""

import importlib.util
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilefarm.codegen import dtypes
from tilefarm.errors import TilefarmError
from tilefarm.workers import runtime
from tilefarm.workers.device import DeviceInfo

_ROW = re.compile(r"^ +\w+ (\S+) +count=(\d+) total=([\d.]+) (\w+)", re.M)
_MICROSECONDS = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}


@dataclass(frozen=True)
class Usage:
    calls: int
    total_us: float


def _argument(value: runtime.Input, path: Path) -> str:
    if not isinstance(value, np.ndarray):
        return f"--input={value}"
    value.tofile(path)  # Raw bytes, for a .npy file cannot hold bf16.
    dtype = next(name for name, kind in dtypes.NUMPY.items() if kind == value.dtype)
    return f"--input={''.join(f'{n}x' for n in value.shape)}{dtype}=@{path.name}"


def profile(module: bytes, call: runtime.Invocation, info: DeviceInfo) -> dict[str, Usage]:
    """By dispatch. It is a first run, so it includes page faults and cold caches."""
    spec = importlib.util.find_spec("iree._runtime_libs")
    if not spec or not spec.origin:
        raise TilefarmError("the package iree-base-runtime is missing")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "m.vmfb").write_bytes(module)
        for i, data in enumerate(call.parameters.values()):
            Path(folder, f"{i}.irpa").write_bytes(data)
        command = [
            str(Path(spec.origin).with_name("iree-run-module")),
            *(
                "--module=m.vmfb",
                f"--device={runtime.uris(info)[0]}",
                f"--function={call.function}",
            ),
            *(_argument(x, Path(folder, f"{i}.bin")) for i, x in enumerate(call.values)),
            *(f"--parameters={scope}={i}.irpa" for i, scope in enumerate(call.parameters)),
            *("--output=", "--print_device_statistics=true"),
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    rows = _ROW.findall(done.stdout + done.stderr)
    if done.returncode or not rows:
        raise TilefarmError(f"iree-run-module gave no statistics: {done.stderr.strip()[:300]}")
    return {name: Usage(int(n), float(t) * _MICROSECONDS[unit]) for name, n, t, unit in rows}
