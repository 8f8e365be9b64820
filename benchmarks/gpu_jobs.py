"""What gpu.py runs in the device's process: a quick timing, PyTorch, Triton and Triton's timer."""

import statistics
from collections.abc import Callable

from tilefarm.codegen.kernel import Kernel
from tilefarm.workers import case, jobs, timing
from tilefarm.workers.device import DeviceInfo, Loaded


def _loaded(kernel: Kernel, problem: jobs.Problem, info: DeviceInfo) -> Loaded:
    loaded = jobs.connect(info).load(kernel, case.cases(problem.dispatch, problem.launch)[0])
    loaded.warm_up()
    return loaded


def unchecked_us(
    kernel: Kernel, problem: jobs.Problem, best_us: float | None, info: DeviceInfo
) -> float:
    """Checking 2^26 outputs takes longer than all else, so only the finalists are checked."""
    loaded = _loaded(kernel, problem, info)
    return statistics.median(timing.screen(lambda n: loaded.time(n, True), 1, best_us)[0])


def _do_bench_us(work: Callable[[], object]) -> float:
    from triton.testing import do_bench

    return 1000 * do_bench(work, return_mode="median")


def ours_by_do_bench_us(kernel: Kernel, problem: jobs.Problem, info: DeviceInfo) -> float:
    import torch

    loaded = _loaded(kernel, problem, info)
    with torch.cuda.stream(torch.cuda.ExternalStream(int(loaded.gpu.driver.stream))):
        return _do_bench_us(loaded.launch)


def peer_us(peer: str, name: str, size: int) -> float:
    """PyTorch's `linear` takes its weights in either layout, and gets the faster of the two."""
    import torch

    def normal(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=dtype) / 8

    if peer == "triton":
        import gpu_triton as functions
    else:
        functions = torch.nn.functional
    if name == "linear":
        x, w, bias = normal(size, 3584), normal(3584, 3584), normal(3584)
        want = (x.float() @ w.float().T + bias).half()
        torch.testing.assert_close(functions.linear(x, w, bias), want, atol=2e-2, rtol=1e-2)
        return min(_do_bench_us(lambda v=v: functions.linear(x, v, bias)) for v in (w, w.T))
    if name == "softmax":
        x = normal(size, 1024, dtype=torch.float32)
        torch.testing.assert_close(functions.softmax(x, 1), x.softmax(1))
        return _do_bench_us(lambda: functions.softmax(x, 1))
    x = torch.randint(0, 2, (size,), device="cuda")
    return _do_bench_us(lambda: x != 0)
