"""One plug-in of each kind, written against `tilefarm.extend` alone."""

import time
from dataclasses import dataclass, replace
from functools import partial

from tilefarm import extend


@dataclass(frozen=True)
class Settings:
    tile: int


class Rows(extend.Template):
    """An elementwise dispatch on a CPU: each workgroup takes `tile` steps of the last loop."""

    name = "rows"
    settings = Settings

    @classmethod
    def of(cls, dispatch, target):
        return None if target.is_gpu or dispatch.reductions else cls(dispatch, target)

    def parameters(self):
        return {"tile": (16, 64, 256)}

    def starts(self, launch):
        return [{"tile": 64}]

    def legal(self, s):
        return True

    def sensible(self, s, extent):
        return True

    def tiles(self, s):
        *outer, last = self.dispatch.loops
        return {**dict.fromkeys(outer, 1), last: s.tile}

    def emit(self, b, s):
        body, last = extend.Body(b, self.dispatch), self.dispatch.loops[-1]
        origin = extend.origins(body, self.tiles(s))
        steps = extend.span(body, last, origin[last], s.tile)
        b.each(0, steps, 1, lambda i: body.at({**origin, last: origin[last] + i}).store_all())


class ScalarRows(Rows):
    name = "scalar_rows"


def build(dispatch, target, config):
    family = ScalarRows(dispatch, target)
    s = family.read(config)
    symbol, geometry = f"scalar_{s.tile}_{dispatch.name}", family.geometry(s)
    b = family.lowering(target, symbol, dispatch.bindings, dispatch.constants, geometry)
    b.config = config
    family.emit(b, s)
    return replace(b.compile(), generator="scalar")


class Scalar(extend.Generator):
    """A generator with one family, which compiles its kernels by itself."""

    def families(self, site, program):
        family = ScalarRows.of(site.dispatch, program.target)
        return [family] if family else []

    def builder(self, site, program, config):
        return partial(build, site.dispatch, program.target, config)


class Formula(extend.Language):
    """One line such as `y = 2 * x`, for 64 floats. It is translated into C."""

    endings = (".formula",)
    target_kinds = ("cpu",)
    templated = True

    def kernels(self, text):
        return ["formula"]

    def version(self, recipe):
        return extend.LANGUAGES["c"].version(recipe)

    def build(self, unit):
        text = f"""void formula(const float *xs, float *ys) {{
          for (int i = 0; i < 64; i++) {{ float x = xs[i], y; {unit.filled}; ys[i] = y; }}
        }}"""
        return extend.build_as("c", text, unit)


class WallclockKernel(extend.Loaded):
    def __init__(self, inner):
        self.inner, self.memory = inner, inner.memory

    def warm_up(self):
        self.inner.warm_up()

    def time(self, launches, cold):
        start = time.perf_counter_ns()
        for _ in range(launches):
            self.inner.warm_up()
        return (time.perf_counter_ns() - start) / 1000 / launches


class WallclockCpu(extend.Device):
    most_launches = 4
    caveat = "timed from Python"

    def __init__(self, cpu):
        self.cpu = cpu

    def load(self, kernel, case):
        return WallclockKernel(self.cpu.load(kernel, case))


class Wallclock(extend.Backend):
    """This machine's CPU once more, timed with the cost of each call from Python left in."""

    kind = "cpu"

    def probe(self):
        (cpu,) = extend.BACKENDS["cpu"].probe()
        return [replace(cpu, card="wall clock", identity="wallclock")]

    def connect(self, info):
        return WallclockCpu(extend.BACKENDS["cpu"].connect(info))
