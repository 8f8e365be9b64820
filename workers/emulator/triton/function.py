"""Writes the function that stands in for one call in a Triton kernel."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Call:
    """One call in a Triton kernel.

    `name` is an intrinsic's, without `llvm.`, or else the text of inline assembly.
    """

    name: str
    constraints: str  # of inline assembly
    result: str
    kinds: Sequence[str]  # the type of each argument
    values: Sequence[str]  # of each argument, as text, which is of use where it is a literal


class Function:
    """LLVM IR with the signature of `call`. Its parameters are `%a0`, `%a1` and so on."""

    NAME = "@triton.unnamed"

    def __init__(self, call: Call, subgroup_size: int) -> None:
        self.call, self.subgroup_size = call, subgroup_size
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def let(self, instruction: str) -> str:
        """Add an instruction, and return the name of its result."""
        self.lines.append(f"{(name := f'%t{next(self._numbers)}')} = {instruction}")
        return name

    def give(self, value: str = "") -> bool:
        """End the function. The result is True, for a `define` to return."""
        self.lines.append(f"ret {self.call.result} {value}")
        return True

    def packed(self, kinds: Sequence[str], values: Sequence[str]) -> str:
        """The function's result, which is a structure if there are several values."""
        if len(values) < 2:
            return "".join(values)
        result = "poison"
        for i, (kind, value) in enumerate(zip(kinds, values, strict=True)):
            result = self.let(f"insertvalue {self.call.result} {result}, {kind} {value}, {i}")
        return result

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        """Lines that are added inside this run only if the i1 `condition` holds."""
        label = f"when{next(self._numbers)}"
        self.lines += [f"br i1 {condition}, label %{label}, label %{label}.end", f"{label}:"]
        yield
        self.lines += [f"br label %{label}.end", f"{label}.end:"]

    def variable(self, kind: str, start: str) -> str:
        """The address of a variable of this thread's own."""
        place = self.let(f"alloca {kind}")
        self.lines.append(f"store {kind} {start}, ptr {place}")
        return place

    def lane(self) -> str:
        return self.let("call i32 @emu.lane()")

    def by_lane(self, values: Sequence[int]) -> str:
        """This lane's entry of `values`."""
        table = ", ".join(f"i32 {value}" for value in values)
        return self.let(f"extractelement <{len(values)} x i32> <{table}>, i32 {self.lane()}")

    def from_lane(self, kind: str, value: str, source: str) -> str:
        """Another lane's value, of a type that has 32 bits. Every lane must ask."""
        word, address = self.let(f"bitcast {kind} {value} to i32"), self.let(f"shl i32 {source}, 2")
        got = self.let(f"call i32 @llvm.amdgcn.ds.bpermute(i32 {address}, i32 {word})")
        return self.let(f"bitcast i32 {got} to {kind}")

    def meet(self) -> bool:
        """Make this a barrier for one subgroup."""
        self.from_lane("i32", "0", "0")
        return self.give()

    def __str__(self) -> str:
        parameters = ", ".join(f"{kind} %a{i}" for i, kind in enumerate(self.call.kinds))
        head = f"define internal {self.call.result} {self.NAME}({parameters}) {{"
        return "\n".join([head, *self.lines, "}"])
