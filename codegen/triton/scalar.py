"""The ops of an expression, as text in Triton's language. Operands are names of values.

Arithmetic on f16 and bf16 is done in f32 and rounded after each op, which gives the op's result.
"""

import math

import numpy as np

from tilefarm.codegen import dtypes
from tilefarm.codegen.expr import Expr, apply, cast, compare, select
from tilefarm.codegen.native import functions
from tilefarm.codegen.native.scalar import RELATIONS, is_cast

TYPES = {
    **{f"i{bits}": f"tl.int{bits}" for bits in (1, 8, 16, 32, 64)},
    "f16": "tl.float16",
    "bf16": "tl.bfloat16",
    "f32": "tl.float32",
}
_FORMS = {
    **dict.fromkeys(["addi", "addf"], "{} + {}"),
    **dict.fromkeys(["subi", "subf"], "{} - {}"),
    **dict.fromkeys(["muli", "mulf"], "{} * {}"),
    **dict.fromkeys(["divsi", "divui"], "{} // {}"),  # Triton's division rounds towards zero.
    **dict.fromkeys(["remsi", "remui"], "{} % {}"),
    **dict.fromkeys(["shrsi", "shrui"], "{} >> {}"),
    **dict.fromkeys(["maxsi", "maxui", "maxnumf"], "tl.maximum({}, {})"),
    **dict.fromkeys(["minsi", "minui", "minnumf"], "tl.minimum({}, {})"),
    "maximumf": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "minimumf": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "andi": "{} & {}",
    "ori": "{} | {}",
    "xori": "{} ^ {}",
    "shli": "{} << {}",
    "divf": "tl.div_rn({}, {})",
    "negf": "{} * -1.0",  # Triton's own negation turns 0.0 into 0.0.
    "fma": "tl.fma({}, {}, {})",
    "absf": "tl.abs({})",
    "sqrt": "tl.sqrt_rn({})",
    **{name: f"tl.{name}({{}})" for name in ("exp2", "floor", "ceil")},
}
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


def literal(value: float, dtype: str) -> str:
    """A scalar constant. NaN, the infinities and -0.0 are written as their bits."""
    if not dtypes.is_float(dtype):
        return f"tl.full((), {value % 2 if dtype == 'i1' else value}, {TYPES[dtype]})"
    if math.isfinite(value) and (value or math.copysign(1, value) > 0):
        return narrowed(f"tl.full((), {float(value)!r}, tl.float32)", dtype)
    bits = literal(int(np.float32(value).view(np.int32)), "i32")
    return narrowed(f"{bits}.to(tl.float32, bitcast=True)", dtype)


def widened(name: str, dtype: str, unsigned: bool = False) -> str:
    """A value in the type that Triton computes with. Its own `int1` has no sign."""
    if dtypes.is_float(dtype):
        return name if dtype == "f32" else f"{name}.to(tl.float32)"
    if unsigned:
        return f"{name}.to(tl.uint{8 * dtypes.size_of(dtype)})"
    return f"(-{name}.to(tl.int8))" if dtype == "i1" else name


def narrowed(text: str, dtype: str) -> str:
    """The inverse of `widened`."""
    if dtype == "i1":
        return f"({text}) & 1 != 0"
    return text if dtype == "f32" else f"({text}).to({TYPES[dtype]})"


def operate(op: str, dtype: str, *args: str) -> str:
    """An op whose operands and result have one type."""
    unsigned = op.endswith("ui")
    text = _FORMS[op].format(*(widened(arg, dtype, unsigned) for arg in args))
    return text if dtype in ("i32", "i64") and not unsigned else narrowed(text, dtype)


def _compared(predicate: str, left: str, right: str) -> str:
    """A `cmpf`. Triton's comparisons of floats are false for NaN, except `!=`."""
    relation = predicate[1:]
    if predicate == "ord":
        return f"({left} == {left}) & ({right} == {right})"
    if predicate == "one":
        return f"({left} < {right}) | ({left} > {right})"
    if predicate[0] == "o":
        return f"{left} {RELATIONS[relation]} {right}"
    opposite = "ord" if predicate == "uno" else f"o{_OPPOSITES[relation]}"
    return f"~({_compared(opposite, left, right)})"


def text_of(node: Expr, *args: str) -> str:
    """The op of `node`, which `simpler` has left as it is, on the values `args`."""
    op, predicate, source = node.op, str(node.attr), node.args[0].dtype
    if op == "select":
        return f"tl.where({', '.join(args)})"
    if op == "bitcast":
        return f"{args[0]}.to({TYPES[node.dtype]}, bitcast=True)"
    if op == "cmpf":
        return _compared(predicate, *(widened(arg, source) for arg in args))
    if op == "cmpi":
        left, right = (widened(arg, source, predicate[0] == "u") for arg in args)
        return f"{left} {RELATIONS[predicate[-2:]]} {right}"
    if not is_cast(op):
        return operate(op, node.dtype, *args)
    value = widened(args[0], source, op in ("extui", "uitofp"))
    if op.startswith("fpto"):
        sign = "u" if op == "fptoui" else ""
        value = f"{value}.to(tl.{sign}int{8 * dtypes.size_of(node.dtype)})"
    elif op.endswith("tofp"):
        value = f"{value}.to(tl.float32)"
    return narrowed(value, node.dtype)


def simpler(node: Expr) -> Expr | None:
    """`node` in other ops, or None if Triton has its op."""
    if node.op == "divf" and (factor := functions.reciprocal(node)):
        return node.args[0] * factor
    if node.op not in ("trunc", "roundeven", "copysign"):
        return functions.expand(node, on_gpu=True)
    x, *other = (cast("extf", arg, "f32") for arg in node.args)
    if node.op == "trunc":
        result = select(compare("olt", x, 0.0), apply("ceil", x), apply("floor", x))
    elif node.op == "roundeven":  # From 2^23 on, an f32 has no fraction.
        size = apply("absf", x)
        nearest = apply("copysign", size + 2.0**23 - 2.0**23, x)
        result = select(compare("olt", size, 2.0**23), nearest, x)
    else:
        size, sign = (cast("bitcast", each, "i32") for each in (apply("absf", x), *other))
        result = cast("bitcast", apply("ori", size, apply("andi", sign, 1 << 31)), "f32")
    return cast("truncf", result, node.dtype)
