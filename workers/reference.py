"""What a dispatch should compute, by numpy in f64, and how far a correct kernel may be from it.

This shares no code with the generators. Each value carries a bound on its error. An op passes on
its operands' errors, found by evaluating it at both ends of their ranges, and adds its own
rounding. So the tolerance follows the types, the length of each sum and any cancellation.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tilefarm.codegen import dtypes
from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.expr import Expr

Array = np.ndarray

CHUNK = 1 << 22  # points of the parallel loops that are evaluated at once
SUM_ERROR = 2.5  # in units of roundoff * sqrt(terms) * the size of a partial sum
# With no reference: a share of an element's size plus the typical size of the elements.
ROUNDOFFS, LARGEST_SHARE = 4096, 0.05
# Compilers approximate these. The bounds are in units of f32's roundoff: relative, and absolute.
APPROXIMATE = {"exp": (16, 0), "log": (16, 4), "tanh": (16, 4), "erf": (16, 16), "powf": (64, 0)}
APPROXIMATE |= {"rsqrt": (8, 0), "sqrt": (4, 0), "divf": (4, 0)}
ROUNDED = {"addf", "subf", "mulf", "fma", "truncf", "sitofp", "uitofp", *APPROXIMATE}


@dataclass(frozen=True)
class Bounded:
    value: Array  # f64, bool, or an integer of the node's own width
    error: Array | None = None  # None: exact. For a bool, 1 means that either answer is right.


@dataclass(frozen=True)
class Expected:
    """Some of the elements that a dispatch stores. The arrays are flat, and equally long."""

    buffer: int
    index: Array
    value: Array
    error: Array


def roundoff(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtypes.NUMPY[dtype]).eps) / 2


def coarsest(types: Iterable[str]) -> str:
    """The float type with the largest roundoff, or nothing if none is a float."""
    return max(filter(dtypes.is_float, types), key=roundoff, default="")


def disagreement(value: Array, narrowest: str) -> Array:
    """How far two correct programs may differ, if all that is known is their coarsest type."""
    finite = value[np.isfinite(value)]
    typical = np.sqrt(np.mean(finite**2)) if finite.size else 0
    return min(ROUNDOFFS * roundoff(narrowest or "f32"), LARGEST_SHARE) * (_size(value) + typical)


def _unsigned(x: Array) -> Array:
    return x if x.dtype == bool else np.asarray(x).view(f"u{x.itemsize}")


def _signed(x: Array) -> Array:
    return -x.astype(np.int8) if x.dtype == bool else x


def _without_sign(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *args: function(*map(_unsigned, args))


_OPS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(["addf", "addi"], np.add),
    **dict.fromkeys(["subf", "subi"], np.subtract),
    **dict.fromkeys(["mulf", "muli"], np.multiply),
    **dict.fromkeys(["maximumf", "maxsi"], np.maximum),
    **dict.fromkeys(["minimumf", "minsi"], np.minimum),
    **dict.fromkeys(["absf", "absi"], np.abs),
    **dict.fromkeys(["extf", "truncf", "extsi", "sitofp", "workload"], _signed),
    **dict.fromkeys(["extui", "uitofp"], _unsigned),
    **dict.fromkeys(["fptosi", "fptoui", "trunc"], np.trunc),
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "shrui": _without_sign(np.right_shift),
    "maxui": _without_sign(np.maximum),
    "minui": _without_sign(np.minimum),
    "divui": _without_sign(np.floor_divide),
    "remui": _without_sign(np.remainder),
    "floordivsi": np.floor_divide,
    "remsi": np.fmod,
    "select": np.where,
    "divf": np.divide,
    "negf": np.negative,
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "powf": np.power,
    "floor": np.floor,
    "ceil": np.ceil,
    "roundeven": np.rint,
    "copysign": np.copysign,
    "divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "ceildivsi": lambda a, b: a // b + (a % b != 0),
    "ceildivui": _without_sign(lambda a, b: a // b + (a % b != 0)),
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda a, b, c: a * b + c,
    "bounded": lambda index, _: index,
}
_RELATIONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_RELATIONS |= {"gt": np.greater, "ge": np.greater_equal}


def _holder(dtype: str) -> np.dtype:
    return np.dtype(float) if dtypes.is_float(dtype) else dtypes.NUMPY[dtype]


def _exactly(node: Expr, *args: Array) -> Array:
    op, predicate = node.op, str(node.attr)
    if op == "cmpi":
        result = _RELATIONS[predicate[-2:]](
            *map(_unsigned if predicate[0] == "u" else _signed, args)
        )
    elif op == "cmpf":
        unordered = np.isnan(args[0]) | np.isnan(args[1])
        holds = (
            _RELATIONS[predicate[1:]](*args) if predicate[1:] in _RELATIONS else predicate == "ord"
        )
        result = np.where(unordered, predicate[0] == "u", holds)
    elif op == "bitcast":
        result = args[0].astype(dtypes.NUMPY[node.args[0].dtype]).view(dtypes.NUMPY[node.dtype])
    elif op == "trunci":
        result = args[0] & 1 if node.dtype == "i1" else args[0]
    elif op in ("fptosi", "fptoui"):
        result = args[0].astype(np.int64)
    else:
        result = _OPS[op](*args)
    return np.asarray(result).astype(_holder(node.dtype), copy=False)


def _distance(a: Array, b: Array) -> Array:
    """How far apart two results are. NaN is no distance from NaN, and endlessly far from others."""
    a, b = np.asarray(a, float), np.asarray(b, float)
    gap = np.abs(a - b)
    return np.where(np.isnan(gap), np.where(np.isnan(a) == np.isnan(b), 0, np.inf), gap)


def _size(x: Array) -> Array:
    return np.where(np.isfinite(x), np.abs(x), 0)


def _ends(operand: Bounded, error: Array) -> list[Array]:
    if operand.value.dtype == bool:
        return [operand.value ^ (error > 0)]
    return [(operand.value + sign * error).astype(operand.value.dtype) for sign in (-1, 1)]


def _operate(node: Expr, operands: Sequence[Bounded]) -> Bounded:
    args = [operand.value for operand in operands]
    value, errors = _exactly(node, *args), []
    for i, operand in enumerate(operands):
        error = operand.error
        if node.op in ("exp", "powf") and i == len(args) - 1:
            # These first multiply their exponent by a logarithm, in f32.
            error = 4 * roundoff("f32") * _size(operand.value) + (0 if error is None else error)
        if error is not None:
            ends = (_exactly(node, *args[:i], x, *args[i + 1 :]) for x in _ends(operand, error))
            errors.append(functools.reduce(np.maximum, (_distance(value, end) for end in ends)))
    if node.op in ("fptosi", "fptoui"):  # Out of range, the result is undefined.
        top = 2.0 ** (dtypes.bits_of(node.dtype) - (node.op == "fptosi"))
        bottom = -top if node.op == "fptosi" else -1
        errors.append(np.where((args[0] > bottom) & (args[0] < top), 0, np.inf))
    if node.op not in ROUNDED:
        return Bounded(value, sum(errors[1:], errors[0]) if errors else None)
    relative, absolute = (n * roundoff("f32") for n in APPROXIMATE.get(node.op, (0, 0)))
    return _rounded(value, node.dtype, sum(errors, relative * _size(value) + absolute))


def _rounded(value: Array, dtype: str, error: Array) -> Bounded:
    """Add the error of rounding to `dtype`, which also overflows, and may flush tiny values."""
    kind = ml_dtypes.finfo(dtypes.NUMPY[dtype])
    tiny = kind.smallest_subnormal if dtype == "f16" else kind.smallest_normal
    error = error + 2 * roundoff(dtype) * _size(value) + float(tiny)
    beyond = np.abs(value) - float(kind.max)
    if (beyond > -error).any():
        value = np.where(beyond > 0, np.sign(value) * np.inf, value)
        error = np.where(np.abs(beyond) <= error, np.inf, error)
    return Bounded(value, error)


class Reference:
    """Evaluates nodes with one array axis per loop."""

    def __init__(self, dispatch: Dispatch, launch: Launch, buffers: Mapping[int, Array]) -> None:
        self.dispatch, self.launch, self.buffers = dispatch, launch, buffers
        loops = [*dispatch.loops, *(reduction.args[0] for reduction in dispatch.reductions)]
        self.steps = {loop: range(launch.value(loop.extent)) for loop in loops}
        self.axes = {loop: axis for axis, loop in enumerate(self.steps)}
        self.values: dict[Expr, Bounded] = {}

    def outputs(self, rows: range | None = None) -> list[Expected]:
        """Everything that is stored, or only for some `rows` of the outermost loop."""
        first, *others = self.dispatch.loops
        rows = self.steps[first] if rows is None else rows
        per_row = math.prod(len(self.steps[loop]) for loop in others)
        widest = max([per_row, *(self._per_row(node) for node in self.dispatch.body)])
        step, found = max(1, CHUNK // max(1, widest)), []
        for start in range(0, len(rows) if per_row else 0, step):
            self.steps[first] = rows[start : start + step]
            self.values = {n: v for n, v in self.values.items() if first not in n.loops}
            for store in self.dispatch.stores:
                index, result = self(store.index).value, self(store.value)
                error = np.zeros(()) if result.error is None else result.error
                flat = (x.ravel() for x in np.broadcast_arrays(index, result.value, error))
                found.append(Expected(store.buffer, *flat))
        return found

    def __call__(self, node: Expr) -> Bounded:
        if node not in self.values:
            with np.errstate(all="ignore"):
                self.values[node] = self._evaluate(node)
        return self.values[node]

    def _per_row(self, node: Expr) -> int:
        first = self.dispatch.loops[0]
        products = (r.args[1] for r in self.dispatch.reductions if _is_dot(r))
        if first not in node.loops or node in products:
            return 1
        return math.prod(len(self.steps[loop]) for loop in node.loops - {first})

    def _evaluate(self, node: Expr) -> Bounded:
        ones = [1] * len(self.axes)
        if node.op == "const":
            return Bounded(np.full(ones, node.attr).astype(_holder(node.dtype)))
        if node.op == "constant":
            return Bounded(np.full(ones, self.launch.constants[node.number]).astype(np.int32))
        if node.op == "loop":
            steps = self.steps[node]
            ones[self.axes[node]] = len(steps)
            return Bounded(np.arange(steps.start, steps.stop).reshape(ones))
        if node.op == "load":
            return self._load(node)
        if node.op == "reduce":
            return self._dot(node) if _is_dot(node) else self._reduce(node)
        return _operate(node, [self(arg) for arg in node.args])

    def _load(self, node: Expr) -> Bounded:
        index, data = self(node.args[0]), self.buffers[node.number]
        if index.value.size and not 0 <= index.value.min() <= index.value.max() < len(data):
            raise IndexError("an index is out of range")
        self.values.pop(node.args[0])  # Large, and cheap to make again.
        unsure = None if index.error is None else np.where(index.error > 0, np.inf, 0)
        return Bounded(data[index.value].astype(_holder(node.dtype)), unsure)

    def _spread(self, x: Array, loop: Expr) -> Array:
        shape = list(x.shape)
        shape[self.axes[loop]] = len(self.steps[loop])
        return np.broadcast_to(x, shape)

    def _reduce(self, node: Expr) -> Bounded:
        (loop, _), op, term = node.args, str(node.attr), self(node.args[1])
        axis, values = self.axes[loop], self._spread(term.value, loop)

        def fold(function: np.ufunc, x: Array, start: object) -> Array:
            return np.asarray(function.reduce(x, axis, x.dtype, keepdims=True, initial=start))

        error = None if term.error is None else self._spread(term.error, loop)
        if op in ("maxui", "minui"):
            bits = _unsigned(values)
            start = 0 if op == "maxui" else np.invert(bits.dtype.type(0))
            result = fold(np.maximum if op == "maxui" else np.minimum, bits, start)
        else:
            result = fold(_OPS[op], values, _start(op, values.dtype))  # type: ignore[arg-type]
        result = result.astype(values.dtype)
        if op == "addf":
            inherited = None if error is None else fold(np.add, error, 0)
            squares = fold(np.add, _size(values) ** 2, 0)
            return self._summed(node, result, squares, inherited)
        if op == "mulf":
            steps = np.full(values.shape, roundoff(node.dtype))
            relative = steps if error is None else steps + _size(error / values)
            return _rounded(result, node.dtype, _size(result) * fold(np.add, relative, 0))
        if error is None:
            return Bounded(result)
        return Bounded(result, fold(np.add if op == "addi" else np.maximum, error, 0))

    def _dot(self, node: Expr) -> Bounded:
        """A sum of products, without an array that holds every product."""
        loop, (a, b) = node.args[0], map(self, node.args[1].args)
        axes = list(range(len(self.axes)))
        kept = [axis for axis in axes if axis != self.axes[loop]]

        def dot(x: Array, y: Array) -> Array:
            x, y = self._spread(x, loop), self._spread(y, loop)
            return np.expand_dims(np.einsum(x, axes, y, axes, kept, optimize=True), self.axes[loop])

        total = dot(a.value, b.value).astype(_holder(node.dtype))
        pairs = [(x.error, y.value) for x, y in ((a, b), (b, a)) if x.error is not None]
        errors = [dot(np.minimum(error, 1e100), _size(other)) for error, other in pairs]
        inherited = sum(errors[1:], errors[0]) if errors else None
        if not dtypes.is_float(node.dtype):
            return Bounded(total, inherited)
        return self._summed(node, total, dot(_size(a.value) ** 2, _size(b.value) ** 2), inherited)

    def _summed(self, node: Expr, total: Array, squares: Array, inherited: Array | None) -> Bounded:
        """Rounding errors add up like a random walk, each in proportion to its partial sum."""
        terms = len(self.steps[node.args[0]])
        partial = _size(total) + np.sqrt(squares)
        error = SUM_ERROR * roundoff(node.dtype) * math.sqrt(terms) * partial
        return _rounded(total, node.dtype, error if inherited is None else error + inherited)


def _is_dot(reduction: Expr) -> bool:
    return (reduction.attr, reduction.args[1].op) in (("addf", "mulf"), ("addi", "muli"))


def _start(op: str, holder: np.dtype) -> object:
    if op in ("maxsi", "minsi"):
        return np.iinfo(holder).min if op == "maxsi" else np.iinfo(holder).max
    starts = {"mulf": 1, "muli": 1, "maximumf": -np.inf, "minimumf": np.inf, "andi": -1}
    return np.nan if op in ("maxnumf", "minnumf") else holder.type(starts.get(op, 0))
