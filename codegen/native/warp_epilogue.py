"""The epilogue of `wgmma`. Each warp turns its 16 rows of sums in shared memory of its own.

No warp waits for another, and the ring stays free for the next tile's blocks.
"""

from collections.abc import Callable, Iterator

from tilefarm.codegen import dtypes
from tilefarm.codegen.dispatch import Dispatch
from tilefarm.codegen.llvm.function import Values
from tilefarm.codegen.llvm.hopper import WARP, HopperBuilder
from tilefarm.codegen.llvm.values import I8, Index, Value, shaped
from tilefarm.codegen.native import scalar
from tilefarm.codegen.native.epilogue import Column, Tile
from tilefarm.codegen.native.layout import BANKS_BYTES, CHUNK_BYTES
from tilefarm.codegen.native.structure import Contraction, divides

ROWS = 16


class WarpEpilogue:
    """Turns the sums of `wgmma` from their places in the lanes into rows, to store by vectors."""

    def __init__(self, dispatch: Dispatch, shape: Contraction) -> None:
        users = [node for node in dispatch.body if shape.total in node.args]
        stored = any(store.value == shape.total for store in dispatch.stores)
        halved = not stored and all((node.op, node.dtype) == ("truncf", "f16") for node in users)
        # Sums that are only ever used as f16 make the journey as f16.
        self.dtype = "f16" if halved or shape.total.dtype == "f16" else "f32"
        self.size = dtypes.size_of(self.dtype)
        self.pitch = BANKS_BYTES + 8 * self.size  # The rows of one write then miss each other.
        self.warp_bytes = ROWS * self.pitch
        self.width = CHUNK_BYTES // min(dtypes.size_of(x.value.dtype) for x in dispatch.stores)
        while self.width > 8 or not divides(self.width, shape.n):
            self.width //= 2

    def _strips(self, columns: int) -> Iterator[tuple[int, int]]:
        """The first column and the width of each part that fits the warp's memory."""
        first = 0
        while first < columns:
            count = min(BANKS_BYTES // self.size, 1 << (columns - first).bit_length() - 1)
            yield first, count
            first += count

    def begin(
        self, tile: Tile, memory: Value, warp: Index, columns: int
    ) -> Callable[[Index, Values], None]:
        """Load what all rows share, such as a bias, before the products hide how long that takes.

        The result finishes 16 rows from a lane's sums, given the first row's place in the tile.
        """
        b = tile.body.b
        assert isinstance(b, HopperBuilder)
        lane, element = b.thread() % WARP, scalar.memory_type(self.dtype)
        strips = []
        for first, count in self._strips(columns):
            across = min(WARP, count // self.width)
            starts = [lane % across * self.width + i for i in range(0, count, across * self.width)]
            readers = [(start, Column(tile, start + first, self.width)) for start in starts]
            strips.append((first, count, across, readers))

        def place(row: Index, column: Index) -> Value:
            return b.offset(
                memory, I8, warp * self.warp_bytes + row * self.pitch + column * self.size
            )

        def read(row: Index, column: Index) -> Value:
            align = min(CHUNK_BYTES, self.width * self.size)
            loaded = b.load(place(row, column), shaped(element, self.width), align)
            return scalar.from_memory(b, loaded, self.dtype)

        def finish(top: Index, sums: Values) -> None:
            for first, count, across, readers in strips:
                # Of each eight columns, a lane has two in one row, and two eight rows below.
                for i in range(0, count // 2, 2):
                    pair = b.vector(sums[first // 2 + i : first // 2 + i + 2])
                    at = place(lane // 4 + i // 2 % 2 * 8, lane % 4 * 2 + i // 4 * 8)
                    b.store(at, scalar.to_memory(b, pair, self.dtype), 2 * self.size)
                b.sync_warp()
                rows = [lane // across + i for i in range(0, ROWS, WARP // across)]
                vectors = [(x, row, read(row, start)) for row in rows for start, x in readers]
                b.sync_warp()
                for column, row, vector in vectors:
                    column.finish(top + row, vector)

        return finish
