"""Reads a `dataflow.graph` in MLIR's generic form, with no MLIR library: none knows the dialect."""

import functools
import graphlib
import heapq
import re
from dataclasses import replace

from tilefarm.codegen.dataflow.model import CASTS, SIZES, Access, Graph, Node
from tilefarm.errors import InputError

MAX_OPS = 5000
MAX_LINE = 4000
MEMORY = ("load", "store", "atomic_rmw")
UPDATES = ["xchg", "add", "sub", "and", "nand", "or", "xor", "max", "min", "umax", "umin"]
UPDATES += ["fadd", "fsub"]
ORDERINGS = {
    "load": ("unordered", "monotonic", "acquire", "seq_cst"),
    "store": ("unordered", "monotonic", "release", "seq_cst"),
    "atomic_rmw": ("monotonic", "acquire", "release", "acq_rel", "seq_cst"),
}
# LLVM's name for each op of `arith`. The `llvm` dialect has the same ops under those names.
_BINARY = {"addi": "add", "subi": "sub", "muli": "mul", "andi": "and", "ori": "or", "xori": "xor"}
_BINARY |= {"shli": "shl", "shrui": "lshr", "shrsi": "ashr", "divsi": "sdiv", "divui": "udiv"}
_BINARY |= {"remsi": "srem", "remui": "urem", "addf": "fadd", "subf": "fsub", "mulf": "fmul"}
_OTHERS = {"extsi": "sext", "extui": "zext", "trunci": "trunc", "select": "select", "cmpi": "icmp"}
BINARY = tuple(_BINARY.values())
_OPS = {f"arith.{name}": op for name, op in (_BINARY | _OTHERS).items()}
_OPS |= {f"llvm.{op}": op for op in _OPS.values()}
_OPS |= {"arith.index_cast": "sext", "arith.index_castui": "zext", "llvm.getelementptr": "offset"}
_OPS |= dict.fromkeys(["arith.constant", "llvm.mlir.constant", "dataflow.constant"], "constant")
_OPS |= {f"dataflow.{op}": op for op in ("demux", "mux", "sync", *MEMORY)}
_RETURN = "dataflow.graph.return"
_OP = re.compile(r'(?:([^"=]*)= *)?"([^"]+)"\(([^)]*)\)(.*) : \(([^()]*)\) -> \(?([^()]*)\)?')
_DYNAMIC = -(2**31)  # among an address's constant indices


def _starts(text: str) -> dict[str, int]:
    """The position of each graph's first line, by the graph's name."""
    lines = enumerate(text.split("\n"))
    found = ((i, line) for i, line in lines if line.lstrip().startswith('"dataflow.graph"('))
    return {"".join(re.findall(r'sym_name = "([^"]*)"', line)) or "graph": i for i, line in found}


def names(text: str) -> list[str]:
    """The names of the graphs in a file."""
    return list(_starts(text))


def _split(text: str) -> list[str]:
    """Split a list at the commas that are outside any angle brackets."""
    return [part.strip() for part in re.findall(r"(?:<[^<>]*>|[^,])+", text) if part.strip()]


def _type(spelt: str) -> str:
    """Our name for an MLIR type. Raises ValueError for one that is not supported."""
    if re.fullmatch(r"memref<(\?|\d+)x\w+>", spelt):
        return "memref"
    kind = {"index": "i64", "!llvm.ptr": "ptr"}.get(spelt, spelt)
    if kind not in SIZES and kind != "none":
        raise ValueError(f"the type {spelt} is not supported")
    return kind


def _define(types: dict[str, str], name: str, spelt: str) -> str:
    """Record the type of a new value in `types`, and return the value's name."""
    if name in types:
        raise ValueError(f"{name.removesuffix('#0')} is defined twice")
    types[name] = _type(spelt)
    return name


def _node(types: dict[str, str], text: str, line: int) -> tuple[Node, list[str]]:
    """Parse one line into an op, and the types that the line gives its operands."""
    named = re.search(r'"([\w.]+)"\(', text)
    if named and named[1] not in (*_OPS, _RETURN):
        raise ValueError(f"the op {named[1]} is not supported")
    if not named or not (found := _OP.fullmatch(text)):
        raise ValueError("not an op in MLIR's generic form, on one line")
    defined, name, used, attributes, taken, given = found.groups()
    groups = re.findall(r"(%[-\w$.]+)(?::(\d{1,3}))?", defined or "")
    results = tuple(f"{base}#{i}" for base, count in groups for i in range(int(count or 1)))
    operands = tuple(each if "#" in each else f"{each}#0" for each in _split(used))
    kinds = [_type(kind) for kind in _split(taken)]
    if len(results) != len(_split(given)) or len(operands) != len(kinds):
        raise ValueError(f"{name} has more or fewer types than values")
    made = [types[_define(types, *pair)] for pair in zip(results, _split(given), strict=True)]
    node = Node(_OPS.get(name, name), line, operands, results)
    if name != _RETURN and not _well_typed(node.op, kinds, made):
        raise ValueError(f"{name} cannot take ({taken}) and give ({given})")
    return _with_attributes(node, attributes, kinds, made), kinds


def _well_typed(op: str, taken: list[str], given: list[str]) -> bool:
    """Whether an op can have operands and results of these types."""

    def whole(*kinds: str) -> bool:
        return all(kind.startswith("i") for kind in kinds)

    match op, taken, given:
        case "demux", [selector, kind], [_, *_]:
            return whole(selector) and set(given) == {kind}
        case "mux", [selector, *kinds], [kind]:
            return whole(selector) and set(kinds) == {kind}
        case "sync", [_, *_], _:
            return taken == given
        case (
            ("load", ["memref", address, "none"], [kind, "none"])
            | ("store", ["memref", address, kind, "none"], ["none"])
            | ("atomic_rmw", ["memref", address, _, "none"], [kind, "none"])
        ):
            stored = kind in SIZES.keys() - {"i1", "ptr"} and (op == "load" or taken[2] == kind)
            return stored and address in ("ptr", "i64", "i32")
        case "offset", ["ptr", *indices], ["ptr"]:
            return whole(*indices)
        case "constant", [] | ["none"], [kind]:
            return kind in SIZES and kind != "ptr"
        case "select", ["i1", a, b], [kind]:
            return a == b == kind != "none"
        case "icmp", [a, b], ["i1"]:
            return a == b and whole(a)
        case _, [a], [b] if op in CASTS:
            return whole(a, b)
        case _, [a, b], [kind] if op in BINARY:
            return a == b == kind and kind[0] == ("f" if op.startswith("f") else "i")
    return False


def _attribute(attributes: str, name: str, pattern: str, default: str | None = None) -> str:
    """The first group of `pattern` in an attribute's value. With no `default`, it is required."""
    if found := re.search(rf"\b{name} = {pattern}", attributes):
        return found[1]
    if default is None or re.search(rf"\b{name} =", attributes):
        raise ValueError(f"cannot read the attribute `{name}`")
    return default


def _access(op: str, attributes: str, dtype: str) -> Access:
    """Read and check the attributes of a load, a store or an atomic update."""
    atomic = op == "atomic_rmw" or "atomic_access" in attributes
    access = Access(
        dtype,
        int(_attribute(attributes, "source_alignment_bytes", r"(\d{1,2})\b", str(SIZES[dtype]))),
        _attribute(attributes, "ordering", r"(\w+)", None if atomic else ""),
        _attribute(attributes, "sync_scope", r"<(\w+)", "system"),
        _attribute(attributes, "kind", r"(\w+)") if op == "atomic_rmw" else "",
        "volatile = true" in attributes,
    )
    if access.ordering not in ("", *ORDERINGS[op]):
        raise ValueError(f"a {op} cannot have the ordering {access.ordering}")
    floating = access.update.startswith("f") or (access.update == "xchg" and dtype[0] == "f")
    if access.update and (access.update not in UPDATES or floating != (dtype[0] == "f")):
        raise ValueError(f"the atomic {access.update} of {dtype} is not supported")
    if access.alignment < SIZES[dtype] or access.alignment.bit_count() != 1:
        raise ValueError(f"an alignment of {access.alignment} for {dtype} is not supported")
    return access


def _address(attributes: str, dynamic: int) -> tuple[int, ...]:
    """Read a `getelementptr`: its fixed offset, then each dynamic index's stride, in bytes."""
    element = _attribute(attributes, "elem_type", r"([^,}]+)")
    if not (found := re.fullmatch(r"((?:(?:!llvm\.)?array<\d+ x )*)([\w.!]+)>*", element)):
        raise ValueError(f"the type {element} is not supported")
    strides = [SIZES.get(_type(found[2]), 0)]
    for count in reversed(re.findall(r"<(\d+) x", found[1])):
        strides.insert(0, int(count) * strides[0])
    listed = _attribute(attributes, "rawConstantIndices", r"array<i32: ([^>]+)>")
    indices = list(map(int, listed.split(",")))
    pairs = list(zip(indices, strides, strict=False))
    fixed = sum(index * stride for index, stride in pairs if index != _DYNAMIC)
    large = max(abs(fixed), strides[0]) >= 2**40
    if len(indices) > len(strides) or indices.count(_DYNAMIC) != dynamic or large:
        raise ValueError(f"the indices do not fit {element}")
    return (fixed, *(stride for index, stride in pairs if index == _DYNAMIC))


def _with_attributes(node: Node, attributes: str, taken: list[str], given: list[str]) -> Node:
    """The node, with what its op needs of the attributes' text."""
    if node.op in MEMORY:
        dtype = taken[2] if node.op == "store" else given[0]
        return replace(node, access=_access(node.op, attributes, dtype))
    if node.op == "offset":
        return replace(node, numbers=_address(attributes, len(taken) - 1))
    if node.op == "icmp":
        return replace(node, numbers=(int(_attribute(attributes, "predicate", r"(\d)\b")),))
    if node.op == "constant":
        spelt = _attribute(attributes, "(?:const_)?value", r"(true|false|-?\d[\d.e+-]*)[ ,}]")
        spelt = {"true": "1", "false": "0"}.get(spelt, spelt)
        return replace(node, numbers=(float(spelt) if given[0][0] == "f" else int(spelt),))
    return node


def _sorted(graph: Graph) -> tuple[Node, ...]:
    """The nodes, each after those that it uses, and otherwise in the order of the text."""
    nodes = graph.nodes
    maker = {result: i for i, node in enumerate(nodes) for result in node.results}
    uses = {i: {maker[n] for n in node.operands if n in maker} for i, node in enumerate(nodes)}
    sorter, ready, order = graphlib.TopologicalSorter(uses), list[int](), []
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = [nodes[i] for i in error.args[1][:12]]
        steps = " -> ".join(f"{node.results[0].partition('#')[0]} ({node.op})" for node in cycle)
        raise graph.error(cycle[0], f"the graph has a cycle: {steps}") from None
    while sorter.is_active():
        for i in sorter.get_ready():
            heapq.heappush(ready, i)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return tuple(nodes[i] for i in order)


@functools.lru_cache(maxsize=4)
def parse(text: str, name: str, path: str) -> Graph:
    """Read the graph `name` out of a file's text. Raises InputError, with the line at fault."""
    types, inputs, found = dict[str, str](), list[str](), list[tuple[Node, list[str]]]()
    start = number = _starts(text)[name] + 1
    try:
        for number, line in enumerate(text.split("\n")[start:], start + 1):
            if len(line) > MAX_LINE or len(found) > MAX_OPS:
                raise ValueError(f"the limits are {MAX_OPS} ops, and {MAX_LINE} characters a line")
            line = re.sub(r" loc\((?:[^()]|\([^()]*\))*\)|(^|\s)//.*", "", line).strip()
            if line.startswith("^") and not found:
                pairs = (each.partition(":") for each in _split(line.partition("(")[2][:-2]))
                inputs = [_define(types, f"{value}#0", kind.strip()) for value, _, kind in pairs]
            elif line:
                found.append(_node(types, line, number))
                if found[-1][0].op == _RETURN:
                    break
        else:
            raise ValueError(f"the graph has no {_RETURN}")
    except ValueError as error:
        raise InputError(f"{path}:{number}: {error}") from None
    nodes, returned = tuple(node for node, _ in found[:-1]), found[-1][0].operands
    graph = Graph(name, path, tuple(inputs), nodes, returned, types)
    for node, kinds in found:
        for operand, kind in zip(node.operands, kinds, strict=True):
            if (actual := types.get(operand)) != kind:
                fault = f"has the type {actual}, not {kind}" if actual else "is not defined"
                raise graph.error(node, f"{operand.removesuffix('#0')} {fault}")
    return replace(graph, nodes=_sorted(graph))
