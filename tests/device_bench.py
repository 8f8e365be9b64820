"""A device in a child process, and a small matmul to try on it. None of it needs IREE."""

import pickle
import statistics
from functools import partial

import support

from tilefarm.codegen import expr, native
from tilefarm.codegen.dispatch import Buffer, Dispatch, Launch, Store
from tilefarm.codegen.expr import Expr, const
from tilefarm.codegen.native import specimens
from tilefarm.workers import jobs
from tilefarm.workers.checking import case
from tilefarm.workers.child import Child
from tilefarm.workers.iree import runtime

N, K = 72, 96


def matmul(shift=0, scale=1.0):
    """Rows and the output's offset arrive as constants. `shift` moves the output by elements."""
    rows, offset = (expr.cast("extui", Expr("constant", "i32", attr=i), "i64") for i in (0, 1))
    rows = Expr("workload", "i64", [rows], 0)
    m, n, k = expr.loop(0, rows), expr.loop(1, const(N)), expr.loop(2, const(K))
    a, b = (Expr("load", "f16", [index], i) for i, index in enumerate([m * K + k, k * N + n]))
    total = Expr(
        "reduce", "f32", [k, expr.cast("extf", a, "f32") * expr.cast("extf", b, "f32")], "addf"
    )
    buffers = (
        Buffer(0, const(0), rows * K, "f16", 64),
        Buffer(1, const(0), const(K * N), "f16", 64),
        Buffer(2, offset, rows * N, "f32", 64),
    )
    return Dispatch("mat$mul", 3, 2, buffers, (m, n), (Store(2, m * N + n + shift, total * scale),))


def problem(rows=37, cold=False):
    return jobs.Problem(matmul(), Launch((rows, 8192), (rows,)), cold)


class Bench:
    def __init__(self, kind):
        self.child = Child()
        devices, reasons = self.call(partial(jobs.probe, [kind]))
        self.info, self.reason = next(iter(devices), None), reasons.get(kind, "none found")

    def call(self, job):
        return pickle.loads(self.child.run(pickle.dumps(job), 300))

    def kernels(self, dispatch, count=1):
        configs = support.configs(dispatch, self.info.target.name, problem().launch, count)
        return [native.build(dispatch, self.info.target, config) for config in configs]

    def measure(self, kernel, on=None):
        return self.call(partial(jobs.measure, kernel, on or problem(), None, 60, self.info))

    def specimen(self, template):
        """A kernel of this template, and the problem that it solves."""
        found = specimens.specimens(self.info.target)[template]
        kernel = native.build(found.dispatch, self.info.target, found.config)
        return kernel, jobs.Problem(found.dispatch, Launch())


def outputs(module, call, info):
    return runtime.Module(module, call, runtime.uris(info)[0]).outputs()


def median_us(kernel, on, launches, cold, info):
    loaded = jobs.connect(info).load(kernel, case.cases(on.dispatch, on.launch)[0])
    loaded.warm_up()
    return statistics.median(loaded.time(launches, cold) for _ in range(25))
