"""The ring of blocks in shared memory that feeds `wgmma`, and the two ways to fill it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tilefarm.codegen.expr import Expr
from tilefarm.codegen.llvm.function import Values
from tilefarm.codegen.llvm.hopper import MAP_BYTES, SWIZZLE_ALIGNMENT, WARP, HopperBuilder
from tilefarm.codegen.llvm.values import I8, I32, I64, Condition, Flag, Index, Int, Value
from tilefarm.codegen.native.body import Body
from tilefarm.codegen.native.panels import Panels

# A kernel gets no tensor map from IREE, so each workgroup makes its own, in a lease of its module's
# global memory. There are more leases than workgroups that a card can hold at once.
LEASES = 4096


def aligned_size(operand: Panels) -> int:
    """The bytes of one block, rounded up so that the next starts where the swizzle does."""
    return -(-operand.size // SWIZZLE_ALIGNMENT) * SWIZZLE_ALIGNMENT


@dataclass(frozen=True)
class Cursor:
    """A stage of the ring, and the parity of the lap. Both are i32."""

    stage: Value
    parity: Value

    @property
    def values(self) -> Values:
        return [self.stage, self.parity]


class Ring:
    """`stages` blocks of each operand. Each stage has a barrier `full` and a barrier `free`.

    The ring must be the first thing in shared memory, whose start is aligned for the swizzle.
    """

    def __init__(self, body: Body, operands: Sequence[Panels], stages: int, cluster: int) -> None:
        assert isinstance(body.b, HopperBuilder)
        self.body, self.b, self.operands = body, body.b, operands
        self.stages, self.cluster = stages, cluster
        self._memory = [self.b.scratch(aligned_size(operand) * stages) for operand in operands]
        self.drafts = self.b.scratch(MAP_BYTES * len(operands))
        self._barriers = self.b.scratch(2 * 8 * stages)

    def cursor(self, blocks: Index) -> Cursor:
        """Where the ring stands after this many blocks."""
        return Cursor(self.b.word(blocks % self.stages), self.b.word(blocks // self.stages % 2))

    def following(self, at: Cursor) -> Cursor:
        """The cursor of the next block."""
        code, word = self.b.code, self.b.word
        stage = code.add(at.stage, word(1))
        wraps = code.icmp_unsigned("==", stage, word(self.stages))
        return Cursor(
            code.select(wraps, word(0), stage), code.xor(at.parity, code.zext(wraps, I32))
        )

    def farthest(self, at: Cursor) -> Cursor:
        """The cursor that is one stage short of a lap ahead."""
        return self.cursor(
            self.b.index(at.parity) * self.stages + self.b.index(at.stage) + (self.stages - 1)
        )

    def blocks(self, stage: Value) -> list[Value]:
        """The address of each operand's block in one stage."""
        return [
            self.b.offset(memory, I8, self.b.index(stage) * aligned_size(operand))
            for memory, operand in zip(self._memory, self.operands, strict=True)
        ]

    def full(self, stage: Value) -> Value:
        """The barrier whose phase ends when the stage's copies have landed."""
        return self.b.offset(self._barriers, I64, self.b.index(stage))

    def free(self, stage: Value) -> Value:
        """The barrier whose phase ends when every reader is done with the stage."""
        return self.b.offset(self._barriers, I64, self.b.index(stage) + self.stages)

    def init(self, fillers: int, reading_warps: int) -> None:
        """Set up the barriers, given how many threads fill a stage and how many warps read it."""
        for stage in map(self.b.word, range(self.stages)):
            self.b.init_barrier(self.full(stage), fillers)
            self.b.init_barrier(self.free(stage), reading_warps * self.cluster)

    def await_free(self, at: Cursor) -> None:
        """Wait until the stage may be filled. In the first lap, every stage is free."""
        self.b.await_phase(self.free(at.stage), self.b.code.xor(at.parity, self.b.word(1)))

    def release(self, stage: Value, only: Condition = True) -> None:
        """This warp has read the stage. Tell each workgroup of the cluster, for all fill it."""
        lane = self.b.thread() % WARP
        rank = lane % self.cluster if self.cluster > 1 else None
        self.b.arrive(self.free(stage), only & (lane < self.cluster), rank)


class ChunkCopier:
    """Fills the ring by `cp.async`, in the workgroup's first `threads` threads."""

    def __init__(self, ring: Ring, threads: int) -> None:
        self.ring, self.threads, self.arrivals = ring, threads, threads

    def open(self) -> None:
        """Nothing needs preparing, which is why this way starts sooner."""

    def fill(self, at: Cursor, origin: Mapping[Expr, Index]) -> None:
        """Wait until the stage is free, and start copying the blocks at `origin` into it."""
        ring, b = self.ring, self.ring.b
        ring.await_free(at)
        for operand, block in zip(ring.operands, ring.blocks(at.stage), strict=True):
            operand.copy_chunks(ring.body, block, origin, b.thread(), self.threads)
        b.arrive_after_copies(ring.full(at.stage))

    def acquire(self, at: Cursor) -> None:
        """Wait until `wgmma` may read the stage."""
        self.ring.b.await_phase(self.ring.full(at.stage), at.parity)
        self.ring.b.fence_async()

    def close(self) -> None:
        """Nothing is held."""


class TensorCopier:
    """Fills the ring through the tensor memory accelerator (TMA), from the first warp."""

    threads, arrivals = WARP, 1

    def __init__(self, ring: Ring, warp: Index) -> None:
        self.ring, self.b, self.warp = ring, ring.b, warp
        self._maps = self.b.global_bytes("tensor_maps", LEASES * len(ring.operands) * MAP_BYTES)
        self._taken = self.b.global_bytes("leases", LEASES * 4)
        self._lease: Index = 0

    def open(self) -> None:
        """Lease global memory, and put the tensor maps there. Every thread comes here."""
        b = self.b
        (lease,) = b.when(self.warp < 1, self._publish, lambda: [b.word(0)])
        self._lease = b.index(lease)

    def fill(self, at: Cursor, origin: Mapping[Expr, Index]) -> None:
        """Wait until the stage is free, and start copying the blocks at `origin` into it."""
        ring, b = self.ring, self.b

        def copy() -> None:
            full, blocks = ring.full(at.stage), ring.blocks(at.stage)
            b.arrive_expecting(full, sum(operand.size for operand in ring.operands))
            for i, operand in enumerate(ring.operands):
                for byte, coordinates in operand.boxes(origin, b.group()):
                    target, tensor_map = b.offset(blocks[i], I8, byte), self._map(self._lease, i)
                    b.copy_tensor(target, tensor_map, coordinates, full, operand.sharers)

        ring.await_free(at)
        b.when(b.elect(), copy)

    def acquire(self, at: Cursor) -> None:
        """Wait until `wgmma` may read the stage."""
        self.b.await_phase(self.ring.full(at.stage), at.parity)

    def close(self) -> None:
        """End the lease. Every thread comes here, once all copies have landed."""
        b, flag = self.b, self._flag(self._lease)
        b.when(b.thread() < 1, partial(b.ptx, "st.relaxed.gpu.global.b32 [$0], 0;", flag))

    def _map(self, lease: Index, operand: int) -> Value:
        number = lease * len(self.ring.operands) + operand
        return self.b.offset(self._maps, I8, number * MAP_BYTES)

    def _flag(self, lease: Index) -> Value:
        """The address of the word that is 1 while a lease is taken."""
        return self.b.offset(self._taken, I32, lease)

    def _publish(self) -> Values:
        """Draft the tensor maps in shared memory, copy them into a new lease, and return it."""
        b, ring, lane = self.b, self.ring, self.b.thread()
        drafts = [b.offset(ring.drafts, I8, i * MAP_BYTES) for i in range(len(ring.operands))]

        def draft_and_lease() -> Values:
            for draft, operand in zip(drafts, ring.operands, strict=True):
                b.describe(draft, operand.tensor_map(ring.body))
            return [self._take_lease()]

        for draft in drafts:
            b.store(b.offset(draft, I32, lane), b.word(0), 4)
        b.sync_warp()
        (mine,) = b.when(lane < 1, draft_and_lease, lambda: [b.word(0)])
        b.sync_warp()
        lease = b.first_lane(mine)
        for i, draft in enumerate(drafts):
            b.publish(self._map(b.index(lease), i), draft)
        return [lease]

    def _take_lease(self) -> Value:
        """The first free lease from this workgroup's number on. Launches may run side by side."""
        b, code = self.b, self.b.code

        def attempt(tried: Value) -> tuple[Flag, Value]:
            lease = (b.index(tried) + 1) % LEASES
            exchange = "atom.relaxed.gpu.global.exch.b32 $0, [$1], 1;"
            (taken,) = b.ptx(exchange, self._flag(lease), results=[I32])
            return Int(code, code.zext(taken, I64)) > 0, b.word(lease)

        return b.repeat(attempt, b.word(b.group()))
