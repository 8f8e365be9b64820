"""IREE's dump of a dispatch just before `ConvertToNVVM`: a finished body, and its entry.

IREE compiles the body as it stands. Run `describe` and `build` in a process that may die.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilefarm.codegen.dispatch import Buffer
from tilefarm.codegen.expr import Expr, Unsupported, nodes
from tilefarm.codegen.iree import calls, entry, tools
from tilefarm.codegen.kernel import Geometry, Kernel
from tilefarm.codegen.program import Shell, Site
from tilefarm.codegen.source.recipe import Recipe, Unit
from tilefarm.errors import InputError

_LAYOUT = r"layout\((<.*?>|#\w+)\) (?:ordinal|binding)\("


@dataclass(frozen=True)
class Dump:
    """What a dump says of its kernel: its launch, its arguments and its buffers."""

    name: str
    geometry: Geometry
    workloads: int
    bindings: int
    constants: int
    buffers: tuple[Buffer, ...]
    written: tuple[int, ...]  # positions in `buffers`
    dimensions: tuple[Expr, ...]  # those that are dynamic, in the order of their constants


def is_dump(data: bytes) -> bool:
    configured = b"iree_codegen.dispatch_config" in data and b"hal.interface." in data
    return configured and b"hal.executable" not in data and b"memref<" in data


def version(recipe: Recipe) -> str:
    tools.tool("iree-compile")
    return f"IREE {tools.version()}"


def ordinals(dimension: Expr) -> list[int]:
    """The positions of the launch's constants that a dimension is made from."""
    return sorted(node.number for node in nodes(dimension) if node.op == "constant")


def _layout(text: str) -> str:
    """The pipeline layout that the body's bindings name."""
    found = re.search(_LAYOUT, text)
    spelt = found[1] if found else "<bindings = []>"
    return spelt if spelt.startswith("#") else f"#hal.pipeline.layout{spelt}"


def describe(text: str, path: str) -> Dump:
    """Read a dump. Raises InputError, with the line where MLIR gives one."""
    tools.tool("iree-compile")
    from iree.compiler import ir

    from tilefarm.codegen.iree import configured, scalars
    from tilefarm.codegen.iree.tensors import Tensors

    try:
        module = scalars.parse(text)
        functions = list(scalars.descendants(module, "func.func"))
        entries = entry.parse_entries(text)
        if len(entries) != 1 or list(map(scalars.symbol, functions)) != [entries[0].name]:
            raise Unsupported("a dump should hold one function, and its dispatch_config")
        layout = _layout(_text(functions[0]))
        dispatch, tensors = configured.opaque(functions[0], layout), Tensors()
        subspans = scalars.descendants(functions[0], "hal.interface.binding.subspan")
        sizes = {size for op in subspans for size in tensors.buffer(op)[1] if ordinals(size)}
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        line = "".join(re.findall(r'":(\d+):', str(first.location))[:1])
        raise InputError(f"{path}:{line}: {first.message}") from None
    except Unsupported as reason:
        raise InputError(f"{path}: {reason}") from None
    name, geometry, workloads = entries[0].name, entries[0].geometry, entries[0].workloads
    counts = (dispatch.bindings, dispatch.constants)
    dimensions = tuple(sorted(sizes, key=ordinals))
    return Dump(
        name, geometry, workloads, *counts, dispatch.buffers, dispatch.opaque_outputs, dimensions
    )


def refusal(text: str, size: Sequence[int]) -> str:
    """Why the body does not allow this workgroup size. Empty if it does."""
    asked = f"the workgroup size {list(size)} is refused"
    known = re.search(r"gpu\.known_block_size = array<i32: ([\d, ]+)>", text)
    if known and (written := list(map(int, known[1].split(",")))) != list(size):
        return f"{asked}: the body is written for {written} (its gpu.known_block_size)"
    for axis, bound in re.findall(r"gpu\.thread_id +([xyz]) upper_bound (\d+)", text):
        if int(bound) != size["xyz".index(axis)]:
            return f"{asked}: the body is written for {bound} threads along {axis}"
    return ""


def follows_size(text: str) -> bool:
    """Whether the body reads its workgroup size. If not, it is written for one size."""
    return "gpu.block_dim" in text


def build(unit: Unit) -> Kernel:
    """Have IREE compile the body for this config's launch.

    Under `no_pipeline`, IREE takes the size from `translation_info`, and not from the entry.
    """
    from tilefarm.codegen.iree import scalars

    module = scalars.parse(unit.text)
    function = next(scalars.descendants(module, "func.func"))
    sizes = entry.Entry(unit.name, 0, unit.geometry).sizes
    info = f"#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline {sizes}>"
    function.attributes["translation_info"] = scalars.ir.Attribute.parse(info, module.context)
    flags = [*tools.target_flags(unit.target), *unit.options]
    shell = Shell("dump", "variant", _target(flags), _layout(body := _text(module)), 0)
    kernel = calls.build(Site(unit.name, shell, _executable(shell, unit, body)), unit.target, flags)
    return replace(kernel, generator="source", geometry=unit.geometry)


def _text(op: Any) -> str:
    return str(op.get_asm(use_local_scope=True))


def _target(flags: Sequence[str]) -> str:
    """IREE's own description of the target, which it attaches to any module."""
    phase = ["--compile-to=preprocessing", "--mlir-print-local-scope"]
    text = tools.iree_compile(b"module {}", [*flags, *phase]).data.decode()
    return str(re.findall(r'#hal\.executable\.target<".*>(?=\]>)', text)[0])


def _executable(shell: Shell, unit: Unit, module: str) -> str:
    """Wrap a dump's module in the `hal.executable` that IREE had it in."""
    count = entry.Entry(unit.name, 0, unit.geometry)
    body = re.sub(entry.ENTRY_PATTERN, lambda _: str(count), module).removeprefix("module")
    return f"""hal.executable public @{shell.executable} {{
  hal.executable.variant public @{shell.variant} target({shell.target}) {{
    hal.executable.export public {entry.reference(unit.name)} ordinal(0) layout({shell.layout})
        count({count.parameters}) -> (index, index, index) {{ {count.count("hal.return")} }}
    builtin.module {body}
  }}
}}"""
