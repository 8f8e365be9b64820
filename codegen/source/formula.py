"""The expressions of a sweep: Python's syntax, a fixed list of operations, and no `eval`.

There are no loops, and every intermediate result is a bounded number or a word of the sweep. So
the cost of an evaluation follows the length of the text, which is bounded too.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tilefarm.errors import InputError

MAX_CHARACTERS = 1000
MAX_DEPTH = 50
MAX_BITS = 256

Names = Mapping[str, Any]
_Step = Callable[[Names], Any]
# In LLVM's inline assembly, `${0:x}` and `${:uid}` are not ours.
_SLOT = re.compile(r"\$\{(?!\d*:|\d+\})([^{}\n]*)\}")


class Undefined(InputError):
    """An expression has no value here: it divides by zero, say."""


def _power(base: float, exponent: float) -> float:
    if abs(base) > 1 and exponent * math.log2(abs(base)) > MAX_BITS:
        raise OverflowError
    return base**exponent if isinstance(exponent, int) else math.pow(base, exponent)


_BINARY: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.LShift: lambda value, bits: operator.lshift(value, min(bits, MAX_BITS + 1)),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
}
_UNARY: dict[type, Callable[..., Any]] = {ast.USub: operator.neg, ast.UAdd: operator.pos}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "ceil": math.ceil,
    "floor": math.floor,
    "gcd": math.gcd,
    "int": math.trunc,
    "log2": math.log2,
    "max": max,
    "min": min,
    "round": lambda value: round(value),
    "sqrt": math.sqrt,
}
_TRUTHS = {"true": True, "false": False}
_HINTS = {
    "&&": "write `and` for &&",
    r"\|\|": "write `or` for ||",
    "!(?!=)": "write `not` for !",
    r"\?": "write `A if TEST else B` for ?:",
    r"\^": "write ** for a power",
    "(?<![=!<>])=(?!=)": "write == to compare",
    r"\d[, '\u00a0\u202f]\d": "write numbers with a decimal point and nothing between thousands",
    r"[^\x00-\x7f]": "it has a character outside ASCII",
}


def _arithmetic(function: Callable[..., Any], *operands: _Step) -> _Step:
    """A step that applies `function` to numbers only, and refuses a result that is too large."""

    def step(names: Names) -> Any:
        values = [operand(names) for operand in operands]
        for value in values:
            if type(value) is str:
                raise TypeError(f"{value!r} is not a number")
        if not abs(result := function(*values)) <= 2**MAX_BITS:
            raise OverflowError
        return result

    return step


def _comparison(node: ast.Compare, operand: Callable[[ast.expr], _Step]) -> _Step:
    """A step for `in` with a list, or for a chain such as `a < b <= c`."""
    first = operand(node.left)
    if isinstance(node.ops[0], ast.In | ast.NotIn) and len(node.ops) == 1:
        if not isinstance(listed := node.comparators[0], ast.List | ast.Tuple | ast.Set):
            raise SyntaxError("`in` needs a list")
        options, wanted = list(map(operand, listed.elts)), isinstance(node.ops[0], ast.In)
        return lambda names: (first(names) in [option(names) for option in options]) == wanted
    if any(type(op) not in _COMPARISONS for op in node.ops):
        raise SyntaxError(f"`{ast.unparse(node)}` is not allowed")
    tests = [_COMPARISONS[type(op)] for op in node.ops]
    chain = list(zip(tests, map(operand, node.comparators), strict=True))

    def step(names: Names) -> bool:
        left = first(names)
        for test, following in chain:
            right = following(names)
            if not test(left, right):
                return False
            left = right
        return True

    return step


def _logic(operands: list[_Step], stop_at: bool) -> _Step:
    """A step for `and` or `or`. It gives the first value whose truth is `stop_at`, or the last."""

    def step(names: Names) -> Any:
        for operand in operands:
            if bool(value := operand(names)) is stop_at:
                break
        return value

    return step


def _translate(node: ast.expr, used: set[str], depth: int = 0) -> _Step:
    """Turn allowed syntax into a function of the names' values. The names are added to `used`."""
    if depth > MAX_DEPTH:
        raise RecursionError
    inner = functools.partial(_translate, used=used, depth=depth + 1)
    match node:
        case ast.Constant(value=int() | float() | str() as value):
            return lambda _: value
        case ast.Name(id=name) if name in _TRUTHS:
            return lambda _: _TRUTHS[name]
        case ast.Name(id=name):
            used.add(name)
            return operator.itemgetter(name)
        case ast.BinOp(left, op, right) if type(op) in _BINARY:
            return _arithmetic(_BINARY[type(op)], inner(left), inner(right))
        case ast.UnaryOp(ast.Not(), operand):
            negated = inner(operand)
            return lambda names: not negated(names)
        case ast.UnaryOp(sign, operand) if type(sign) in _UNARY:
            return _arithmetic(_UNARY[type(sign)], inner(operand))
        case ast.BoolOp(logic, values):
            return _logic(list(map(inner, values)), isinstance(logic, ast.Or))
        case ast.Compare():
            return _comparison(node, inner)
        case ast.IfExp(test, body, orelse):
            condition, then, otherwise = inner(test), inner(body), inner(orelse)
            return lambda names: then(names) if condition(names) else otherwise(names)
        case ast.Call(ast.Name(id=name), args, []) if name in FUNCTIONS:
            return _arithmetic(FUNCTIONS[name], *map(inner, args))
        case ast.Call():
            raise SyntaxError(f"the functions are {', '.join(FUNCTIONS)}")
    raise SyntaxError(f"`{ast.unparse(node)}` is not allowed")


@dataclass(frozen=True)
class Formula:
    """A parsed expression. Call it with a value for each of its `names`.

    It raises Undefined where it has no value, and InputError for any other fault.
    """

    text: str
    names: frozenset[str]
    _step: _Step

    def __call__(self, names: Names) -> Any:
        try:
            return self._step(names)
        except (ZeroDivisionError, ValueError) as error:
            raise Undefined(f"{self._at(names)}: {error}") from None
        except OverflowError:
            raise InputError(f"{self._at(names)}: a number in it is over 2^{MAX_BITS}") from None
        except TypeError as error:
            raise InputError(f"{self._at(names)}: {error}") from None

    def whole(self, names: Names) -> int:
        """The value, which must be a whole number."""
        value = self(names)
        if isinstance(value, str) or not math.isfinite(value) or value != int(value):
            raise InputError(f"{self._at(names)} is {value!r}, not a whole number; use ceil or //")
        return int(value)

    def _at(self, names: Names) -> str:
        """The expression and the values of its names, for a message."""
        values = ", ".join(f"{name}={names[name]}" for name in sorted(self.names))
        return f"`{self.text}`" + (f" with {values}" if values else "")


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Formula:
    """Parse an expression. Raises InputError for any syntax that is not on the list."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"an expression may have at most {MAX_CHARACTERS} characters")
    text, used = text.strip().replace("\n", " "), set[str]()
    try:
        step = _translate(ast.parse(text, mode="eval").body, used)
    except (RecursionError, MemoryError):
        raise InputError(f"an expression may be nested at most {MAX_DEPTH} deep") from None
    except (SyntaxError, ValueError) as error:
        hints = (hint for pattern, hint in _HINTS.items() if re.search(pattern, text))
        raise InputError(f"cannot read `{text}`: {next(hints, error.args[0])}") from None
    return Formula(text, frozenset(used), step)


def slots(template: str) -> list[Formula]:
    """The expressions that stand in `${...}`."""
    return [parse(text) for text in dict.fromkeys(_SLOT.findall(template))]


def spelling(value: object) -> str:
    """A value as a compiler takes it."""
    return str(int(value) if isinstance(value, bool) else value)


def fill(template: str, names: Names) -> str:
    """The text, with each `${...}` replaced by its value."""
    return _SLOT.sub(lambda slot: spelling(parse(slot[1])(names)), template)


def without_slots(template: str) -> str:
    """The text with 0 for each `${...}`, so that it can be read before any config is chosen."""
    return _SLOT.sub("0", template)
