"""Writes the Python module of one Triton kernel: its lines, its loops and its workgroup's tile."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilefarm.codegen.dispatch import Dispatch
from tilefarm.codegen.expr import Expr
from tilefarm.codegen.targets import Target
from tilefarm.codegen.triton import scalar

ENTRY = "kernel"
ALIGNMENT = 16  # Triton makes no use of more.


@dataclass(frozen=True)
class Span:
    """Consecutive steps of one loop. `start` names an i64 that is a multiple of `size`."""

    loop: Expr
    start: str
    size: int = 1
    ragged: bool = False  # Whether it may reach past the loop's end.


class Source:
    """The text of a kernel that takes a pointer for each binding, and then the i32 constants."""

    def __init__(self, dispatch: Dispatch, target: Target) -> None:
        self.dispatch, self.target = dispatch, target
        self._lines: list[str] = []
        self._functions: dict[str, str] = {}
        self._depth, self._numbers = 1, itertools.count()

    def add(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    def fresh(self, stem: str) -> str:
        """A name that nothing else has."""
        return f"{stem}_{next(self._numbers)}"

    def let(self, text: str, stem: str = "v") -> str:
        """Give a value a name."""
        self.add(f"{(name := self.fresh(stem))} = {text}")
        return name

    def row_total(self, block: str, op: str, dtype: str) -> str:
        """Combine each row of a block by `op`. The result has one axis."""
        name, result = f"{op}_{dtype}", scalar.operate(op, dtype, "a", "b")
        self._functions[name] = f"@triton.jit\ndef {name}(a, b):\n    return {result}"
        return self.let(f"tl.reduce({block}, 1, {name})", "total")

    @contextlib.contextmanager
    def loop(self, steps: str) -> Iterator[str]:
        """Inside, lines go into the body of a `for`. This yields its index, as an i64."""
        self.add(f"for {(index := self.fresh('step'))} in {steps}:")
        self._depth += 1
        yield self.let(f"tl.cast({index}, tl.int64)", "start")
        self._depth -= 1

    def place(self, counts: Mapping[Expr, str], group: int = 1) -> dict[Expr, str]:
        """Which tile of each loop is this workgroup's, given how many each has. The last loop
        changes fastest, but with a `group` the last two are covered in bands of that height."""
        rest, at = self.let("tl.program_id(0)", "workgroup"), {}
        counts = {loop: self.let(f"{n}.to(tl.int32)", "tiles") for loop, n in counts.items()}
        first, *others = counts
        for loop in reversed(others):
            at[loop] = self.let(f"{rest} % {counts[loop]}", "tile")
            rest = self.let(f"{rest} // {counts[loop]}")
        at[first] = rest
        if group > 1:
            m, n = list(counts)[-2:]
            top = self.let(f"{at[m]} // {group} * {group}", "top")
            within = self.let(f"({at[m]} - {top}) * {counts[n]} + {at[n]}", "within")
            height = self.let(f"tl.minimum({counts[m]} - {top}, {group})", "height")
            at[m] = self.let(f"{top} + {within} % {height}", "tile")
            at[n] = self.let(f"{within} // {height}", "tile")
        return at

    def __str__(self) -> str:
        bindings = (f"binding_{i}" for i in range(self.dispatch.bindings))
        constants = (f"constant_{i}" for i in range(self.dispatch.constants))
        head = f"@triton.jit\ndef {ENTRY}({', '.join([*bindings, *constants])}):"
        kernel = "\n".join([head, *self._lines])
        imports = "import triton\nimport triton.language as tl"
        return "\n\n\n".join([imports, *self._functions.values(), kernel]) + "\n"
