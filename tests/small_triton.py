"""Triton kernels with small tiles, which are quick to compile."""

import by_hand
import pytest
import support

from tilefarm.codegen import triton
from tilefarm.codegen.space import Space

needs_triton = pytest.mark.skipif(not triton.version(), reason="needs tilefarm[triton]")
SMALL = {"warps": 2, "block_m": 32, "block_n": 32, "block_k": 32, "stages": 2, "group_m": 4}


def small(dispatch, target, **changes):
    """A config with tiles that are quick to compile, and of which a small launch has several."""
    given = {name: [value] for name, value in (SMALL | changes).items()}
    (family,) = triton.templates(dispatch, support.target(target))
    space = Space([family], by_hand.launch(50), given)
    config = space.assemble(lambda name: space.values()[name][0])
    assert config in space
    return family, config


def built(dispatch, target, **changes):
    return triton.build(dispatch, support.target(target), small(dispatch, target, **changes)[1])
