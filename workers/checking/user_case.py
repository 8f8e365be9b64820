"""A test of a user's kernel at one size: its arguments before a launch, and the check after it."""

import functools
import inspect
import io
import math
import sys
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tilefarm.codegen import dtypes, expr
from tilefarm.codegen.dispatch import Buffer, Dispatch, Launch
from tilefarm.codegen.kernel import Kernel
from tilefarm.errors import InputError
from tilefarm.workers.checking.case import Case, Tolerance, WrongResult, agrees, same_bits
from tilefarm.workers.checking.reference import Expected
from tilefarm.workers.checking.rounding import LARGEST_SHARE, magnitude

CHECKED = ("out", "inout")

# Takes the arguments and the sizes by name, and gives the outputs by name. It is hashable.
Reference = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class Argument:
    """One argument of a user's kernel at one size, and how its contents are made."""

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
        """The bytes of the whole array."""
        return math.prod(self.shape or ()) * self.kind.itemsize

    def generate(self) -> np.ndarray:
        """The contents. They are the same on every node, whatever the other arguments are."""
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


class ArgumentCase(Case):
    """The case of a user's kernel. Each array becomes a binding of an opaque dispatch."""

    def __init__(self, arguments: Sequence[Argument], restore: bool = True) -> None:
        self.listed, self.arrays = arguments, [a for a in arguments if a.shape is not None]
        buffers = tuple(
            Buffer(i, expr.const(0), expr.const(array.size), "i8", 64)
            for i, array in enumerate(self.arrays)
        )
        written = tuple(i for i, array in enumerate(self.arrays) if array.access != "in")
        loops = (expr.loop(0, expr.const(1)),)
        dispatch = Dispatch("kernel", len(buffers), 0, buffers, loops, (), written)
        super().__init__(dispatch, Launch(), lambda i: self.view(self.images, i))
        self.outputs = [i for i, array in enumerate(self.arrays) if array.access in CHECKED]
        self.restored = [i for i in written if restore and self.arrays[i].access == "inout"]
        self.remark = ""  # on the outputs of the oracle
        for i, array in enumerate(self.arrays):
            if array.access != "out":
                self.array(self.images, i)[...] = array.generate()
            elif not dtypes.is_whole(array.kind):
                self._flat(self.images, i)[:] = np.nan

    def array(self, images: Sequence[np.ndarray], i: int) -> np.ndarray:
        """Array number `i` in this memory, as a view with its own type and shape."""
        return self.view(images, i).view(self.arrays[i].kind).reshape(self.arrays[i].shape or ())

    def _flat(self, images: Sequence[np.ndarray], i: int) -> np.ndarray:
        return _parts(self.view(images, i).view(self.arrays[i].kind))

    def _same(self, images: Sequence[np.ndarray], i: int) -> np.ndarray:
        """Which elements have the bits that they had before the launch."""
        return same_bits(self._flat(images, i), self._flat(self.images, i))

    def arguments(self, bases: Sequence[int], kernel: Kernel) -> list[int]:
        pointers = iter(bases)
        return [
            int.from_bytes(a.generate().tobytes(), "little") if a.shape is None else next(pointers)
            for a in self.listed
        ]

    def consult(self, reference: Reference, sizes: Mapping[str, float]) -> None:
        """Take the right outputs from `reference`, which gets copies and so may change them."""
        names = dict[str, Any](sizes)
        names |= {a.name: a.generate().item() for a in self.listed if a.shape is None}
        for i, array in enumerate(self.arrays):
            copy = self.array(self.images, i).copy()
            names[array.name] = np.zeros_like(copy) if array.access == "out" else copy
        wanted, given = [self.arrays[i].name for i in self.outputs], reference(names)
        if len(wanted) == 1 and isinstance(given, np.ndarray | np.generic | int | float):
            given = {wanted[0]: given}
        if not isinstance(given, Mapping) or set(given) != set(wanted):
            found = f"the keys {list(given)}" if isinstance(given, Mapping) else f"{given!r:.40}"
            raise InputError(f"the reference should return a dict of {wanted}, not {found}")
        for i in self.outputs:
            array, value = self.arrays[i], np.ma.asarray(given[self.arrays[i].name])
            flat = value.ndim <= 1 or len(array.shape or ()) <= 1
            if value.shape != array.shape and not (
                flat and value.size * array.kind.itemsize == array.size
            ):
                shapes = f"the shape {list(value.shape)}, not {list(array.shape or ())}"
                raise InputError(f"the reference gives {array.name} {shapes}")
            unchecked = np.ma.getmaskarray(value).ravel().repeat(2 if array.kind.kind == "c" else 1)
            with np.errstate(all="ignore"):
                self._expect(i, _parts(value.data.astype(array.kind).ravel()), unchecked)
            if array.access == "out":
                part, flat_output = self.expected[-1], self._flat(self.images, i)
                if dtypes.is_whole(array.kind):
                    flat_output[:] = ~part.value
                else:
                    flat_output[np.isnan(part.value)] = 123.0  # The rest are NaN already.

    def expect(self, after: Sequence[np.ndarray]) -> None:
        """Take the baseline's outputs for the right ones. It must have written each array."""
        for i in self.outputs:
            array, values = self.arrays[i], self._flat(after, i)
            if array.access == "out" and values.size:
                blank = self._same(after, i) if dtypes.is_whole(array.kind) else values != values
                if blank.all():
                    self.expected.clear()
                    raise WrongResult(
                        f"the baseline gives no values in {array.name}; an array that the kernel "
                        "reads or adds to needs `access: inout`"
                    )
                if values.itemsize > 1 and blank.any():
                    self.remark = f"{blank.sum()} elements of {array.name} are unwritten or NaN"
            self._expect(i, values.copy(), np.zeros(0, bool))

    def _expect(self, i: int, value: np.ndarray, unchecked: np.ndarray) -> None:
        """Record an output's right values. Here `Expected.index` lists the unchecked elements."""
        error = np.zeros(())
        if not dtypes.is_whole(value.dtype):
            value = value.astype(float)
            error = self._share(i) * magnitude(value)
        self.expected.append(Expected(i, np.flatnonzero(unchecked), value, error))

    def _share(self, output: int) -> float:
        """The default relative tolerance. The longest sum is guessed from the shapes."""
        floats = [array.kind for array in self.arrays if not dtypes.is_whole(array.kind)]
        roundoff = max(float(ml_dtypes.finfo(kind).eps) for kind in floats) / 2
        length = max(1, math.prod(self.arrays[output].shape or ()))
        shapes = [array.shape or () for array in self.arrays if array.access != "out"]
        axes = (
            n for shape in shapes if shape != self.arrays[output].shape or shape[1:] for n in shape
        )
        lengths = [math.prod(shape) / length for shape in shapes]
        terms = max([1, *lengths, *(n for n in axes if n != length)])
        if roundoff > 1e-4:  # Such narrow types are summed in a wider one, at least in part.
            return max(4 * roundoff, min(LARGEST_SHARE, roundoff * math.sqrt(terms)))
        return roundoff * max(1024, 16 * math.sqrt(terms))

    def check(
        self,
        after: Sequence[np.ndarray],
        tolerance: Tolerance | None = None,
        whole: bool = True,
        slack: float = 1,
    ) -> None:
        """As `Case.check`, with messages that name the user's own arrays."""
        for part in self.expected:
            got, array = self._flat(after, part.buffer), self.arrays[part.buffer]
            wrong = ~agrees(got, part, tolerance, slack)
            wrong[part.index] = False
            if not wrong.any():
                continue
            same = self._same(after, part.buffer)
            if whole or (wrong := wrong & ~same).any():
                first = int(np.argmax(wrong))
                index = np.unravel_index(
                    first * got.itemsize // array.kind.itemsize, array.shape or 1
                )
                state = "was never written" if same[first] else f"is {got[first]}"
                raise WrongResult(
                    f"{int(wrong.sum())} of {len(wrong)} elements are wrong: {array.name}"
                    f"{list(map(int, index))} {state}, and should be {part.value[first]:.9g}"
                )
        self.check_bounds(after)

    def check_bounds(self, after: Sequence[np.ndarray]) -> None:
        """Raise WrongResult if an input or a guard has changed. This overwrites the outputs."""
        for i, array in enumerate(self.arrays):
            if array.access != "in":
                self.view(after, i)[:] = self.view(self.images, i)
            if (byte := self.stray_byte(after, i)) is not None:
                element = f"{array.name}, at element {byte // array.kind.itemsize}"
                if 0 <= byte < array.size:
                    raise WrongResult(f"wrote to {element}, but its `access` is `in`")
                raise WrongResult(f"wrote outside {element}")


def _parts(flat: np.ndarray) -> np.ndarray:
    """An array with each complex number as two floats."""
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


@functools.lru_cache(maxsize=4)
def case_of(
    arguments: tuple[Argument, ...],
    sizes: tuple[tuple[str, float], ...],
    reference: Reference | None,
    restore: bool,
    oracle: object,  # A case keeps its oracle's outputs, so another oracle needs another case.
) -> ArgumentCase:
    """The last few are kept, so that a reference runs once for all of a study's trials."""
    case = ArgumentCase(arguments, restore)
    if reference:
        case.consult(reference, dict(sizes))
    return case
