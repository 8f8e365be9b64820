"""Runs a generated Triton kernel in Triton's interpreter, on numpy arrays and with no torch.

That checks the source which we write, and not what Triton's compiler makes of it.
"""

from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from tilefarm.codegen.triton import compiler
from tilefarm.workers.checking import case


class Binding:
    """All that the interpreter needs of a tensor."""

    dtype = tl.int8

    def __init__(self, address):
        self.address = address

    def data_ptr(self):
        return self.address


def _in_place():
    """The interpreter would copy torch's tensors from and to a device."""
    return mock.patch.multiple(
        interpreter.GridExecutor,
        _init_args_hst=lambda self, args, named: (args, named),
        _restore_args_dev=lambda *_: None,
    )


def _maxnum():
    """The interpreter gives NaN for the larger of NaN and a number. Compiled code does not."""
    return mock.patch.multiple(
        interpreter.InterpreterBuilder,
        create_maxnumf=lambda self, a, b: self.binary_op(a, b, np.fmax),
        create_minnumf=lambda self, a, b: self.binary_op(a, b, np.fmin),
    )


def _by_halves(self, blocks):
    """The interpreter's own reduction takes one element at a time."""
    (block,) = blocks
    while block.handle.data.shape[self.axis] > 1:
        halves = np.split(block.handle.data, 2, self.axis)
        block = self.combine_fn.fn(*(self.to_tensor(half, block.dtype) for half in halves))
    return [self.to_tensor(block.handle.data.squeeze(self.axis), block.dtype)]


@mock.patch.object(interpreter.ReduceOps, "generic_reduce", _by_halves)
def check(template, config, launch):
    """Raises WrongResult."""
    settings = template.read(config)
    with triton.knobs.runtime.scope(), _in_place(), _maxnum(), np.errstate(all="ignore"):
        triton.knobs.runtime.interpret = True
        kernel = compiler.load(template.source(settings))
        for each in case.cases(template.dispatch, launch):
            memory = [image.copy() for image in each.images]
            bindings = [
                Binding(m.ctypes.data + at) for m, at in zip(memory, each.origins, strict=True)
            ]
            words = np.array(launch.constants, np.uint32).view(np.int32).tolist()
            kernel[template.geometry(settings).grid(launch)](*bindings, *words)
            each.check(memory)
