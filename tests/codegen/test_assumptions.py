"""Every GPU template, at the edges of what IREE guarantees. See docs/launches.md."""

import math
import mmap
from dataclasses import replace

import numpy as np
import programs
import pytest
import support

from tilefarm.codegen import dtypes, native
from tilefarm.codegen.expr import const
from tilefarm.workers.checking import case
from tilefarm.workers.emulator.cluster import Span
from tilefarm.workers.emulator.machine import Emulator

TARGET = "cuda:sm_90"
MAP_NORESERVE = 0x4000
PROGRAMS = {
    "matmul": programs.matmul("?", 64, 64, "f16"),
    "softmax": programs.softmax("?", 64),
    "transpose": programs.transpose("?", 64),
}


def first_guesses(dispatch, launch):
    target = support.target(TARGET)
    configs = native.space(dispatch, target, launch).starts()
    return {c["template"]: native.build(dispatch, target, c) for c in reversed(configs)}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("moved", ["read", "written"])
def test_a_buffer_may_start_at_any_element(name, moved):
    site = support.extract(PROGRAMS[name], TARGET).sites[0]
    buffers = list(site.dispatch.buffers)
    for i in getattr(site.dispatch, moved):
        size = dtypes.size_of(buffers[i].dtype)
        buffers[i] = replace(buffers[i], offset=const(size), alignment=size)
    dispatch, launch = replace(site.dispatch, buffers=tuple(buffers)), support.launch_of(site, 67)
    kernels = first_guesses(dispatch, launch)
    assert kernels
    for kernel in kernels.values():
        support.check_case(kernel, case.cases(dispatch, launch)[0], TARGET)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_last_workgroup_reaches_past_four_billion_elements(name):
    """Memory is mapped but not touched. Only the last rows of the large input are not zero."""
    site = support.extract(PROGRAMS[name], TARGET).sites[0]
    dispatch, launch = site.dispatch, support.launch_of(site, 2**26 + 2**16)
    tail, ran = 2**16 * 64, []
    for template, kernel in first_guesses(dispatch, launch).items():
        emulator, grid = Emulator.of(kernel), kernel.geometry.grid(launch)
        if math.prod(grid) < 2**16:  # Its workgroups take tile after tile, for far too long.
            continue
        arrays, bases, spans = [], [0] * dispatch.bindings, []
        for buffer, region in zip(dispatch.buffers, case.regions(dispatch, launch), strict=True):
            memory = mmap.mmap(-1, region.size, mmap.MAP_PRIVATE | MAP_NORESERVE)
            arrays.append(array := np.frombuffer(memory, dtypes.NUMPY[buffer.dtype]))
            bases[region.binding] = array.ctypes.data
            spans.append(Span(array.ctypes.data, region.size, region.written))
            if not region.written and (name, len(array)) != ("matmul", 64):  # not the bias
                array[-tail:] = 1
        last = math.prod(grid) // emulator.translation.cluster - 1
        arguments, size = [*bases, *kernel.words(launch)], kernel.geometry.workgroup_size
        emulator.launch(grid, size, arguments, spans, [last], kernel.dynamic_shared_bytes)
        (output,) = (arrays[i] for i in dispatch.written)
        assert len(output) > 2**32
        assert output[-tail:].any(), template
        ran.append(template)
    assert ran
