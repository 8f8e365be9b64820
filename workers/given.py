"""What a user gives with their kernel: its arguments, and the function that checks it."""

import functools
import inspect
import io
import math
import sys
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilefarm.codegen import dtypes
from tilefarm.errors import InputError

CHECKED = ("out", "inout")

# Takes the arguments and the sizes by name, and gives the outputs by name. It is hashable.
Reference = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class Argument:
    name: str
    dtype: str  # a key of `dtypes.ELEMENTS`
    shape: tuple[int, ...] | None = None  # None for a scalar
    access: str = "in"
    fill: str = "constant"  # or normal, uniform, arange, permutation, file
    value: float = 0  # of a scalar or a constant; the start of `uniform` and `arange`
    high: float = 1
    step: float = 1
    npy: bytes = b""

    @property
    def kind(self) -> np.dtype:
        return dtypes.ELEMENTS[self.dtype]

    @property
    def size(self) -> int:
        """Bytes."""
        return math.prod(self.shape or ()) * self.kind.itemsize

    def generate(self) -> np.ndarray:
        """The same on every node, and whatever the other arguments are."""
        rng, count = np.random.default_rng(list(self.name.encode())), math.prod(self.shape or ())
        parts = 2 if self.kind.kind == "c" else 1
        data: Any
        if self.fill == "file":
            data = np.load(io.BytesIO(self.npy))
            data = data.view(self.kind) if data.dtype.kind == "V" else data
        elif self.fill == "constant":
            data = np.full(count, self.value, self.kind)
        elif self.fill in ("arange", "permutation"):
            order = np.arange(count) if self.fill == "arange" else rng.permutation(count)
            data = self.value + self.step * order
        elif dtypes.is_whole(self.kind):
            data = rng.integers(int(self.value), int(self.high), count, self.kind)
        else:
            draw = functools.partial(rng.uniform, self.value, self.high)
            data = (
                rng.standard_normal(parts * count) if self.fill == "normal" else draw(parts * count)
            )
            data = data.view(complex) if parts == 2 else data
        return np.asarray(data, self.kind, order="C").reshape(self.shape or ())


@dataclass(frozen=True)
class Script:
    """A function in the user's Python file. The file's text travels, and nothing beside it."""

    path: str
    text: bytes
    function: str

    def __call__(self, names: dict[str, Any]) -> object:
        module = sys.modules["tilefarm_reference"] = types.ModuleType("tilefarm_reference")
        try:
            exec(compile(self.text, self.path, "exec", dont_inherit=True), vars(module))
            function = getattr(module, self.function)
            taken = inspect.signature(function).parameters
            everything = any(each.kind == each.VAR_KEYWORD for each in taken.values())
            return function(**{n: v for n, v in names.items() if everything or n in taken})
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f":{frame.lineno}" for frame in frames if frame.filename == self.path]
            where = self.path + "".join(lines[-1:])
            raise InputError(f"{where}: the reference raised {error!r:.500}") from None
