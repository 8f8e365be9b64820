"""What the speed table runs in a device's process."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from tilefarm.codegen.kernel import Kernel
from tilefarm.workers import jobs, vendor
from tilefarm.workers.checking import case
from tilefarm.workers.checking.reference import Expected
from tilefarm.workers.devices.base import DeviceInfo, LaunchRefused
from tilefarm.workers.timing import sampling

SAMPLED = 1 << 16  # outputs that each trial is checked on


def _cases(problem: jobs.Problem) -> list[case.Case]:
    return case.cases(problem.dispatch, problem.launch, True)


@functools.cache
def _sample(problem: jobs.Problem) -> list[Expected]:
    parts, rng = _cases(problem)[0].expected, np.random.default_rng(0)
    picks = ((part, rng.integers(len(part.index), size=SAMPLED // len(parts))) for part in parts)
    return [Expected(p.buffer, p.index[at], p.value[at], p.error[at]) for p, at in picks]


def prepare(problem: jobs.Problem, info: DeviceInfo) -> None:
    """Make the inputs and their reference, which needs no turn on the card."""
    _sample(problem)
    jobs.connect(info).memory(_cases(problem)[0])
    if find_spec("torch"):
        import torch  # noqa: F401  It takes seconds.


def calibrate(info: DeviceInfo) -> dict[str, float]:
    return vars(jobs.connect(info).timer.calibration)


def screen(
    kernel: Kernel, problem: jobs.Problem, best_us: float | None, info: DeviceInfo
) -> jobs.Outcome:
    """A trial that spares the card's time: it loads ptxas's cubin, and checks a sample."""
    example, gpu = _cases(problem)[0], jobs.connect(info)
    written = {example.regions[buffer].binding for buffer in problem.dispatch.written}
    try:
        loaded = gpu.load(replace(kernel, precompiled=bool(kernel.cubin)), example)
        loaded.memory.reset(sorted(written))
        loaded.warm_up()
    except LaunchRefused as error:
        return jobs.Outcome("invalid", str(error))
    after = [np.empty_like(image) for image in example.images]
    for binding in written:
        gpu.driver.download(after[binding], loaded.memory.blocks[binding])
    for part in _sample(problem):
        got = example.view(after, part.buffer)[part.index]
        if not (right := case.agrees(got, part, None, problem.slack(kernel))).all():
            return jobs.Outcome("wrong_result", f"{(~right).sum()} of {len(right)} are wrong")
    return jobs.Outcome("ok", "", sampling.screen(lambda n: loaded.time(n, True), 1, best_us)[0])


def check(kernel: Kernel, problem: jobs.Problem, info: DeviceInfo) -> None:
    """The whole check, of the code that the driver makes of the kernel's PTX."""
    for example in _cases(problem):
        example.check(jobs.connect(info).load(kernel, example).run())


def _torch_peers(name: str, size: int) -> dict[str, Callable[[], object]]:
    """`copy` moves as many bytes as the row's dispatch does."""
    import torch
    from torch.nn import functional

    def normal(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=dtype)

    if name == "linear":
        x, w, bias = normal(size, 3584), normal(3584, 3584), normal(3584)
        return {"torch": lambda: torch.addmm(bias, x, w)}
    if name == "attention":
        q, k, v = (normal(1, 32, size, 128) for _ in range(3))
        return {"torch": lambda: functional.scaled_dot_product_attention(q, k, v)}
    if name == "softmax":
        x, y = (normal(size, 1024, dtype=torch.float32) for _ in range(2))
        return {"torch": lambda: x.softmax(1), "copy": lambda: y.copy_(x)}
    x = torch.randint(0, 2, (2**26,), device="cuda")
    return {"torch": (lambda: x != 0) if name == "nonzero" else (lambda: x.fill_(7))}


def race(
    kernels: dict[str, Kernel], row: tuple[str, int], problem: jobs.Problem, info: DeviceInfo
) -> tuple[dict[str, Sequence[float]], str]:
    """Samples of the kernels, the vendor's BLAS and PyTorch, by one timer in the same rounds.

    With them comes what the BLAS says of itself.
    """
    gpu, example = jobs.connect(info), _cases(problem)[0]
    loaded = {label: gpu.load(kernel, example) for label, kernel in kernels.items()}
    launches = {label: each.launch for label, each in loaded.items()}
    if find_spec("torch"):
        import torch

        torch.cuda.set_stream(torch.cuda.ExternalStream(int(gpu.driver.stream)))
        launches |= _torch_peers(*row)
    for launch in [*launches.values()] * 3:
        launch()
    gpu.driver.synchronize()
    timers = {label: functools.partial(gpu.time, x, cold=True) for label, x in launches.items()}
    library, timer = vendor.entrant(problem, info)
    timers |= {"blas": timer} if timer else {}
    samples = sampling.interleave(list(timers.values()), 1, 100_000)
    return dict(zip(timers, samples, strict=True)), library.message


def median(outcome: jobs.Outcome) -> float | None:
    return statistics.median(outcome.samples_us) if outcome.samples_us else None
