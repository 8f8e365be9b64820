"""Completes a sweep over a `dataflow` graph: its launch, its reference, and any missing inputs."""

from dataclasses import replace

from tilefarm.codegen import dtypes
from tilefarm.codegen.dataflow import graph as graphs
from tilefarm.codegen.dataflow.interpreter import Interpreter
from tilefarm.codegen.dataflow.lowering import THREADS, WORKGROUP_SIZE
from tilefarm.codegen.dataflow.model import SIZES, Graph
from tilefarm.codegen.source.recipe import Recipe
from tilefarm.tuner.plan.user_kernel.arguments import Setup, setups_of
from tilefarm.tuner.plan.user_kernel.expressions import sizes_of
from tilefarm.tuner.plan.user_kernel.spec import UserKernel, parameters_of
from tilefarm.tuner.sweep.loader import SweepFile
from tilefarm.tuner.sweep.schema import KernelArgument

DEFAULT_THREADS = 1 << 16
WORKGROUP_SIZES = [256, 32, 64, 128, 512, 1024]


def _addressing(graph: Graph) -> set[str]:
    """The values that addresses are computed from."""
    found = {node.operands[1] for node in graph.nodes if node.access}
    for node in reversed(graph.nodes):
        if node.op == "sync":
            found |= {a for a, b in zip(node.operands, node.results, strict=True) if b in found}
        elif found & set(node.results) and not node.access:
            selects = node.op in ("demux", "mux", "select")  # Its first operand only chooses.
            found |= set(node.operands[1:] if selects else node.operands)
    return found


def _usual_arguments(graph: Graph) -> list[KernelArgument]:
    """The arguments of a graph whose sweep lists none.

    Each thread gets an index of its own, as aligned as the graph promises, and random data.
    """
    accesses = [node.access for node in graph.nodes if node.access]
    step = max((access.alignment // SIZES[access.dtype] for access in accesses), default=1)
    addressing, found = _addressing(graph), []
    for name in graph.arguments:
        kind, entry = graph.types[name], dict[str, object](shape=[THREADS])
        if kind in ("ptr", "memref"):
            kind = accesses[0].dtype if accesses else "i8"
            entry = {"shape": [f"{step} * {THREADS}"], "access": "inout"}
        elif name in addressing and kind in ("i32", "i64"):
            entry |= {"fill": "arange", "step": step}
        found.append({"name": f"arg{graph.inputs.index(name)}", "dtype": kind, **entry})
    for i, name in enumerate(graph.results):
        kind = graph.types[name]
        found.append({"name": f"result{i}", "dtype": kind, "shape": [THREADS], "access": "out"})
    return list(map(KernelArgument.model_validate, found))


def _check(file: SweepFile, graph: Graph, setup: Setup) -> None:
    """Refuse arguments that are not what the graph takes and returns."""
    wanted, given = [*graph.arguments, *graph.results], setup.arguments or ()
    if not isinstance(threads := setup.names.get(THREADS), int) or threads < 1:
        raise file.error(("sizes",), f"each size needs `{THREADS}`, a whole number from 1")
    if len(wanted) != len(given):
        listed = ", ".join(f"{name.removesuffix('#0')}: {graph.types[name]}" for name in wanted)
        raise file.error(("kernel", "arguments"), f"should be these {len(wanted)}: {listed}")
    for position, (name, argument) in enumerate(zip(wanted, given, strict=True)):
        kind, place = graph.types[name], ("kernel", "arguments", position)
        if kind in ("ptr", "memref"):
            if argument.shape is None:
                raise file.error(place, f"should be an array, for the graph takes a {kind}")
            continue
        same = dtypes.ALIASES[kind] in (argument.dtype, argument.dtype.removeprefix("u"))
        shapes = [(threads,)] if position >= len(graph.arguments) else [(threads,), None]
        if not same or argument.shape not in shapes:
            raise file.error(place, f"should hold one {dtypes.ALIASES[kind]} for each thread")


def complete(file: SweepFile, own: UserKernel) -> UserKernel:
    """Give a graph its arguments, its launch, and the interpreter as its reference."""
    recipe: Recipe = own.recipe
    text, path = recipe.files[0].text, recipe.files[0].path
    with file.blamed(("kernel", "source")):
        graph = graphs.parse(text, recipe.name, path)
    if recipe.workgroup_size or recipe.workgroup_count:
        raise file.error(("kernel",), f"a graph's launch follows `sizes.{THREADS}` and `space`")
    assert file.sweep.kernel
    if (listed := file.sweep.kernel.arguments) is None:
        listed = _usual_arguments(graph)
        own.notes.append("no `arguments` given: each thread gets its own index, and random data")
    if not file.sweep.sizes:
        own.notes.append(f"no `sizes` given: tuning for {THREADS}={DEFAULT_THREADS}")
    own.setups = setups_of(file, listed, sizes_of(file, {THREADS: DEFAULT_THREADS}))
    for setup in own.setups:
        _check(file, graph, setup)
    arguments = own.setups[0].arguments or ()
    own.values.setdefault(WORKGROUP_SIZE, list(WORKGROUP_SIZES))
    own.reference = Interpreter(
        text, recipe.name, path, tuple((a.name, a.dtype, a.access) for a in arguments)
    )
    own.recipe = replace(
        recipe,
        parameters=parameters_of(arguments),
        workgroup_size=(WORKGROUP_SIZE,),
        workgroup_count=(f"ceil({THREADS} / {WORKGROUP_SIZE})",),
    )
    return own
