"""What a graph should compute. It shares only the parsed graph with the lowering.

All threads take each op in step, as arrays. Integers are unsigned, and a pointer is an argument's
position above a byte offset.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilefarm.codegen.dataflow import graph as graphs
from tilefarm.codegen.dataflow.model import CASTS, SIZES, Access, Graph, Node
from tilefarm.codegen.expr import PREDICATES

Array = np.ndarray
OFFSET_BITS = 48


def _signed(x: Array) -> Array:
    return x.view(f"i{x.itemsize}")


def _quotient(a: Array, b: Array) -> Array:
    """Signed division that rounds towards zero, as LLVM's does."""
    a, b = _signed(a), _signed(b)
    return np.asarray((a - np.fmod(a, b)) // b)


_OPS: dict[str, Callable[[Array, Array], Any]] = {
    **dict.fromkeys(["add", "fadd"], operator.add),
    **dict.fromkeys(["sub", "fsub"], operator.sub),
    **dict.fromkeys(["mul", "fmul"], operator.mul),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "nand": lambda a, b: ~(a & b),
    "shl": operator.lshift,
    "lshr": operator.rshift,
    "ashr": lambda a, b: _signed(a) >> _signed(b),
    "udiv": operator.floordiv,
    "urem": operator.mod,
    "sdiv": _quotient,
    "srem": lambda a, b: np.fmod(_signed(a), _signed(b)),
    "umax": np.maximum,
    "umin": np.minimum,
    "max": lambda a, b: np.maximum(_signed(a), _signed(b)),
    "min": lambda a, b: np.minimum(_signed(a), _signed(b)),
    "xchg": lambda _, b: b,
}


def _dtype(kind: str) -> np.dtype:
    return np.dtype(f"{'f' if kind[0] == 'f' else 'u'}{SIZES.get(kind, 8)}")


class _Run:
    """Runs the graph in some of the threads, in the order given.

    It changes `arrays` in place, and marks in `written` each byte that it stores.
    """

    def __init__(
        self, graph: Graph, arrays: Sequence[Array], written: list[Array], threads: Array
    ) -> None:
        self.graph, self.written, self.threads = graph, written, threads
        self.memory = [array.reshape(-1).view(np.uint8) for array in arrays]
        self.data = {name: np.zeros(len(threads), np.uint64) for name in graph.inputs}
        self.arrived = {name: np.ones(len(threads), bool) for name in graph.inputs}
        for position, name in enumerate(graph.arguments):
            if graph.types[name] in ("ptr", "memref"):
                self.data[name] += (position + 1) << OFFSET_BITS
            else:
                given = self.memory[position].view(_dtype(graph.types[name]))
                self.data[name] = given[threads if arrays[position].ndim else threads * 0]
        with np.errstate(all="ignore"):
            for node in graph.nodes:
                self._fire(node)
        for position, name in enumerate(graph.results, len(graph.arguments)):
            self._put(position, threads[self.arrived[name]], self.data[name][self.arrived[name]])

    def _put(self, position: int, index: Array, values: Array) -> None:
        self.memory[position].view(values.dtype)[index] = values
        self.written[position].reshape(-1, values.itemsize)[index] = True

    def _wide(self, name: str) -> Array:
        """An integer value, sign-extended to 64 bits."""
        value = _signed(self.data[name]).astype(np.int64)
        return -value if self.graph.types[name] == "i1" else value

    def _fire(self, node: Node) -> None:
        """Run one op in every thread, and note in which threads each of its results arrives."""
        values = [self.data[name] for name in node.operands]
        arrived = [self.arrived[name] for name in node.operands]
        fires = np.logical_and.reduce([np.ones(len(self.threads), bool), *arrived])
        tokens: list[tuple[Any, Array]]
        if node.op == "demux":
            tokens = [(values[1], fires & (values[0] == i)) for i in range(len(node.results))]
        elif node.op == "mux":
            chosen = [arrived[0] & (values[0] == i) for i in range(len(values) - 1)]
            tokens = [(np.select(chosen, values[1:]), np.select(chosen, arrived[1:], False))]
        elif node.op == "sync":
            tokens = [(value, fires) for value in values]
        elif node.access:
            tokens = [(self._access(node, node.access, fires), fires)] * len(node.results)
        else:
            tokens = [(self._compute(node, values), fires)]
        for name, (value, valid) in zip(node.results, tokens, strict=True):
            kind = self.graph.types[name]
            value = np.broadcast_to(value, fires.shape).astype(_dtype(kind))
            self.data[name], self.arrived[name] = value & 1 if kind == "i1" else value, valid

    def _compute(self, node: Node, values: list[Array]) -> Any:
        if node.op == "constant":
            number = node.numbers[0]
            return number if isinstance(number, float) else np.uint64(number % 2**64)
        if node.op == "offset":
            steps = zip(map(self._wide, node.operands[1:]), node.numbers[1:], strict=True)
            return _signed(values[0]) + node.numbers[0] + sum(i * stride for i, stride in steps)
        if node.op in CASTS:
            return self._wide(node.operands[0]) if node.op == "sext" else values[0]
        if node.op == "select":
            return np.where(values[0], values[1], values[2])
        if node.op == "icmp":
            predicate = PREDICATES[int(node.numbers[0])]
            sides = map(self._wide, node.operands) if predicate[0] == "s" else values
            return getattr(operator, predicate[-2:])(*sides)
        return _OPS[node.op](*values)

    def _locate(self, node: Node, access: Access, fires: Array) -> tuple[Array, Array]:
        """The array and the element that each thread reaches. A bad address is an InputError."""
        (memory, index), size = node.operands[:2], SIZES[access.dtype]
        address = _signed(self.data[index])
        if self.graph.types[index] != "ptr":
            address = _signed(self.data[memory]) + self._wide(index) * size
        owner, offset = (address >> OFFSET_BITS) - 1, address & (2**OFFSET_BITS - 1)
        room = np.array([*map(len, self.memory), 0])[np.clip(owner, -1, len(self.memory))]
        faults = {"is outside its array": offset + size > room}
        faults[f"is not aligned to {access.alignment} bytes"] = offset % access.alignment != 0
        for fault, wrong in faults.items():
            if (wrong := wrong & fires).any():
                thread = self.threads[np.argmax(wrong)]
                raise self.graph.error(node, f"in thread {thread}, the {node.op} {fault}")
        return owner, offset // size

    def _access(self, node: Node, access: Access, fires: Array) -> Array:
        """Load, store or update in the threads where the op fires.

        Returns what was there before.
        """
        (owner, element), kind = self._locate(node, access, fires), _dtype(access.dtype)
        old, update = np.zeros(len(fires), kind), _OPS[access.update or "xchg"]
        for position in np.unique(owner[fires]):
            mine = np.flatnonzero(fires & (owner == position))
            # Threads that update one element must take turns.
            collide = access.update and len(np.unique(element[mine])) < len(mine)
            for turn in mine[:, None] if collide else [mine]:
                old[turn] = before = self.memory[position].view(kind)[element[turn]]
                if node.op != "load":
                    after = update(before, self.data[node.operands[2]][turn])
                    self._put(position, element[turn], after.astype(kind))
        return old


@dataclass(frozen=True)
class Interpreter:
    """Computes what a graph's kernel should write, so that the kernel can be checked."""

    text: str
    name: str
    path: str
    arguments: tuple[tuple[str, str, str], ...]  # of the kernel: name, dtype and access

    def __call__(self, names: dict[str, Any]) -> dict[str, Array]:
        """The threads run in two orders. An element that depends on the order is masked."""
        graph, threads = graphs.parse(self.text, self.name, self.path), np.arange(names["threads"])
        outcomes, found = [], dict[str, Array]()
        for batches in ([threads], np.array_split(threads[::-1], 2)):
            arrays = [np.array(names[name], dtype) for name, dtype, _ in self.arguments]
            written = [np.zeros(array.nbytes, bool) for array in arrays]
            for batch in batches:
                _Run(graph, arrays, written, batch)
            outcomes.append(arrays)
        for i, (name, _, access) in enumerate(self.arguments):
            if access in ("out", "inout"):
                one, other = outcomes[0][i], outcomes[1][i]
                # A float sum changes a little with its order, and is still checked.
                floating = one.dtype.kind == "f"
                same = np.isclose(one, other, 1e-4, 0, True) if floating else one == other
                known = written[i][:: one.itemsize].reshape(one.shape) | (access == "inout")
                found[name] = np.ma.array(one, mask=~(same & known))
        return found
