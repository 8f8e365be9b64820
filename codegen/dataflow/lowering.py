"""A graph as LLVM IR for any target. Each thread runs it once.

A token is two values: its data, and an i1 that says whether it has arrived. Only an access to
memory needs a branch. A scalar argument that is given as an array has one element for each thread.
"""

import struct

import numpy as np

from tilefarm.codegen.dataflow import graph as graphs
from tilefarm.codegen.dataflow.model import CASTS, DIVISIONS, SIZES, Access, Graph, Node
from tilefarm.codegen.expr import PREDICATES
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.llvm.amdgpu import AmdgpuBuilder
from tilefarm.codegen.llvm.gpu import GpuBuilder
from tilefarm.codegen.llvm.nvptx import NvptxBuilder, symbol_of
from tilefarm.codegen.source import llvm_ir
from tilefarm.codegen.source.recipe import Unit

THREADS, WORKGROUP_SIZE = "threads", "workgroup_size"  # a size, and the parameter
_FLOATS = {"f16": "half", "f32": "float", "f64": "double"}
# Any other scope becomes the whole system's, which includes it.
_SCOPES = {"single_thread": "singlethread", "workgroup": "workgroup", "device": "agent"}
_GPUS: dict[str, tuple[str, type[GpuBuilder]]] = {
    "cuda": ("ptx_kernel", NvptxBuilder),
    "hip": ("amdgpu_kernel", AmdgpuBuilder),
}

kernels, version = graphs.names, llvm_ir.version


class _Writer:
    """Collects the lines of LLVM IR that one thread runs, and the names of each token's values."""

    def __init__(self, graph: Graph, is_gpu: bool) -> None:
        self.graph, self.is_gpu, self.block = graph, is_gpu, "body"
        self.pointer = "ptr addrspace(1)" if is_gpu else "ptr"
        self.lines = ["body:"]
        self.data: dict[str, str] = {}
        self.arrived = dict.fromkeys(graph.inputs, "true")

    def spelt(self, kind: str) -> str:
        """LLVM's name for one of the graph's types."""
        return self.pointer if kind in ("ptr", "memref") else _FLOATS.get(kind, kind)

    def typed(self, name: str) -> str:
        """A token's data as an operand, with its type in front."""
        return f"{self.spelt(self.graph.types[name])} {self.data[name]}"

    def emit(self, instruction: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return f"%v{len(self.lines) - 1}"

    def both(self, first: str, second: str) -> str:
        """The conjunction of two conditions.

        Unlike `and`, this hides the poison that a token which did not arrive may hold.
        """
        return self.emit(f"select i1 {first}, i1 {second}, i1 false")

    def resized(self, name: str, kind: str, how: str) -> str:
        """An integer as another integer type. `how` is the cast that widens it."""
        before, after = int(self.graph.types[name][1:]), int(kind[1:])
        op = "trunc" if after < before else "bitcast" if after == before else how
        return self.emit(f"{op} {self.typed(name)} to {kind}")

    def element(self, base: str, kind: str) -> str:
        """The place of this thread's element, as a load or a store takes it."""
        step = f"[{SIZES[kind]} x i8], {self.pointer} {base}, i64 %thread"
        return f"{self.pointer} {self.emit(f'getelementptr {step}')}, align {SIZES[kind]}"

    def guarded(self, condition: str, instruction: str, kind: str | None = None) -> str:
        """Run an instruction only if `condition` holds.

        Its result, of type `kind`, is else zero.
        """
        before, taken, self.block = self.block, f"do{len(self.lines)}", f"on{len(self.lines)}"
        self.lines += [f"br i1 {condition}, label %{taken}, label %{self.block}", f"{taken}:"]
        value = f"%v{len(self.lines)}"
        self.lines.append(f"{value} = {instruction}" if kind else instruction)
        self.lines += [f"br label %{self.block}", f"{self.block}:"]
        paths = f"[{value}, %{taken}], [zeroinitializer, %{before}]"
        return self.emit(f"phi {kind} {paths}") if kind else ""

    def chooses(self, selector: str, position: int) -> str:
        """The condition that a selector has arrived, and equals `position`."""
        wide = self.resized(selector, "i64", "zext")
        return self.both(self.arrived[selector], self.emit(f"icmp eq i64 {wide}, {position}"))

    def node(self, node: Node) -> None:
        """Write one op: the data of its results, and the conditions under which they arrive."""
        operands, fires = node.operands, "true"
        for name in operands:
            fires = self.both(fires, self.arrived[name])
        self.arrived |= dict.fromkeys(node.results, fires)
        if node.op == "demux":
            for position, result in enumerate(node.results):
                self.arrived[result] = self.both(fires, self.chooses(operands[0], position))
                self.data[result] = self.data.get(operands[1], "")
        elif node.op == "mux":
            self._mux(operands[0], operands[1:], node.results[0])
        elif node.op == "sync":
            for operand, result in zip(operands, node.results, strict=True):
                self.data[result] = self.data.get(operand, "")
        elif node.access:
            self.data[node.results[0]] = self._memory(node, node.access, fires)
        else:
            self.data[node.results[0]] = self._arithmetic(node, fires)

    def _mux(self, selector: str, inputs: tuple[str, ...], result: str) -> None:
        kind, arrived, data = self.spelt(self.graph.types[result]), "false", "zeroinitializer"
        for position, name in enumerate(inputs):
            chosen = self.chooses(selector, position)
            arrived = self.emit(f"select i1 {chosen}, i1 {self.arrived[name]}, i1 {arrived}")
            if kind != "none":
                data = self.emit(f"select i1 {chosen}, {self.typed(name)}, {kind} {data}")
        self.arrived[result], self.data[result] = arrived, data

    def _memory(self, node: Node, access: Access, fires: str) -> str:
        """Write a load, a store or an atomic update, which happens only if `fires` holds."""
        memory, address, kind = *node.operands[:2], self.spelt(access.dtype)
        place = self.typed(address)
        if self.graph.types[address] != "ptr":
            element = self.emit(f"getelementptr {kind}, {self.typed(memory)}, {place}")
            place = f"{self.pointer} {element}"
        ending, marks = f", align {access.alignment}", "volatile " if access.volatile else ""
        if access.ordering:
            known = access.scope in (_SCOPES if self.is_gpu else ["single_thread"])
            scope = f' syncscope("{_SCOPES[access.scope]}")' if known else ""
            ending = f"{scope} {access.ordering}{ending}"
            marks = marks if access.update else f"atomic {marks}"
        if node.op == "load":
            return self.guarded(fires, f"load {marks}{kind}, {place}{ending}", kind)
        value = self.typed(node.operands[2])
        if node.op == "store":
            return self.guarded(fires, f"store {marks}{value}, {place}{ending}")
        update = f"atomicrmw {marks}{access.update} {place}, {value}{ending}"
        return self.guarded(fires, update, kind)

    def _arithmetic(self, node: Node, fires: str) -> str:
        """Write an op that has no side effect. A division that does not fire divides by 1."""
        op, operands, kind = node.op, node.operands, self.graph.types[node.results[0]]
        if op == "constant":
            if kind not in _FLOATS:
                return str(int(node.numbers[0]) % 2 ** int(kind[1:]))
            exact = float(np.dtype(f"f{SIZES[kind]}").type(node.numbers[0]))
            return "0x" + struct.pack(">d", exact).hex()
        if op == "offset":
            base = self.emit(f"getelementptr i8, {self.typed(operands[0])}, i64 {node.numbers[0]}")
            for index, stride in zip(operands[1:], node.numbers[1:], strict=True):
                step = f"[{stride} x i8], {self.pointer} {base}, {self.typed(index)}"
                base = self.emit(f"getelementptr {step}")
            return base
        if op in CASTS:
            return self.resized(operands[0], kind, op)
        if op == "select":
            return self.emit(f"select {', '.join(map(self.typed, operands))}")
        right = self.data[operands[1]]
        if op in DIVISIONS:
            right = self.emit(f"select i1 {fires}, {kind} {right}, {kind} 1")
        op = f"icmp {PREDICATES[int(node.numbers[0])]}" if op == "icmp" else op
        return self.emit(f"{op} {self.typed(operands[0])}, {right}")


def lower(unit: Unit) -> str:
    """The graph as a module of LLVM IR, with one kernel."""
    graph = graphs.parse(unit.text, unit.name, unit.path)
    writer, header = _Writer(graph, unit.target.is_gpu), []
    parameters = enumerate(unit.recipe.parameters or ())
    for name, (i, parameter) in zip(graph.arguments, parameters, strict=False):
        kind, value = graph.types[name], f"%arg{i}"
        stored = "i8" if kind == "i1" else writer.spelt(kind)
        header.append(f"{writer.pointer if parameter.pointer else stored} {value}")
        if parameter.pointer and kind not in ("ptr", "memref"):
            value = writer.emit(f"load {stored}, {writer.element(value, kind)}")
        writer.data[name] = writer.emit(f"icmp ne i8 {value}, 0") if kind == "i1" else value
    for node in graph.nodes:
        writer.node(node)
    for name, (i, _) in zip(graph.results, parameters, strict=True):
        kind = graph.types[name]
        header.append(f"{writer.pointer} %arg{i}")
        value = f"i8 {writer.resized(name, 'i8', 'zext')}" if kind == "i1" else writer.typed(name)
        writer.guarded(writer.arrived[name], f"store {value}, {writer.element(f'%arg{i}', kind)}")
    return _around(unit, ", ".join(header), "\n".join(writer.lines))


def _around(unit: Unit, parameters: str, body: str) -> str:
    """Wrap `body` in a kernel that finds the thread's number, and skips threads past the last."""
    size, threads = unit.size[0], unit.names[THREADS]
    number = f"""%first = mul i64 %group, {size}
        %thread = add i64 %first, %local
        %wanted = icmp ult i64 %thread, {threads}
        br i1 %wanted, label %body, label %next
        {body}
        br label %next
        next:"""
    signature = f'void @"{symbol_of(unit.name)}"({parameters}) {{'
    if unit.target.is_gpu:
        convention, builder = _GPUS[unit.target.kind]
        return f"""define {convention} {signature}
            %group.32 = call i32 @{builder.group_intrinsic}()
            %local.32 = call i32 @{builder.thread_intrinsic}()
            %group = zext i32 %group.32 to i64
            %local = zext i32 %local.32 to i64
            {number} ret void }}"""
    return f"""define {signature}
        start: br label %groups
        groups: %group = phi i64 [0, %start], [%group.next, %ended]
        br label %threads
        threads: %local = phi i64 [0, %groups], [%local.next, %next]
        {number} %local.next = add i64 %local, 1
        %more = icmp ult i64 %local.next, {size}
        br i1 %more, label %threads, label %ended
        ended: %group.next = add i64 %group, 1
        %again = icmp ult i64 %group.next, {unit.count[0]}
        br i1 %again, label %groups, label %end
        end: ret void }}"""


def repair(unit: Unit) -> list[str]:
    """Say what is done to the lowered graph before it is compiled."""
    return llvm_ir.repair(unit, lower(unit))


def build(unit: Unit) -> Kernel:
    text, unit.name = lower(unit), symbol_of(unit.name)
    return llvm_ir.build(unit, text)
