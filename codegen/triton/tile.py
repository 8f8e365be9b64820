"""Writes a dispatch's body for a block of points: two loops vary, and the others stand still."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tilefarm.codegen import expr, indexing
from tilefarm.codegen.dispatch import Store
from tilefarm.codegen.expr import INTEGER_DIVISIONS, Expr
from tilefarm.codegen.native.structure import divides
from tilefarm.codegen.triton import scalar
from tilefarm.codegen.triton.source import ALIGNMENT, Source, Span

_SHAPES = ("[:, None]", "[None, :]")


class Tile:
    """Writes any part of the dispatch for one block of points.

    It remembers what it has written, so use one within a single loop body. A value is a scalar, or
    a block with two axes, either of which has length one if the value does not vary along it.
    """

    def __init__(
        self,
        source: Source,
        origin: Iterable[Span] = (),
        axes: Sequence[Span] = (),
        known: Mapping[Expr, str] | None = None,
    ) -> None:
        """`axes` are the rows and the columns. Each other loop stays at its start in `origin`.
        `known` names the nodes that the template computes, such as reductions."""
        self.source, self.axes = source, axes
        self.origin = {span.loop: span for span in (*origin, *axes)}
        self.shape = str(tuple(span.size for span in axes))
        self._values = dict(known or {})
        self._corner = Tile(source, self.origin.values()) if axes else self

    def value(self, node: Expr) -> str:
        """Write what computes `node`, unless that was done before, and return its name."""
        if node not in self._values:
            self._values[node] = self._write(node)
        return self._values[node]

    def know(self, node: Expr, value: str) -> None:
        """Add to what is `known`."""
        self._values[node] = value

    def block(self, node: Expr) -> str:
        """The value, at the full shape of the tile."""
        return self._spread(self.value(node))

    def padded(self, value: str, loop: Expr, outside: str) -> str:
        """A value, with `outside` wherever the tile reaches past the end of `loop`."""
        mask = self._mask([loop])
        return self.source.let(f"tl.where({mask}, {value}, {outside})") if mask else value

    def factor(self, node: Expr, depth: Expr) -> str:
        """An operand of `tl.dot`: a full block that is zero past the end of the loop `depth`."""
        if node.op == "load" and depth in node.loops:  # Its mask has seen to that.
            return self.block(node)
        return self.padded(self.block(node), depth, scalar.literal(0, node.dtype))

    def store_all(self, stores: Iterable[Store]) -> None:
        """Write the outputs.

        An output may also be an input, so all values are computed before any is written.
        """
        for buffer, index, value in [(s.buffer, s.index, self.block(s.value)) for s in stores]:
            if self.source.dispatch.buffers[buffer].dtype == "i1":
                value = f"{value}.to(tl.int8)"
            once = [f"({self._lanes(s)} == 0)" for s in self.axes if s.loop not in index.loops]
            mask = " & ".join(filter(None, [self._mask(index.loops), *once]))
            address = self._spread(self._address(buffer, index))
            self.source.add(f"tl.store({address}, {value}, {mask or None})")

    def _spread(self, value: str) -> str:
        return self.source.let(f"tl.broadcast_to({value}, {self.shape})")

    def _lanes(self, span: Span) -> str:
        """The offsets 0, 1, ... along one of the tile's axes."""
        return f"tl.arange(0, {span.size}){_SHAPES[self.axes.index(span)]}"

    def _left(self, span: Span) -> str:
        """How many steps its loop has from the start of `span`."""
        return f"({self._corner.value(span.loop.extent)} - {span.start})"

    def _mask(self, loops: Iterable[Expr]) -> str:
        """Which points are inside `loops`. It is empty if all are."""
        ragged = [span for span in self.axes if span.ragged and span.loop in loops]
        inside = " & ".join(f"({self._lanes(s)}.to(tl.int64) < {self._left(s)})" for s in ragged)
        return self.source.let(inside, "inside") if inside else ""

    def _base(self, buffer: int) -> str:
        """A typed pointer to the first element of a buffer."""
        described = self.source.dispatch.buffers[buffer]
        base = f"binding_{described.binding}"
        if described.offset.static != 0:  # Dividing and multiplying shows Triton the alignment.
            step = min(ALIGNMENT, described.alignment)
            base = f"({base} + {self._corner.value(described.offset)} // {step} * {step})"
        element = scalar.TYPES["i8" if described.dtype == "i1" else described.dtype]
        return f"{base}.to(tl.pointer_type({element}))"

    def _strides(self, index: Expr) -> dict[Span, int] | None:
        """How far the index moves along each axis, if the whole tile is within an i32's reach."""
        strides = {}
        for span in self.axes:
            if (stride := indexing.stride(index, span.loop)) is None:
                return None
            if stride:
                strides[span] = stride
        near = sum(abs(stride) * span.size for span, stride in strides.items()) < 2**31
        return strides if near and not index.reads else None

    def _address(self, buffer: int, index: Expr, clamped: Sequence[Span] = ()) -> str:
        """The pointers to a buffer's elements at `index`.

        Where it can be, this is one 64-bit address and a block of 32-bit offsets from it.
        """
        if (strides := self._strides(index)) is None:
            return self.source.let(f"{self._base(buffer)} + {self.value(index)}", "address")
        offsets = []
        for span, stride in strides.items():
            lanes = self._lanes(span)
            if span in clamped:
                last = f"tl.minimum({self._left(span)}, {span.size}).to(tl.int32) - 1"
                lanes = f"tl.minimum({lanes}, {last})"
            offsets.append(f"{lanes} * {stride}")
        corner = f"{self._base(buffer)} + {self._corner.value(index)}"
        return self.source.let(f"{corner} + ({' + '.join(offsets) or 0})", "address")

    def _load(self, node: Expr) -> str:
        """Load a block, and read nothing outside the buffer.

        Rows past the end of the output are never stored, so they may repeat the last one. That
        spares a mask, which on AMD is a branch. But on NVIDIA a mask also spares the read, and that
        counts for more in the short tiles that few rows get.
        """
        index, parallel = node.args[0], self.source.dispatch.loops
        shortest = 64 if self.source.target.kind == "cuda" else 1
        clamped = [
            span
            for span, stride in (self._strides(index) or {}).items()
            if span.ragged and stride > 1 and span.loop in parallel and span.size >= shortest
        ]
        address = self._address(node.number, index, clamped)
        mask = self._mask(index.loops - {span.loop for span in clamped})
        value = f"tl.load({address}, {mask}, 0)" if mask else f"tl.load({address})"
        return self.source.let(scalar.narrowed(value, "i1") if node.dtype == "i1" else value)

    def _write(self, node: Expr) -> str:
        """Write one node, after its arguments. `value` sees that this happens once."""
        let, op = self.source.let, node.op
        if op == "const":
            assert isinstance(node.attr, int | float)
            return let(scalar.literal(node.attr, node.dtype))
        if op == "constant":
            return f"constant_{node.number}"
        if op in ("workload", "bounded"):
            return self.value(node.args[0])
        if op == "loop":
            span = self.origin[node]
            return let(f"{span.start} + {self._lanes(span)}") if span in self.axes else span.start
        if op == "load":
            return self._load(node)
        if other := scalar.simpler(node):
            return self.value(other)
        args = [self.value(arg) for arg in node.args]
        if op in INTEGER_DIVISIONS and (mask := self._mask(node.args[1].loops)):
            args[1] = let(f"tl.where({mask}, {args[1]}, {scalar.literal(1, node.dtype)})")
        return let(scalar.text_of(node, *args))


def span_of(loop: Expr, start: str, size: int) -> Span:
    """`size` steps of a loop from `start`. They are ragged unless `size` always divides it."""
    return Span(loop, start, size, not divides(size, loop))


def workgroup(source: Source, tiles: Mapping[Expr, int], group: int = 1) -> dict[Expr, Span]:
    """This workgroup's share of each parallel loop. See `Source.place` for their order."""
    sizes = Tile(source)
    counts = {loop: sizes.value(expr.ceil_div(loop.extent, n)) for loop, n in tiles.items()}
    at = source.place(counts, group)
    return {
        loop: span_of(loop, source.let(f"{at[loop]}.to(tl.int64) * {size}", "start"), size)
        for loop, size in tiles.items()
    }


def extent_of(source: Source, loop: Expr) -> str:
    """The loop's length. A known one is a plain number, so that a `for` counts in 32 bits."""
    known = loop.extent.static
    return Tile(source).value(loop.extent) if known is None else str(known)
