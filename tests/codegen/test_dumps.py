"""Our kernels beside one that IREE made for a real model."""

import numpy as np
import support
from card import dumps

from tilefarm.codegen import native
from tilefarm.workers import emulator
from tilefarm.workers.checking import case
from tilefarm.workers.emulator import traffic

TARGET = support.target("cuda:sm_90")
WEIGHTS = 1  # the binding


def test_ours_agrees_with_the_dumped_matmul_and_fetches_each_weight_once():
    text = support.seed(3)
    (site,) = support.extract(support.example("linear")).sites
    launch = support.launch_of(site, 1)
    space = native.space(site.dispatch, TARGET, launch, {"template": ["reduce"]})
    ours = (native.build(site.dispatch, TARGET, space.starts()[0]), site.dispatch, launch)
    theirs = (dumps.linear(text, TARGET.chip, launch), site.dispatch, launch)

    outputs, ratios = [], []
    for (kernel, dispatch, its_launch), workgroups in ((ours, range(4)), (theirs, range(64))):
        example = case.cases(dispatch, its_launch)[0]
        emulation = emulator.Emulation(emulator.Emulator(kernel.llvm, 32), kernel, example)
        emulation.run(workgroups)
        outputs.append(example.view(emulation.memory, dispatch.stores[0].buffer)[:64].astype(float))
        counts = traffic.measure(kernel, dispatch, its_launch)
        ratios.append(counts.fetched[WEIGHTS] / counts.used[WEIGHTS])
    np.testing.assert_allclose(*outputs, rtol=2e-3, atol=2e-3, equal_nan=False)
    assert ratios == [1, 16]
