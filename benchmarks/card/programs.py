"""Runs the packed programs in IREE's runtime, beside their untuned builds and beside PyTorch."""

import json
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from card import encoder
from card.rows import SCALARS, read_program
from card.table import call, find_card
from tilefarm.errors import TilefarmError
from tilefarm.workers.child import Child
from tilefarm.workers.devices.base import DeviceInfo
from tilefarm.workers.iree import build_comparison, runtime
from tilefarm.workers.timing import clock, sampling

_NARROWEST = {"linear": "f16", "attention": "f16", "softmax": "f32"}
SLOW_BASELINES = [("linear", 4096), ("attention", 2048)]  # IREE takes too long over these.


def _compare_row(folder: Path, name: str, size: int, info: DeviceInfo) -> dict[str, Any]:
    program = read_program(folder / f"{name}.json")
    inputs = [
        runtime.Generated(a.dtype, tuple(n or size for n in a.shape)) if a.shape else scalar
        for a, scalar in zip(program.arguments, [size, *SCALARS], strict=False)
    ]
    builds = [(folder / f"{stem}.vmfb").read_bytes() for stem in (name, f"{name}-{size}")]
    invocation = build_comparison.Invocation(program.function, inputs)
    (found,) = build_comparison.compare(*builds, _NARROWEST.get(name, ""), invocation, info)
    return {**vars(found), "speedup": str(found.speedup)}


def _torch_builds(model: encoder.Encoder) -> tuple[np.ndarray, dict[str, Callable[[], Any]]]:
    """The output in f32, and calls that wait for their result, as IREE's do."""
    import torch

    torch.set_grad_enabled(False)
    given = {name: torch.from_numpy(x).cuda() for name, x in encoder.inputs(model).items()}
    exact = encoder.in_torch(model, {name: x.float() for name, x in given.items()})

    def waited(function: Callable[..., Any]) -> Any:
        result = function(model, given)
        torch.cuda.synchronize()
        return result

    builds = {"torch": encoder.in_torch, "torch.compile": torch.compile(encoder.in_torch)}
    return exact.cpu().numpy(), {name: partial(waited, each) for name, each in builds.items()}


def _compare_model(folder: Path, small: bool, info: DeviceInfo) -> dict[str, Any]:
    """Each build's time, and its error as a share of the output's norm."""
    model, uri = encoder.sized(small), runtime.uris(info)[0]
    invocation = build_comparison.Invocation("main_graph", list(encoder.inputs(model).values()))
    files = {"untuned": "model.vmfb", "tuned": "model-tuned.vmfb"}
    modules = {
        k: runtime.Module((folder / f).read_bytes(), invocation, uri) for k, f in files.items()
    }
    outputs = {name: module.outputs()[0] for name, module in modules.items()}
    timers, exact = {name: module.time for name, module in modules.items()}, outputs["untuned"]
    if find_spec("torch"):
        exact, builds = _torch_builds(model)
        outputs |= {name: build().cpu().numpy() for name, build in builds.items()}
        timers |= {name: partial(clock.wall_us, build) for name, build in builds.items()}
    samples = dict(zip(timers, sampling.interleave(list(timers.values()), 1), strict=True))
    exact = exact.astype(float)
    return {
        name: {
            "time_us": statistics.median(each),
            "error": float(np.linalg.norm(outputs[name] - exact) / np.linalg.norm(exact)),
            "tuned_against_it": str(sampling.speedup(each, samples["tuned"])),
        }
        for name, each in samples.items()
    }


def _jobs(folder: Path, sizes: dict[str, list[int]], small: bool) -> Iterator[tuple[str, Any]]:
    slow = [("linear", 1)] if small else SLOW_BASELINES  # The fake driver emulates each thread.
    for name, listed in sizes.items():
        for size in (size for size in listed if (name, size) not in slow):
            yield f"{name} {size}", partial(_compare_row, folder, name, size)
    yield "model", partial(_compare_model, folder, small)


def compare(folder: Path, out: Path, sizes: dict[str, list[int]], small: bool) -> bool:
    """Writes programs.json again after each program. False if one failed."""
    info, child, found = find_card(read_program(folder / "linear.json").target.kind), Child(), {}
    for label, job in _jobs(folder, sizes, small):
        try:
            found[label] = call(child, partial(job, info))
        except TilefarmError as error:
            found[label] = str(error)[-1500:]
        print(label, found[label], flush=True)
        (out / "programs.json").write_text(json.dumps(found, indent=1))
    return not any(isinstance(each, str) for each in found.values())
