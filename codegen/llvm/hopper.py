"""The instructions of Hopper (`sm_90a`): `mbarrier`, clusters, tensor copies and `wgmma`.

LLVM has no intrinsic for `wgmma` or for editing a tensor map, so all of these are inline PTX. The
emulator reads that text.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import llvmlite.binding as llvm
from llvmlite import ir

from tilefarm.codegen.domain import Choices
from tilefarm.codegen.llvm import backend
from tilefarm.codegen.llvm.function import Values
from tilefarm.codegen.llvm.nvptx import NvptxBuilder
from tilefarm.codegen.llvm.values import (
    F32,
    I1,
    I8,
    I16,
    I32,
    I64,
    VOID,
    Condition,
    Flag,
    Index,
    Type,
    Value,
    literal,
    raw,
)
from tilefarm.codegen.targets import Target

WARP, WARPGROUP = 32, 128  # threads
SLAB, STEP = 64, 16  # the rows of one `wgmma`, and its steps of k
MAP_BYTES = 128
SWIZZLE_ALIGNMENT = 1024  # The widest swizzle repeats after this many bytes.
_CONSTRAINTS = {I1: "b", I16: "h", I32: "r", I64: "l", F32: "f"}
# A tensor map and a matrix descriptor number the same swizzles in opposite orders.
_MAP_SWIZZLES, _MATRIX_SWIZZLES = {32: 1, 64: 2, 128: 3}, {128: 1, 64: 2, 32: 3}
_UINT16 = 1  # The element type of a tensor map. Only its size matters to a copy.


@dataclass(frozen=True)
class TensorMap:
    """A tensor of 16-bit elements in global memory, and the box that one copy takes from it.

    The contiguous dimension comes first. A box's lines are swizzled over their whole length.
    """

    base: Value
    extents: Sequence[Index]
    strides: Sequence[Index]  # in bytes, from the second dimension on
    box: Sequence[int]


class HopperBuilder(NvptxBuilder):
    """Writes a kernel for `sm_90a`. Most methods emit one PTX instruction."""

    @classmethod
    def tunables(cls, target: Target) -> Choices:
        return {}  # The sums decide the registers.

    def machine(self) -> llvm.TargetMachine:
        # Drivers for PTX before 8.6 read the strides of a tensor map in other units.
        return backend.machine("nvptx64-nvidia-cuda", "sm_90a", "+ptx87")

    def finish(self) -> str:
        self.shared.align = SWIZZLE_ALIGNMENT
        return super().finish()

    def ptx(
        self,
        text: str,
        *operands: Value,
        results: Sequence[Type] = (),
        only: Condition = True,
        tied: Values = (),
    ) -> list[Value]:
        """Inline PTX, in the threads for which `only` holds. It reads and writes `tied`.

        In `text`, the results or the tied values are numbered first, and `operands` go on from
        there. A pointer to shared memory is passed as its 32-bit address.
        """
        outputs = [*results, *(value.type for value in tied)]
        inputs = [self._operand(value) for value in operands]
        if isinstance(only, Flag):
            text, inputs = f"@${len(outputs) + len(inputs)} {text}", [*inputs, only.value]
        constraints = [
            *(f"={_CONSTRAINTS[kind]}" for kind in outputs),
            *(_CONSTRAINTS[value.type] for value in inputs),
            *map(str, range(len(tied))),
            "~{memory}",
        ]
        arguments = [*inputs, *tied]
        returned = ir.LiteralStructType(outputs) if len(outputs) > 1 else [*outputs, VOID][0]
        signature = ir.FunctionType(returned, [value.type for value in arguments])
        assembly = ir.InlineAsm(signature, text, ",".join(constraints), side_effect=True)
        call = self.code.call(assembly, arguments, attrs=["convergent"])
        if len(outputs) > 1:
            return [self.code.extract_value(call, i) for i in range(len(outputs))]
        return [call] if outputs else []

    def _operand(self, value: Value) -> Value:
        if not isinstance(value.type, ir.PointerType):
            return value
        in_shared = value.type.addrspace == self.shared.type.addrspace
        return self.code.ptrtoint(value, I32 if in_shared else I64)

    def word(self, index: Index) -> Value:
        """An index as an i32."""
        return literal(I32, index) if isinstance(index, int) else self.code.trunc(raw(index), I32)

    def warp(self) -> Index:
        """This warp's number. The shuffle shows ptxas that it is the same in every lane."""
        return self.index(self.first_lane(self.word(self.thread() // WARP)))

    def first_lane(self, word: Value) -> Value:
        """The i32 that the warp's first lane holds. The whole warp must take part."""
        everyone, first, last = (literal(I32, n) for n in (-1, 0, WARP - 1))
        return self.call("llvm.nvvm.shfl.sync.idx.i32", I32, everyone, word, first, last)

    def repeat(self, body: Callable[[Value], tuple[Flag, Value]], value: Value) -> Value:
        """`do { again, value = body(value) } while (again)`."""
        code, before = self.code, self.code.block
        inside, after = code.append_basic_block("again"), code.append_basic_block("enough")
        code.branch(inside)
        code.position_at_end(inside)
        phi = code.phi(value.type)
        again, result = body(phi)
        phi.add_incoming(value, before)
        phi.add_incoming(result, code.block)
        code.cbranch(again.value, inside, after)
        code.position_at_end(after)
        return result

    def elect(self) -> Flag:
        """True in one lane of the warp, which is the same lane each time."""
        return Flag(self.code, self.ptx("elect.sync _|$0, -1;", results=[I1])[0])

    def sync_warp(self) -> None:
        self.ptx("bar.warp.sync -1;")

    def form_clusters(self, size: int) -> None:
        """Have each run of `size` workgroups launched as a cluster. Any launch honours this."""
        self.function.attributes.add(f'"nvvm.cluster_dim"="{size},1,1"')

    def sync_cluster(self) -> None:
        self.ptx("barrier.cluster.arrive.aligned;")
        self.ptx("barrier.cluster.wait.aligned;")

    def resize_registers(self, count: int) -> None:
        """Give this warpgroup's threads `count` registers each, from the workgroup's pool."""
        self.function.attributes.add('"nvvm.minctasm"="1"')  # Or ptxas ignores the request.
        direction = "inc" if count > self.target.thread_registers(self.threads) else "dec"
        self.ptx(f"setmaxnreg.{direction}.sync.aligned.u32 {count};")

    def init_barrier(self, barrier: Value, arrivals: int) -> None:
        """Set up an `mbarrier` whose phase ends after this many arrivals."""
        self.ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", barrier)

    def fence_async(self) -> None:
        """Order this thread's accesses to shared memory before those of copies and `wgmma`."""
        self.ptx("fence.proxy.async.shared::cta;")

    def arrive(self, barrier: Value, only: Condition, rank: Index | None = None) -> None:
        """Arrive at this workgroup's barrier, or at its like in the cluster's workgroup `rank`."""
        if rank is None:
            self.ptx("mbarrier.arrive.shared::cta.b64 _, [$0];", barrier, only=only)
            return
        mapping = "mapa.shared::cluster.u32 $0, $1, $2;"
        (there,) = self.ptx(mapping, barrier, self.word(rank), results=[I32])
        self.ptx("mbarrier.arrive.shared::cluster.b64 _, [$0];", there, only=only)

    def arrive_expecting(self, barrier: Value, size: int) -> None:
        """Arrive, and keep the phase open until tensor copies have brought `size` bytes."""
        self.ptx(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", barrier)

    def arrive_after_copies(self, barrier: Value) -> None:
        """Arrive once all that this thread has begun with `copy_async` has landed."""
        self.ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barrier)

    def await_phase(self, barrier: Value, parity: Value) -> None:
        """Wait for the end of the phase with this parity. A new barrier's odd phase has ended."""
        attempt = "mbarrier.try_wait.parity.shared::cta.b64 ended, [$0], $1;"
        self.ptx(f"{{ .reg .pred ended; again: {attempt} @!ended bra again; }}", barrier, parity)

    def describe(self, draft: Value, tensor: TensorMap) -> None:
        """Write a tensor map into `draft`, which is zeroed shared memory. One thread does this."""

        def replace(field: str, rest: str, *value: Value, bits: int = 32) -> None:
            name = f"tensormap.replace.tile.{field}.shared::cta.b1024.b{bits}"
            self.ptx(f"{name} [$0], {rest};", draft, *value)

        replace("global_address", "$1", tensor.base, bits=64)
        replace("rank", str(len(tensor.box) - 1))
        for axis, (extent, box) in enumerate(zip(tensor.extents, tensor.box, strict=True)):
            replace("box_dim", f"{axis}, $1", self.word(box))
            replace("global_dim", f"{axis}, $1", self.word(extent))
            replace("element_stride", f"{axis}, $1", self.word(1))
        for axis, stride in enumerate(tensor.strides):
            replace("global_stride", f"{axis}, $1", raw(stride), bits=64)
        replace("elemtype", str(_UINT16))
        replace("swizzle_mode", str(_MAP_SWIZZLES[2 * tensor.box[0]]))

    def publish(self, place: Value, draft: Value) -> None:
        """Copy a tensor map to global memory, for this warp's copies. The whole warp does this."""
        copy = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu"
        self.ptx(f"{copy}.sync.aligned [$0], [$1], {MAP_BYTES};", place, draft)
        self.ptx(f"fence.proxy.tensormap::generic.acquire.gpu [$0], {MAP_BYTES};", place)
        # Some releases of ptxas do not wait for that fence. Waiting for an empty group does.
        self.ptx("cp.async.bulk.commit_group;")
        self.ptx("cp.async.bulk.wait_group.read 0;")

    def copy_tensor(
        self, target: Value, tensor_map: Value, at: Sequence[Index], barrier: Value, cluster: int
    ) -> None:
        """Start copying the box at `at` to the same place in the first `cluster` workgroups.

        What lies outside the tensor arrives as zeros.
        """
        name = (
            f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        )
        coordinates = ", ".join(f"${i + 3}" for i in range(len(at)))
        text = f"[$0], [$1, {{{coordinates}}}], [$2]"
        operands = [target, tensor_map, barrier, *map(self.word, at)]
        if cluster > 1:
            name, text = f"{name}.multicast::cluster", f"{text}, ${len(operands)}"
            operands.append(literal(I16, (1 << cluster) - 1))
        self.ptx(f"{name} {text};", *operands)

    def matrix_descriptor(self, start: Value, line_bytes: int, panel_bytes: int) -> Value:
        """How `wgmma` finds an operand: panels of swizzled lines in shared memory, from `start`."""
        code, eight_lines = self.code, 8 * line_bytes
        address = code.lshr(code.and_(self._operand(start), self.word(0x3FFFF)), self.word(4))
        fields = (
            panel_bytes >> 4 << 16 | eight_lines >> 4 << 32 | _MATRIX_SWIZZLES[line_bytes] << 62
        )
        return code.or_(code.zext(address, I64), literal(I64, fields))

    def multiply_async(
        self, dtype: str, descriptors: Values, k_inner: Sequence[bool], sums: Values
    ) -> list[Value]:
        """Start adding a product of 64 rows by 16 steps to the warpgroup's sums."""
        count = len(sums)
        registers = ", ".join(f"${i}" for i in range(count))
        turned = ", ".join("0" if inner else "1" for inner in k_inner)
        name = f"wgmma.mma_async.sync.aligned.m{SLAB}n{2 * count}k{STEP}.f32.{dtype}.{dtype}"
        text = f"{name} {{{registers}}}, ${count}, ${count + 1}, 1, 1, 1, {turned};"
        return self.ptx(text, *descriptors, tied=sums)

    def begin_products(self, sums: Values) -> list[Value]:
        """Order earlier writes of `sums` before the products that follow."""
        return self.ptx("wgmma.fence.sync.aligned;", tied=sums)

    def commit_products(self) -> None:
        """Make a group of the products that were started since the last call."""
        self.ptx("wgmma.commit_group.sync.aligned;")

    def await_products(self, newest: int, sums: Values) -> list[Value]:
        """Wait for all groups of products but the `newest`. No use of `sums` moves above this."""
        return self.ptx(f"wgmma.wait_group.sync.aligned {newest};", tied=sums)

    def global_bytes(self, name: str, size: int) -> Value:
        """Global memory that belongs to the module, and is zero when that is loaded."""
        kind = ir.ArrayType(I8, size)
        memory = ir.GlobalVariable(self.module, kind, name, self.address_space)
        memory.initializer, memory.linkage = ir.Constant(kind, None), "internal"
        memory.align, memory.type = MAP_BYTES, ir.PointerType(addrspace=self.address_space)
        return memory
